"""Tensors that are read only when needed, so that a checkpoint passes through memory one at a time."""

import math
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from io import RawIOBase
from typing import Any

import numpy as np

from dlplugins.graph.arrays import Array, aligned_empty
from dlplugins.graph.spec import DType, Shape

HELD_BYTES = 1 << 24
"""How much may wait in memory. A small model fits, and so needs no temporary file."""
_PIECE = 1 << 16


@dataclass(frozen=True, eq=False)
class Deferred:
    """NumPy reads it anew each time that it is converted."""

    shape: Shape
    dtype: DType
    read: Callable[[], Any]
    is_view: bool = False
    """Whether `read` gives memory that something else owns."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self.read(), dtype, copy=copy if self.is_view else None)

    def __reduce__(self) -> tuple[object, ...]:
        return np.asarray, (np.asarray(self),)


Tensor = Array | Deferred


def bytes_of(array: Array) -> memoryview:
    """In C order. They are the array's own if it is contiguous."""
    return np.ravel(array).view(np.uint8).data


def pieces_of(array: Array) -> Iterator[Array]:
    """Its elements in C order, a few at a time, so that a copy of each piece stays small."""
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    return (flat[at : at + _PIECE] for at in range(0, array.size, _PIECE))


def read_at(file: RawIOBase, start: int, shape: Shape, dtype: DType) -> Array:
    """Not by a memory map, whose pages would stay resident and whose errors end the process."""
    array = aligned_empty(shape, dtype)
    rest = bytes_of(array)
    file.seek(start)
    while rest:
        if not (count := file.readinto(rest)):
            raise EOFError
        rest = rest[count:]
    return array


class Shelf:
    """Keeps copies: a few in memory, and the rest in a temporary file that goes when they do."""

    def __init__(self) -> None:
        self._room, self._end = HELD_BYTES, 0

    @cached_property
    def _file(self) -> RawIOBase:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def put(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
        else:
            array = np.asarray(tensor)
            with suppress(OSError):  # With no room on disk, it takes memory instead.
                start = self._append(array)
                read = partial(self._read, start, array.shape, array.dtype)
                return Deferred(array.shape, array.dtype, read)
        return np.array(tensor, order="C")

    def _append(self, array: Array) -> int:
        file, start, rest = self._file, self._end, bytes_of(array)
        file.seek(start)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            file.truncate(start)
            raise
        self._end += array.nbytes
        return start

    def _read(self, start: int, shape: Shape, dtype: DType) -> Array:
        return read_at(self._file, start, shape, dtype)


def shelved(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    shelf = Shelf()
    return {name: shelf.put(tensor) for name, tensor in tensors.items()}
