"""The rest of NumPy's elementwise functions."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from dlplugins.core.errors import ArgumentError, DTypeError, UnsupportedError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_value
from dlplugins.graph.op_types import Composite, Elementwise, LazyDeltas, operand_type, promoted
from dlplugins.graph.spec import BOOL, HUGE_INTEGER, DType, Value, is_python_integer, spec_of
from dlplugins.ops.activations import sigmoid
from dlplugins.ops.checks import guarded
from dlplugins.ops.elementwise import (
    absolute,
    as_dtype,
    cast,
    chain,
    raised,
    require_real,
    ufunc,
    unchanged,
)

_LN2, _LN10 = math.log(2), math.log(10)


def _unary(function: np.ufunc, slope: Callable[[Value, Value], Value]) -> Elementwise:
    """`slope` takes the operand and the result."""
    return ufunc(function, lambda d, out, x: chain(d, slope(x, out)))


_unary(np.sin, lambda x, out: np.cos(x))
_unary(np.cos, lambda x, out: -np.sin(x))
_unary(np.tan, lambda x, out: 1 + out * out)
_unary(np.arcsin, lambda x, out: 1 / np.sqrt((1 - x) * (1 + x)))
_unary(np.arccos, lambda x, out: -1 / np.sqrt((1 - x) * (1 + x)))
_unary(np.arctan, lambda x, out: 1 / (1 + x * x))
_unary(np.sinh, lambda x, out: np.cosh(x))
_unary(np.cosh, lambda x, out: np.sinh(x))
_unary(np.arcsinh, lambda x, out: 1 / np.hypot(x, 1))
_unary(np.arccosh, lambda x, out: 1 / (np.sqrt(x - 1) * np.sqrt(x + 1)))
_unary(np.arctanh, lambda x, out: 1 / ((1 - x) * (1 + x)))
_unary(np.exp2, lambda x, out: out * _LN2)
_unary(np.log2, lambda x, out: 1 / (x * _LN2))
_unary(np.log10, lambda x, out: 1 / (x * _LN10))
_unary(np.cbrt, lambda x, out: 1 / (3 * out * out))
_unary(np.reciprocal, lambda x, out: -out * out)

for _stepwise in (np.floor, np.ceil, np.trunc, np.rint, np.floor_divide, np.signbit):
    ufunc(_stepwise)
left_shift, right_shift = ufunc(np.left_shift), ufunc(np.right_shift)

ufunc(np.remainder, unchanged, lambda d, out, a, b: chain(d, -np.floor_divide(a, b)))
ufunc(np.fmod, unchanged, lambda d, out, a, b: chain(d, -np.rint((a - out) / b)))
copysign = ufunc(
    np.copysign, lambda d, out, a, b: chain(d, np.sign(cast(a, out.dtype)) * np.sign(out))
)
ufunc(np.nextafter, unchanged)


def _over_length(side: Value, length: Value) -> Value:
    """At the origin, the zero subgradient."""
    nonzero: Value = length + (length == 0)
    return side / nonzero


def _over_squared(side: Value, a: Value, b: Value) -> Value:
    length = np.hypot(a, b)
    return _over_length(_over_length(side, length), length)


ufunc(
    np.hypot,
    lambda d, out, a, b: chain(d, _over_length(a, out)),
    lambda d, out, a, b: chain(d, _over_length(b, out)),
)
ufunc(
    np.arctan2,
    lambda d, out, y, x: chain(d, _over_squared(x, y, x)),
    lambda d, out, y, x: chain(d, -_over_squared(y, y, x)),
)


def _weight_of(mine: Value, other: Value, scale: float) -> Value:
    """A term's share of `log(exp(mine) + exp(other))`. One that is -inf has none."""
    return np.where(mine == -math.inf, 0, sigmoid((mine - other) * scale))


