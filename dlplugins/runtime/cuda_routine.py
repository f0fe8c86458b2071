"""Routines whose cells live on the GPU."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dlplugins.backends.cuda.executable import Executable
from dlplugins.backends.cuda.gpu import DeviceArray, gpu
from dlplugins.backends.cuda.listing import describe
from dlplugins.backends.cuda.plan import Plan
from dlplugins.graph.cell import Cell, current
from dlplugins.graph.spec import Spec, Value
from dlplugins.runtime.native_call import Body, NativeCall, Turn


def _empty(spec: Spec) -> DeviceArray:
    return DeviceArray(gpu(), spec.shape, spec.dtype)


class CudaRoutine(NativeCall):
    takes_gpu_arrays = True
    _patches_rows = False  # That would change a cell in place, from the host.

    def __init__(
        self,
        body: Body,
        specs: Sequence[Spec],
        tf32: Callable[[], bool],
        announce: Callable[[str], None],
    ) -> None:
        def with_precision(*arguments: Value) -> Sequence[Value]:
            self._tf32 = tf32()  # Read while tracing, so that a change is noticed.
            return body(*arguments)

        super().__init__(with_precision, specs)
        self._boundary = len(specs), len(self._outputs)
        self._announce = announce
        self._passed = tuple  # As they come, since they may be on the GPU.

    def plan(self) -> Plan:
        return Plan(self.program, gpu().target, *self._boundary)

    def compile(self) -> None:
        self.executable = self._executables.get(
            (self.program, self._boundary, self._tf32),
            lambda: Executable(self.plan(), gpu(), self._tf32),
        )
        for name in self.executable.plan.left_to_numpy:
            self._announce(name)

    def _arranged(self) -> Turn:
        for cell in self._cells:
            if type(cell.buffers[0]) is not DeviceArray:
                cell.move_to([gpu().holding(cell.stored()), _empty(cell.layout.value)])
        fronts = [cell.buffers[0] for cell in self._reads]
        spares = [cell.buffers[1] for cell in self._writes]
        return Turn(self.executable.bind(fronts + spares), (), (), spares)

    def _pending(self, cell: Cell) -> Value:
        """An array that is on the GPU stays there."""
        transaction = current.get()
        holder = transaction.holder(cell) if transaction else cell.buffers[0]
        return holder if type(holder) is DeviceArray and holder.spec.shape else cell.read()

    def _run_on(
        self, arguments: Sequence[Value], reads: list[Value], results: list[Value]
    ) -> list[Any] | None:
        written = list(map(_empty, self._writes.values()))
        run = self.executable.bind(
            [x if type(x) is DeviceArray else gpu().holding(x) for x in reads] + written
        )
        return None if run((*arguments, *results)) else written

    def describe(self, arguments: Sequence[Value] | None) -> tuple[str, Iterator[str]]:
        plan, rehearsal = self.plan(), None
        if arguments is not None:
            cells = [gpu().holding(cell.read()) for cell in self._reads]
            cells += map(_empty, self._writes.values())
            rehearsal = Executable(plan, gpu(), self._tf32), cells, arguments
        return f"native ({plan.target.name}, by CUDA)", describe(plan, rehearsal)
