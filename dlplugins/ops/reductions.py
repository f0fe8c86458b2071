"""Reductions. Float32 sums accumulate in float64, on every machine."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from dlplugins.core.errors import ShapeError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.op_types import Composite, LazyDeltas, Primitive, Rule
from dlplugins.graph.spec import BOOL, COMPLEX128, FLOAT64, DType, Shape, Spec, Value, spec_of
from dlplugins.ops.elementwise import cast, where
from dlplugins.ops.shapes import broadcast, normal_axes, reshape, shape_of

Axes = tuple[int, ...]


def reduced_shape(shape: Shape, axes: Axes, keepdims: bool) -> Shape:
    if keepdims:
        return tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))
    return tuple(extent for axis, extent in enumerate(shape) if axis not in axes)


def kept(reduced: Value, shape: Shape, axes: Axes) -> Value:
    """A reduction's result or delta, shaped to broadcast against its operand."""
    return reshape(reduced, shape=reduced_shape(shape, axes, keepdims=True))


class Reduction(Primitive):
    """Combines values along `axes` by a ufunc."""

    def __init__(self, name: str, combine: np.ufunc, rule: Rule) -> None:
        super().__init__(name, self._reduce, self._infer, [rule], linear=int(combine is np.add))
        self.combine = combine

    def accumulator(self, dtype: DType) -> DType:
        """The dtype that values are combined in."""
        if self.combine.identity is None:
            return dtype
        if dtype.kind == "f":
            return FLOAT64
        if dtype.kind == "c":
            return COMPLEX128
        return np.dtype(np.uint64 if dtype.kind == "u" else np.int64)

    def _reduce(self, x: Value, axes: Axes, keepdims: bool) -> Value:
        x = np.asarray(x)
        out: Value = self.combine.reduce(x, axes, self.accumulator(x.dtype), keepdims=keepdims)
        return out.astype(x.dtype, copy=False) if x.dtype.kind in "fc" else out

    def _infer(self, x: Spec, axes: Axes, keepdims: bool) -> Spec:
        if self.combine.identity is None and any(x.shape[axis] == 0 for axis in axes):
            raise ShapeError(f"{self.name} of an empty axis of {x.shape} has no value.")
        dtype = x.dtype if x.dtype.kind == "f" else self.accumulator(x.dtype)
        return Spec(reduced_shape(x.shape, axes, keepdims), dtype)

    def over(self, a: Value, axis: object = None, *, keepdims: bool = False) -> Value:
        """The reduction, with NumPy's arguments."""
        return self(a, axes=axes_of(a, axis), keepdims=bool(keepdims))


def axes_of(a: Value, axis: object) -> Axes:
    ndim = len(shape_of(a))
    return tuple(range(ndim)) if axis is None else tuple(sorted(normal_axes(axis, ndim)))


def _spread(delta: Value, out: Value, x: Value, axes: Axes, keepdims: bool) -> Value:
    return broadcast(kept(delta, x.shape, axes), shape=x.shape)


def _share_among_ties(delta: Value, out: Value, x: Value, axes: Axes, keepdims: bool) -> Value:
    chosen = x == kept(out, x.shape, axes)
    ties = total(cast(chosen, x.dtype), axes=axes, keepdims=True)
    return where(chosen, kept(delta, x.shape, axes) / np.maximum(ties, 1), 0)


total = Reduction("sum", np.add, _spread)
greatest = Reduction("max", np.maximum, _share_among_ties)
least = Reduction("min", np.minimum, _share_among_ties)

implements(np.max, np.amax)(greatest.over)
implements(np.min, np.amin)(least.over)


def count(shape: Shape, axes: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


@Composite
def mean(x: Value, axes: Axes, keepdims: bool) -> Value:
    # The division comes before rounding, so a mean that fits its dtype never overflows.
    dtype = spec_of(x).dtype
    summed = total(cast(x, FLOAT64), axes=axes, keepdims=keepdims)
    return cast(summed / count(shape_of(x), axes), dtype if dtype.kind == "f" else FLOAT64)


mean.linear = 1


@mean.derivative
def _(delta: Value, out: Value, x: Value, axes: Axes, keepdims: bool) -> LazyDeltas:
    return [_spread(delta * (1 / max(count(x.shape, axes), 1)), out, x, axes, keepdims)]


@implements(np.sum)
def _sum(
    a: Value, axis: object = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Value:
    if dtype is None:
        return total.over(a, axis, keepdims=keepdims)
    return cast(total.over(cast(a, dtype), axis, keepdims=keepdims), dtype)


@implements(np.mean)
def average_over(
    a: Value, axis: object = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Value:
    a = a if dtype is None else cast(a, dtype)
    out = mean(a, axes=axes_of(a, axis), keepdims=bool(keepdims))
    return out if dtype is None else cast(out, dtype)


@implements(np.any)
def _any(a: Value, axis: object = None, *, keepdims: bool = False) -> Value:
    return total.over(cast(a, BOOL), axis, keepdims=keepdims) > 0


@implements(np.all)
def _all(a: Value, axis: object = None, *, keepdims: bool = False) -> Value:
    none_false: Value = total.over(~cast(a, BOOL), axis, keepdims=keepdims) == 0
    return none_false
