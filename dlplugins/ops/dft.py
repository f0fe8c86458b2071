"""The discrete Fourier transform of one axis, on real and imaginary parts.

Every form in `np.fft` is this one linear map, and so is the derivative of each.
"""

from typing import NamedTuple

import numpy as np

from dlplugins.graph.op_types import Composite, LazyDeltas, bundle, unbundled
from dlplugins.graph.spec import Parts, Result, Value, spec_of
from dlplugins.ops.bodies import each_or_zeros
from dlplugins.ops.complex_parts import Complex, joined
from dlplugins.ops.dft_algorithms import Sums, fourier_sums


class Transform(NamedTuple):
    """`out[k] = scale * sum(x[j] * exp(sign * 2j * pi * j * k / period))`, for `k` below `length`.

    The axis may be shorter than `period`, which stands for zeros after it.
    """

    axis: int
    period: int
    length: int
    sign: int
    scale: float
    parts: int = 2
    """With 1, only the real part is found."""
    doubles: int = 0
    """Counts twice what stands for a conjugate too: -1 among the operand, and 1 in the result."""


def _weights(length: int, period: int, x: Value, axis: int) -> np.ndarray:
    places = np.arange(length).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return np.where(2 * places % period == 0, 1, 2).astype(x.dtype)


@Composite
def dft(*parts: Value, transform: Transform) -> Value:
    """Takes the real part, and the imaginary one if there is any. Gives a bundle of the same."""
    axis, period, count, sign, scale, wanted, doubles = transform
    x = Complex(*parts)
    if doubles < 0:
        x = x.map(np.multiply, _weights(x.re.shape[axis], period, x.re, axis))
    out = fourier_sums(x, Sums(axis, period, count, sign, scale, wanted))
    if doubles > 0:
        out = out.map(np.multiply, _weights(count, period, out.re, axis))
    return bundle(*out.parts)


@dft.interpreted  # type: ignore[arg-type]
def _(*parts: Value, transform: Transform) -> Result:
    axis, period, count, sign, scale, wanted, doubles = transform
    x = parts[0] if len(parts) == 1 else joined(*parts)
    out: np.ndarray
    if doubles < 0:
        out = np.fft.irfft(x if sign > 0 else x.conj(), period, axis, "forward")
    elif len(parts) == 1 and count <= period // 2 + 1:
        out = np.fft.rfft(x, period, axis)
        out = out if sign < 0 else out.conj()
    else:
        out = np.fft.fft(x, period, axis) if sign < 0 else np.fft.ifft(x, period, axis, "forward")
    out = out[(slice(None),) * axis + (slice(count),)] * scale
    if doubles > 0:
        out *= _weights(count, period, parts[0], axis)
    return (out.real, out.imag)[:wanted]


@dft.derivative
def _(deltas: Parts, out: Value, *parts: Value, transform: Transform) -> LazyDeltas:
    like = spec_of(next(iter(deltas.values())))
    given = each_or_zeros(deltas, [like] * (max(deltas) + 1))
    adjoint = transform._replace(
        length=int(parts[0].shape[transform.axis]),
        sign=-transform.sign,
        parts=len(parts),
        doubles=-transform.doubles,
    )
    return unbundled(dft(*given, transform=adjoint), len(parts))


def transformed(x: Complex, transform: Transform) -> Complex:
    return Complex(*unbundled(dft(*x.parts, transform=transform), transform.parts))
