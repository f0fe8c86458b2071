"""Indexing. Slices belong to the program; integers and integer arrays are its inputs."""

import math
import operator
from types import EllipsisType
from typing import TypeGuard

import numpy as np

from dlplugins.core.errors import BoundsError, DTypeError, ShapeError, UnsupportedError
from dlplugins.graph.arrays import Array
from dlplugins.graph.dispatch import implements
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_value, filled
from dlplugins.graph.op_types import Composite, Primitive, broadcast_shape
from dlplugins.graph.spans import taken, whole
from dlplugins.graph.spec import INT64, Named, Operand, Shape, Spec, Value, spec_of
from dlplugins.ops.checks import bounded
from dlplugins.ops.elementwise import cast
from dlplugins.ops.shapes import normal_axis, positions, reshape, select, shape_of, transpose

# For each axis of an operand, new ones included: the positions that a slice takes, or None for an
# axis that an index operand picks from.
Pattern = tuple[range | None, ...]


def _infer_gather(x: Spec, *indices: Spec) -> Spec:
    picked = broadcast_shape("Indexing", [index.shape for index in indices])
    return Spec(picked + x.shape[len(indices) :], x.dtype)


def _scatter(values: Value, *indices: Value, shape: Shape) -> Value:
    out = np.zeros(shape, values.dtype)
    row = math.prod(shape[len(indices) :])
    if row == 1 or not values.size:
        np.add.at(out, indices, values)
    else:  # NumPy is several times quicker with one index for each element.
        starts = np.ravel_multi_index(indices, shape[: len(indices)]) * row
        np.add.at(out.reshape(-1), np.add.outer(starts, np.arange(row)).ravel(), values.ravel())
    return out


gather: Primitive = Primitive(
    "gather",
    lambda x, *indices: x[indices],
    _infer_gather,
    [lambda d, out, x, *indices: scatter(d, *indices, shape=x.shape)],
    linear=1,
)
# The transpose of `gather`: adds values into zeros, so that repeated indices add up.
scatter: Primitive = Primitive(
    "scatter",
    _scatter,
    lambda values, *indices, shape: Spec(shape, values.dtype),
    [lambda d, out, values, *indices, shape: gather(d, *indices)],
    linear=1,
)


def _last_writers(places: Value, size: int) -> Value:
    writers = np.empty(size, INT64)
    writers[places] = np.arange(len(places))
    return writers[places]


def _scatter_set(x: Value, values: Value, places: Value, is_distinct: bool) -> Value:
    out = np.array(x)
    out[places] = values
    return out


def _kept_delta(
    delta: Value, out: Value, x: Value, values: Value, places: Value, **kw: bool
) -> Value:
    return scatter_set(delta, filled(spec_of(values), 0), places, **kw)


def _set_delta(
    delta: Value, out: Value, x: Value, values: Value, places: Value, is_distinct: bool
) -> Value:
    rows = gather(delta, places)
    if is_distinct:
        return rows
    is_last = last_writers(places, size=x.shape[0]) == positions(places, shape=places.shape)
    return np.where(reshape(is_last, shape=places.shape + (1,) * (rows.ndim - 1)), rows, 0)


# For each of a list of places under `size`, the last position in the list that names the same.
last_writers = Primitive("last_writers", _last_writers, lambda x, size: Spec(x.shape, INT64))
# `x` with the rows in a list of places replaced. Where one repeats, its last value wins.
scatter_set: Primitive = Primitive(
    "scatter_set", _scatter_set, lambda x, *_, is_distinct: x, [_kept_delta, _set_delta]
)
# The compiler's form of `x + scatter(values, *indices)`.
scatter_add = Primitive(
    "scatter_add", lambda x, *rest: x + _scatter(*rest, shape=x.shape), lambda x, *_: x
)
ROW_UPDATES = (scatter_set, scatter_add)
"""These cost only the rows that they touch, where their first operand is not needed again."""


@Composite
def index(x: Value, *indices: Value, shape: Shape, pattern: Pattern, place: int) -> Value:
    """`shape` is that of `x` with the new axes, and `place` is where the picked axes go."""
    x = x if shape == shape_of(x) else reshape(x, shape=shape)
    everything = tuple(map(whole, shape))
    region = tuple(everything[axis] if span is None else span for axis, span in enumerate(pattern))
    x = x if region == everything else select(x, region=region)
    if not indices:
        return x
    picked = [axis for axis, span in enumerate(pattern) if span is None]
    sliced = [axis for axis, span in enumerate(pattern) if span is not None]
    pairs = zip(indices, picked, strict=True)
    safe = [bounded(each, size=shape[axis], wraps=True, noun="index") for each, axis in pairs]
    out = gather(_ordered(x, picked + sliced), *safe)
    axes, made = list(range(out.ndim)), out.ndim - len(sliced)
    return _ordered(out, axes[made : made + place] + axes[:made] + axes[made + place :])


