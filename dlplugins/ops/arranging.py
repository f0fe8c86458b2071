"""NumPy's functions that rearrange values, in terms of views, `concatenate` and indexing."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dlplugins.core.errors import ArgumentError, ShapeError, UnsupportedError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_node, as_value, holds_node
from dlplugins.graph.op_types import Composite, broadcast_shape
from dlplugins.graph.sizes import sizes_in, varies
from dlplugins.graph.spans import span, whole
from dlplugins.graph.spec import Value
from dlplugins.ops import shapes
from dlplugins.ops.bodies import in_context
from dlplugins.ops.elementwise import as_dtype
from dlplugins.ops.reductions import axes_of
from dlplugins.ops.shapes import broadcast, integers, normal_axis, shape_of, sliced


def _at_least(ndim: int, x: object) -> Value:
    x = as_value(x)
    shape = shape_of(x)
    if len(shape) >= ndim:
        return x
    grown = (1,) * (min(ndim, 2) - len(shape)) + shape
    return shapes.reshape(x, shape=grown + (1,) * (ndim - len(grown)))


def _at_least_each(ndim: int, /, *xs: object) -> Value | tuple[Value, ...]:
    return _at_least(ndim, xs[0]) if len(xs) == 1 else tuple(_at_least(ndim, x) for x in xs)


implements(np.atleast_1d)(partial(_at_least_each, 1))
implements(np.atleast_2d)(partial(_at_least_each, 2))
implements(np.atleast_3d)(partial(_at_least_each, 3))
implements(np.matrix_transpose, np.linalg.matrix_transpose)(lambda x, /: x.mT)
implements(np.vstack)(
    lambda tup, *, dtype=None: np.concatenate([_at_least(2, x) for x in tup], 0, dtype=dtype)
)
implements(np.dstack)(lambda tup: np.concatenate([_at_least(3, x) for x in tup], 2))


@implements(np.hstack)
def _hstack(tup: Sequence[object], *, dtype: DTypeLike | None = None) -> Value:
    parts = [_at_least(1, x) for x in tup]
    return np.concatenate(parts, min(parts[0].ndim - 1, 1), dtype=dtype)


@implements(np.column_stack)
def _column_stack(tup: Sequence[object]) -> Value:
    parts = [_at_least(1, x) for x in tup]
    return np.concatenate([x[:, None] if x.ndim == 1 else x for x in parts], 1)


@implements(np.append)
def _append(arr: object, values: object, axis: int | None = None) -> Value:
    return np.concatenate([_at_least(1, arr), _at_least(1, values)], axis)


@implements(np.array_split)
def _array_split(ary: Value, indices_or_sections: ArrayLike, axis: int = 0) -> list[Value]:
    axis, cuts = normal_axis(axis, ary.ndim), integers(indices_or_sections, "A split")
    if np.ndim(indices_or_sections) == 0:
        if cuts[0] < 1:
            raise ArgumentError(f"Cannot split into {cuts[0]} sections.")
        size, longer = divmod(ary.shape[axis], cuts[0])
        cuts = tuple(part * size + min(part, longer) for part in range(1, cuts[0]))
    return [sliced(ary, axis, slice(*ends)) for ends in itertools.pairwise([0, *cuts, None])]


@implements(np.split)
def _split(ary: Value, indices_or_sections: ArrayLike, axis: int = 0) -> list[Value]:
    parts = _array_split(ary, indices_or_sections, axis)
    if np.ndim(indices_or_sections) == 0 and ary.shape[axis] % len(parts):
        raise ShapeError(
            f"split cannot cut a length of {ary.shape[axis]} into {len(parts)} equal parts."
        )
    return parts


implements(np.vsplit)(lambda ary, indices_or_sections: _split(ary, indices_or_sections, 0))
implements(np.hsplit)(
    lambda ary, indices_or_sections: _split(ary, indices_or_sections, int(ary.ndim > 1))
)
implements(np.dsplit)(lambda ary, indices_or_sections: _split(ary, indices_or_sections, 2))


@implements(np.unstack)
def _unstack(x: Value, /, *, axis: int = 0) -> tuple[Value, ...]:
    axis = normal_axis(axis, x.ndim)
    return tuple(sliced(x, axis, slice(at, at + 1)).squeeze(axis) for at in range(x.shape[axis]))


@implements(np.broadcast_arrays)
def _broadcast_arrays(*arrays: object) -> tuple[Value, ...]:
    values = [as_value(each) for each in arrays]
    shape = broadcast_shape("broadcast_arrays", [shape_of(each) for each in values])
    return tuple(broadcast(each, shape=shape) for each in values)


@implements(np.meshgrid)
def _meshgrid(
    *xi: object, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Value, ...]:
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f'meshgrid\'s `indexing` is "xy" or "ij", not {indexing!r}.')
    axes = list(range(len(xi)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    lines = [
        _at_least(1, x).reshape([-1 if each == axis else 1 for each in range(len(xi))])
        for x, axis in zip(xi, axes, strict=True)
    ]
    return tuple(lines) if sparse else _broadcast_arrays(*lines)


def _counts(given: object, what: str) -> tuple[int, ...]:
    counts = integers(given, what)
    if any(count < 0 for count in counts):
        raise ArgumentError(f"{what} cannot be negative: {given}.")
    return counts


@implements(np.tile)
def _tile(A: Value, reps: object) -> Value:
    counts = _counts(reps, "`reps`")
    pairs = list(itertools.zip_longest(counts[::-1], A.shape[::-1], fillvalue=1))[::-1]
    spaced = A.reshape([extent for _, n in pairs for extent in (1, n)])
    return broadcast(spaced, shape=sum(pairs, ())).reshape([times * n for times, n in pairs])


@implements(np.repeat)
def _repeat(a: Value, repeats: object, axis: int | None = None) -> Value:
    a, axis = (a.ravel(), 0) if axis is None else (a, normal_axis(axis, a.ndim))
    counts = _counts(repeats, "`repeats`")
    before, length, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    if len(counts) == 1:
        stretched = broadcast(np.expand_dims(a, axis + 1), shape=(*before, length, *counts, *after))
        return stretched.reshape(*before, length * counts[0], *after)
    if len(counts) != length:
        raise ShapeError(f"repeat got {len(counts)} counts for an axis of length {length}.")
    return np.take(a, np.repeat(np.arange(length), counts), axis)


@implements(np.flip)
def _flip(m: Value, axis: object = None) -> Value:
    axes = axes_of(m, axis)
    region = tuple(span(n - 1, n, -1) if at in axes else whole(n) for at, n in enumerate(m.shape))
    return shapes.select(m, region=region)


implements(np.flipud)(lambda m: _flip(m, 0))
implements(np.fliplr)(lambda m: _flip(m, 1))


@implements(np.roll)
def _roll(a: Value, shift: object, axis: object = None) -> Value:
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(a.shape)
    for by, each in np.broadcast(integers(shift, "`shift`"), integers(axis, "An axis")):
        each = normal_axis(each, a.ndim)
        cut = -int(by) % max(a.shape[each], 1)
        a = np.concatenate([sliced(a, each, slice(cut, None)), sliced(a, each, slice(cut))], each)
    return a


def _pairs(given: object, ndim: int, what: str) -> list[list[Value]]:
    if isinstance(given, list) and any(sizes_in(tuple(given))):
        return list(map(list, given))
    try:
        return list(map(list, np.broadcast_to(as_value(given), (ndim, 2))))
    except ValueError:
        message = f"`{what}` must give a pair for each of {ndim} axes, not {given}."
        raise ShapeError(message) from None


@implements(np.pad)
def _pad(
    array: Value, pad_width: object, mode: str = "constant", *, constant_values: object = None
) -> Value:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise UnsupportedError(f"`pad` on layers does not support the mode {mode!r}.")
    if mode != "constant" and constant_values is not None:
        raise ArgumentError(f"`constant_values` has no meaning for `pad` in the mode {mode!r}.")
    if isinstance(pad_width, dict):
        raise UnsupportedError("`pad` on layers takes `pad_width` as numbers or pairs, not a dict.")
    widths = [_counts(pair, "`pad_width`") for pair in _pairs(pad_width, array.ndim, "pad_width")]
    fills = _pairs(0 if constant_values is None else constant_values, array.ndim, "constant_values")
    if mode == "constant" and not (holds_node(fills) or np.any(fills)):
        pairs = list(zip(widths, array.shape, strict=True))
        region = tuple(span(before, n) for (before, _), n in pairs)
        return shapes.embed(array, shape=tuple(sum(width) + n for width, n in pairs), region=region)
    for axis, width in enumerate(widths):
        if not any(width):
            continue
        if mode == "constant":
            before, after = array.shape[:axis], array.shape[axis + 1 :]
            margins = zip(fills[axis], width, strict=True)
            sides = [np.full_like(array, fill, shape=(*before, n, *after)) for fill, n in margins]
        else:
            length = array.shape[axis]
            sources = np.pad(np.arange(length), width, mode)  # type: ignore[call-overload]
            ends = sources[: width[0]], sources[width[0] + length :]
            sides = [np.take(array, end, axis) for end in ends]
        array = np.concatenate([sides[0], array, sides[1]], axis)
    return array


def _above_diagonal(m: Value) -> Value:
    """For each element, its column less its row."""
    rows, columns = m.shape[-2:] if m.ndim > 1 else m.shape * 2
    return shapes.positions(m, shape=(columns,)) - shapes.positions(m, shape=(rows, 1))


implements(np.tril)(lambda m, k=0: np.where(_above_diagonal(m) <= k, m, m.dtype.type(0)))
implements(np.triu)(lambda m, k=0: np.where(_above_diagonal(m) >= k, m, m.dtype.type(0)))


def _diagonal_span(rows: int, columns: int, offset: int) -> range:
    """The diagonal's positions in the flattened matrix."""
    length = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    start = offset if offset >= 0 else -offset * columns
    return range(start, start + length * (columns + 1), columns + 1)


