"""Finds a constant's formula in the batch size, from its values at several sizes.

A formula is plain NumPy. Given an integer it computes the constant, which is how it is verified.
Given a node, it builds the same for the file.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from dlplugins.graph.arrays import Array
from dlplugins.graph.node import Node
from dlplugins.graph.spec import FLOAT64, INT64, DType, Spec, Value
from dlplugins.onnx.operators import int64s, operator
from dlplugins.ops.elementwise import cast

Formula = Callable[[Value], Value]
Samples = dict[int, Array]

# Formulas are found from these sizes, which must be consecutive, and from any larger ones.
FITTED_SIZES = (3, 4, 5)
_ROUNDINGS_ALLOWED = 16


def _is_same(a: Array, b: Array) -> bool:
    return a is b or np.array_equal(a, b, equal_nan=a.dtype.kind == "f")


def reproduces(formula: Formula, samples: Samples, dtype: DType) -> bool:
    """Exactly, but for the rounding of floats of `dtype`."""

    def is_close(made: Array, value: Array) -> bool:
        if made.shape != value.shape or dtype.kind != "f":
            return _is_same(made, value)
        tolerance = _ROUNDINGS_ALLOWED * float(np.finfo(dtype).eps)
        return _is_same(made, value) or np.allclose(made, value, tolerance, 0, equal_nan=True)

    with np.errstate(all="ignore"):
        return all(is_close(np.asarray(formula(np.array(n, INT64))), x) for n, x in samples.items())


def _polynomial(coefficients: list[Array], batch: Value) -> Value:
    value = coefficients[0]
    for coefficient in coefficients[1:]:
        value = value * batch + coefficient if coefficient.any() else value * batch
    return value


def _quadratic(samples: Samples) -> Formula:
    """With whole coefficients, as extents and counts have."""
    first, second, third = (samples[size].astype(INT64) for size in FITTED_SIZES)
    at = FITTED_SIZES[0]
    square = (third - 2 * second + first) // 2
    slope = second - first - (2 * at + 1) * square
    lower = [slope, first - (square * at + slope) * at]
    return partial(_polynomial, [square, *lower] if square.any() else lower)


def _line(samples: Samples) -> Formula:
    """Through the two ends, so that rounding is not magnified."""
    low, high = min(samples), max(samples)
    slope = (samples[high].astype(FLOAT64) - samples[low]) / (high - low)
    return partial(_polynomial, [slope, samples[low] - slope * low])


def _curves(samples: Samples, dtype: DType) -> Iterator[Formula]:
    """Candidates for arrays of one shape, simplest first."""
    if dtype.kind != "b":
        yield _quadratic(samples)
    if dtype.kind == "f":
        yield _line(samples)
        inverse = _line({size: 1 / value.astype(FLOAT64) for size, value in samples.items()})
        yield lambda batch: 1 / inverse(batch)


def _curve(samples: Samples, dtype: DType) -> Formula | None:
    first = samples[FITTED_SIZES[0]]
    if all(_is_same(first, each) for each in samples.values()):
        return lambda batch: first
    return next((f for f in _curves(samples, dtype) if reproduces(f, samples, dtype)), None)


def _counting(length: Value, trailing: int) -> Value:
    """`arange(length)`, with more axes after it. As a node, its own length is nominal."""
    shape = (-1, *[1] * trailing)
    if not isinstance(length, Node):
        return np.arange(int(length)).reshape(shape)
    counted = operator("Range", Spec((1,), INT64), 0, length, 1)
    return operator("Reshape", Spec((1,) * len(shape), INT64), counted, int64s(shape))


def _stretched(x: Value, shape: Value) -> Value:
    if not isinstance(shape, Node):
        return np.broadcast_to(x, np.maximum(shape, 0))
    return operator("Expand", Spec(x.shape, x.dtype), x, shape)


def _ramp(samples: Samples, axes: list[int], dtype: DType) -> Formula | None:
    """For an array that grows along `axes`, and along each repeats itself or takes equal steps."""

    def corner(x: Array, far: int | None = None) -> Array:
        ends = {axis: slice(-1, None) if axis == far else slice(1) for axis in axes}
        return x[tuple(ends.get(axis, slice(None)) for axis in range(x.ndim))]

    def step(x: Array, axis: int) -> Array:
        wide, divide = (FLOAT64, np.divide) if dtype.kind == "f" else (INT64, np.floor_divide)
        rise = corner(x, axis).astype(wide) - corner(x).astype(wide)
        return np.asarray(divide(rise, max(x.shape[axis] - 1, 1)))

    def fitted(part: Callable[[Array], Array], kind: DType = dtype) -> Formula | None:
        return _curve({size: part(x) for size, x in samples.items()}, kind)

    start, shape = fitted(corner), fitted(lambda x: int64s(x.shape), INT64)
    steps = {
        axis: fitted(partial(step, axis=axis))
        for axis in axes
        if not all(_is_same(corner(x, axis), corner(x)) for x in samples.values())
    }
    if start is None or shape is None or None in steps.values():
        return None

    def formula(batch: Value) -> Value:
        value, extents = start(batch), shape(batch)
        for axis, each in steps.items():
            assert each is not None
            value = value + each(batch) * _counting(extents[axis], len(extents) - axis - 1)
        return _stretched(cast(value, dtype), extents)

    return formula


def fit(samples: Samples) -> Formula | None:
    """A formula that gives every sample, if there is a simple one."""
    dtype = samples[FITTED_SIZES[0]].dtype
    shapes = zip(*(value.shape for value in samples.values()), strict=True)
    axes = [axis for axis, extents in enumerate(shapes) if len(set(extents)) > 1]
    if any(not value.shape[axis] for value in samples.values() for axis in axes):
        return None
    with np.errstate(all="ignore"):
        found = _ramp(samples, axes, dtype) if axes else _curve(samples, dtype)
    if found is None:
        return None

    def formula(batch: Value) -> Value:
        return cast(found(batch), dtype)

    return formula if reproduces(formula, samples, dtype) else None
