"""Reductions, running totals and sorting, made from the primitive reductions and `scan`."""

import math
from collections.abc import Callable
from functools import partial, reduce, wraps
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dlplugins.core.errors import ArgumentError, ShapeError, UnsupportedError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.op import as_value, filled
from dlplugins.graph.op_types import Composite, Hosted, LazyDeltas, promoted
from dlplugins.graph.sizes import varies
from dlplugins.graph.spec import BOOL, FLOAT64, INT64, DType, Result, Spec, Value, spec_of
from dlplugins.ops import reductions
from dlplugins.ops.elementwise import as_dtype, cast, chain, floating
from dlplugins.ops.indexing import grid, scatter, take_along_axis
from dlplugins.ops.reductions import Axes, axes_of, count, mean, reduced_shape, total
from dlplugins.ops.scanning import scan
from dlplugins.ops.shapes import (
    arange,
    moveaxis,
    normal_axes,
    normal_axis,
    positions,
    shape_of,
    sliced,
)

_LONGEST_RANKED = 16

_BLOCK, _ENOUGH_LANES = 32, 16384


def _summable(a: Value, dtype: DTypeLike | None) -> Value:
    """In the dtype that NumPy gives sums and products."""
    if dtype is None:
        dtype = a.dtype if a.dtype.kind in "fc" else total.accumulator(a.dtype)
    return cast(a, dtype)


@Composite
def prod(x: Value, axes: Axes, keepdims: bool) -> Value:
    """Multiplies halves together, so that every derivative is exact where there are zeros."""
    shape, length = reduced_shape(x.shape, axes, keepdims), count(x.shape, axes)
    if not length:
        return filled(Spec(shape, x.dtype), 1)
    x = moveaxis(x, axes, range(len(axes))).reshape(length, *shape)
    if varies(length):
        ones = filled(Spec(shape, x.dtype), 1)
        product: Value = scan(lambda so_far, item: (so_far * item, None), ones, x)[0]
        return product
    odd_ones = []
    while length > 1:
        odd_ones += [sliced(x, 0, slice(length - 1, length))] * (length % 2)
        length //= 2
        x = sliced(x, 0, slice(length)) * sliced(x, 0, slice(length, 2 * length))
    return reduce(np.multiply, odd_ones, x).reshape(shape)


prod.interpreted(lambda x, axes, keepdims: np.prod(x, axes, x.dtype, keepdims=keepdims))


