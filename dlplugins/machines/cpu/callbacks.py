"""The one way from native code back into Python."""

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from dlplugins.graph.arrays import Array
from dlplugins.graph.spec import Spec
from dlplugins.machines.kernel import Callback

Run = Callable[[tuple[Array, ...]], int]

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.POINTER(ctypes.c_void_p))


@lru_cache(maxsize=256)
def _view(address: int, spec: Spec) -> Array:
    """It owns nothing, and is used only while native code is passing that address."""
    memory = (ctypes.c_char * (spec.size * spec.dtype.itemsize)).from_address(address)
    return np.ndarray(spec.shape, spec.dtype, memoryview(memory))


class Trampoline:
    """ctypes swallows exceptions, Ctrl-C too, so they are kept here and raised after the run."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = [
            (each, [spec for _, spec in each.inputs + each.outputs]) for each in callbacks
        ]
        self._errors: list[BaseException] = []
        self._native = _SIGNATURE(self._call)
        self.address: int = ctypes.cast(self._native, ctypes.c_void_p).value or 0

    def _call(self, index: int, pointers: Any) -> int:
        try:
            callback, specs = self._callbacks[index]
            views, count = list(map(_view, pointers[: len(specs)], specs)), len(callback.inputs)
            operands = [
                x.item() if spec.weak else x for x, spec in zip(views[:count], specs, strict=False)
            ]
            for view, result in zip(views[count:], callback.function(*operands), strict=True):
                view[...] = result
        except BaseException as error:
            self._errors.append(error)
            return 0
        return 1

    def around(self, with_new_arena: Callable[[], Run]) -> Run:
        """Python may run anything, this code included, so each run in progress has its own arena."""
        idle: list[Run] = []

        def run(arrays: tuple[Array, ...]) -> int:
            native = idle.pop() if idle else with_new_arena()
            with np.errstate(all="ignore"):
                status = native(arrays)
            idle.append(native)
            if self._errors:
                raise self._errors.pop()
            return status

        return run
