"""LAPACK on arrays.

SciPy's bindings keep float32 and give out their factors, but take one matrix at a time. NumPy's
take a whole stack, in float64, and so serve small matrices. A matrix in C order is its own
transpose in Fortran's, and the calls are arranged to need no copy for that.
"""

import math
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from dlplugins.graph.arrays import Array
from dlplugins.graph.spec import FLOAT32, FLOAT64, DType
from dlplugins.ops.linalg import small

_FEWEST_IN_A_CROWD = 16
_BLOCK = 64
"""Columns of workspace. With less, LAPACK would not use its blocked algorithms."""


@cache
def _binding(name: str, dtype: DType) -> Any:
    library = import_module("scipy.linalg.blas" if name == "trsm" else "scipy.linalg.lapack")
    return getattr(library, ("s" if dtype == FLOAT32 else "d") + name)


def _is_small(a: Array) -> bool:
    return max(a.shape[-2:]) <= small.LARGEST_SIDE or not a.size


def is_crowd(*stacks: Array) -> bool:
    """Whether a loop in Python would cost more than the work, or have nothing to go over."""
    count = max(math.prod(each.shape[:-2]) for each in stacks)
    is_empty = not all(each.size for each in stacks)
    return is_empty or (count >= _FEWEST_IN_A_CROWD and _is_small(stacks[0]))


def _each(routine: Callable[..., Any], *stacks: Array) -> Any:
    """Stacks the result, or each of the results, of a routine on single matrices."""
    if all(each.ndim == 2 for each in stacks):
        return routine(*stacks)
    leading = np.broadcast_shapes(*(each.shape[:-2] for each in stacks))
    whole = [np.broadcast_to(each, leading + each.shape[-2:]) for each in stacks]
    found = [routine(*(each[at] for each in whole)) for at in np.ndindex(leading)]

    def stacked(parts: Any) -> Array:
        return np.array(parts).reshape(leading + np.shape(parts[0]))

    if isinstance(found[0], tuple):
        return tuple(map(stacked, zip(*found, strict=True)))
    return stacked(found)


def _require_regular(triangle: Array) -> None:
    if not triangle.diagonal(0, -2, -1).all():
        raise np.linalg.LinAlgError("Singular matrix")


def _lu(a: Array) -> tuple[Array, Array, Any]:
    factors, pivots, zero_at = _binding("getrf", a.dtype)(a)
    if zero_at and a.dtype == FLOAT32:  # NumPy's precision may find it regular.
        factors, pivots, _ = _binding("getrf", FLOAT64)(a)
    rows = np.arange(len(a))
    order = _binding("laswp", FLOAT64)(rows[:, None], pivots).T.astype(np.int64)
    sign = a.dtype.type(-1 if np.count_nonzero(pivots != rows) % 2 else 1)
    return factors.T.astype(a.dtype, copy=False), order, sign


def lu(a: Array) -> Any:
    if not is_crowd(a):
        return _each(_lu, a)
    factors, order, sign = small.eliminated(a.astype(FLOAT64))
    return factors.astype(a.dtype), order, sign.astype(a.dtype)


def _divided(triangle: Array, b: Array, lower: bool, transposed: bool, **options: bool) -> Array:
    """Solves by a triangle in Fortran's order, for right sides in C's."""
    trsm = _binding("trsm", b.dtype)
    if b.shape[1] == 1:  # As a single row, it would fill one lane of each vector.
        column: Array = trsm(1, triangle, b, lower=lower, trans_a=transposed, **options)
        return column
    rows: Array = trsm(1, triangle, b.T, side=1, lower=lower, trans_a=not transposed, **options)
    return rows.T


def _each_system(routine: Callable[..., Array], b: Array, *of_matrix: Array) -> Any:
    """Right sides that share one matrix are solved together, as its columns."""
    if b.ndim == 2 or any(each.ndim > 2 for each in of_matrix):
        return _each(routine, b, *of_matrix)
    columns = np.moveaxis(b, -2, 0)
    solved = routine(columns.reshape(len(columns), -1), *of_matrix)
    return np.moveaxis(solved.reshape(columns.shape), 0, -2)


