"""The short-time Fourier transform and its inverse, with PyTorch's arguments."""

import numpy as np

from dlplugins.core.errors import ArgumentError, DTypeError, ShapeError
from dlplugins.graph.op import as_value, sum_of
from dlplugins.graph.spec import Value, real_dtype
from dlplugins.nn.convolution import positive
from dlplugins.nn.padding import pad
from dlplugins.ops.checks import guarded
from dlplugins.ops.complex_parts import as_pairs
from dlplugins.ops.elementwise import cast, floating
from dlplugins.ops.indexing import scatter
from dlplugins.ops.shapes import arange, moveaxis
from dlplugins.plugins.differentiable import Data, Output

_MOST_OVERLAPS = 16
"""Up to here, frames are put together from slices. Beyond, indexing makes a smaller graph."""


def _inexact(data: Data) -> Value:
    x = as_value(data)
    return x if np.iscomplexobj(x) else floating(x)


def _framing(
    n_fft: int, hop_length: int | None, win_length: int | None, window: Data | None, like: Value
) -> tuple[int, Value]:
    """The hop, and the window in the middle of `n_fft` zeros."""
    n_fft = positive("n_fft", n_fft)
    hop = positive("hop_length", n_fft // 4 if hop_length is None else hop_length)
    width = positive("win_length", n_fft if win_length is None else win_length)
    if width > n_fft:
        raise ArgumentError(f"`win_length` cannot exceed `n_fft`, but {width} is over {n_fft}.")
    taper = _inexact(np.ones(width) if window is None else window)
    if np.shape(taper) != (width,):
        raise ShapeError(f"`window` must have the shape ({width},), not {np.shape(taper)}.")
    dtype = real_dtype(like.dtype)
    taper = cast(taper, np.promote_types(dtype, np.complex64) if np.iscomplexobj(taper) else dtype)
    before = (n_fft - width) // 2
    return hop, taper if width == n_fft else np.pad(taper, (before, n_fft - width - before))


def _fitted(x: Value, length: int) -> Value:
    """Its last axis cut short, or with zeros after it."""
    extra = length - x.shape[-1]
    return np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, extra)]) if extra > 0 else x[..., :length]


def _places(count: int, size: int, hop: int) -> Value:
    places: Value = arange(count)[:, None] * hop + np.arange(size)
    return places


def _frames(x: Value, size: int, hop: int) -> Value:
    count, overlaps = (x.shape[-1] - size) // hop + 1, -(-size // hop)
    if overlaps > _MOST_OVERLAPS:
        return np.take(x, _places(count, size, hop), -1)
    hops = _fitted(x, (count + overlaps - 1) * hop).reshape(
        *x.shape[:-1], count + overlaps - 1, hop
    )
    pieces = [hops[..., at : at + count, : size - at * hop] for at in range(overlaps)]
    return np.concatenate(pieces, -1)


def _overlapped(frames: Value, hop: int) -> Value:
    """Adds each frame back where it came from."""
    *batch, count, size = frames.shape
    length, overlaps = (count - 1) * hop + size, -(-size // hop)
    if overlaps > _MOST_OVERLAPS:
        values = moveaxis(frames, (-2, -1), (0, 1))
        return moveaxis(scatter(values, _places(count, size, hop), shape=(length, *batch)), 0, -1)
    pieces = (_fitted(frames[..., at * hop :], hop) for at in range(overlaps))
    hops = sum_of(
        np.pad(piece, [*[(0, 0)] * len(batch), (at, overlaps - 1 - at), (0, 0)])
        for at, piece in enumerate(pieces)
    )
    assert hops is not None
    return hops.reshape(*batch, (count + overlaps - 1) * hop)[..., :length]


def stft(
    input: Data,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Data | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = True,
) -> Output:
    """From `(..., time)` to `(..., frequency, frame)`. The window takes the input's precision."""
    x = _inexact(input)
    hop, taper = _framing(n_fft, hop_length, win_length, window, x)
    is_real = not (np.iscomplexobj(x) or np.iscomplexobj(taper))
    if onesided and not is_real:
        raise DTypeError("stft cannot be `onesided` for a complex input or window.")
    if not x.ndim or x.shape[-1] + center * (n_fft // 2 * 2) < n_fft:
        raise ShapeError(f"An input of shape {x.shape} is too short for a frame of {n_fft}.")
    x = pad(x, (n_fft // 2, n_fft // 2), pad_mode) if center else x
    transform = np.fft.rfft if is_real and onesided is not False else np.fft.fft
    spectra = transform(_frames(x, n_fft, hop) * taper, norm="ortho" if normalized else None).mT
    return as_pairs(spectra) if return_complex is False else spectra


def istft(
    input: Data,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Data | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Output:
    """The signal whose `stft` is nearest to `input`. The windows must leave no gap."""
    z = as_value(input)
    if not np.iscomplexobj(z):
        raise DTypeError("istft takes the complex numbers that `stft` gives, and not real ones.")
    hop, taper = _framing(n_fft, hop_length, win_length, window, z)
    bins = np.shape(z)[-2:-1]
    onesided = bins != (n_fft,) if onesided is None else onesided
    if bins != (expected := n_fft // 2 + 1 if onesided else n_fft,):
        raise ShapeError(f"istft needs the shape (..., {expected}, frames), not {np.shape(z)}.")
    if onesided if return_complex else np.iscomplexobj(taper):
        raise ArgumentError(
            "istft needs `return_complex` for a complex window, and cannot then be `onesided`."
        )
    transform = np.fft.ifft if return_complex else np.fft.irfft
    frames = transform(z.mT, n_fft, norm="ortho" if normalized else None)
    signal = _overlapped(frames * taper, hop)
    envelope = _overlapped(np.broadcast_to(taper * taper, frames.shape[-2:]), hop)
    start = n_fft // 2 * center
    kept = slice(start, signal.shape[-1] - start if length is None else start + length)
    message = "The windows of istft leave a gap. Shorten `hop_length`, or widen the window."
    is_covered = np.abs(envelope[kept]) > 1e-11
    out = signal[..., kept] / guarded(
        envelope[kept], is_covered, error=ArgumentError, message=message
    )
    return out if length is None else _fitted(out, length)
