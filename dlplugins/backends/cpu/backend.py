"""The CPU backend, as the runtime sees it. LLVM is slow to import, and waits until it is needed."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from dlplugins.backends.interface import Arrays, Backend, Binding, Cached, SizeTable, Traced, Values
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


class CpuBackend(Backend["Executable"]):
    varies_sizes = True

    def __init__(self) -> None:
        self.passed = partial(map, np.ascontiguousarray)

    def compile(self, traced: Traced, cached: Cached["Executable"]) -> "Executable":
        from dlplugins.backends.cpu.executable import compiled

        return compiled(traced.program, traced.env, cached)

    def size_table(self, code: "Executable", values: Sequence[int]) -> SizeTable | None:
        return code.size_table(values)

    def bind(self, code: "Executable", traced: Traced) -> Binding:
        for cell in (*traced.reads, *traced.writes):
            cell.move_to_host()
        spares = [cell.buffers[1] for cell in traced.writes]
        fronts = [cell.buffers[0] for cell in traced.reads]
        return Binding(code.run, fronts, [*spares, _CHECK], spares)

    def run_on_copies(
        self, code: "Executable", traced: Traced, arguments: Values, reads: Values, results: Arrays
    ) -> list[Array] | None:
        written = [np.empty(spec.shape, spec.dtype) for spec in traced.writes.values()]
        inputs = self.passed([*arguments, *reads])
        return None if code.run((*inputs, *results, *written, _CHECK)) else written

    def describe(
        self, traced: Traced, sizes: Sequence[int], arguments: Values | None
    ) -> tuple[str, Iterator[str]]:
        from dlplugins.backends.cpu.plan import Plan
        from dlplugins.backends.cpu.profiling import describe

        plan = Plan(traced.program, env=traced.env)
        turns = None if arguments is None else self._rehearsal(traced, sizes, arguments)
        lines = describe(plan, sizes, turns)
        return f"native ({plan.target.cpu}, {plan.target.threads} threads)", lines

    def _rehearsal(
        self, traced: Traced, sizes: Sequence[int], arguments: Values
    ) -> list[tuple[Array, ...]]:
        """Arrays to run the program on for no effect: copies of the cells, each way round."""
        copies = {cell: Cell(cell.read()).buffers for cell in (*traced.reads, *traced.writes)}
        for front, spare in copies.values():
            spare[...] = front
        turns = []
        for turn in (0, 1):
            reads = [copies[cell][turn * (cell in traced.writes)] for cell in traced.reads]
            writes = [
                copies[cell][1 - turn] if spec == cell.layout.value else _empty(spec)
                for cell, spec in traced.writes.items()
            ]
            results = (_empty(spec_at(spec, evaluator(sizes))) for spec in traced.results)
            turns.append((*self.passed(arguments), *reads, *results, *writes, _CHECK))
        return turns
