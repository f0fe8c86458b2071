"""Modified Bessel functions of the first kind, scaled by `exp(-abs(x))`."""

import math

import numpy as np

from dlplugins.graph.spec import Value
from dlplugins.ops.approximating import fitted, piecewise, polynomial, set_slope

_FAR = 8


def _near(z: Value, order: int) -> Value:
    """`scaled_bessel` by its power series."""
    terms = range(15 if z.dtype.itemsize == 4 else 22)
    series = [1 / (2**order * math.factorial(k) * math.factorial(k + order)) for k in terms]
    return polynomial(0.25 * z * z, series) * np.exp(-z)


def _far(z: Value, order: int) -> Value:
    """`i0e` or `i1e`."""
    return fitted(f"i{order}e_far", 1 / z) / np.sqrt(z)


@piecewise
def scaled_bessel(x: Value, order: int) -> Value:
    """`exp(-abs(x)) I(order, x) / x**order`. Its slope needs no division, and so holds at 0."""
    z = np.abs(x)
    far = [_far(z, 0), _far(z, 1) / z] if order else [_far(z, 0)]
    for n in range(1, order):
        far.append((far[n - 1] - 2 * n * far[n]) / (z * z))
    return np.where(z < _FAR, _near(z, order), far[order])


@piecewise
def i1e(x: Value) -> Value:
    z = np.abs(x)
    return np.copysign(np.where(z < _FAR, z * _near(z, 1), _far(z, 1)), x)


def _scaled_slope(x: Value, out: Value, order: int) -> Value:
    following = x * scaled_bessel(x, order=order + 1) if order else i1e(x)
    return following - np.sign(x) * out


set_slope(scaled_bessel, _scaled_slope)
set_slope(
    i1e, lambda x, out: scaled_bessel(x, order=0) - np.sign(x) * out - scaled_bessel(x, order=1)
)
