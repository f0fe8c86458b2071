"""The CPU backend, as the runtime sees it. LLVM is slow to import, and waits until it is needed."""

import operator
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dlplugins.backends.cpu.availability import require_native_code
from dlplugins.backends.interface import (
    Arrays,
    Backend,
    Binding,
    Cached,
    SizeTable,
    Traced,
    Values,
    new_version,
)
from dlplugins.graph.arrays import Array
from dlplugins.graph.cell import Cell
from dlplugins.graph.generic import spec_at
from dlplugins.graph.sizes import evaluator
from dlplugins.graph.spec import Spec

if TYPE_CHECKING:
    from dlplugins.backends.cpu.executable import Executable

_CHECK = np.empty(0, bool)


def _empty(spec: Spec) -> Array:
    return np.empty(spec.shape, spec.dtype)


def _ending(traced: Traced) -> list[Any]:
    """What follows the outputs in a run that commits nothing."""
    return [_CHECK, *[new_version()] * bool(traced.cells.steady), operator.call]


class CpuBackend(Backend["Executable"]):
    varies_sizes = reads_narrow_cells = True

    def __init__(self) -> None:
        self.passed = partial(map, np.ascontiguousarray)

    def compile(self, traced: Traced, cached: Cached["Executable"]) -> "Executable":
        require_native_code()
        from dlplugins.backends.cpu.executable import compiled

        return compiled(traced.program, traced.env, cached, cells=traced.cells)

    def size_table(self, code: "Executable", values: Sequence[int]) -> SizeTable | None:
        return code.size_table(values)

    def bind(self, code: "Executable", traced: Traced) -> Binding:
        for cell in (*traced.reads, *traced.writes):
            cell.move_to_host()
        in_place = traced.in_place
        spares = [cell.buffers[0] if cell in in_place else cell.spare() for cell in traced.writes]
        fronts = [cell.buffers[0] for cell in traced.reads]
        can_commit = not (traced.cells.undoes and code.calls_python)
        return Binding(code.run, fronts, [*spares, _CHECK], spares, can_commit)

    def run_on_copies(
        self, code: "Executable", traced: Traced, arguments: Values, reads: Values, results: Arrays
    ) -> list[Array] | None:
        written, given = {cell: _empty(spec) for cell, spec in traced.writes.items()}, list(reads)
        for cell, at in traced.in_place.items():
            written[cell][...], given[at] = given[at], written[cell]
        inputs, outputs = self.passed([*arguments, *given]), list(written.values())
        return None if code.run((*inputs, *results, *outputs, *_ending(traced))) else outputs

    def describe(
        self, traced: Traced, sizes: Sequence[int], arguments: Values | None
    ) -> tuple[str, Iterator[str]]:
        require_native_code()
        from dlplugins.backends.cpu.plan import Plan
        from dlplugins.backends.cpu.profiling import describe

        plan = Plan(traced.program, env=traced.env, cells=traced.cells)
        turns = None if arguments is None else self._rehearsal(traced, sizes, arguments)
        lines = describe(plan, sizes, turns)
        return f"native ({plan.target.cpu}, {plan.target.threads} threads)", lines

    def _rehearsal(
        self, traced: Traced, sizes: Sequence[int], arguments: Values
    ) -> list[tuple[Array, ...]]:
        """Arrays to run the program on for no effect: copies of the cells, each way round."""
        copies, swapped = {}, traced.writes.keys() - traced.in_place.keys()
        for cell in (*traced.reads, *traced.writes):
            front = Cell(cell.read()).buffers[0]
            copies[cell] = front, Cell(front).buffers[0] if cell in swapped else front
        turns, ending = [], _ending(traced)
        for turn in (0, 1):
            reads = [copies[cell][turn] for cell in traced.reads]
            writes = [
                copies[cell][1 - turn] if spec == cell.layout.value else _empty(spec)
                for cell, spec in traced.writes.items()
            ]
            results = (_empty(spec_at(spec, evaluator(sizes))) for spec in traced.results)
            turns.append((*self.passed(arguments), *reads, *results, *writes, *ending))
        return turns
