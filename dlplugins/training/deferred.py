"""Tensors that are read only when needed, so that a checkpoint passes through memory one at a time."""

import math
import operator
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from io import RawIOBase
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dlplugins.core.errors import CheckpointError
from dlplugins.graph.arrays import Array, aligned_empty
from dlplugins.graph.spec import DType, Shape

HELD_BYTES = 1 << 24
"""How much may wait in memory. A small model fits, and so needs no temporary file."""
_PIECE = 1 << 16
_STRIP = 64


class LazyTensor:
    """An array of a known shape and dtype, which `read()` gives each time that NumPy converts it.

    `is_fresh` says that nothing else holds what `read` gives, which spares a copy.
    """

    read_rows: Callable[[slice], Array] | None = None
    """For one of floats in a file: gives a strip of it."""

    def __init__(
        self,
        shape: Iterable[int],
        dtype: DTypeLike,
        read: Callable[[], Any],
        *,
        is_fresh: bool = False,
    ) -> None:
        self.shape: Shape = tuple(map(operator.index, shape))
        self.dtype: DType = np.dtype(dtype)
        self._read, self._is_fresh = read, is_fresh

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        array = np.asarray(self._read())
        if array.shape != self.shape or not np.can_cast(array.dtype, self.dtype, "equiv"):
            raise CheckpointError(f"The `read` of {self!r} gave {array.dtype}{list(array.shape)}.")
        return np.array(array, dtype, copy=None if self._is_fresh else copy)

    def __repr__(self) -> str:
        return f"LazyTensor({self.dtype}{list(self.shape)})"

    def __reduce__(self) -> tuple[object, ...]:
        return np.asarray, (np.asarray(self),)


Tensor = Array | LazyTensor


def transposed(tensor: Tensor) -> LazyTensor:
    """A copy in C order, made in strips that stay in the cache."""

    def read() -> Array:
        array = np.asarray(tensor)
        if array.ndim != 2:
            return array.T.copy()
        turned = np.empty(array.shape[::-1], array.dtype)
        for at in range(0, len(array), _STRIP):
            turned[:, at : at + _STRIP] = array[at : at + _STRIP].T
        return turned

    return LazyTensor(tensor.shape[::-1], tensor.dtype, read, is_fresh=True)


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
                return LazyTensor(array.shape, array.dtype, read, is_fresh=True)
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
