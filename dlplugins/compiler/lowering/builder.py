"""Collects the statements of a lowering, and decides when a lazy value goes to memory."""

import math
from collections.abc import Sequence

import numpy as np

from dlplugins.compiler import loop_ir as ir
from dlplugins.compiler.lazy import Lazy
from dlplugins.compiler.narrow import NO_NARROW_TYPES, NarrowTypes
from dlplugins.graph.sizes import hint
from dlplugins.graph.spec import BOOL, FLOAT32, FLOAT64, DType, Shape, Spec


def new_buffer(
    spec: Spec, space: ir.MemorySpace = ir.MemorySpace.ARENA, order: Sequence[int] | None = None
) -> Lazy:
    """A new buffer, as a value."""
    buffer = ir.Buffer(spec.size, spec.dtype, space)
    return Lazy(spec.shape, ir.Access(buffer, 0, ir.dense_strides(spec.shape, order)))


def access_of(value: Lazy) -> ir.Access:
    assert isinstance(value.expr, ir.Access)
    return value.expr


def zeros(spec: Spec) -> Lazy:
    return Lazy(spec.shape, ir.literal(0, spec.dtype))


def counted(shape: Shape) -> Lazy:
    return Lazy(shape, ir.Access(ir.COUNTER, 0, ir.dense_strides(shape)))


def applied(function: str, *operands: ir.Expr, dtype: DType = BOOL) -> ir.Apply:
    return ir.Apply(function, operands, dtype)


def within(number: ir.Expr, low: int, high: int) -> ir.Apply:
    above = applied("greater_equal", number, ir.literal(low, number.dtype))
    below = applied("less_equal", number, ir.literal(high, number.dtype))
    return applied("bitwise_and", above, below)


class Builder:
    def __init__(self, narrow: NarrowTypes = NO_NARROW_TYPES) -> None:
        self.narrow = narrow
        self.statements: list[ir.Statement] = []

    def emit(self, stage: ir.Stage) -> None:
        if stage.outputs:
            self.statements.append(stage)

    def as_block(self) -> list[ir.Statement]:
        """The statements so far as one block, which nothing outside fuses with."""
        return [ir.Loop(1, body=self.statements)] if self.statements else []

    def copy(self, value: Lazy, target: Lazy, mode: ir.Write = ir.Write.SET) -> None:
        self.emit(ir.Stage(value.shape, (ir.Store(access_of(target), value.expr, mode),)))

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
        if isinstance(expr, ir.Access) and not expr.indices and expr.buffer is not ir.COUNTER:
            return value
        return self.in_memory(value, value.natural_order())

    def dense(self, value: Lazy) -> Lazy:
        """The value in C order from the start of a buffer."""
        expr = value.expr
        fits = isinstance(expr, ir.Access) and expr[1:] == (0, ir.dense_strides(value.shape), ())
        return (
            value if fits and access_of(value).buffer is not ir.COUNTER else self.in_memory(value)
        )

    def stretched(self, value: Lazy, shape: Shape) -> Lazy:
        if math.prod(shape) in (0, math.prod(value.shape)):
            return value.broadcast(shape)
        # A single number is converted outside the loops, but a vector would be at every use.
        narrows = value.expr.dtype == FLOAT32 and hint(math.prod(value.shape)) > 1
        if narrows and any(load.dtype == FLOAT64 for load in ir.accesses(value.expr)):
            return self.in_memory(value, value.natural_order()).broadcast(shape)
        return self.computed(value).broadcast(shape)

    def fail_if(self, shape: Shape, condition: ir.Expr) -> None:
        status = ir.Access(ir.STATUS, 0, (0,) * len(shape))
        self.copy(Lazy(shape, condition), Lazy(shape, status), ir.Write.FLAG)

    def combined(
        self,
        extents: Shape,
        reduced: int,
        combine: str,
        body: ir.Expr,
        dtype: DType,
        order: Sequence[int] | None = None,
    ) -> Lazy:
        spec = Spec(extents[: len(extents) - reduced], dtype)
        if not math.prod(extents):
            return Lazy(spec.shape, ir.literal(getattr(np, combine).identity, dtype))
        out = new_buffer(spec, order=order)
        target = access_of(out.permuted((*range(len(spec.shape)), *[None] * reduced)))
        store = ir.Store(target, ir.converted(ir.Accumulator(body.dtype), dtype))
        self.emit(ir.Stage(extents, (store,), reduced, combine, body))
        return out
