"""Recognises an array that Python computed from sizes, and builds it from them.

A formula is plain NumPy. Given what each size is in a trace, it computes the array, which is how it
is verified. Given sizes as they are, it builds nodes.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from dlplugins.graph.arrays import Array
from dlplugins.graph.op import as_node, as_value
from dlplugins.graph.sizes import varies
from dlplugins.graph.spans import whole
from dlplugins.graph.spec import FLOAT64, INT64, DType, Shape, Value
from dlplugins.onnx.known import KnownSizes
from dlplugins.ops.elementwise import cast
from dlplugins.ops.shapes import broadcast, positions, select

Formula = Callable[[Callable[[int], int]], Value]
# By the number of the trace.
Samples = dict[int, Array]

_ROUNDINGS_ALLOWED = 16


def is_same(a: Array, b: Array) -> bool:
    return a is b or np.array_equal(*_unrepeated(a, b), equal_nan=a.dtype.kind == "f")


def _unrepeated(a: Array, b: Array) -> tuple[Array, Array]:
    """Cuts short each axis along which both are broadcast: a filled array may be vast."""
    if a.shape != b.shape:
        return a, b
    region = tuple(
        slice(None if any(pair) else 1) for pair in zip(a.strides, b.strides, strict=True)
    )
    return a[region], b[region]


def _reproduces(formula: Formula, samples: Samples, known: KnownSizes, dtype: DType) -> bool:
    """Exactly, but for the rounding of floats of `dtype`."""

    def is_close(at: int, value: Array) -> bool:
        made = np.asarray(formula(partial(known.env.at, point=known.points[at])))
        if made.shape != value.shape or dtype.kind != "f":
            return is_same(made, value)
        tolerance = _ROUNDINGS_ALLOWED * float(np.finfo(dtype).eps)
        return np.allclose(*_unrepeated(made, value), tolerance, 0, equal_nan=True)

    return all(is_close(at, value) for at, value in samples.items())


def _line(samples: Samples, size: int, column: Sequence[int], inverts: bool) -> Formula:
    """`a * size + b`, through the two ends so that rounding is not magnified, or its reciprocal."""
    low, high = (end(samples, key=column.__getitem__) for end in (min, max))
    is_float = samples[low].dtype.kind == "f"
    first, last = (samples[at].astype(FLOAT64 if is_float else INT64) for at in (low, high))
    first, last = (1 / first, 1 / last) if inverts else (first, last)
    rise, run = np.where(first == last, 0, last - first), column[high] - column[low]
    slope = rise / run if is_float else rise // max(run, 1)
    shift = first - slope * column[low]

    def formula(value_of: Callable[[int], int]) -> Value:
        value: Value = as_value(value_of(size)) * np.asarray(slope) + np.asarray(shift)
        return 1 / value if inverts else value

    return formula


def _of_one_shape(samples: Samples, known: KnownSizes, dtype: DType) -> Formula | None:
    first = next(iter(samples.values()))
    if all(is_same(first, each) for each in samples.values()):
        return lambda value_of: first
    lines = (
        _line(samples, size, known.column(size), inverts)
        for size in known.candidates()
        for inverts in (False, True)[: 1 + (dtype.kind == "f")]
    )
    return next((line for line in lines if _reproduces(line, samples, known, dtype)), None)


def _ramp(samples: Samples, shape: Shape, known: KnownSizes, dtype: DType) -> Formula | None:
    """For an array that, along each axis that grows, repeats itself or takes equal steps."""
    axes = [axis for axis, extent in enumerate(shape) if varies(extent)]

    def corner(x: Array, far: int | None = None) -> Array:
        ends = {axis: slice(-1, None) if axis == far else slice(1) for axis in axes}
        return np.asarray(x[tuple(ends.get(axis, slice(None)) for axis in range(x.ndim))])

    def step(x: Array, axis: int) -> Array:
        wide, divide = (FLOAT64, np.divide) if dtype.kind == "f" else (INT64, np.floor_divide)
        rise = corner(x, axis).astype(wide) - corner(x).astype(wide)
        return np.asarray(divide(rise, x.shape[axis] - 1))

    start = _of_one_shape({at: corner(x) for at, x in samples.items()}, known, dtype)
    steps = {
        axis: _of_one_shape(
            {at: step(x, axis) for at, x in samples.items() if x.shape[axis] > 1}, known, dtype
        )
        for axis in axes
        if not all(is_same(corner(x, axis), corner(x)) for x in samples.values())
    }
    if start is None or None in steps.values():
        return None

    def formula(value_of: Callable[[int], int]) -> Value:
        value, extents = start(value_of), tuple(map(value_of, shape))
        for axis, each in steps.items():
            assert each is not None
            along = tuple(n if at == axis else 1 for at, n in enumerate(extents))
            value = value + positions(0, shape=along) * each(value_of)
        value = cast(value, dtype)
        return broadcast(as_node(value) if varies(*extents) else value, shape=extents)

    return formula if _reproduces(formula, samples, known, dtype) else None


def _from_table(arrays: Sequence[Array], shape: Shape, known: KnownSizes) -> Value | None:
    """For `table[:length]`. The largest array is all that there is of the table."""
    table = max(arrays, key=np.size)
    if not all(is_same(table[tuple(map(slice, x.shape))], x) for x in arrays):
        return None
    for most, extent in zip(table.shape, shape, strict=True):
        known.env.require(most - extent)
    return select(as_node(table), region=tuple(map(whole, shape)))


def built(arrays: Sequence[Array], shape: Shape, known: KnownSizes, ends: bool) -> Value | None:
    """None if there is no simple formula. `ends` is whether a trace is the longest there can be."""
    if not all(x.size for x in arrays):
        return None
    with np.errstate(all="ignore"):
        if formula := _ramp(dict(enumerate(arrays)), shape, known, arrays[0].dtype):
            return formula(lambda size: size)
    return _from_table(arrays, shape, known) if ends and varies(*shape) else None
