"""The one way from native code back into Python."""

import ctypes
from collections.abc import Callable, Generator, Sequence
from ctypes import c_void_p
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from dlplugins.backends.cpu.artifact import CALLBACK_AT
from dlplugins.graph.arrays import Array
from dlplugins.graph.generic import spec_at
from dlplugins.graph.sizes import evaluator, sizes_in
from dlplugins.graph.spec import INT64, Spec

if TYPE_CHECKING:
    from dlplugins.compiler.loop_ir import Callback

Run = Callable[[tuple[Array, ...]], int]
Entry = Callable[[c_void_p, c_void_p, tuple[Array, ...]], int]

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(c_void_p))


@lru_cache(maxsize=256)
def _view(address: int, spec: Spec) -> Array:
    """It owns nothing, and is used only while native code is passing that address."""
    memory = (ctypes.c_char * (spec.size * spec.dtype.itemsize)).from_address(address)
    return np.ndarray(spec.shape, spec.dtype, memoryview(memory))


def _serve(
    callbacks: Sequence["Callback"], errors: list[BaseException]
) -> Generator[int, Any, None]:
    """Is sent a callback's number and then its pointers, and yields 1 if the call succeeded.

    ctypes swallows exceptions. Ctrl-C is raised as soon as Python runs again, which in a function
    is before any `try`; a generator resumes inside one.
    """
    specs = [[spec for _, spec in each.inputs + each.outputs] for each in callbacks]
    envs = [next((size.env for size in sizes_in(tuple(own))), None) for own in specs]
    try:
        while True:
            table = yield 1
            number = table[0] or 0
            callback, own = callbacks[number], specs[number]
            if env := envs[number]:
                values = _view(table[1 + len(own)], Spec((len(env.variables),), INT64)).tolist()
                own = [spec_at(spec, evaluator(values)) for spec in own]
            views, count = list(map(_view, table[1 : 1 + len(own)], own)), len(callback.inputs)
            given = zip(views[:count], own, strict=False)
            operands = [x.item() if spec.weak else x for x, spec in given]
            for view, result in zip(views[count:], callback.function(*operands), strict=True):
                view[...] = result
    except GeneratorExit:
        return
    except BaseException as error:
        errors += [error]
    yield 0


def calling_back(callbacks: Sequence["Callback"], entry: Entry) -> Callable[..., int]:
    """Python may run anything, this code included, so each call in progress has its own server."""
    idle: list[tuple[bytes, list[BaseException], object]] = []

    def start() -> tuple[bytes, list[BaseException], object]:
        errors: list[BaseException] = []
        server = _serve(callbacks, errors)
        next(server)
        pointer = _SIGNATURE(server.send)
        return bytes(ctypes.cast(pointer, c_void_p)), errors, pointer

    def run(arena: Array, start_at: c_void_p, way: c_void_p, arrays: tuple[Array, ...]) -> int:
        address, errors, _ = server = idle.pop() if idle else start()
        arena.data[CALLBACK_AT : CALLBACK_AT + len(address)] = address
        with np.errstate(all="ignore"):
            status = entry(start_at, way, arrays)
        if errors:
            raise errors.pop()
        idle.append(server)
        return status

    return run
