"""The exponential of a matrix, and its derivative, on arrays."""

import math
from importlib import import_module
from typing import Any

import numpy as np

from dlplugins.graph.arrays import Array
from dlplugins.graph.spec import FLOAT64
from dlplugins.ops.linalg.routines import is_small

_PADE = [math.comb(13, k) / math.perm(26, k) for k in range(14)]
_PADE_REACH = 5.37
"""The 1-norm up to which the approximant of degree 13 is exact in float64."""


def expm(a: Array) -> Any:
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    # SciPy loops over a stack in Python.
    is_stacked = not a.size or (a.ndim > 2 and is_small(a))
    routine = _stacked_expm if is_stacked else import_module("scipy.linalg").expm
    return np.where(finite, routine(np.where(finite, a, 0)), np.nan)


def _stacked_expm(a: Array) -> Array:
    """Padé's approximant of a fraction of each matrix, squared as often as that was halved."""
    norms = np.abs(a).sum(-2, FLOAT64, keepdims=True).max(-1, keepdims=True, initial=0)
    halvings = np.maximum(np.frexp(norms / _PADE_REACH)[1], 0)
    x = np.ldexp(a.astype(FLOAT64), -halvings)
    square, powers = x @ x, [np.eye(a.shape[-1])]
    while len(powers) < len(_PADE) // 2:
        powers.append(powers[-1] @ square)
    even, odd = (sum(map(np.multiply, _PADE[start::2], powers)) for start in (0, 1))
    odd = x @ odd
    result: Array = np.linalg.solve(even - odd, even + odd)
    for done in range(halvings.max(initial=0)):
        result = np.where(done < halvings, result @ result, result)
    return result.astype(a.dtype)


def expm_change(a: Array, step: Array) -> Any:
    """The derivative along `step` is a corner of the exponential of a matrix of twice the side."""
    a, step = np.broadcast_arrays(a, step)
    # A large step would add squarings, and their rounding.
    scale = np.frexp(np.abs(step).sum(-2, keepdims=True).max(-1, keepdims=True, initial=0))[1]
    side = a.shape[-1]
    doubled = expm(np.block([[a, np.ldexp(step, -scale)], [np.zeros_like(a), a]]))
    return np.ldexp(doubled[..., :side, side:], scale)
