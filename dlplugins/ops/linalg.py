"""`np.linalg`: norms as composites, and factorisations through NumPy's LAPACK."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dlplugins.core.errors import DLPluginsError, ShapeError, UnsupportedError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.op import as_value
from dlplugins.graph.op_types import DeltaRule, Hosted, Infer, broadcast_shape, promoted, unbundled
from dlplugins.graph.spec import Bundle, Parts, Result, Spec, Value, spec_of
from dlplugins.ops.elementwise import cast, chain, floating
from dlplugins.ops.reductions import greatest, least
from dlplugins.ops.shapes import normal_axes
from dlplugins.ops.statistics import root


class LinAlgError(DLPluginsError, np.linalg.LinAlgError):
    """A matrix is singular, or not positive definite."""


class SlogdetResult(NamedTuple):
    sign: Value
    logabsdet: Value


class EighResult(NamedTuple):
    eigenvalues: Value
    eigenvectors: Value


def _lapack(function: Callable[..., Result], infer: Infer, *rules: DeltaRule) -> Hosted:
    name = function.__name__.lstrip("_")

    def evaluate(*matrices: Value) -> Result:
        try:
            result = function(*matrices)
        except np.linalg.LinAlgError as error:
            raise LinAlgError(f"{name} failed: {error}.") from None
        return tuple(result) if isinstance(result, tuple) else result

    def checked(a: Spec, *others: Spec) -> Spec | Bundle:
        if len(a.shape) < 2 or a.shape[-1] != a.shape[-2]:
            raise ShapeError(f"{name} needs square matrices, not the shape {a.shape}.")
        return infer(a, *others)

    return Hosted(name, evaluate, checked, rules)


def _infer_solve(a: Spec, b: Spec) -> Spec:
    if b.shape[-2:-1] != a.shape[-1:]:
        raise ShapeError(
            f"solve cannot match a matrix of {a.shape} with a right side of {b.shape}."
        )
    return Spec(broadcast_shape("solve", [a.shape[:-2], b.shape[:-2]]) + b.shape[-2:], a.dtype)


def _each(a: Spec) -> Spec:
    return Spec(a.shape[:-2], a.dtype)


def _singular_parts(a: Value) -> tuple[Value, Value, Value, Value]:
    """The SVD, after the sign of the determinant. That is NaN for a matrix that is not finite.

    Row `i` of the values is the singular values, with 1 in place of the `i`th.
    """
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    u, values, vh = np.linalg.svd(np.where(finite, a, 0))
    others = np.where(np.eye(a.shape[-1], dtype=bool), 1, values[..., None, :])
    orientation = np.sign(np.linalg.det(u) * np.linalg.det(vh))[..., None, None]
    return np.where(finite, orientation, np.nan), u, others, vh


def _cofactors(a: Value) -> Value:
    """The derivative of the determinant. Through the SVD, it is right for singular matrices too."""
    sign, u, others, vh = _singular_parts(a)
    return (sign * (u * others.prod(-1)[..., None, :]) @ vh).astype(a.dtype)


def _cofactor_change(a: Value, step: Value) -> Value:
    """The derivative of the cofactors along `step`. It divides by no singular value either."""
    sign, u, others, vh = _singular_parts(a)
    eye, turned = np.eye(a.shape[-1], dtype=bool), u.mT @ step @ vh.mT
    before, after = (
        np.cumulative_prod(values, axis=-1, include_initial=True)[..., :-1]
        for values in (others, others[..., ::-1])
    )
    without_two = np.where(eye, 0, before * after[..., ::-1])
    on_diagonal = without_two @ np.diagonal(turned, 0, -2, -1)[..., None]
    return (sign * u @ np.where(eye, on_diagonal, -without_two * turned.mT) @ vh).astype(a.dtype)


def _cofactor_change_backward(delta: Value, out: Value, a: Value, step: Value) -> Value:
    """The determinant's third derivative, which does need an inverse."""

    def inner(x: Value, y: Value) -> Value:
        return (x * y).sum((-2, -1), keepdims=True)

    inverse, first = inv(a).mT, cofactors(a)
    change = -inverse @ step.mT @ inverse
    return (
        inner(delta, out) * inverse
        + inner(delta, first) * change
        - out @ delta.mT @ inverse
        - first @ delta.mT @ change
    )


def _from_lower(symmetric_delta: Value) -> Value:
    """NumPy reads the lower triangle alone, so the whole of the delta goes there."""
    lower: Value = np.tril(symmetric_delta)
    return lower + np.tril(symmetric_delta.mT, -1)


def _cholesky_backward(delta: Value, factor: Value, a: Value) -> Value:
    inner = factor.mT @ delta
    halved = (np.tril(inner) + np.tril(inner, -1)) * 0.5
    return _from_lower(solve(factor.mT, solve(factor.mT, halved).mT))


