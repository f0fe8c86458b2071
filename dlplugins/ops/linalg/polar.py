"""`U @ Vh`, and the nuclear norm, whose gradient it is.

These take the SVD as a given, and give the delta to the matrix. Their derivatives divide by sums of
singular values and never by gaps, and so hold at ties, to any order.
"""

from dlplugins.graph.node import Node
from dlplugins.graph.op_types import Composite, LazyDeltas, pick
from dlplugins.graph.spec import Value
from dlplugins.ops.elementwise import chain, stop_gradient
from dlplugins.ops.linalg.lapack import identity_like
from dlplugins.ops.linalg.spectra import decomposed, svd


@Composite
def _lyapunov(h: Value, c: Value, s: Value, vh: Value, is_skew: bool) -> Value:
    """The `x` of `h @ x + x @ h == c`, where `h` is symmetric, with those values and vectors.

    For the skew part of `c`, one of the values may be 0.
    """
    turned = vh @ c @ vh.mT
    turned = (turned - turned.mT) * 0.5 if is_skew else turned
    return vh.mT @ chain(turned, 1 / (s[..., None] + s[..., None, :])) @ vh


@_lyapunov.derivative
def _(delta: Value, x: Value, h: Value, c: Value, s: Value, vh: Value, is_skew: bool) -> LazyDeltas:
    of_c = _lyapunov(h, delta, s, vh, is_skew=is_skew)
    return [lambda: -(of_c @ x.mT + x.mT @ of_c), of_c, None, None]


@Composite
def polar(a: Value, u: Value, s: Value, vh: Value) -> Value:
    """The nearest matrix with orthonormal columns, or rows."""
    return u @ vh


@polar.derivative
def _(delta: Value, q: Value, a: Value, u: Value, s: Value, vh: Value) -> LazyDeltas:
    if is_wide := a.shape[-2] < a.shape[-1]:
        delta, q, a, vh = delta.mT, q.mT, a.mT, u.mT
    h, turned = q.mT @ a, q.mT @ delta
    of_a = q @ _lyapunov(h, 2 * turned, s, vh, is_skew=True)
    if a.shape[-2] != a.shape[-1]:
        inverse = _lyapunov(h, 2 * identity_like(h), s, vh, is_skew=False)
        of_a = of_a + (delta - q @ turned) @ inverse
    return [of_a.mT if is_wide else of_a, None, None, None]


@Composite
def _sum_of_values(a: Value, u: Value, s: Value, vh: Value) -> Value:
    return s.sum(-1)


@_sum_of_values.derivative
def _(delta: Value, out: Value, a: Value, u: Value, s: Value, vh: Value) -> LazyDeltas:
    """As `abs` does, a singular value of 0 takes the subgradient 0."""
    slope = polar(a, u * (s != 0)[..., None, :], s, vh)
    return [delta[..., None, None] * slope, None, None, None]


def nuclear_norm(a: Value) -> Value:
    return _sum_of_values(a, *decomposed(stop_gradient(a)))


def as_polar(u: Node, vh: Node) -> Value | None:
    """The product of two results of `pick`, if they are the two sides of one SVD."""
    whole = u.operands[0]
    if whole.op is not svd or vh.operands[0] is not whole or u.shape[-1] != vh.shape[-2]:
        return None
    if [dict(each.params)["part"] for each in (u, vh)] != [0, 2]:
        return None
    return polar(whole.operands[0], *map(stop_gradient, (u, pick(whole, part=1), vh)))
