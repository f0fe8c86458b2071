"""`np.fft`. Float32 gives complex64."""

import math
from functools import partial
from typing import Any

import numpy as np

from dlplugins.core.errors import ArgumentError, DTypeError, ShapeError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.op import as_value, filled
from dlplugins.graph.spec import FLOAT32, FLOAT64, Spec, Value, real_dtype
from dlplugins.ops.complex_parts import Complex, on_complex
from dlplugins.ops.dft import Transform, transformed
from dlplugins.ops.shapes import integers, normal_axes, normal_axis, sliced

# For each function of one axis: the sign of its exponent, and whether it is an inverse.
_DIRECTIONS = {
    "fft": (-1, False),
    "ifft": (1, True),
    "rfft": (-1, False),
    "irfft": (1, True),
    "hfft": (-1, False),
    "ihfft": (1, True),
}
_FROM_REAL, _TO_REAL = ("rfft", "ihfft"), ("irfft", "hfft")


@on_complex
def fft(x: Value, kind: str, axis: int, period: int | None, norm: str) -> Value:
    """One axis, by NumPy's function `kind`. Its length is `period`, or else follows from the axis."""
    (sign, is_inverse), given = _DIRECTIONS[kind], int(x.shape[axis])
    if period is None:
        period = 2 * (given - 1) if kind in _TO_REAL else given
    if period < 1:
        raise ShapeError(f"{kind} needs at least one point, not {period}.")
    if kind in _FROM_REAL and x.dtype.kind == "c":
        raise DTypeError(f"{kind} takes real numbers, not {x.dtype}. Use `fft`, or take `.real`.")
    dtype = np.promote_types(real_dtype(x.dtype), FLOAT32) if x.dtype.kind in "fc" else FLOAT64
    half, is_divided = period // 2 + 1, is_inverse != (norm == "forward")
    scale = 1 / math.sqrt(period) if norm == "ortho" else 1 / period if is_divided else 1.0
    if kind in _TO_REAL:
        used, transform = half, Transform(axis, period, period, sign, scale, 1, -1)
    else:
        length = half if kind in _FROM_REAL else period
        used, transform = period, Transform(axis, period, length, sign, scale)
    if not given:
        x = filled(Spec((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype), 0)
    parts = Complex.of(x).astype(dtype)
    if given > used:
        parts = parts.map(lambda part: sliced(part, axis, slice(used)))
    out = transformed(parts, transform)
    return out.re if kind in _TO_REAL else out.whole()


def _one_axis(
    kind: str, a: object, n: Any = None, axis: int = -1, norm: str | None = None
) -> Value:
    if norm not in (None, "backward", "ortho", "forward"):
        raise ArgumentError(f'`norm` must be "backward", "ortho" or "forward", not {norm!r}.')
    x, period = as_value(a), None if n is None else int(*integers(n, "`n`"))
    axis = normal_axis(axis, np.ndim(x))
    return fft(x, kind=kind, axis=axis, period=period, norm=norm or "backward")


def _many_axes(
    kind: str, a: object, s: Any = None, axes: Any = None, norm: str | None = None
) -> Value:
    """`kind` is for the last of the axes. The others are complex."""
    x = as_value(a)
    lengths = None if s is None else integers(s, "`s`")
    if axes is None:
        axes = range(-(np.ndim(x) if lengths is None else len(lengths)), 0)
    axes = [normal_axis(axis, np.ndim(x)) for axis in integers(axes, "`axes`")]
    if lengths is not None and len(lengths) != len(axes):
        raise ShapeError(f"`s` has {len(lengths)} lengths for {len(axes)} axes.")
    pairs = zip(lengths or [None] * len(axes), axes, strict=True)
    kinds = [*[kind.replace("r", "")] * (len(axes) - 1), kind]
    steps = [
        (k, x.shape[axis] if n == -1 else n, axis)
        for k, (n, axis) in zip(kinds, pairs, strict=False)
    ]
    for each, n, axis in steps if kind in _TO_REAL else reversed(steps):
        x = _one_axis(each, x, n, axis, norm)
    return x


def _two_axes(
    kind: str, a: object, s: Any = None, axes: Any = (-2, -1), norm: str | None = None
) -> Value:
    return _many_axes(kind, a, s, axes, norm)


def _shifted(direction: int, x: object, axes: object = None) -> Value:
    x = as_value(x)
    chosen = tuple(range(x.ndim)) if axes is None else normal_axes(axes, x.ndim)
    return np.roll(x, [direction * (x.shape[axis] // 2) for axis in chosen], chosen)


for _kind in _DIRECTIONS:
    implements(getattr(np.fft, _kind))(partial(_one_axis, _kind))
    if "h" not in _kind:
        implements(getattr(np.fft, f"{_kind}2"))(partial(_two_axes, _kind))
        implements(getattr(np.fft, f"{_kind}n"))(partial(_many_axes, _kind))
implements(np.fft.fftshift)(partial(_shifted, 1))
implements(np.fft.ifftshift)(partial(_shifted, -1))
