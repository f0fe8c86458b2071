"""Operations that move values without changing them. Most are views, and cost nothing compiled."""

import itertools
import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike

from dlplugins.core.errors import ShapeError, UnsupportedError
from dlplugins.graph.arrays import Array
from dlplugins.graph.dispatch import implements
from dlplugins.graph.node import Node
from dlplugins.graph.op import Deltas, Dual, Flags, Tangents, Values, as_value, sum_of
from dlplugins.graph.op_types import Primitive, broadcast_shape, promoted
from dlplugins.graph.sizes import Size
from dlplugins.graph.spans import length_of, span, taken, whole
from dlplugins.graph.spec import INT64, Named, Operand, Shape, Spec, Value, spec_of
from dlplugins.ops.bodies import or_zeros
from dlplugins.ops.elementwise import as_dtype

# The positions taken along each axis.
Region = tuple[range, ...]
# For a sliding window: the axis, the window's size, its stride and its dilation.
Window = tuple[int, int, int, int]


def shape_of(x: Operand) -> Shape:
    return getattr(x, "shape", ())


def integers(given: Any, what: str) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    if type(given) is int:
        return (given,)
    try:
        several = isinstance(given, Sequence) or (type(given) is not Size and np.ndim(given) > 0)
        items = given if several else [given]
        return tuple([each if type(each) is Size else operator.index(each) for each in items])
    except TypeError:
        raise ShapeError(
            f"{what} must be made of plain integers, not {given!r}. "
            "In a compiled function, give such an argument through `fixed_args`."
        ) from None


def normal_axes(axis: object, ndim: int) -> tuple[int, ...]:
    given = (axis,) if type(axis) is int else integers(axis, "An axis")
    if not all(-ndim <= each < ndim for each in given):
        raise ShapeError(f"Axis {axis} is out of range for a value with {ndim} axes.")
    axes = tuple(each % ndim for each in given)
    if len(set(axes)) < len(axes):
        raise ShapeError(f"Axes {axis} name one axis twice.")
    return axes


def normal_axis(axis: object, ndim: int) -> int:
    if type(axis) is int and -ndim <= axis < ndim:
        return axis % ndim
    axes = normal_axes(axis, ndim)
    if len(axes) != 1:
        raise ShapeError(f"Expected one axis, not {axis}.")
    return axes[0]


def _infer_broadcast(x: Spec, shape: Shape) -> Spec:
    if broadcast_shape("broadcast_to", [x.shape, shape]) != shape:
        raise ShapeError(f"broadcast_to cannot stretch {x.shape} to {shape}.")
    return Spec(shape, x.dtype)


@lru_cache(maxsize=1024)
def _slices(region: Region) -> tuple[slice | EllipsisType, ...]:
    ends = (each.stop if each.stop >= 0 else None for each in region)
    pairs = zip(region, ends, strict=True)
    return (*(slice(each.start, end, each.step) if each else slice(0) for each, end in pairs), ...)


def _embed(x: Value, shape: Shape, region: Region) -> Value:
    out = np.zeros(shape, spec_of(x).dtype)
    out[_slices(region)] = x
    return out


def _windows(x: Value, windows: tuple[Window, ...]) -> Value:
    spans = [(size - 1) * dilation + 1 for _, size, _, dilation in windows]
    view: Array = sliding_window_view(x, spans, [axis for axis, *_ in windows])  # type: ignore[call-overload]
    strides = {axis: stride for axis, _, stride, _ in windows}
    steps = [strides.get(axis) for axis in range(x.ndim)] + [window[3] for window in windows]
    return view[tuple(slice(None, None, step) for step in steps)]


def _infer_windows(x: Spec, windows: tuple[Window, ...]) -> Spec:
    shape = list(x.shape)
    for axis, size, stride, dilation in windows:
        reach = (size - 1) * dilation + 1
        if not 0 < reach <= shape[axis]:
            raise ShapeError(
                f"A window that spans {reach} does not fit in a length of {shape[axis]}."
            )
        shape[axis] = (shape[axis] - reach) // stride + 1
    return Spec((*shape, *(window[1] for window in windows)), x.dtype)


def _fold_tiles(delta: Value, shape: Shape, windows: tuple[Window, ...]) -> Value:
    """Windows that neither overlap nor leave gaps are only a rearrangement."""
    within = {axis: len(shape) + at for at, (axis, *_) in enumerate(windows)}
    groups = [(axis, within[axis]) if axis in within else (axis,) for axis in range(len(shape))]
    covered = tuple(math.prod(delta.shape[axis] for axis in group) for group in groups)
    tiles = reshape(transpose(delta, axes=sum(groups, ())), shape=covered)
    region = tuple(map(whole, covered))
    return tiles if covered == shape else embed(tiles, shape=shape, region=region)


