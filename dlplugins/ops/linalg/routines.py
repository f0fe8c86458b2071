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

_LARGEST_SMALL = 16
_BLOCK = 64
"""Columns of workspace. With less, LAPACK would not use its blocked algorithms."""


@cache
def _binding(name: str, dtype: DType) -> Any:
    library = import_module("scipy.linalg.blas" if name == "trsm" else "scipy.linalg.lapack")
    return getattr(library, ("s" if dtype == FLOAT32 else "d") + name)


def is_small(a: Array) -> bool:
    return max(a.shape[-2:]) <= _LARGEST_SMALL or not a.size


def _listed(stack: Array) -> Array:
    """With one leading axis. A stack in C order gives a view."""
    return stack.reshape(math.prod(stack.shape[:-2]), *stack.shape[-2:])


def _each(routine: Callable[[Array], Any], a: Array) -> Any:
    """Stacks each result of a routine on single matrices."""
    if a.ndim == 2:
        return routine(a)
    results = map(np.array, zip(*map(routine, _listed(a)), strict=True))
    return tuple(each.reshape(a.shape[:-2] + each.shape[1:]) for each in results)


def _require_regular(triangle: Array) -> None:
    if not triangle.diagonal(0, -2, -1).all():
        raise np.linalg.LinAlgError("Singular matrix")


def lu(a: Array) -> tuple[Array, Array, Array]:
    factors, rows = a.mT.copy(), np.arange(a.shape[-1])
    order = np.broadcast_to(rows, (*a.shape[:-2], 1, len(rows))).astype(FLOAT64, "C")
    pivots = order.astype(np.int32)
    getrf, laswp = _binding("getrf", a.dtype), _binding("laswp", FLOAT64)
    stacks = _listed(a), _listed(factors).mT, _listed(order).mT, _listed(pivots)[:, 0]
    for given, packed, numbers, swaps in zip(*stacks, strict=True) if a.size else ():
        _, swaps[:], zero_at = getrf(packed, overwrite_a=True)
        if zero_at and a.dtype == FLOAT32:  # NumPy's precision may find it regular.
            packed[:], swaps[:], _ = _binding("getrf", FLOAT64)(given)
        laswp(numbers, swaps, overwrite_a=True)
    sign = 1 - (pivots != rows).sum((-2, -1)) % 2 * 2
    return factors, order.astype(np.int64), sign.astype(a.dtype)


def _divide(x: Array, triangles: Array, lower: bool, transposed: bool, unit: bool = False) -> None:
    """Solves in place. `x` is in C order, and `triangles` are best in Fortran's."""
    trsm = _binding("trsm", x.dtype)
    whole = np.broadcast_to(triangles.mT, x.shape[:-2] + triangles.shape[-2:])
    # Several columns are solved as the rows of their transpose, from the right.
    is_turned = x.shape[-1] > 1
    sides = _listed(x).mT if is_turned else _listed(x)
    for triangle, side in zip(_listed(whole).mT, sides, strict=True) if x.size else ():
        trsm(1, triangle, side, is_turned, lower, transposed != is_turned, unit, True)


def _solved(routine: Callable[[Array], Array], matrices: Array, b: Array) -> Array:
    """Right sides that share one matrix are solved together, as its columns."""
    if matrices.ndim > 2 or b.ndim == 2:
        leading = np.broadcast_shapes(matrices.shape[:-2], b.shape[:-2])
        return routine(np.broadcast_to(b, leading + b.shape[-2:]))
    columns = np.moveaxis(b, -2, 0)
    solved = routine(columns.reshape(len(columns), math.prod(columns.shape[1:])))
    return np.moveaxis(solved.reshape(columns.shape), 0, -2)


def _reordered(x: Array, order: Array) -> Array:
    """A copy, with the rows of each matrix in its order."""
    orders = _listed(np.broadcast_to(order, x.shape[:-2] + order.shape[-2:]))[:, 0]
    rows = _listed(x)[np.arange(len(orders))[:, None], orders]
    return np.ascontiguousarray(rows).reshape(x.shape)