@implements(np.prod)
def _prod(
    a: Value, axis: object = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Value:
    return prod(_summable(a, dtype), axes=axes_of(a, axis), keepdims=bool(keepdims))


def _running(x: Value, axis: int, combine: np.ufunc, dtype: DType, reverse: bool = False) -> Value:
    def step(so_far: Value, item: Value) -> tuple[Value, Value]:
        so_far = combine(so_far, cast(item, dtype))
        return so_far, cast(so_far, x.dtype)

    items = moveaxis(x, axis, 0)
    start = filled(Spec(items.shape[1:], dtype), combine.identity)
    return moveaxis(scan(step, start, items, reverse=reverse)[1], 0, axis)


def _wide(x: Value) -> DType:
    return FLOAT64 if x.dtype.kind == "f" else x.dtype


@Composite
def cumsum(x: Value, axis: int, reverse: bool) -> Value:
    return _running(x, axis, np.add, _wide(x), reverse)


@cumsum.interpreted
def _(x: Value, axis: int, reverse: bool) -> Value:
    flipped = (axis,) * reverse
    return np.flip(np.cumsum(np.flip(x, flipped), axis, _wide(x)), flipped).astype(x.dtype)


cumsum.linear = 1
cumsum.derivative(lambda d, out, x, axis, reverse: [cumsum(d, axis=axis, reverse=not reverse)])


@partial(Composite, listed=False)
def cumsum_in_blocks(x: Value, axis: int, reverse: bool) -> Value:
    """Sums within short blocks, and then adds what came before each: few steps, for many threads."""
    length = x.shape[axis]
    if length <= 2 * _BLOCK or x.size >= length * _ENOUGH_LANES:
        return _running(x, axis, np.add, _wide(x), reverse)
    items = moveaxis(cast(x, _wide(x)), axis, 0)[:: -1 if reverse else 1]
    whole = [(0, 0)] * (x.ndim - 1)
    blocks = np.pad(items, [(0, -length % _BLOCK), *whole]).reshape(-1, _BLOCK, *items.shape[1:])
    within = _running(blocks, 1, np.add, items.dtype)
    before = np.pad(cumsum_in_blocks(within[:-1, -1], axis=0, reverse=False), [(1, 0), *whole])
    totals = (within + before[:, None]).reshape(-1, *items.shape[1:])[:length]
    return moveaxis(cast(totals, x.dtype)[:: -1 if reverse else 1], 0, axis)


cumprod = Composite(lambda x, axis: _running(x, axis, np.multiply, x.dtype), "cumprod")
cumprod.interpreted(lambda x, axis: np.cumprod(x, axis, x.dtype))


def _along_one(a: Value, axis: int | None) -> tuple[Value, int]:
    return (a.ravel(), 0) if axis is None or not a.ndim else (a, normal_axis(axis, a.ndim))


@implements(np.cumsum)
def _cumsum(a: Value, axis: int | None = None, dtype: DTypeLike | None = None) -> Value:
    a, axis = _along_one(a, axis)
    return cumsum(_summable(a, dtype), axis=axis, reverse=False)


@implements(np.cumprod)
def _cumprod(a: Value, axis: int | None = None, dtype: DTypeLike | None = None) -> Value:
    a, axis = _along_one(a, axis)
    return cumprod(_summable(a, dtype), axis=axis)


@implements(np.diff)
def _diff(
    a: Value, n: int = 1, axis: int = -1, prepend: object = None, append: object = None
) -> Value:
    a = as_value(a)
    axis = normal_axis(axis, a.ndim)
    if n < 0:
        raise ArgumentError(f"diff needs an order of at least 0, not {n}.")
    if n and (prepend is not None or append is not None):
        edge = reduced_shape(a.shape, (axis,), keepdims=True)
        parts = [as_value(part) for part in (prepend, a, append) if part is not None]
        a = np.concatenate([p if shape_of(p) else np.broadcast_to(p, edge) for p in parts], axis)
    for _ in range(n):
        later, earlier = sliced(a, axis, slice(1, None)), sliced(a, axis, slice(-1))
        a = later != earlier if a.dtype == BOOL else later - earlier
    return a


@Composite
def root(x: Value) -> Value:
    """The square root of a sum of squares, whose kink at 0 takes the zero subgradient."""
    return np.sqrt(x)


@root.derivative
def _(delta: Value, out: Value, x: Value) -> LazyDeltas:
    return [chain(delta, np.where(out == 0, 0, 0.5 / np.where(out == 0, 1, out)))]


def _freedom(x: Value, axes: Axes, ddof: float) -> float:
    terms = count(x.shape, axes)
    return terms - ddof if terms > math.floor(ddof) else 0.0


@Composite
def var(x: Value, axes: Axes, ddof: float, keepdims: bool) -> Value:
    # The mean's own derivative cancels, so the rule below leaves it out.
    centred = x - mean(x, axes=axes, keepdims=True)
    squares = total(cast(centred * centred, FLOAT64), axes=axes, keepdims=keepdims)
    return cast(squares / _freedom(x, axes, ddof), x.dtype)


@var.derivative
def _(delta: Value, out: Value, x: Value, axes: Axes, ddof: float, keepdims: bool) -> LazyDeltas:
    freedom = _freedom(x, axes, ddof)
    scale = delta.reshape(reduced_shape(x.shape, axes, True)) * 2 / freedom
    return [chain(scale, x - mean(x, axes=axes, keepdims=True))]


def freedom_lost(ddof: float, correction: float | None) -> float:
    if ddof and correction is not None:
        raise ArgumentError("Give `ddof` or `correction`, but not both.")
    return ddof if correction is None else correction


@implements(np.var)
def _var(
    a: Value,
    axis: object = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
) -> Value:
    if dtype is not None and np.dtype(dtype).kind != "f":
        raise UnsupportedError(f"A variance of layers needs a floating `dtype`, not {dtype}.")
    a = floating(as_dtype(a, dtype))
    ddof = float(freedom_lost(ddof, correction))
    return var(a, axes=axes_of(a, axis), ddof=ddof, keepdims=bool(keepdims))


implements(np.std)(wraps(_var)(lambda *arguments, **keywords: root(_var(*arguments, **keywords))))


@implements(np.average)
def _average(
    a: Value,
    axis: Any = None,
    weights: object = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Result:
    a = as_value(a)
    a = cast(a, spec_of(a).dtype)
    if weights is None:
        average = np.mean(a, axis, keepdims=keepdims)
        scale = np.full_like(average, count(a.shape, axes_of(a, axis)))
        return (average, scale) if returned else average
    weights = as_value(weights)
    if (shape := shape_of(weights)) != a.shape:
        axes = () if axis is None else normal_axes(axis, a.ndim)
        if not axes or shape != tuple(a.shape[each] for each in axes):
            raise ShapeError(f"average cannot weight {a.shape} by {shape} on axis {axis}.")
        weights = moveaxis(weights[(..., *[None] * (a.ndim - len(axes)))], range(len(axes)), axes)
    dtype = promoted(spec_of(a if a.dtype.kind == "c" else floating(a)), spec_of(weights))
    weights = cast(weights, dtype)
    scale = total.over(weights, axis, keepdims=keepdims)
    average = total.over(cast(a, dtype) * weights, axis, keepdims=keepdims) / scale
    return (average, np.broadcast_to(scale, average.shape)) if returned else average


implements(np.ptp)(
    lambda a, axis=None, *, keepdims=False: (
        a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)
    )
)
implements(np.count_nonzero)(
    lambda a, axis=None, *, keepdims=False: cast(a, BOOL).sum(axis, keepdims=keepdims)
)


def _first_extreme(name: str, extreme: reductions.Reduction) -> Callable[..., Value]:
    def body(x: Value, axis: int, keepdims: bool) -> Value:
        best = (x == extreme(x, axes=(axis,), keepdims=True)) | (x != x)
        place = positions(x, shape=tuple(n if at == axis else 1 for at, n in enumerate(x.shape)))
        # Narrow integers fill twice as many lanes.
        place = cast(place, np.int32 if x.shape[axis] < 2**31 else INT64)
        first = reductions.least(
            np.where(best, place, x.shape[axis]), axes=(axis,), keepdims=keepdims
        )
        return cast(first, INT64)

    op = Composite(body, name)
    op.interpreted(lambda x, axis, keepdims: getattr(np, name)(x, axis, keepdims=keepdims))

    def find(a: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
        flat, one = _along_one(a, axis)
        found = op(flat, axis=one, keepdims=bool(keepdims))
        return found.reshape((1,) * a.ndim) if keepdims and flat is not a else found

    return find


implements(np.argmax)(_first_extreme("argmax", reductions.greatest))
implements(np.argmin)(_first_extreme("argmin", reductions.least))


def _unsorted(delta: Value, out: Value, x: Value, axis: int) -> Value:
    key = grid(x.shape)
    key[axis] = argsort(x, axis=axis, kind=None)
    return scatter(delta, *key, shape=x.shape)


argsort = Hosted("argsort", np.argsort, lambda x, axis, kind: Spec(x.shape, INT64))
sort = Hosted("sort", np.sort, lambda x, axis: Spec(x.shape, x.dtype), [_unsorted])


@Composite
def _short_sort(x: Value) -> Value:
    """Places each element by how many come before it. On short rows that beats calling NumPy."""
    mine, other, places = x[..., None], x[..., None, :], cast(arange(x.shape[-1]), np.int32)
    is_less = (other < mine) | ((mine != mine) & (other == other))
    is_level = (other == mine) | ((mine != mine) & (other != other))
    ranks = cast(is_less | (is_level & (places < places[:, None])), np.float32).sum(-1)
    chosen = np.where(ranks[..., None] == cast(places, np.float32), mine, x.dtype.type(0))
    return cast(chosen.sum(-2), x.dtype)


_short_sort.interpreted(np.sort)


@implements(np.argsort)
def _argsort(
    a: Value, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Value:
    a, axis = _along_one(a, axis)
    return argsort(a, axis=axis, kind="stable" if stable else kind)


@implements(np.sort)
def _sort(
    a: Value, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Value:
    a, axis = _along_one(a, axis)
    if stable or kind:
        return take_along_axis(a, _argsort(a, axis, kind, stable=stable), axis)
    if 1 < a.shape[axis] <= _LONGEST_RANKED:
        return moveaxis(_short_sort(moveaxis(a, axis, -1)), -1, axis)
    return sort(a, axis=axis)
