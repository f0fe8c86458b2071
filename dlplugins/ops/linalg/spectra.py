"""Eigenvalues and singular values, and their vectors."""

from typing import NamedTuple

import numpy as np

from dlplugins.core.errors import UnsupportedError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.op import Op, as_value, sum_of
from dlplugins.graph.op_types import unbundled
from dlplugins.graph.spec import Bundle, Parts, Spec, Value
from dlplugins.ops.elementwise import chain
from dlplugins.ops.linalg import routines
from dlplugins.ops.linalg.lapack import (
    Lapack,
    from_lower,
    matrices,
    on_diagonal,
    shorter_side,
    squares,
)
from dlplugins.ops.linalg.rotations import column_sizes, from_complement, nan_where, over_gaps


class EighResult(NamedTuple):
    eigenvalues: Value
    eigenvectors: Value


class SVDResult(NamedTuple):
    U: Value
    S: Value
    Vh: Value


def _eigh_backward(deltas: Parts, out: Value, a: Value) -> Value:
    values, vectors = unbundled(out, 2)
    terms = [vectors * deltas[0][..., None, :]] if 0 in deltas else []
    if 1 in deltas:
        turned = vectors.mT @ deltas[1]
        twist, sizes = turned - turned.mT, column_sizes(deltas[1])
        terms.append(vectors @ over_gaps(twist, sizes, values, deltas.get(0)) * 0.5)
    return from_lower(as_value(sum_of(terms)) @ vectors.mT)


def _infer_svd(a: Spec, complete: bool) -> Bundle:
    *leading, rows, columns = a.shape
    side = shorter_side(a.shape)
    shapes = (rows, rows if complete else side), (side,), (columns if complete else side, columns)
    return Bundle(tuple(Spec((*leading, *shape), a.dtype) for shape in shapes))


def _tall_svd_backward(
    u: Value, s: Value, v: Value, of_u: Value | None, of_s: Value | None, of_v: Value | None
) -> Value:
    terms = [] if of_s is None else [u[..., : s.shape[-1]] * of_s[..., None, :]]
    if u.shape[-1] != s.shape[-1]:
        u, of_u = (
            (u[..., : s.shape[-1]], None) if of_u is None else from_complement(u, of_u, s.shape[-1])
        )
    if of_u is None and of_v is None:
        return terms[0] @ v.mT
    left, right = (np.zeros_like(v) if d is None else x.mT @ d for x, d in ((u, of_u), (v, of_v)))
    sizes = as_value(sum_of(column_sizes(each) for each in (of_u, of_v) if each is not None))
    together, against = left + right, left - right
    sums = np.where(on_diagonal(s.shape[-1]), 1, s[..., None] + s[..., None, :])
    inner = over_gaps(together - together.mT, sizes, s, of_s) + chain(
        against - against.mT, 1 / sums
    )
    terms.append(u @ inner * 0.5)
    if of_u is not None and u.shape[-2] != u.shape[-1]:
        terms.append(chain(of_u - u @ left, 1 / s[..., None, :]))
        if of_s is not None:  # A vector of the value 0 is tied with the whole complement.
            terms.append(nan_where((s == 0) & (of_s != 0), s)[..., None, :])
    return as_value(sum_of(terms)) @ v.mT


def _svd_backward(deltas: Parts, out: Value, a: Value, complete: bool) -> Value:
    (u, s, vh), of_v = unbundled(out, 3), deltas[2].mT if 2 in deltas else None
    if a.shape[-2] < a.shape[-1]:
        return _tall_svd_backward(vh.mT, s, u, of_v, deltas.get(1), deltas.get(0)).mT
    return _tall_svd_backward(u, s, vh.mT, deltas.get(0), deltas.get(1), of_v)


eigh = Lapack(
    "eigh", routines.eigh, lambda a: Bundle((Spec(a.shape[:-1], a.dtype), a)), _eigh_backward
)
svd = Lapack("svd", routines.svd, _infer_svd, _svd_backward)
eigh.values_part, svd.values_part = 0, 1


def _infer_values(a: Spec) -> Spec:
    return Spec((*a.shape[:-2], shorter_side(a.shape)), a.dtype)


eigh_of_any_signs = Lapack("eigh", routines.eigh, eigh.infer, listed=False)
"""What the compiler makes of a call whose signs nothing can see."""
# A gradient needs the vectors, so only the compiler can tell that nothing does. By the operation
# and its one part that is used, these give that part for less.
VALUES_ALONE: dict[tuple[Op, object], Lapack] = {
    (eigh, 0): Lapack("eigh", routines.eigvalsh, _infer_values, listed=False),
    (svd, 1): Lapack("svd", routines.svdvals, _infer_values, listed=False),
}


@implements(np.linalg.eigh)
def _eigh(a: Value, UPLO: str = "L") -> EighResult:
    if UPLO.upper() not in ("L", "U"):
        raise UnsupportedError(f'`UPLO` must be "L" or "U", not {UPLO!r}.')
    a = squares("eigh", a)
    return EighResult(*unbundled(eigh(a if UPLO.upper() == "L" else a.mT), 2))


implements(np.linalg.eigvalsh)(lambda a, UPLO="L": _eigh(a, UPLO).eigenvalues)


def decomposed(a: object, complete: bool = False) -> SVDResult:
    return SVDResult(*unbundled(svd(matrices("svd", a), complete=complete), 3))


def symmetrised(name: str, a: object) -> Value:
    """The matrix that NumPy reads when told that it is `hermitian`."""
    a = squares(name, a)
    lower: Value = np.tril(a)
    return lower + np.tril(a, -1).mT


@implements(np.linalg.svd)
def _svd(
    a: Value, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> SVDResult | Value:
    a = symmetrised("svd", a) if hermitian else a
    return decomposed(a, bool(full_matrices)) if compute_uv else singular_values(a)


@implements(np.linalg.svdvals)
def singular_values(x: Value, /) -> Value:
    return decomposed(x).S