@implements(np.diagonal)
def _diagonal(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    a = shapes.moveaxis(a, (axis1, axis2), (-2, -1))
    return _last_diagonal(a, offset=offset)


@Composite
def _last_diagonal(a: Value, offset: int) -> Value:
    *batch, rows, columns = a.shape
    if varies(rows, columns):  # A range's step cannot vary.
        at = shapes.arange(max(min(rows + min(offset, 0), columns - max(offset, 0)), 0))
        return a[..., at + max(-offset, 0), at + max(offset, 0)]
    flat = a.reshape(*batch, rows * columns)
    return shapes.select(flat, region=(*map(whole, batch), _diagonal_span(rows, columns, offset)))


@implements(np.trace)
def _trace(
    a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None
) -> Value:
    return _diagonal(a, offset, axis1, axis2).sum(-1, dtype)


@implements(np.diag)
def _diag(v: Value, k: int = 0) -> Value:
    if v.ndim not in (1, 2):
        raise ShapeError(f"diag takes a vector or a matrix, not the shape {v.shape}.")
    if v.ndim == 2:
        return _diagonal(v, k)
    side = v.size + abs(k)
    flat = shapes.embed(v, shape=(side * side,), region=(_diagonal_span(side, side, k),))
    return flat.reshape(side, side)


@implements(np.full_like)
def _full_like(
    a: Node, fill_value: object, dtype: DTypeLike | None = None, *, shape: object = None
) -> Value:
    """A layer of the same context, which does not depend on `a`."""
    fill = as_dtype(fill_value, a.dtype if dtype is None else dtype)
    shape = a.shape if shape is None else _counts(shape, "A shape")
    return in_context(broadcast, [a])(as_node(fill) if a.hp is None else fill, shape=shape)


implements(np.zeros_like, np.empty_like)(
    lambda a, dtype=None, *, shape=None: _full_like(a, as_node(0), dtype, shape=shape)
)
implements(np.ones_like)(lambda a, dtype=None, *, shape=None: _full_like(a, 1, dtype, shape=shape))
