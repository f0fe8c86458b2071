"""The one way from native code back into Python."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dlplugins.graph.arrays import Array
from dlplugins.graph.spec import Spec, Value
from dlplugins.machines.kernel import Callback

Run = Callable[[tuple[Array, ...]], int]

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.POINTER(ctypes.c_void_p))


def _view(address: int, spec: Spec) -> Array:
    memory = (ctypes.c_char * (spec.size * spec.dtype.itemsize)).from_address(address)
    return np.ndarray(spec.shape, spec.dtype, memoryview(memory))


class Trampoline:
    """ctypes swallows exceptions, Ctrl-C too, so they are kept here and raised after the run."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks
        self._errors: list[BaseException] = []
        self._native = _SIGNATURE(self._call)
        self.address: int = ctypes.cast(self._native, ctypes.c_void_p).value or 0

    def _call(self, index: int, pointers: Any) -> int:
        try:
            callback = self._callbacks[index]
            operands: list[Value] = []
            for at, (_, spec) in enumerate(callback.inputs):
                view = _view(pointers[at], spec)
                operands.append(view.item() if spec.weak else view)
            with np.errstate(all="ignore"):
                results = callback.function(*operands)
                for at, ((_, spec), result) in enumerate(
                    zip(callback.outputs, results, strict=True)
                ):
                    _view(pointers[len(operands) + at], spec)[...] = result
        except BaseException as error:
            self._errors.append(error)
            return 0
        return 1

    def around(self, with_new_arena: Callable[[], Run]) -> Run:
        """Python may run anything, this code included, so each run in progress has its own arena."""
        idle: list[Run] = []

        def run(arrays: tuple[Array, ...]) -> int:
            native = idle.pop() if idle else with_new_arena()
            status = native(arrays)
            idle.append(native)
            if self._errors:
                raise self._errors.pop()
            return status

        return run
