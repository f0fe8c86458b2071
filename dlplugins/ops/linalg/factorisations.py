"""The factorisations into triangles, Cholesky's and QR, and `np.linalg.solve`, which knows them."""

from typing import NamedTuple

import numpy as np

from dlplugins.core.errors import UnsupportedError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.node import Node
from dlplugins.graph.op_types import pick, unbundled
from dlplugins.graph.spec import Bundle, Parts, Spec, Value
from dlplugins.ops.checks import guarded
from dlplugins.ops.elementwise import floating
from dlplugins.ops.linalg import routines
from dlplugins.ops.linalg.lapack import (
    Lapack,
    LinAlgError,
    diagonal_of,
    from_lower,
    matrices,
    shorter_side,
    squares,
    system,
)
from dlplugins.ops.linalg.rotations import from_complement
from dlplugins.ops.linalg.solves import factorised, solve, solve_triangular
from dlplugins.ops.shapes import transpose

_DEPENDENT_WITHIN = 8
"""Units of rounding, of the largest element in a column of R."""


class QRResult(NamedTuple):
    Q: Value
    R: Value


def _cholesky_backward(delta: Value, factor: Value, a: Value) -> Value:
    inner = factor.mT @ delta
    halved = (np.tril(inner) + np.tril(inner, -1)) * 0.5
    once = solve_triangular(factor, halved, lower=True, transposed=True)
    return from_lower(solve_triangular(factor, once.mT, lower=True, transposed=True))


def _infer_qr(a: Spec, complete: bool) -> Bundle:
    *leading, rows, columns = a.shape
    kept = rows if complete else shorter_side(a.shape)
    return Bundle((Spec((*leading, rows, kept), a.dtype), Spec((*leading, kept, columns), a.dtype)))


def _tall_qr_backward(of_q: Value, of_r: Value, q: Value, r: Value) -> Value:
    """`r` is square."""
    noise = np.abs(r).sum(-2) * (_DEPENDENT_WITHIN * np.finfo(r.dtype).eps)
    message = "qr has no derivative here: the leading columns are linearly dependent."
    r = guarded(r, ~(np.abs(diagonal_of(r)) <= noise), error=LinAlgError, message=message)
    inner = r @ of_r.mT - of_q.mT @ q
    mirrored = np.tril(inner) + np.tril(inner, -1).mT
    return solve_triangular(r, (of_q + q @ mirrored).mT, lower=False, transposed=False).mT


def _qr_backward(deltas: Parts, out: Value, a: Value, complete: bool) -> Value:
    (rows, columns), (q, r) = a.shape[-2:], unbundled(out, 2)
    of_q = deltas[0] if 0 in deltas else np.zeros_like(q)
    of_r = np.triu(deltas[1]) if 1 in deltas else np.zeros_like(r)
    if rows < columns:  # The columns beyond the square are only turned by `q`.
        of_q = of_q + a[..., rows:] @ of_r[..., rows:].mT
        square = _tall_qr_backward(of_q, of_r[..., :rows], q, r[..., :rows])
        return np.concatenate([square, q @ of_r[..., rows:]], -1)
    if complete:
        q, of_q = from_complement(q, of_q, columns)
        r, of_r = r[..., :columns, :], of_r[..., :columns, :]
    return _tall_qr_backward(of_q, of_r, q, r)


cholesky = Lapack("cholesky", routines.cholesky, lambda a: a, _cholesky_backward)
qr = Lapack("qr", routines.qr, _infer_qr, _qr_backward)


@implements(np.linalg.cholesky)
def cholesky_factor(a: object, /, *, upper: bool = False) -> Value:
    a = squares("cholesky", a)
    return cholesky(a.mT).mT if upper else cholesky(a)


@implements(np.linalg.qr)
def _qr(a: Value, mode: str = "reduced") -> QRResult | Value:
    if mode not in ("reduced", "complete", "r"):
        raise UnsupportedError(f'`mode` must be "reduced", "complete" or "r", not {mode!r}.')
    q, r = unbundled(qr(matrices("qr", a), complete=mode == "complete"), 2)
    return r if mode == "r" else QRResult(q, r)


def _known_triangle(a: Value) -> bool | None:
    """Whether `a` is lower, if what made it makes triangles."""
    if not isinstance(a, Node):
        return None
    if a.op is transpose and dict(a.params)["axes"] == (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2):
        lower = _known_triangle(a.operands[0])
        return None if lower is None else not lower
    if a.op is pick and a.operands[0].op is qr and dict(a.params)["part"] == 1:
        return False
    return True if a.op is cholesky else None


@implements(np.linalg.solve)
def _solve(a: object, b: object) -> Value:
    a, b = squares("solve", a), floating(b)
    lower, (a, columns) = _known_triangle(a), system("solve", a, b)
    if lower is None:
        x = solve(*factorised(a), columns, transposed=False)
    else:
        x = solve_triangular(a, columns, lower=lower, transposed=False)
    return x.squeeze(-1) if b.ndim == 1 else x