def _fold(delta: Value, out: Value, x: Value, windows: tuple[Window, ...]) -> Value | None:
    """Adds each position within the window back where it came from."""
    if all(size == stride and dilation == 1 for _, size, stride, dilation in windows):
        return _fold_tiles(delta, x.shape, windows)

    def placed(offsets: tuple[int, ...]) -> Value:
        region = list(map(whole, x.shape))
        for (axis, _, stride, dilation), offset in zip(windows, offsets, strict=True):
            region[axis] = span(offset * dilation, out.shape[axis], stride)
        within = (*map(whole, out.shape[: x.ndim]), *(range(at, at + 1) for at in offsets))
        part = reshape(select(delta, region=within), shape=out.shape[: x.ndim])
        return embed(part, shape=x.shape, region=tuple(region))

    return sum_of(map(placed, itertools.product(*(range(window[1]) for window in windows))))


reshape: Primitive = Primitive(
    "reshape",
    lambda x, shape: np.asarray(x).reshape(shape),
    lambda x, shape: Spec(shape, x.dtype),
    [lambda d, out, x, shape: reshape(d, shape=x.shape)],
    linear=1,
)
transpose: Primitive = Primitive(
    "transpose",
    lambda x, axes: np.asarray(x).transpose(axes),
    lambda x, axes: Spec(tuple(x.shape[axis] for axis in axes), x.dtype),
    [lambda d, out, x, axes: transpose(d, axes=tuple(map(axes.index, range(len(axes)))))],
    linear=1,
)
broadcast = Primitive(
    "broadcast_to", np.broadcast_to, _infer_broadcast, [lambda d, *_, shape: d], linear=1
)
select: Primitive = Primitive(
    "select",
    lambda x, region: np.asarray(x)[_slices(region)],
    lambda x, region: Spec(tuple(map(length_of, region)), x.dtype),
    [lambda d, out, x, region: embed(d, shape=x.shape, region=region)],
    linear=1,
)
# Places its operand in a region of zeros: the transpose of `select`, and so also padding.
embed: Primitive = Primitive(
    "embed",
    _embed,
    lambda x, shape, region: Spec(shape, x.dtype),
    [lambda d, out, x, shape, region: select(d, region=region)],
    linear=1,
)
# Each windowed axis counts the windows, and positions within them are new, last axes.
windows = Primitive("windows", _windows, _infer_windows, [_fold], linear=1)
# Numbers the elements of `shape` in C order. The operand only keeps it from becoming a constant.
positions = Primitive(
    "positions",
    lambda anchor, shape: np.arange(math.prod(shape)).reshape(shape),
    lambda anchor, shape: Spec(shape, INT64),
)
VIEWS = (broadcast, reshape, transpose, select)


def arange(extent: int) -> Value:
    """An array, unless the extent varies."""
    return positions(0, shape=(extent,))


def along(shape: Shape, axis: int, part: range) -> Region:
    """The whole of `shape`, but for `part` of one axis."""
    return tuple(part if each == axis else whole(extent) for each, extent in enumerate(shape))


def sliced(x: Value, axis: int, item: slice) -> Value:
    return select(x, region=along(x.shape, axis, taken(x.shape[axis], item)))


@lru_cache(maxsize=1024)
def part_regions(shapes: tuple[Shape, ...], axis: int) -> list[Region]:
    """Where each operand of a concatenation lies in the result."""
    starts = itertools.accumulate((shape[axis] for shape in shapes), initial=0)
    return [along(x, axis, span(start, x[axis])) for x, start in zip(shapes, starts, strict=False)]


class _Concatenate(Primitive):
    def backward(
        self, delta: Value, out: Value, operands: Values, wanted: Flags, **params: Any
    ) -> Deltas:
        regions = part_regions(tuple([operand.shape for operand in operands]), params["axis"])
        pairs = zip(regions, wanted, strict=True)
        return [select(delta, region=region) if needed else None for region, needed in pairs]

    def push(self, operands: Values, tangents: Tangents, params: Named, out: Node) -> Dual:
        return out, self(*map(or_zeros, tangents, map(spec_of, operands)), **params)


def _infer_concatenate(*parts: Spec, axis: int) -> Spec:
    first = parts[0].shape
    for part in parts:
        if len(part.shape) != len(first) or _without(part.shape, axis) != _without(first, axis):
            raise ShapeError(f"Cannot join {first} and {part.shape} along axis {axis}.")
    length = sum(part.shape[axis] for part in parts)
    return Spec((*first[:axis], length, *first[axis + 1 :]), promoted(*parts))


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


concatenate = _Concatenate(
    "concatenate", lambda *parts, axis: np.concatenate(parts, axis), _infer_concatenate
)
concatenate.differentiable = True


def phase_regions(shape: Shape, strides: Shape) -> list[Region]:
    """Where each operand of an interleaving, all of that shape, lies in the result."""
    phases = itertools.product(*map(range, strides))
    return [tuple(map(span, starts, shape, strides)) for starts in phases]


