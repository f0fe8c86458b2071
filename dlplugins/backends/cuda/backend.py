"""The CUDA backend, as the runtime sees it. Cells live on the GPU between runs."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dlplugins.backends.cuda.executable import Executable
from dlplugins.backends.cuda.gpu import DeviceArray, gpu
from dlplugins.backends.cuda.listing import describe
from dlplugins.backends.cuda.plan import Plan
from dlplugins.backends.interface import Arrays, Backend, Binding, Cached, Traced, Values
from dlplugins.core.origins import warn
from dlplugins.graph.cell import Cell, current
from dlplugins.graph.locking import named_domain
from dlplugins.graph.spec import Spec, Value


def _empty(spec: Spec) -> DeviceArray:
    return DeviceArray(gpu(), spec.shape, spec.dtype)


def _plan(traced: Traced) -> Plan:
    return Plan(traced.program, gpu().target, traced.arguments, len(traced.results))


class CudaBackend(Backend[Executable]):
    takes_gpu_arrays, shares_cells = True, False
    eager_programs = 32  # The interpreter is so much further behind.
    domain = named_domain("GPU")

    def __init__(self, tf32: Callable[[], bool]) -> None:
        self._tf32, self.passed = tf32, tuple
        self._warned: set[str] = set()

    def options(self) -> bool:
        return self._tf32()

    def resident(self, value: Value) -> Value | DeviceArray:
        return gpu().holding(value) if type(value) is np.ndarray and value.size > 1 else value

    def pending(self, cell: Cell) -> Value | DeviceArray:
        """An array that is on the GPU stays there."""
        transaction = current.get()
        holder = transaction.holder(cell) if transaction else cell.buffers[0]
        return holder if type(holder) is DeviceArray and holder.spec.shape else cell.read()

    def note_interpreted(self, reason: str) -> None:
        self._warn_once(f"A graph runs on the CPU, and not on the GPU: {reason}.")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def compile(self, traced: Traced, cached: Cached[Executable]) -> Executable:
        key = traced.program, traced.arguments, len(traced.results), traced.options
        executable = cached(key, lambda: Executable(_plan(traced), gpu(), bool(traced.options)))
        for operation in executable.plan.left_to_numpy:
            self._warn_once(
                f"A graph runs on the CPU in part: NumPy computes its `{operation}`, as it does "
                "sorting, `np.linalg` and float16, and the data is copied there and back."
            )
        return executable

    def bind(self, code: Executable, traced: Traced) -> Binding:
        for cell in (*traced.reads, *traced.writes):
            if type(cell.buffers[0]) is not DeviceArray:
                cell.move_to([gpu().holding(cell.stored()), _empty(cell.layout.value)])
        fronts = [cell.buffers[0] for cell in traced.reads]
        spares = [cell.buffers[1] for cell in traced.writes]
        return Binding(code.bind(fronts + spares), (), (), spares)

    def run_on_copies(
        self, code: Executable, traced: Traced, arguments: Values, reads: Values, results: Arrays
    ) -> list[DeviceArray] | None:
        written = list(map(_empty, traced.writes.values()))
        held = [x if type(x) is DeviceArray else gpu().holding(x) for x in reads]
        return None if code.bind(held + written)((*arguments, *results)) else written

    def describe(
        self, traced: Traced, sizes: Sequence[int], arguments: Values | None
    ) -> tuple[str, Iterator[str]]:
        plan, rehearsal = _plan(traced), None
        if arguments is not None:
            cells = [gpu().holding(cell.read()) for cell in traced.reads]
            cells += map(_empty, traced.writes.values())
            rehearsal = Executable(plan, gpu(), bool(traced.options)), cells, arguments
        return f"native ({plan.target.name}, by CUDA)", describe(plan, rehearsal)