def _log_sum(function: np.ufunc, scale: float) -> None:
    ufunc(
        function,
        lambda d, out, a, b: chain(d, _weight_of(cast(a, out.dtype), b, scale)),
        lambda d, out, a, b: chain(d, _weight_of(cast(b, out.dtype), a, scale)),
    )


_log_sum(np.logaddexp, 1.0)
_log_sum(np.logaddexp2, _LN2)


def _inexact(x: Value) -> Value:
    """As the floating-point type that NumPy would compute it in."""
    require_real(x)
    return cast(x, np.promote_types(spec_of(x).dtype, np.float16))


def _numeric(x: Value) -> Value:
    return cast(x, np.int8) if spec_of(x).dtype == BOOL else x


_truth = partial(as_dtype, dtype=BOOL)
implements(np.positive, np.copy)(lambda a: a)
implements(np.square)(lambda x, /: raised(_numeric(x), 2))
implements(np.fabs)(lambda x, /: abs(_inexact(x)))
implements(np.isnan)(lambda x, /: x != x)
implements(np.isinf)(lambda x, /: ~np.isfinite(x) & (x == x))
implements(np.isposinf)(lambda x: x == math.inf)
implements(np.isneginf)(lambda x: x == -math.inf)
implements(np.deg2rad, np.radians)(lambda x, /: _inexact(x) * (math.pi / 180))
implements(np.rad2deg, np.degrees)(lambda x, /: _inexact(x) * (180 / math.pi))
implements(np.fix)(lambda x: np.trunc(x))
implements(np.divmod)(lambda a, b, /: (a // b, a % b))
implements(np.float_power)(lambda a, b, /: as_dtype(a, float) ** as_dtype(b, float))
implements(np.logical_not)(lambda x, /: ~_truth(x))
implements(np.logical_and)(lambda a, b, /: _truth(a) & _truth(b))
implements(np.logical_or)(lambda a, b, /: _truth(a) | _truth(b))
implements(np.logical_xor)(lambda a, b, /: _truth(a) ^ _truth(b))
implements(np.fmax)(lambda a, b, /: _ignoring_nan(np.maximum, a, b))
implements(np.fmin)(lambda a, b, /: _ignoring_nan(np.minimum, a, b))


def _ignoring_nan(extreme: np.ufunc, a: Value, b: Value) -> Value:
    a, b = as_value(a), as_value(b)
    return np.where(a != a, b, np.where(b != b, a, extreme(a, b)))


@implements(np.heaviside)
def _heaviside(x: Value, at_zero: Value, /) -> Value:
    x, at_zero = as_value(x), as_value(at_zero)
    dtype = np.promote_types(promoted(spec_of(x), spec_of(at_zero)), np.float16)
    return np.where(x == 0, cast(at_zero, dtype), np.maximum(np.sign(cast(x, dtype)), 0))


@implements(np.sinc)
def _sinc(x: Value) -> Value:
    # Near 0 the quotient's derivatives cancel badly, and the series does not.
    angle = x * math.pi
    small, square = absolute(angle) < 1e-2, angle * angle
    series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42))
    return np.where(small, series, np.sin(angle) / np.where(small, 1, angle))


@implements(np.round, np.around)
def _round(a: Value, decimals: int = 0) -> Value:
    if a.dtype.kind not in "fc" and decimals >= 0:
        return a
    scale = 10.0 ** abs(decimals)
    rounded = np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale
    return cast(rounded if decimals else np.rint(a), a.dtype)


