"""The tails of the error function and of the normal distribution, and their inverses."""

import math

import numpy as np

from dlplugins.graph.spec import Value
from dlplugins.ops.approximating import fitted, piecewise, set_slope
from dlplugins.ops.elementwise import chain

_ROOT_TWO, _ROOT_HALF = math.sqrt(2), math.sqrt(0.5)
_OVER_ROOT_PI, _OVER_ROOT_TAU = 0.5641895835477563, 0.3989422804014327


def _bell(x: Value, scale: float) -> Value:
    """`exp(scale * x * x)`. Rounding the square would cost `x * x` ulps, so its bulk is exact."""
    size = np.minimum(np.abs(x), 40)
    coarse = np.rint(size * 64) * (1 / 64)
    rest = (size - coarse) * (size + coarse)
    found: Value = np.exp(scale * coarse * coarse) * np.exp(scale * rest)
    return found


@piecewise
def erfc_excess(u: Value) -> Value:
    """`1 / (sqrt(pi) erfcx(u)) - u`, for `u >= 0`. Through it, slopes in the tail do not cancel."""
    is_huge = u > (1e4 if u.dtype.itemsize == 4 else 1e9)
    return np.where(is_huge, 0.5 / u, fitted("excess", u))


set_slope(erfc_excess, lambda u, out: 2 * out * (u + out) - 1)


def _scaled_tail(u: Value) -> Value:
    """`erfcx(u)`, for `u >= 0`."""
    return np.where(u == 0, 1, _OVER_ROOT_PI / (u + erfc_excess(u)))


def _normal_tail(x: Value) -> Value:
    """`ndtr(-abs(x))`."""
    return 0.5 * _scaled_tail(np.abs(x) * _ROOT_HALF) * _bell(x, -0.5)


@piecewise
def erfcx(x: Value) -> Value:
    tail = _scaled_tail(np.abs(x))
    return np.where(x < 0, 2 * _bell(x, 1) - tail, tail)


@piecewise
def erfc(x: Value) -> Value:
    tail = _scaled_tail(np.abs(x)) * _bell(x, -1)
    return np.where(x < 0, 2 - tail, tail)


@piecewise
def ndtr(x: Value) -> Value:
    tail = _normal_tail(x)
    return np.where(x < 0, tail, 1 - tail)


@piecewise
def log_ndtr(x: Value) -> Value:
    below = np.log(0.5 * _scaled_tail(np.abs(x) * _ROOT_HALF)) - 0.5 * x * x
    return np.where(x < 0, below, np.log1p(-_normal_tail(x)))


def _normal_density(x: Value) -> Value:
    return _OVER_ROOT_TAU * _bell(x, -0.5)


@piecewise
def log_ndtr_slope(x: Value) -> Value:
    below = _ROOT_TWO * erfc_excess(np.abs(x) * _ROOT_HALF) - x
    return np.where(x < 0, below, _normal_density(x) / (1 - _normal_tail(x)))


def _log_ndtr_curvature(x: Value, slope: Value) -> Value:
    gap = np.where(x < 0, _ROOT_TWO * erfc_excess(np.abs(x) * _ROOT_HALF), x + slope)
    return -chain(slope, gap)


def _erfcx_slope(x: Value, out: Value) -> Value:
    return 2 * np.where(x > 0, -erfc_excess(np.abs(x)) * out, x * out - _OVER_ROOT_PI)


set_slope(erfcx, _erfcx_slope)
set_slope(erfc, lambda x, out: -2 * _OVER_ROOT_PI * np.exp(-x * x))
set_slope(ndtr, lambda x, out: _OVER_ROOT_TAU * np.exp(-0.5 * x * x))
set_slope(log_ndtr, lambda x, out: log_ndtr_slope(x))
set_slope(log_ndtr_slope, _log_ndtr_curvature)


def _inverse(y: Value, tail: Value) -> Value:
    """`erfinv(y)`, given `1 - abs(y)` with the digits that `y` has lost."""
    is_far = tail < 0.01
    w = -np.log(np.where(is_far, tail, tail * (2 - tail)))
    far = np.where(tail == 0, math.inf, fitted("erfinv_far", np.sqrt(w) - 2))
    return np.where(is_far, np.copysign(far, y), y * fitted("erfinv_near", w))


@piecewise
def erfinv(y: Value) -> Value:
    return _inverse(y, 1 - np.abs(y))


@piecewise
def erfcinv(y: Value) -> Value:
    return _inverse(1 - y, np.minimum(y, 2 - y))


@piecewise
def ndtri(p: Value) -> Value:
    return _ROOT_TWO * _inverse(2 * p - 1, 2 * np.minimum(p, 1 - p))


set_slope(erfinv, lambda y, out: np.exp(out * out) * (0.5 / _OVER_ROOT_PI))
set_slope(erfcinv, lambda y, out: np.exp(out * out) * (-0.5 / _OVER_ROOT_PI))
set_slope(ndtri, lambda p, out: np.exp(0.5 * out * out) * (1 / _OVER_ROOT_TAU))
