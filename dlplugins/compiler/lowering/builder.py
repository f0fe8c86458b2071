"""Collects the statements of a lowering, and decides when a lazy value goes to memory."""

import math
from collections.abc import Sequence

import numpy as np

from dlplugins.compiler.lazy import Lazy
from dlplugins.compiler.loop_ir import (
    COUNTER,
    STATUS,
    Access,
    Accumulator,
    Apply,
    Buffer,
    Expr,
    Loop,
    MemorySpace,
    Stage,
    Statement,
    Store,
    Write,
    converted,
    dense_strides,
    literal,
)
from dlplugins.graph.spec import BOOL, DType, Shape, Spec


def new_buffer(
    spec: Spec, space: MemorySpace = MemorySpace.ARENA, order: Sequence[int] | None = None
) -> Lazy:
    """A new buffer, as a value."""
    buffer = Buffer(spec.size, spec.dtype, space)
    return Lazy(spec.shape, Access(buffer, 0, dense_strides(spec.shape, order)))


def access_of(value: Lazy) -> Access:
    assert isinstance(value.expr, Access)
    return value.expr


def zeros(spec: Spec) -> Lazy:
    return Lazy(spec.shape, literal(0, spec.dtype))


def counted(shape: Shape) -> Lazy:
    return Lazy(shape, Access(COUNTER, 0, dense_strides(shape)))


def applied(function: str, *operands: Expr, dtype: DType = BOOL) -> Apply:
    return Apply(function, operands, dtype)


def within(number: Expr, low: int, high: int) -> Apply:
    above = applied("greater_equal", number, literal(low, number.dtype))
    below = applied("less_equal", number, literal(high, number.dtype))
    return applied("bitwise_and", above, below)


class Builder:
    def __init__(self) -> None:
        self.statements: list[Statement] = []

    def emit(self, stage: Stage) -> None:
        if stage.outputs:
            self.statements.append(stage)

    def as_block(self) -> list[Statement]:
        """The statements so far as one block, which nothing outside fuses with."""
        return [Loop(1, body=self.statements)] if self.statements else []

    def copy(self, value: Lazy, target: Lazy, mode: Write = Write.SET) -> None:
        self.emit(Stage(value.shape, (Store(access_of(target), value.expr, mode),)))

    def in_memory(self, value: Lazy, order: Sequence[int] | None = None) -> Lazy:
        target = new_buffer(Spec(value.shape, value.expr.dtype), order=order)
        self.copy(value, target)
        return target

    def computed(self, value: Lazy) -> Lazy:
        """The value in a form that is cheap to use again."""
        return value if value.is_free else self.in_memory(value, value.natural_order())

    def addressable(self, value: Lazy) -> Lazy:
        """The value as a plain strided access."""
        expr = value.expr
        if isinstance(expr, Access) and not expr.indices and expr.buffer is not COUNTER:
            return value
        return self.in_memory(value, value.natural_order())

    def dense(self, value: Lazy) -> Lazy:
        """The value in C order from the start of a buffer."""
        expr = value.expr
        fits = isinstance(expr, Access) and expr[1:] == (0, dense_strides(value.shape), ())
        return value if fits and access_of(value).buffer is not COUNTER else self.in_memory(value)

    def stretched(self, value: Lazy, shape: Shape) -> Lazy:
        repeats = math.prod(shape) > math.prod(value.shape)
        return (self.computed(value) if repeats else value).broadcast(shape)

    def fail_if(self, shape: Shape, condition: Expr) -> None:
        status = Access(STATUS, 0, (0,) * len(shape))
        self.copy(Lazy(shape, condition), Lazy(shape, status), Write.FLAG)

    def combined(
        self,
        extents: Shape,
        reduced: int,
        combine: str,
        body: Expr,
        dtype: DType,
        order: Sequence[int] | None = None,
    ) -> Lazy:
        spec = Spec(extents[: len(extents) - reduced], dtype)
        if not math.prod(extents):
            return Lazy(spec.shape, literal(getattr(np, combine).identity, dtype))
        out = new_buffer(spec, order=order)
        target = access_of(out.permuted((*range(len(spec.shape)), *[None] * reduced)))
        store = Store(target, converted(Accumulator(body.dtype), dtype))
        self.emit(Stage(extents, (store,), reduced, combine, body))
        return out
