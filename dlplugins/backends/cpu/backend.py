"""The CPU backend, as the runtime sees it. LLVM is slow to import, and waits until it is needed."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from dlplugins.backends.interface import Backend, Binding, Traced
from dlplugins.graph.arrays import Array
from dlplugins.graph.cell import Cell
from dlplugins.graph.spec import Value

if TYPE_CHECKING:
    from dlplugins.backends.cpu.executable import Executable

_CHECK = np.empty(0, bool)


class CpuBackend(Backend["Executable"]):
    def __init__(self) -> None:
        self.passed = partial(map, np.ascontiguousarray)

    def compile(
        self, traced: Traced, cached: "Callable[[Hashable, Callable[[], Executable]], Executable]"
    ) -> "Executable":
        from dlplugins.backends.cpu.executable import Executable, Plan

        return cached(traced.program, lambda: Executable(Plan(traced.program)))

    def bind(self, executable: "Executable", traced: Traced) -> Binding:
        for cell in (*traced.reads, *traced.writes):
            cell.move_to_host()
        spares = [cell.buffers[1] for cell in traced.writes]
        return Binding(
            executable.run, [c.buffers[0] for c in traced.reads], [*spares, _CHECK], spares
        )

    def run_on_copies(
        self,
        executable: "Executable",
        traced: Traced,
        arguments: Sequence[Value],
        reads: list[Value],
        results: list[Array],
    ) -> list[Value] | None:
        written = [np.empty(spec.shape, spec.dtype) for spec in traced.writes.values()]
        inputs = self.passed([*arguments, *reads])
        return None if executable.run((*inputs, *results, *written, _CHECK)) else written

    def describe(
        self, traced: Traced, arguments: Sequence[Value] | None
    ) -> tuple[str, Iterator[str]]:
        from dlplugins.backends.cpu.executable import Plan, describe

        plan = Plan(traced.program)
        lines = describe(plan, None if arguments is None else self._rehearsal(traced, arguments))
        return f"native ({plan.target.cpu}, {plan.target.threads} threads)", lines

    def _rehearsal(self, traced: Traced, arguments: Sequence[Value]) -> list[tuple[Array, ...]]:
        """Arrays to run the program on for no effect: copies of the cells, each way round."""
        copies = {cell: Cell(cell.read()).buffers for cell in (*traced.reads, *traced.writes)}
        for front, spare in copies.values():
            spare[...] = front
        turns = []
        for turn in (0, 1):
            reads = [copies[cell][turn * (cell in traced.writes)] for cell in traced.reads]
            writes = [
                copies[cell][1 - turn]
                if spec == cell.layout.value
                else np.empty(spec.shape, spec.dtype)
                for cell, spec in traced.writes.items()
            ]
            results = [np.empty(spec.shape, spec.dtype) for spec in traced.results]
            turns.append((*self.passed(arguments), *reads, *results, *writes, _CHECK))
        return turns