def _eigh_backward(deltas: Parts, out: Value, a: Value) -> Value:
    values, vectors = unbundled(out, 2)
    terms = [(vectors * deltas[0][..., None, :]) @ vectors.mT] if 0 in deltas else []
    if 1 in deltas:
        off_diagonal = ~np.eye(a.shape[-1], dtype=bool)
        gaps = np.where(off_diagonal, values[..., None, :] - values[..., None], 1)
        turned = np.where(off_diagonal, vectors.mT @ deltas[1], 0)
        terms.append(vectors @ chain(turned, 1 / gaps) @ vectors.mT)
    return _from_lower(as_value(sum(terms)))


def _slogdet_backward(deltas: Parts, out: Value, a: Value) -> Value | None:
    return deltas[1][..., None, None] * inv(a).mT if 1 in deltas else None


solve: Hosted = _lapack(
    np.linalg.solve,
    _infer_solve,
    lambda d, out, a, b: -solve(a.mT, d) @ out.mT,
    lambda d, out, a, b: solve(a.mT, d),
)
inv = _lapack(np.linalg.inv, lambda a: a, lambda d, out, a: -out.mT @ d @ out.mT)
cofactor_change: Hosted = _lapack(
    _cofactor_change,
    lambda a, step: a,
    _cofactor_change_backward,
    lambda d, out, a, step: cofactor_change(a, d),
)
cofactors = _lapack(_cofactors, lambda a: a, lambda d, out, a: cofactor_change(a, d))
det = _lapack(np.linalg.det, _each, lambda d, out, a: d[..., None, None] * cofactors(a))
slogdet = _lapack(np.linalg.slogdet, lambda a: Bundle((_each(a),) * 2), _slogdet_backward)
cholesky = _lapack(np.linalg.cholesky, lambda a: a, _cholesky_backward)
eigh = _lapack(np.linalg.eigh, lambda a: Bundle((Spec(a.shape[:-1], a.dtype), a)), _eigh_backward)

implements(np.linalg.inv)(lambda a: inv(floating(a)))
implements(np.linalg.det)(lambda a: det(floating(a)))
implements(np.linalg.slogdet)(lambda a: SlogdetResult(*unbundled(slogdet(floating(a)), 2)))


@implements(np.linalg.solve)
def _solve(a: object, b: object) -> Value:
    a, b = floating(a), floating(b)
    dtype = promoted(spec_of(a), spec_of(b))
    a, b = cast(a, dtype), cast(b, dtype)
    return solve(a, b[:, None]).squeeze(-1) if b.ndim == 1 else solve(a, b)


@implements(np.linalg.cholesky)
def _cholesky(a: Value, /, *, upper: bool = False) -> Value:
    return cholesky(floating(a).mT).mT if upper else cholesky(floating(a))


@implements(np.linalg.eigh)
def _eigh(a: Value, UPLO: str = "L") -> EighResult:
    if UPLO.upper() not in ("L", "U"):
        raise UnsupportedError(f'`UPLO` must be "L" or "U", not {UPLO!r}.')
    return EighResult(*unbundled(eigh(floating(a if UPLO.upper() == "L" else a.mT)), 2))


implements(np.linalg.eigvalsh)(lambda a, UPLO="L": _eigh(a, UPLO).eigenvalues)


@implements(np.linalg.norm)
def _norm(
    x: Value, ord: float | str | None = None, axis: object = None, keepdims: bool = False
) -> Value:
    x = floating(x)
    axes: Sequence[int] = range(x.ndim) if axis is None else normal_axes(axis, x.ndim)
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        raise ShapeError(f"norm takes one axis or two, not {tuple(axes)}.")
    if ord is None or ord == (2 if len(axes) == 1 else "fro"):
        return root((x * x).sum(tuple(axes), keepdims=keepdims))
    sizes = np.abs(x)
    norm = _vector_norm(sizes, ord, *axes) if len(axes) == 1 else _matrix_norm(sizes, ord, *axes)
    return norm if keepdims else norm.squeeze(tuple(axes))


def _vector_norm(sizes: Value, order: float | str, axis: int) -> Value:
    if isinstance(order, str):
        raise UnsupportedError(f"`norm` of a vector does not take `ord={order!r}`.")
    if math.isinf(order):
        return (greatest if order > 0 else least).over(sizes, axis, keepdims=True)
    if order == 0:
        return cast(sizes != 0, sizes.dtype).sum(axis, keepdims=True)
    powers = (sizes ** float(order)).sum(axis, keepdims=True)
    norm: Value = powers ** (1 / float(order))
    return np.where(powers == 0, 0, norm) if order > 0 else norm


def _matrix_norm(sizes: Value, order: float | str, rows: int, columns: int) -> Value:
    if isinstance(order, str) or order not in (1, -1, math.inf, -math.inf):
        raise UnsupportedError(f"`norm` of a matrix layer does not support `ord={order!r}`.")
    summed, compared = (columns, rows) if math.isinf(order) else (rows, columns)
    return _vector_norm(sizes.sum(summed, keepdims=True), math.copysign(math.inf, order), compared)
