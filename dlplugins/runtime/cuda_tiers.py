"""When a context with a GPU compiles, and what it says of work that it leaves to the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dlplugins.backends.cuda.gpu import gpu
from dlplugins.core.origins import warn
from dlplugins.graph.spec import Value
from dlplugins.runtime.cuda_routine import CudaRoutine
from dlplugins.runtime.executor import Executor, Job, Machine

COMPILED_AT_ONCE = 32
"""After this many programs, a new one is interpreted until it has repeated."""


class CudaTiers(Executor):
    is_on_gpu = True

    def __init__(self, machine: Callable[[], Machine], hp: Any) -> None:
        super().__init__(machine)
        self._hp = hp
        self.new_routine = partial(CudaRoutine, tf32=lambda: hp.tf32, announce=self._note_numpy)
        self._warned: set[str] = set()

    @property
    def largest_compiled(self) -> int:
        """More than on the CPU, since the interpreter is so much further behind."""
        return 4 * super().largest_compiled

    def compiles_at_once(self) -> bool:
        return self.compilations < COMPILED_AT_ONCE or super().compiles_at_once()

    def lasting(self, value: Value) -> Value:
        return gpu().holding(value) if type(value) is np.ndarray and value.size > 1 else value

    def note_uncompiled(self, job: Job) -> None:
        if self.machine() == "numpy":
            self.note_interpreted("a plugin inspects each value")
        elif job.obstacle:
            self.note_interpreted(f"it is over the limit of {self.largest_compiled} operations")
        else:
            self.note_interpreted(
                f"it is new, and this context has compiled {COMPILED_AT_ONCE} others. It moves to the "
                "GPU once it has repeated. Pad batches to a few shapes, or set `machine='native'`"
            )

    def note_interpreted(self, reason: str) -> None:
        if self._hp.machine != "numpy":  # Else the user has asked for it.
            self._warn_once(f"A graph runs on the CPU, and not on the GPU: {reason}.")

    def _note_numpy(self, operation: str) -> None:
        self._warn_once(
            f"A graph runs on the CPU in part: NumPy computes its `{operation}`, as it does "
            "sorting, `np.linalg` and float16, and the data is copied there and back."
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)