def solve(a: Array, factors: Array, order: Array, b: Array, transposed: bool) -> Any:
    def routine(b: Array) -> Array:
        x = b.copy() if transposed else _reordered(b, order)
        for lower in (not transposed, transposed):
            _divide(x, factors.mT, lower, transposed, unit=lower)
        return _reordered(x, order.argsort()) if transposed else x

    if is_small(a):
        return np.linalg.solve(a.mT if transposed else a, b)
    _require_regular(factors)
    return _solved(routine, factors, b)


def solve_triangular(a: Array, b: Array, lower: bool, transposed: bool) -> Array:
    def routine(b: Array) -> Array:
        _divide(x := b.copy(), a.mT, not lower, not transposed)
        return x

    _require_regular(a)
    return _solved(routine, a, b)


def inv(a: Array, factors: Array, order: Array) -> Any:
    if is_small(a):
        return np.linalg.inv(a)
    _require_regular(factors)
    getri, transposed = _binding("getri", a.dtype), factors.copy()
    unswapped = np.arange(a.shape[-1], dtype=np.int32)
    for packed in _listed(transposed).mT:
        getri(packed, unswapped, _BLOCK * len(packed), True)
    return _reordered(transposed, order.argsort()).mT


def _cholesky(a: Array) -> tuple[Array]:
    factor, failed_at = _binding("potrf", a.dtype)(a.T)
    # NumPy's precision may still find it definite. If not, NumPy raises.
    return (np.linalg.cholesky(a) if failed_at else factor.T,)


def cholesky(a: Array) -> Any:
    return np.linalg.cholesky(a) if is_small(a) else _each(_cholesky, a)[0]


def _qr(a: Array, complete: bool) -> tuple[Array, Array]:
    rows, columns = a.shape
    kept, work = rows if complete else min(a.shape), _BLOCK * max(a.shape)
    packed, scales, *_ = _binding("geqrf", a.dtype)(a, work)
    r, q = np.triu(packed[:kept]), packed[:, :kept]
    if kept > columns:
        q = np.pad(q, [(0, 0), (0, kept - columns)])
    return _binding("orgqr", a.dtype)(q, scales, work, overwrite_a=True)[0], r


def qr(a: Array, complete: bool) -> Any:
    if is_small(a):
        return tuple(np.linalg.qr(a, "complete" if complete else "reduced"))
    return _each(lambda a: _qr(a, complete), a)


def _eigh(a: Array) -> tuple[Array, Array]:
    values, vectors, failed = _binding("syevd", a.dtype)(a, lower=True)
    return np.linalg.eigh(a) if failed else (values, vectors)


def eigh(a: Array) -> Any:
    return tuple(np.linalg.eigh(a) if is_small(a) or not np.isfinite(a).all() else _each(_eigh, a))


def eigvalsh(a: Array) -> Any:
    def one(a: Array) -> tuple[Array]:
        values, _, failed = _binding("syevd", a.dtype)(a, False, True, _BLOCK * len(a))
        return (np.linalg.eigvalsh(a) if failed else values,)

    if not np.isfinite(a).all():  # Without the vectors, LAPACK may turn NaN into numbers.
        return np.linalg.eigh(a).eigenvalues
    return np.linalg.eigvalsh(a) if is_small(a) else _each(one, a)[0]


def _require_finite(a: Array) -> None:
    if not np.isfinite(a).all():  # LAPACK's SVD may never return.
        raise np.linalg.LinAlgError


def svdvals(a: Array) -> Any:
    _require_finite(a)
    if is_small(a):
        return np.linalg.svdvals(a)
    one = import_module("scipy.linalg").svdvals
    return _each(lambda a: (one(a.T, check_finite=False),), a)[0]


def svd(a: Array, complete: bool) -> Any:
    _require_finite(a)
    if is_small(a):
        return tuple(np.linalg.svd(a, complete))
    one = import_module("scipy.linalg").svd
    return _each(lambda a: one(a, complete, check_finite=False), a)
