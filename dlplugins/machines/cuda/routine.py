"""Routines whose cells live on the GPU, and the choice of when to compile them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from dlplugins.core.origins import warn
from dlplugins.graph.spec import Spec, Value
from dlplugins.machines.cuda.gpu import DeviceArray, gpu
from dlplugins.machines.cuda.machine import Executable
from dlplugins.machines.cuda.outline import describe
from dlplugins.machines.cuda.plan import Plan
from dlplugins.machines.routine import Body, Routine, Turn
from dlplugins.machines.tiers import Machine, Tiers

COMPILED_AT_ONCE = 64
"""After this many programs, a new one is interpreted until it has repeated."""


def _empty(spec: Spec) -> DeviceArray:
    return DeviceArray(gpu(), spec.shape, spec.dtype)


class CudaRoutine(Routine):
    takes_gpu_arrays = True
    _patches_rows = False  # That would change a cell in place, from the host.

    def __init__(self, body: Body, specs: Sequence[Spec], tf32: Callable[[], bool]) -> None:
        def with_precision(*arguments: Value) -> Sequence[Value]:
            self._tf32 = tf32()  # Read while tracing, so that a change is noticed.
            return body(*arguments)

        super().__init__(with_precision, specs)
        self._boundary = len(specs), len(self._outputs)
        self._passed = iter

    def plan(self) -> Plan:
        return Plan(self.program, gpu().target, *self._boundary)

    def compile(self) -> None:
        self.executable = self._executables.get(
            (self.program, self._boundary, self._tf32),
            lambda: Executable(self.plan(), gpu(), self._tf32),
        )

    def _arranged(self) -> Turn:
        for cell in self._cells:
            if type(cell.buffers[0]) is not DeviceArray:
                cell.move_to([gpu().holding(cell.stored()), _empty(cell.layout.value)])
        fronts = [cell.buffers[0] for cell in self._reads]
        return self.executable.bind(fronts + [cell.buffers[1] for cell in self._writes]), (), ()

    def _run_on(
        self, arguments: Sequence[Value], reads: list[Value], results: list[Value]
    ) -> list[Any] | None:
        written = list(map(_empty, self._writes.values()))
        run = self.executable.bind([*map(gpu().holding, reads), *written])
        return None if run((*arguments, *results)) else written

    def describe(self, arguments: Sequence[Value] | None) -> tuple[str, Iterator[str]]:
        plan, rehearsal = self.plan(), None
        if arguments is not None:
            cells = [gpu().holding(cell.read()) for cell in self._reads]
            cells += map(_empty, self._writes.values())
            rehearsal = Executable(plan, gpu(), self._tf32), cells, arguments
        return f"native ({plan.target.name}, by CUDA)", describe(plan, rehearsal)


class CudaTiers(Tiers):
    is_on_gpu = True

    def __init__(self, machine: Callable[[], Machine], tf32: Callable[[], bool]) -> None:
        super().__init__(machine)
        self.new_routine = partial(CudaRoutine, tf32=tf32)
        self._warned: set[str] = set()

    def compiles_at_once(self) -> bool:
        return self.compilations < COMPILED_AT_ONCE or super().compiles_at_once()

    def lasting(self, value: Value) -> Value:
        return gpu().holding(value) if type(value) is np.ndarray and value.size > 1 else value

    def note_interpreted(self, reason: str | None) -> None:
        reason = reason or (
            f"it is new, and this context has compiled {COMPILED_AT_ONCE} others. It moves to the "
            "GPU once it has repeated. Pad batches to a few shapes, or set `machine='native'`"
        )
        if self.machine() != "numpy" and reason not in self._warned and len(self._warned) < 8:
            self._warned.add(reason)
            warn(f"A graph runs on the CPU, and not on the GPU: {reason}.")