def solve(a: Array, factors: Array, order: Array, b: Array, transposed: bool) -> Any:
    def one(b: Array, factors: Array, order: Array) -> Array:
        if not transposed:
            halfway = _divided(factors.T, b[order[0]], True, False, diag=True, overwrite_b=True)
            return _divided(factors.T, halfway, False, False, overwrite_b=True)
        halfway, x = _divided(factors.T, b, False, True), np.empty(b.shape, b.dtype)
        x[order[0]] = _divided(factors.T, halfway, True, True, diag=True, overwrite_b=True)
        return x

    if is_crowd(a, b):
        return np.linalg.solve(a.mT if transposed else a, b)
    _require_regular(factors)
    return _each_system(one, b, factors, order)


def solve_triangular(a: Array, b: Array, lower: bool, transposed: bool) -> Any:
    _require_regular(a)
    if is_crowd(a, b):
        return small.substituted(a.mT if transposed else a, b, lower != transposed)
    return _each_system(lambda b, a: _divided(a.T, b, not lower, not transposed), b, a)


def _inv(factors: Array, order: Array) -> Array:
    side, transposed = len(factors), np.empty(factors.shape, factors.dtype)
    unpivoted, _ = _binding("getri", factors.dtype)(factors.T, np.arange(side), _BLOCK * side)
    transposed[order[0]] = unpivoted.T
    return transposed.T


def inv(a: Array, factors: Array, order: Array) -> Any:
    if is_crowd(a):
        return np.linalg.inv(a)
    _require_regular(factors)
    return _each(_inv, factors, order)


def _cholesky(a: Array) -> Array:
    factor, failed_at = _binding("potrf", a.dtype)(a.T)
    # NumPy's precision may still find it definite. If not, NumPy raises.
    return np.linalg.cholesky(a) if failed_at else factor.T


def cholesky(a: Array) -> Any:
    return np.linalg.cholesky(a) if _is_small(a) else _each(_cholesky, a)


def _qr(a: Array, complete: bool) -> tuple[Array, Array]:
    rows, columns = a.shape
    kept, work = rows if complete else min(a.shape), _BLOCK * max(a.shape)
    packed, scales, *_ = _binding("geqrf", a.dtype)(a, work)
    r, q = np.triu(packed[:kept]), packed[:, :kept]
    if kept > columns:
        q = np.pad(q, [(0, 0), (0, kept - columns)])
    return _binding("orgqr", a.dtype)(q, scales, work, overwrite_a=True)[0], r


def qr(a: Array, complete: bool) -> Any:
    if _is_small(a):
        return tuple(np.linalg.qr(a, "complete" if complete else "reduced"))
    return _each(lambda a: _qr(a, complete), a)


def _eigh(a: Array) -> tuple[Array, Array]:
    values, vectors, failed = _binding("syevd", a.dtype)(a, lower=True)
    return np.linalg.eigh(a) if failed else (values, vectors)


def eigh(a: Array) -> Any:
    return tuple(np.linalg.eigh(a) if _is_small(a) or not np.isfinite(a).all() else _each(_eigh, a))


def svd(a: Array, complete: bool) -> Any:
    if not np.isfinite(a).all():  # LAPACK may never return.
        raise np.linalg.LinAlgError
    if _is_small(a):
        return tuple(np.linalg.svd(a, complete))
    one = import_module("scipy.linalg").svd
    return _each(lambda a: one(a, complete, check_finite=False), a)


def expm(a: Array) -> Any:
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    routine = _crowds_expm if is_crowd(a) else import_module("scipy.linalg").expm
    return np.where(finite, routine(np.where(finite, a, 0)), np.nan)


_PADE = [math.comb(13, k) / math.perm(26, k) for k in range(14)]
_PADE_REACH = 5.37
"""The 1-norm up to which the approximant of degree 13 is exact in float64."""


def _crowds_expm(a: Array) -> Array:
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