@implements(np.isclose)
def _isclose(
    a: Value, b: Value, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Value:
    a, b = as_value(a), as_value(b)
    if spec_of(b).dtype.kind != "f" or spec_of(b) == HUGE_INTEGER:
        b = b * 1.0  # A difference of integers could wrap.
    is_near = abs(a - b) <= atol + rtol * abs(b)  # type: ignore[operator]
    close: Value = (is_near & np.isfinite(b)) | (a == b)
    return close | ((a != a) & (b != b)) if equal_nan else close


@Composite
def clip(x: Value, low: Value, high: Value) -> Value:
    return np.minimum(np.maximum(x, low), high)


@clip.derivative
def _(delta: Value, out: Value, x: Value, low: Value, high: Value) -> LazyDeltas:
    """At a bound, the delta goes to `x` whole."""
    return [
        lambda: np.where((x >= low) & (x <= high), delta, 0),
        lambda: np.where((x < low) & (low <= high), delta, 0),
        lambda: np.where((x > high) | (low > high), delta, 0),
    ]


@implements(np.clip)
def _clip(
    a: Value, a_min: object = None, a_max: object = None, *, min: object = None, max: object = None
) -> Value:
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise ArgumentError("clip takes `a_min` and `a_max`, or `min` and `max`, but not both.")
    a = as_value(a)
    given = (min if a_min is None else a_min), (max if a_max is None else a_max)
    low, high = (None if bound is None else as_value(bound) for bound in given)
    bounds = [spec_of(bound) for bound in (low, high) if bound is not None]
    dtype = promoted(spec_of(a), *(spec for spec in bounds if not is_python_integer(spec)))
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        low = _integer_bound(low, dtype, limits.min, operator.le)
        high = _integer_bound(high, dtype, limits.max, operator.ge)
    if low is None:
        return a if high is None else np.where((a <= high) | (a != a), a, high)
    return np.where((a >= low) | (a != a), a, low) if high is None else clip(a, low, high)


def _integer_bound(
    bound: Value | None, dtype: DType, limit: int, is_beyond: Callable[[Value, int], Value]
) -> Value | None:
    """A Python integer beyond the dtype's `limit` on its own side limits nothing. Any other must fit."""
    if bound is None or not is_python_integer(spec := spec_of(bound)):
        return bound
    if not isinstance(bound, Node):
        return None if is_beyond(bound, limit) else cast(bound, dtype)
    # An argument of a compiled function. Casting it would fail even where it is not chosen.
    error = {"error": OverflowError, "message": f"A bound of clip is out of bounds for {dtype}."}
    if spec == HUGE_INTEGER:
        return guarded(dtype.type(limit), is_beyond(bound, limit), **error)
    held, limits = cast(bound, spec.dtype), np.iinfo(dtype)
    is_idle, fits = is_beyond(held, limit), (held >= limits.min) & (held <= limits.max)
    chosen = np.where(is_idle, dtype.type(limit), cast(held, dtype))
    return guarded(chosen, is_idle | fits, **error)


@implements(np.nan_to_num)
def _nan_to_num(
    x: Value, copy: bool = True, nan: object = 0.0, posinf: object = None, neginf: object = None
) -> Value:
    if not copy:
        raise UnsupportedError("A layer is immutable, so `nan_to_num` cannot take `copy=False`.")
    if x.dtype.kind != "f":
        return x
    limits = np.finfo(x.dtype)
    for found, fill in [
        (x != x, nan),
        (x == math.inf, limits.max if posinf is None else posinf),
        (x == -math.inf, limits.min if neginf is None else neginf),
    ]:
        x = np.where(found, as_dtype(fill, x.dtype), x)
    return x


@implements(np.ufunc)
def _for_result_dtype(
    function: np.ufunc, inputs: Sequence[object], dtype: DTypeLike
) -> tuple[Value, ...]:
    """A ufunc's inputs, cast as its `dtype` keyword asks. That names the result, not the inputs."""
    values, wanted = [as_value(each) for each in inputs], np.dtype(dtype)
    given = [int if is_python_integer(s) else operand_type(s) for s in map(spec_of, values)]
    signature = (*[None] * function.nin, *[wanted] * function.nout)
    try:
        dtypes = function.resolve_dtypes((*given, *[None] * function.nout), signature=signature)
    except TypeError:
        raise DTypeError(f"{function.__name__} cannot give {wanted} from these inputs.") from None
    return tuple(map(cast, values, dtypes))