def _interleaved_spec(*parts: Spec, strides: Shape) -> Spec:
    return Spec(tuple(map(operator.mul, parts[0].shape, strides)), parts[0].dtype)


def _interleave(*parts: Value, strides: Shape) -> Value:
    rank, stacked = len(strides), np.stack(parts).reshape(*strides, *parts[0].shape)
    woven = stacked.transpose([axis for at in range(rank) for axis in (rank + at, at)])
    return woven.reshape(_interleaved_spec(spec_of(parts[0]), strides=strides).shape)


# Its operands take turns along each axis, in C order. It serves a composite that has a derivative.
interleave = Primitive("interleave", _interleave, _interleaved_spec)


@implements(np.reshape)
def _reshape(a: Value, /, shape: object, order: str = "C") -> Value:
    if order not in ("C", "F"):
        raise UnsupportedError(
            f'A layer has no memory order, so `order` is "C" or "F", not {order!r}.'
        )
    asked = integers(shape, "A shape")
    if order == "F":
        return _reshape(a.T, asked[::-1]).T
    size, known = math.prod(shape_of(a)), math.prod(extent for extent in asked if extent != -1)
    resolved = tuple(size // known if extent == -1 and known else extent for extent in asked)
    if asked.count(-1) > 1 or any(n < 0 for n in resolved) or math.prod(resolved) != size:
        raise ShapeError(f"Cannot reshape {shape_of(a)}, which has {size} elements, to {asked}.")
    return reshape(a, shape=resolved)


@implements(np.transpose)
def _transpose(a: Value, axes: object = None) -> Value:
    order = tuple(range(a.ndim))[::-1] if axes is None else normal_axes(axes, a.ndim)
    if len(order) != a.ndim:
        raise ShapeError(f"Axes {axes} are not an ordering of the {a.ndim} axes of {a.shape}.")
    return transpose(a, axes=order)


@implements(np.swapaxes)
def _swapaxes(a: Value, axis1: int, axis2: int) -> Value:
    first, second = normal_axis(axis1, a.ndim), normal_axis(axis2, a.ndim)
    swapped = {first: second, second: first}
    return transpose(a, axes=tuple(swapped.get(axis, axis) for axis in range(a.ndim)))


@implements(np.moveaxis)
def moveaxis(a: Value, source: object, destination: object) -> Value:
    sources, destinations = normal_axes(source, a.ndim), normal_axes(destination, a.ndim)
    if len(sources) != len(destinations):
        raise ShapeError(f"moveaxis cannot move axes {source} to {destination}.")
    moved = dict(zip(destinations, sources, strict=True))
    rest = (axis for axis in range(a.ndim) if axis not in sources)
    order = tuple(moved[to] if to in moved else next(rest) for to in range(a.ndim))
    return transpose(a, axes=order)


@implements(np.expand_dims)
def _expand_dims(a: Value, axis: object) -> Value:
    ndim = len(shape_of(a)) + len(integers(axis, "An axis"))
    added, extents = normal_axes(axis, ndim), iter(shape_of(a))
    return reshape(a, shape=tuple(1 if each in added else next(extents) for each in range(ndim)))


@implements(np.squeeze)
def _squeeze(a: Value, axis: object = None) -> Value:
    ones = [each for each, extent in enumerate(a.shape) if extent == 1]
    dropped = ones if axis is None else normal_axes(axis, a.ndim)
    if not set(dropped) <= set(ones):
        raise ShapeError(f"Cannot squeeze axis {axis} of {a.shape}: its length is not 1.")
    return reshape(a, shape=tuple(n for each, n in enumerate(a.shape) if each not in dropped))


@implements(np.concatenate)
def _concatenate(
    arrays: Sequence[Value], /, axis: int | None = 0, *, dtype: DTypeLike | None = None
) -> Value:
    parts = [as_dtype(part, dtype) for part in arrays]
    if axis is None:
        parts, axis = [_reshape(part, -1) for part in parts], 0
    return concatenate(*parts, axis=normal_axis(axis, len(shape_of(parts[0]))))


@implements(np.stack)
def _stack(arrays: Sequence[Value], axis: int = 0, *, dtype: DTypeLike | None = None) -> Value:
    parts = [as_value(part) for part in arrays]
    if len(shapes := dict.fromkeys(map(shape_of, parts))) > 1:
        raise ShapeError(f"stack needs one shape, not {' and '.join(map(str, shapes))}.")
    return _concatenate([_expand_dims(part, axis) for part in parts], axis, dtype=dtype)


implements(np.ravel)(lambda a, order="C": _reshape(a, -1, order))
implements(np.broadcast_to)(lambda array, shape: broadcast(array, shape=integers(shape, "A shape")))
implements(np.shape)(shape_of)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(
    lambda a, axis=None: (
        a.size if axis is None else math.prod(a.shape[each] for each in normal_axes(axis, a.ndim))
    )
)
