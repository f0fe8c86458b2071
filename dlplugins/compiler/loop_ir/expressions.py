"""Buffers, and the expressions that read them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from dlplugins.graph.arrays import Array
from dlplugins.graph.sizes import Size
from dlplugins.graph.spec import INT64, DType, Shape
from dlplugins.graph.storage import bfloat16_bits

BFLOAT16: DType = np.dtype("V2")
"""The upper half of a float32. Nothing is computed in it."""


class MemorySpace(Enum):
    """Where a buffer's memory comes from."""

    ARGUMENT = auto()
    CONSTANT = auto()
    ARENA = auto()
    SCRATCH = auto()  # Private to the thread that runs a task.
    SLICE = auto()  # A part of another buffer, which moves with a loop's counter.
    STATUS = auto()
    COUNTER = auto()  # Nowhere: each element is its own position.


@dataclass(eq=False)
class Buffer:
    """A flat run of `size` elements. Only a constant has `data`."""

    size: int
    dtype: DType
    space: MemorySpace = MemorySpace.ARENA
    data: Array | None = None
    fits_bfloat16: bool = False
    """Whether a copy of it in that type loses nothing."""
    base: "Buffer | None" = None
    """The buffer whose bytes it views from `start` on. A view is only read."""
    start: int = 0

    @property
    def owner(self) -> "Buffer":
        return self.base.owner if self.base else self

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


# Set when a check fails.
STATUS = Buffer(1, INT64, MemorySpace.STATUS)
COUNTER = Buffer(0, INT64, MemorySpace.COUNTER)
# An access to it counts down the positions that are left before a ragged end.
LIMIT = Buffer(0, np.dtype(np.uint8), MemorySpace.COUNTER)


class Access(NamedTuple):
    """The element at `offset + strides · position`, plus each of `indices` times its stride."""

    buffer: Buffer
    offset: int
    strides: tuple[int, ...]
    indices: tuple[tuple["Access", int], ...] = ()

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def is_counter(self) -> bool:
        return self.buffer.space is MemorySpace.COUNTER

    def varies(self, axis: int) -> bool:
        return self.strides[axis] != 0 or any(index.varies(axis) for index, _ in self.indices)

    def is_contiguous(self, axis: int) -> bool:
        return self.strides[axis] == 1 and not any(index.varies(axis) for index, _ in self.indices)

    def restrided(self, strides: Iterable[int], shift: int = 0) -> "Access":
        return Access(self.buffer, self.offset + shift, tuple(strides), self.indices)

    def permuted(self, order: Sequence[int | None]) -> "Access":
        """Takes axes in `order`. None is a new axis, along which the element stays the same."""
        strides = [0 if axis is None else self.strides[axis] for axis in order]
        return Access(self.buffer, self.offset, tuple(strides), self.indices)


class Literal(NamedTuple):
    """A number, held as bytes so that -0.0 and NaN compare exactly."""

    bits: bytes
    dtype: DType

    @property
    def number(self) -> float:
        number: float = np.frombuffer(self.bits, self.dtype)[0]
        return number


class Apply(NamedTuple):
    """An elementwise primitive, by its name."""

    function: str
    operands: tuple["Expr", ...]
    dtype: DType


class SizeValue(NamedTuple):
    """A size that varies, as a number."""

    size: int
    dtype: DType = INT64


class Accumulator(NamedTuple):
    """The result of the stage's reduction, as its stores read it."""

    dtype: DType


Expr = Access | Literal | SizeValue | Apply | Accumulator


def is_native(dtype: DType) -> bool:
    """Whether native code can compute in a dtype, and not just move it."""
    return dtype.kind != "f" or dtype.itemsize in (4, 8)


def literal(number: float, dtype: DType) -> Expr:
    if isinstance(number, Size):
        return converted(SizeValue(number), dtype)
    if dtype == BFLOAT16:
        return Literal(bfloat16_bits(np.asarray(number)).tobytes(), dtype)
    return Literal(np.asarray(number).astype(dtype).tobytes(), dtype)


def converted(expr: Expr, dtype: DType) -> Expr:
    if expr.dtype != dtype and isinstance(expr, Literal):
        return literal(expr.number, dtype)
    return expr if expr.dtype == dtype else Apply("astype", (expr,), dtype)


def subexpressions(expr: Expr) -> Iterator[Expr]:
    pending = [expr]
    while pending:
        expr = pending.pop()
        yield expr
        if isinstance(expr, Apply):
            pending.extend(expr.operands[::-1])
        elif isinstance(expr, Access) and expr.indices:
            pending.extend(index for index, _ in expr.indices)


def accesses(expr: Expr) -> list[Access]:
    """In the order of `subexpressions`. Passes spend much of their time here."""
    found: list[Access] = []
    pending = [expr]
    while pending:
        part = pending.pop()
        if type(part) is Apply:
            pending += part.operands[::-1]
        elif type(part) is Access:
            found.append(part)
            if part.indices:
                pending += [index for index, _ in part.indices]
    return found


def functions(exprs: Iterable[Expr]) -> list[str]:
    """The name of the function in each `Apply`."""
    return [part.function for e in exprs for part in subexpressions(e) if isinstance(part, Apply)]


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides that pack `shape` with its axes in `order`, outermost first."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride if shape[axis] != 1 else 0
        stride *= shape[axis]
    return tuple(strides)
