"""Fourier sums as matrix products, which the compiler runs near the processor's peak.

A short one is one product. A long one is split, as by Cooley and Tukey, into a few products with
small matrices. One whose length has a large prime factor is a convolution, as by Bluestein.
"""

import math
from typing import NamedTuple

import numpy as np

from dlplugins.graph.arrays import Array
from dlplugins.graph.spec import Value
from dlplugins.ops.complex_parts import Complex
from dlplugins.ops.products import contract, letters
from dlplugins.ops.shapes import along, embed, sliced

_RADIX = 24
"""About the longest axis that a step of a split transforms."""
_LARGEST_PRIME = 256
_MOST_TERMS = 48
"""Where one product takes about so many terms for each element, splitting it gains nothing."""
_LARGEST_MATRIX = 1 << 18


class Sums(NamedTuple):
    """As `dft.Transform` has them."""

    axis: int
    period: int
    length: int
    sign: int
    scale: float
    parts: int


def fourier_sums(x: Complex, sums: Sums) -> Complex:
    given = int(x.re.shape[sums.axis])
    entries = given * sums.length
    if entries <= min(_MOST_TERMS * sums.period, _LARGEST_MATRIX):
        return _product(x, sums)
    if max(_primes(sums.period)) > _LARGEST_PRIME:
        return _by_convolution(x, sums)
    return _by_splitting(x, sums)


def _roots(turns: Array, period: int) -> Array:
    """`exp(2j * pi * turns / period)`. Quarters are taken off in integers, so they are exact."""
    quarters, rest = np.divmod(4 * (turns % period) + period // 2, period)
    angles = (rest - period // 2) * (math.pi / 2 / period)
    roots: Array = np.exp(1j * angles) * np.array([1, 1j, -1, -1j])[quarters % 4]
    return roots


def _table(values: Array, like: Complex, after: int = 0) -> Complex:
    """Constants in the dtype of `like`, which broadcast along so many last axes."""
    values = values.reshape(values.shape + (1,) * after)
    return Complex(values.real.astype(like.re.dtype), values.imag.astype(like.re.dtype))


def _product(x: Complex, sums: Sums, place: int | None = None) -> Complex:
    """By the definition. The new axis comes at `place`, or else where the old one was."""
    axis, period, length, sign, scale, wanted = sums
    turns = sign * np.outer(np.arange(x.re.shape[axis]), np.arange(length))
    matrix = _table(_roots(turns, period) * scale, x)
    own, place = letters(x.re.ndim), axis if place is None else place
    others = own.replace(own[axis], "")
    result = others[:place] + "k" + others[place:]

    def product(a: Value, b: Value) -> Value:
        return contract(a, b, labels=(own, own[axis] + "k", result))

    return Complex(*x.times(matrix, product).parts[:wanted])


def _primes(number: int) -> list[int]:
    found, prime = [], 2
    while prime * prime <= number:
        if number % prime:
            prime += 1
        else:
            found.append(prime)
            number //= prime
    return [*found, number]


def _radices(period: int) -> list[int]:
    """Its factors, as few and as even as they can be."""
    primes = _primes(period)
    radices = [1] * max(2, math.ceil(math.log2(period) / math.log2(_RADIX) - 1e-9))
    for prime in reversed(primes):
        radices[radices.index(min(radices))] *= prime
    return sorted((each for each in radices if each > 1), reverse=True)


def _resized(x: Complex, axis: int, length: int) -> Complex:
    """Cut short, or with zeros after it."""
    shape = x.re.shape
    if length <= shape[axis]:
        return x.map(lambda part: sliced(part, axis, slice(length)))
    wider = (*shape[:axis], length, *shape[axis + 1 :])
    return x.map(embed, shape=wider, region=along(wider, axis, range(shape[axis])))


def _by_splitting(x: Complex, sums: Sums) -> Complex:
    """The axis is two: the positions that are left, and then the frequencies that are found.

    Each step turns the highest digit of the first into the highest of the second, so nothing is
    left to sort. The first step skips the zeros, and the last what is not asked for, which is how
    real data costs half.
    """
    axis, left, length, sign, scale, wanted = sums
    before, after, found = x.re.shape[:axis], x.re.shape[axis + 1 :], 1
    *radices, last = _radices(left)
    for radix in radices:
        left //= radix
        digits = -(-x.re.shape[axis] // left)
        x = _resized(x, axis, digits * left).map(np.reshape, (*before, digits, left, found, *after))
        x = _product(x, Sums(axis, radix, radix, sign, 1.0, 2), axis + 1)
        turns = sign * np.outer(np.arange(left), np.arange(radix))
        x = x * _table(_roots(turns, left * radix), x, 1 + len(after))
        found *= radix
        x = x.map(np.reshape, (*before, left, found, *after))
    digits = -(-length // found)
    x = _product(x, Sums(axis, last, digits, sign, scale, wanted))
    return _resized(x.map(np.reshape, (*before, digits * found, *after)), axis, length)


def _by_convolution(x: Complex, sums: Sums) -> Complex:
    """As `2 * j * k == j**2 + k**2 - (k - j)**2`, it is a convolution, which may have any length."""
    axis, period, length, sign, scale, wanted = sums
    given, after = x.re.shape[axis], x.re.ndim - 1 - axis
    size = min(odd << (-(-(given + length - 1) // odd) - 1).bit_length() for odd in (1, 3, 5))
    chirp = _roots(sign * np.arange(max(given, length)) ** 2, 2 * period)
    lags = np.arange(1 - given, length)
    kernel = np.zeros(size, complex)
    kernel[lags] = chirp[abs(lags)].conj()
    x = fourier_sums(x * _table(chirp[:given], x, after), Sums(axis, size, size, -1, 1.0, 2))
    x = x * _table(np.fft.fft(kernel) / size, x, after)
    x = fourier_sums(x, Sums(axis, size, length, 1, scale, 2)) * _table(chirp[:length], x, after)
    return Complex(*x.parts[:wanted])
