"""Resizing of (batch, channels, ...), one axis at a time."""

import numpy as np
from numpy.typing import ArrayLike

from dlplugins.core.errors import ArgumentError, ShapeError, UnsupportedError
from dlplugins.graph.spec import Value
from dlplugins.nn.adaptive_pooling import adapted
from dlplugins.nn.convolution import per_axis
from dlplugins.nn.pooling import with_space
from dlplugins.plugins.differentiable import Data, Ints, Output

_MODES = ("nearest", "linear", "bilinear", "trilinear", "bicubic", "area")
_SHARPNESS = -0.75


def cubic_shares(t: Value) -> list[Value]:
    """Of four pixels, at `t` of the way from the second to the third (Keys, 1981)."""

    def near(d: Value) -> Value:
        return ((_SHARPNESS + 2) * d - (_SHARPNESS + 3)) * d * d + 1

    rest = 1 - t
    return [_SHARPNESS * t * rest * rest, near(t), near(rest), _SHARPNESS * rest * t * t]


def _cubic(x: Value, axis: int, places: np.ndarray) -> Value:
    below = np.floor(places)
    pixels = np.clip(below.astype(int) + np.arange(-1, 3)[:, None], 0, x.shape[axis] - 1)
    shares = np.stack(cubic_shares(places - below)).astype(x.dtype)
    taps = np.take(x, pixels, axis) * shares.reshape(4, -1, *[1] * (x.ndim - axis - 1))
    return taps.sum(axis)  # type: ignore[no-any-return]


def _resized(x: Value, axis: int, length: int, step: float, mode: str, aligned: bool) -> Output:
    """`step` is the distance in the input from one output to the next."""
    old, places = x.shape[axis], np.arange(length, dtype=float)
    if mode == "nearest":
        # In float32, as PyTorch does: the rounding decides the places that fall on a boundary.
        nearest = np.minimum((places.astype(np.float32) * np.float32(step)).astype(int), old - 1)
        if length % old == 0 and np.array_equal(nearest, places // (length // old)):
            return np.repeat(x, length // old, axis)
        return np.take(x, nearest, axis)
    places = places * (old - 1) / max(length - 1, 1) if aligned else (places + 0.5) * step - 0.5
    if mode == "bicubic":
        return _cubic(x, axis, places)
    if length == old:
        return x
    places = np.maximum(places, 0)
    below = np.minimum(places.astype(int), old - 1)
    share = (places - below).astype(x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
    above = np.minimum(below + 1, old - 1)
    return np.take(x, below, axis) * (1 - share) + np.take(x, above, axis) * share


def interpolate(
    input: Data,
    size: Ints | None = None,
    scale_factor: ArrayLike | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Output:
    """Resizes to `size` or by `scale_factor`.

    `mode` is "nearest", "linear", "bilinear", "trilinear", "bicubic" or "area".
    """
    x = with_space("interpolate", input)
    if mode not in _MODES:
        raise UnsupportedError(f"`interpolate` does not support the mode {mode!r}, only {_MODES}.")
    if mode == "bicubic" and x.ndim != 4:
        raise ShapeError(f'"bicubic" needs (batch, channels, height, width), not {x.shape}.')
    if (size is None) == (scale_factor is None) or (mode in ("nearest", "area") and align_corners):
        raise ArgumentError(
            'Give one of `size` and `scale_factor`, and no `align_corners` for "nearest" or "area".'
        )
    space = np.array(x.shape[2:])
    if scale_factor is None:
        lengths = per_axis("size", size, len(space), 1)
        scales = lengths / space
    else:
        scales = np.asarray(scale_factor)
        if scales.shape not in ((), (1,), space.shape) or not np.all(space * scales >= 1):
            raise ArgumentError(
                f"A `scale_factor` of {scale_factor!s} cannot resize {x.shape[2:]}. Give one for all "
                "axes or for each, which leaves a length of at least 1."
            )
        scales = np.broadcast_to(scales, space.shape)
        lengths = per_axis("size", np.floor(space * scales).astype(int), len(space), 1)
    if mode == "area":
        return adapted(x, lengths)
    # PyTorch's kernel for small images keeps or doubles each pixel, if the size comes out so.
    ignores_fractions = mode == "nearest" and len(lengths) == 2 and sum(lengths) <= 128
    axes = list(enumerate(zip(lengths, scales, strict=True), 2))
    if mode == "bicubic" and scales[0] > 1:
        axes.reverse()  # The last axis is the slow one, so it goes while there are fewer rows.
    for axis, (length, scale) in axes:
        if ignores_fractions and length / x.shape[axis] in (1, 2):
            scale = length / x.shape[axis]
        x = _resized(x, axis, length, 1 / scale, mode, bool(align_corners))
    return x


upsample = interpolate
