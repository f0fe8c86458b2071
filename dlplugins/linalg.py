"""Functions of `scipy.linalg`, with its signatures, for layers and arrays alike.

Matrices may be stacked along leading axes. Nothing is overwritten and NaN passes through, whatever
`overwrite_a`, `overwrite_b` and `check_finite` say.
"""

import numpy as np

from dlplugins.core.errors import ArgumentError
from dlplugins.graph.spec import Value
from dlplugins.ops.elementwise import floating
from dlplugins.ops.linalg import factorisations, powers, solves
from dlplugins.ops.linalg.lapack import on_diagonal, squares, system

__all__ = ["cho_factor", "cho_solve", "expm", "solve_triangular"]


def _triangle(a: Value, lower: bool) -> Value:
    return np.tril(a) if lower else np.triu(a)


def solve_triangular(
    a: object,
    b: object,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Value:
    """The `x` of `a @ x == b`, or with `trans` of `a.T @ x == b`. It reads one triangle of `a`."""
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ArgumentError(f'`trans` must be 0, 1, 2, "N", "T" or "C", not {trans!r}.')
    b = floating(b)
    a, columns = system("solve_triangular", squares("solve_triangular", a), b)
    a = np.where(on_diagonal(a.shape[-1]), 1, a) if unit_diagonal else a
    options = {"lower": bool(lower), "transposed": trans not in (0, "N")}
    x = solves.solve_triangular(_triangle(a, lower), columns, **options)
    return x.squeeze(-1) if b.ndim == 1 else x


def cho_factor(
    a: object, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Value, bool]:
    """Cholesky's factor and `lower`, for `cho_solve`. It reads that triangle of `a`."""
    return factorisations.cholesky_factor(a, upper=not lower), lower


def cho_solve(
    c_and_lower: tuple[object, bool],
    b: object,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Value:
    """The `x` of `a @ x == b`, from Cholesky's factor of `a` and whether that is the lower one."""
    (c, lower), b = c_and_lower, floating(b)
    c, x = system("cho_solve", squares("cho_solve", c), b)
    c = _triangle(c, lower)
    for transposed in (not lower, bool(lower)):
        x = solves.solve_triangular(c, x, lower=bool(lower), transposed=transposed)
    return x.squeeze(-1) if b.ndim == 1 else x


def expm(A: object) -> Value:
    """The exponential of a matrix."""
    return powers.expm(squares("expm", A))
