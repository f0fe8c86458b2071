"""The pseudo-inverse and least squares. Their derivatives hold the rank fixed.

They work in float64, as NumPy's do: its default cutoffs are far below the rounding of float32.
"""

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.op import as_value
from dlplugins.graph.op_types import Composite, LazyDeltas
from dlplugins.graph.sizes import larger
from dlplugins.graph.spec import FLOAT64, Value
from dlplugins.ops.elementwise import cast, floating, stop_gradient
from dlplugins.ops.linalg.lapack import identity_like, matrices, system
from dlplugins.ops.linalg.spectra import SVDResult, decomposed, symmetrised

_EPSILON = float(np.finfo(FLOAT64).eps)
_PINV_CUTOFF = 1e-15


@Composite
def _pseudo_inverse(a: Value, u: Value, reciprocals: Value, vh: Value) -> Value:
    return (vh.mT * reciprocals[..., None, :]) @ u.mT


@_pseudo_inverse.derivative
def _(delta: Value, p: Value, a: Value, *_: Value) -> LazyDeltas:
    """It divides by no gap, and forms no square of the longer side."""
    if is_wide := a.shape[-2] < a.shape[-1]:
        delta, p, a = delta.mT, p.mT, a.mT
    inner, projection = p @ delta.mT, p @ a
    of_a = (delta.mT - a @ inner) @ (p @ p.mT)
    of_a = of_a + p.mT @ (inner @ (identity_like(projection) - projection) - inner.mT)
    return [of_a.mT if is_wide else of_a, None, None, None]


@Composite
def _truncated(a: Value, u: Value, s: Value, vh: Value, is_kept: Value) -> Value:
    """Only its derivative is needed: the values that are dropped still turn the kept vectors."""
    return (u * np.where(is_kept, s, 0)[..., None, :]) @ vh


@_truncated.derivative
def _(
    delta: Value, out: Value, a: Value, u: Value, s: Value, vh: Value, is_kept: Value
) -> LazyDeltas:
    kept, dropped = (np.where(test, s, 0) for test in (is_kept, ~is_kept))
    is_across = is_kept[..., None] != is_kept[..., None, :]
    large, small = (each[..., None] + each[..., None, :] for each in (kept, dropped))
    # Where nothing is dropped the vectors play no part, and so neither do their ties.
    u, vh = (np.where(is_kept[..., None].all(-2, keepdims=True), 0, each) for each in (u, vh))
    turned = u.mT @ delta @ vh.mT
    gaps = np.where(is_across, (large - small) * (large + small), 1)
    extra = np.where(is_across, small * (small * turned + large * turned.mT) / gaps, 0)
    ignored = np.where(is_kept[..., None] | is_kept[..., None, :], 0, turned)
    return [delta + u @ (extra - ignored) @ vh, None, None, None, None]


def _inverted(a: Value, cutoff: object, is_rounding: bool) -> tuple[Value, Value, SVDResult]:
    """The pseudo-inverse, which singular values it kept, and the SVD, all in float64."""
    a = cast(a, FLOAT64)
    u, s, vh = parts = decomposed(a)
    is_kept = s > cast(as_value(cutoff), FLOAT64)[..., None] * s[..., :1]
    given = map(stop_gradient, (u, np.where(is_kept, 1 / np.where(is_kept, s, 1), 0), vh))
    a = a if is_rounding else _truncated(a, *parts, is_kept)
    return _pseudo_inverse(a, *given), is_kept, parts


@implements(np.linalg.pinv)
def _pinv(a: Value, rcond: object = None, hermitian: bool = False, *, rtol: object = ...) -> Value:
    a = symmetrised("pinv", a) if hermitian else matrices("pinv", a)
    if rcond is not None and rtol is not ...:
        raise ArgumentError("`rtol` and `rcond` cannot both be given.")
    if rtol is None:
        rtol = larger(*a.shape[-2:]) * float(np.finfo(a.dtype).eps)
    cutoff = rcond if rtol is ... else rtol
    inverse, *_ = _inverted(a, _PINV_CUTOFF if cutoff is None else cutoff, cutoff is None)
    return cast(inverse, a.dtype)


@implements(np.linalg.lstsq)
def _lstsq(a: object, b: object, rcond: float | None = None) -> tuple[Value, Value, Value, Value]:
    """No shape may depend on the rank, so a tall matrix gives its residuals whatever that is."""
    a, b = floating(a), floating(b)
    if a.ndim != 2 or b.ndim not in (1, 2):
        raise ShapeError(
            f"lstsq takes one matrix and its right sides, not {a.shape} and {b.shape}."
        )
    a, columns = system("lstsq", matrices("lstsq", a), b)
    if rcond is None:
        inverse, is_kept, parts = _inverted(a, larger(*a.shape) * _EPSILON, True)
    else:  # LAPACK takes a cutoff that would keep all or nothing to mean its own precision.
        is_usable = 0 < rcond < 1
        inverse, is_kept, parts = _inverted(a, rcond if is_usable else _EPSILON / 2, not is_usable)
    x = inverse @ columns
    residuals = np.square(columns - a @ x).sum(0)[: None if a.shape[0] > a.shape[1] else 0]
    x, residuals, s = (cast(each, a.dtype) for each in (x, residuals, parts.S))
    return x.squeeze(-1) if b.ndim == 1 else x, residuals, is_kept.sum(dtype=np.int32), s
