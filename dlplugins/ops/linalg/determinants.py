"""Determinants, from the factors that solves use, with derivatives at singular matrices too."""

from typing import NamedTuple

import numpy as np

from dlplugins.graph.dispatch import implements
from dlplugins.graph.op_types import Composite, LazyDeltas, broadcast_shape, unbundled
from dlplugins.graph.spec import FLOAT64, Spec, Value
from dlplugins.ops.linalg.lapack import Lapack, diagonal_of, squares
from dlplugins.ops.linalg.solves import inv, inverse, lu


class SlogdetResult(NamedTuple):
    sign: Value
    logabsdet: Value


def _singular_parts(a: Value) -> tuple[Value, Value, Value, Value]:
    """The SVD, after the sign of the determinant. That is NaN for a matrix that is not finite.

    Row `i` of the values is the singular values, with 1 in place of the `i`th.
    """
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    u, values, vh = np.linalg.svd(np.where(finite, a, 0))
    others = np.where(np.eye(a.shape[-1], dtype=bool), 1, values[..., None, :])
    orientation = np.sign(np.linalg.det(u) * np.linalg.det(vh))[..., None, None]
    return np.where(finite, orientation, np.nan), u, others, vh


def _cofactors(a: Value, factors: Value, order: Value, sign: Value) -> Value:
    """The derivative of the determinant. Where there is no inverse, it comes from the SVD."""
    determinant = det(a, factors, order, sign[..., 0, 0])[..., None, None]
    if (np.abs(determinant) >= np.finfo(a.dtype).smallest_normal).all():
        found: Value = determinant * inv(a, factors, order).mT
        if np.isfinite(found).all():
            return found
    orientation, u, others, vh = _singular_parts(a)
    return (orientation * (u * others.prod(-1)[..., None, :]) @ vh).astype(a.dtype)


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

    turned, first = inverse(a).mT, _cofactors_of(a, *unbundled(lu(a), 3))
    change = -turned @ step.mT @ turned
    return (
        inner(delta, out) * turned
        + inner(delta, first) * change
        - out @ delta.mT @ turned
        - first @ delta.mT @ change
    )


def _infer_cofactors(a: Spec, *others: Spec) -> Spec:
    leading = broadcast_shape("det", [each.shape[:-2] for each in (a, *others)])
    return Spec(leading + a.shape[-2:], a.dtype)


cofactor_change: Lapack = Lapack(
    "cofactor_change",
    _cofactor_change,
    _infer_cofactors,
    _cofactor_change_backward,
    lambda d, out, a, step: cofactor_change(a, d),
)
cofactors = Lapack(
    "cofactors", _cofactors, _infer_cofactors, lambda d, out, a, *_: cofactor_change(a, d)
)


def _cofactors_of(a: Value, factors: Value, order: Value, sign: Value) -> Value:
    return cofactors(a, factors, order, sign[..., None, None])


def _sign(factors: Value, of_order: Value) -> Value:
    pivots = diagonal_of(factors)
    signs: Value = np.where(np.isnan(pivots), 1, np.sign(pivots)).prod(-1)
    return signs * of_order + 0  # The sign of a singular matrix is not -0.


@Composite
def det(a: Value, factors: Value, order: Value, sign: Value) -> Value:
    """Through logarithms, as in NumPy, so that no partial product overflows."""
    size: Value = np.exp(np.log(np.abs(diagonal_of(factors).astype(FLOAT64))).sum(-1))
    return _sign(factors, sign) * size.astype(a.dtype)


@det.derivative
def _(delta: Value, out: Value, *operands: Value) -> LazyDeltas:
    return [delta[..., None, None] * _cofactors_of(*operands), None, None, None]


@Composite
def logabsdet(a: Value, factors: Value, order: Value) -> Value:
    total: Value = np.log(np.abs(diagonal_of(factors))).sum(-1)
    return total


@logabsdet.derivative
def _(delta: Value, out: Value, *operands: Value) -> LazyDeltas:
    return [delta[..., None, None] * inv(*operands).mT, None, None]


@implements(np.linalg.det)
def _det(a: Value) -> Value:
    a = squares("det", a)
    return det(a, *unbundled(lu(a), 3))


@implements(np.linalg.slogdet)
def _slogdet(a: Value) -> SlogdetResult:
    a = squares("slogdet", a)
    factors, order, sign = unbundled(lu(a), 3)
    return SlogdetResult(_sign(factors, sign), logabsdet(a, factors, order))
