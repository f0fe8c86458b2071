"""Special functions that NumPy lacks."""

import math
from functools import cache

import numpy as np

from dlplugins.graph.arrays import Array
from dlplugins.graph.op_types import Elementwise
from dlplugins.graph.spec import DType, spec_of
from dlplugins.ops.elementwise import chain

_KNOTS_PER_UNIT, _LAST_KNOT = 256, 6  # Beyond it, erf rounds to 1 in any dtype.
_CHUNK = 16384


@cache
def _taylor_coefficients(dtype: DType) -> list[Array]:
    """Of erf about each knot, highest first. Its derivatives are Hermite polynomials times a bell."""
    knots = np.arange(_LAST_KNOT * _KNOTS_PER_UNIT + 1) / _KNOTS_PER_UNIT
    bell = np.exp(-knots * knots) * (2 / math.sqrt(math.pi))
    found, before, hermite = [np.array(list(map(math.erf, knots)))], 0 * knots, 1 + 0 * knots
    for order in range(1, 4 if dtype.itemsize <= 4 else 7):
        found.append(hermite * bell / math.factorial(order))
        before, hermite = hermite, -2 * knots * hermite - 2 * (order - 1) * before
    return [each.astype(dtype) for each in reversed(found)]


def _erf(x: Array) -> Array:
    dtype = spec_of(x).dtype
    flat = np.asarray(x, np.promote_types(dtype, np.float32)).ravel()
    highest, *lower = _taylor_coefficients(flat.dtype)
    out = np.empty_like(flat)
    for start in range(0, flat.size, _CHUNK):  # Its many passes then stay in cache.
        part = flat[start : start + _CHUNK]
        size = np.minimum(np.abs(part), _LAST_KNOT)
        nearest = np.rint(np.fmin(size, _LAST_KNOT) * _KNOTS_PER_UNIT)
        knots, step = nearest.astype(np.intp), size - nearest * (1 / _KNOTS_PER_UNIT)
        total = highest[knots]
        for coefficient in lower:
            total *= step
            total += coefficient[knots]
        np.copysign(total, part, out=out[start : start + _CHUNK])
    return out.reshape(np.shape(x)).astype(dtype, copy=False)


erf = Elementwise(
    _erf,
    lambda d, out, x: chain(d, np.exp(-x * x) * (2 / math.sqrt(math.pi))),
    name="erf",
    dtypes=lambda x: [x.dtype] * 2,
)