def _ordered(x: Value, axes: list[int]) -> Value:
    return x if axes == sorted(axes) else transpose(x, axes=tuple(axes))


@implements(operator.getitem)
def getitem(x: Value, key: object) -> Value:
    indices, params = parsed(shape_of(x), key)
    return index(x, *indices, **params)


def parsed(whole_shape: Shape, key: object) -> tuple[list[Operand], Named]:
    """The operands and parameters of `index` for a key."""
    extents = list(whole_shape)
    items = [_as_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    used = sum(map(_axes_used, items))
    if used > len(extents) or sum(item is ... for item in items) > 1:
        raise BoundsError(f"Too many indices for a value of shape {whole_shape}.")
    axes: list[tuple[int, range | None]] = []
    indices: list[Operand] = []
    picks: list[int] = []
    for position, item in enumerate(items if any(i is ... for i in items) else [*items, ...]):
        count = len(whole_shape) - used if item is ... else _axes_used(item)
        mine, extents = extents[:count], extents[count:]
        if item is None or item is ...:
            axes += [(n, whole(n)) for n in (mine if item is ... else [1])]
        elif isinstance(item, slice):
            axes.append((mine[0], _span(item, mine[0])))
        else:
            indices += _indices(item, mine)
            axes += [(n, None) for n in mine or [1]]
            picks.append(position)
    shape, pattern = tuple(n for n, _ in axes), tuple(span for _, span in axes)
    # NumPy's rule: picked axes stay where they are if they are neighbours, and else come first.
    adjacent = bool(picks) and picks[-1] - picks[0] == len(picks) - 1
    place = pattern.index(None) if adjacent else 0
    return indices, {"shape": shape, "pattern": pattern, "place": place}


def _as_item(item: object) -> Value | slice | EllipsisType | None:
    if item is None or item is ... or isinstance(item, slice):
        return item
    value = as_value(item)
    kind = spec_of(value).dtype.kind
    if kind == "b" and isinstance(value, Node):
        raise UnsupportedError(
            "A mask that is a layer would give a shape that depends on values. "
            "Write `np.where(mask, x, 0)`, or index with `mask.predict()`."
        )
    if kind == "f" and isinstance(item, list | tuple) and not value.size:
        return value.astype(np.int64)
    if kind == "f":
        raise DTypeError(f"An index must be an integer or a mask, not {spec_of(value).dtype}.")
    return np.asarray(value) if kind == "b" else value


def _is_mask(item: object) -> TypeGuard[Array]:
    return isinstance(item, np.ndarray) and item.dtype.kind == "b"


def _axes_used(item: object) -> int:
    return int(item.ndim) if _is_mask(item) else int(item is not None and item is not ...)


def _span(item: slice, extent: int) -> range:
    if any(isinstance(part, Node) for part in (item.start, item.stop, item.step)):
        raise UnsupportedError(
            "A slice's bounds must be plain integers. For a start that is a layer, "
            "write `x[start + np.arange(length)]`."
        )
    try:
        return taken(extent, item)
    except (TypeError, ValueError) as error:
        raise ShapeError(f"Cannot slice by {item}: {error}.") from None


def _indices(item: Operand, extents: list[int]) -> list[Operand]:
    if _is_mask(item):
        if list(item.shape) != extents:
            raise BoundsError(f"A mask of shape {item.shape} does not fit axes {tuple(extents)}.")
        return list(np.nonzero(np.atleast_1d(item)))
    if not isinstance(item, Node) and not (type(item) is int and 0 <= item < extents[0]):
        bounded(item, size=extents[0], wraps=True, noun="index")  # Raises at the user's line.
    return [item]


def grid(shape: Shape) -> list[Value]:
    """The positions along each axis, shaped to broadcast with one another."""
    axes = range(len(shape))
    return [positions(0, shape=tuple(shape[a] if a == b else 1 for b in axes)) for a in axes]


@implements(np.take_along_axis)
def take_along_axis(arr: Value, indices: Value, axis: int | None = -1) -> Value:
    arr, indices = as_value(arr), as_value(indices)
    if axis is None:
        arr, axis = arr.ravel(), 0
    if arr.ndim != indices.ndim:
        raise ShapeError(f"take_along_axis cannot take {indices.shape} from {arr.shape}.")
    key = grid(arr.shape)
    key[normal_axis(axis, arr.ndim)] = indices
    return getitem(arr, tuple(key))


@implements(np.take)
def _take(a: Value, indices: Value, axis: int | None = None) -> Value:
    a, value = as_value(a), as_value(indices)
    if spec_of(value).dtype.kind == "b":  # Here booleans are 0 and 1, and not a mask.
        indices = cast(value, np.int64)
    if axis is None:
        a, axis = a.ravel(), 0
    return getitem(a, (*[slice(None)] * normal_axis(axis, a.ndim), indices))
