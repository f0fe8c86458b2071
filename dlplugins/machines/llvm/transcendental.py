"""Inline exponentials and logarithms: reduce the argument, then sum a short series."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dlplugins.machines.llvm.vectors import Vector

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058e-4


class _Format(NamedTuple):
    bits: type
    mantissa: int
    bias: int
    exp_terms: int
    log_terms: int


_FORMATS = {4: _Format(np.int32, 23, 127, 7, 4), 8: _Format(np.int64, 52, 1023, 13, 10)}


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """By Horner's rule. The coefficients start at the constant term."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.intrinsic("fmuladd", x, coefficient)
    return total


def at_most(x: Vector, limit: float) -> Vector:
    """NaN stays NaN."""
    return (x > limit).where(limit, x)


def _reduced(x: Vector) -> tuple[Vector, Vector]:
    """An integer `n` and `expm1(r)`, where `x = n ln 2 + r`."""
    form = _FORMATS[x.dtype.itemsize]
    # Adding this pushes the fraction out of the mantissa, and leaves the integer in its low bits.
    rounder = x.like(1.5 * 2**form.mantissa)
    shifted = x.intrinsic("fmuladd", 1 / math.log(2), rounder)
    n = shifted - rounder
    r = n.intrinsic("fmuladd", -_LN2_LOW, n.intrinsic("fmuladd", -_LN2_HIGH, x))
    series = polynomial(r, [1 / math.factorial(k) for k in range(2, form.exp_terms + 1)])
    return shifted.view(form.bits) - rounder.view(form.bits), (r * r).intrinsic(
        "fmuladd", series, r
    )


def _power_of_two(n: Vector, like: Vector) -> Vector:
    form = _FORMATS[like.dtype.itemsize]
    power: Vector = ((n + form.bias) << form.mantissa).view(like.dtype)
    return power


def _overflow(x: Vector) -> float:
    return (_FORMATS[x.dtype.itemsize].bias + 1.1) * math.log(2)


def exp(x: Vector) -> Vector:
    form = _FORMATS[x.dtype.itemsize]
    # What would underflow is kept out of the arithmetic, where it is slow on some processors.
    vanishes = x < -(form.bias + form.mantissa) * math.log(2)
    n, fraction = _reduced(vanishes.where(0, at_most(x, _overflow(x))))
    # Two factors, since 2**n itself may be out of range when the result is not.
    half = n >> 1
    first = _power_of_two(half, x)
    return vanishes.where(
        0, fraction.intrinsic("fmuladd", first, first) * _power_of_two(n - half, x)
    )


def _expm1_in_range(x: Vector) -> Vector:
    n, fraction = _reduced(x)
    half = _power_of_two(n - 1, x)
    result: Vector = half.intrinsic("fmuladd", fraction, half - 0.5) * 2
    return result


def _unless_tiny(x: Vector, result: Vector) -> Vector:
    """For functions that are `x` itself near 0. It keeps subnormals and the sign of zero."""
    return (abs(x) < np.finfo(x.dtype).eps / 4).where(x, result)


def expm1(x: Vector) -> Vector:
    return _unless_tiny(x, _expm1_in_range((x < -50).where(-50, at_most(x, _overflow(x)))))


def tanh(x: Vector) -> Vector:
    grown = _expm1_in_range(at_most(abs(x), 20) * 2)
    result: Vector = (grown / (grown + 2)).intrinsic("copysign", x)
    return result


def log(x: Vector) -> Vector:
    form = _FORMATS[x.dtype.itemsize]
    subnormal = x < np.finfo(x.dtype).smallest_normal
    bits = subnormal.where(x * 2.0**form.mantissa, x).view(form.bits)
    # x = 2**n * (1 + f), with 1 + f between the square roots of 1/2 and of 2.
    n = (bits - x.like(math.sqrt(0.5)).view(form.bits)) >> form.mantissa
    f = (bits - (n << form.mantissa)).view(x.dtype) - 1
    exponent = n.astype(np.int32).astype(x.dtype) - subnormal.where(x.like(form.mantissa), 0)
    # log(1 + f) = 2 atanh(s), arranged so that the leading term, f, is exact.
    s = f / (f + 2)
    tail = s * s * polynomial(s * s, [2 / (2 * k + 3) for k in range(form.log_terms)])
    result = exponent * _LN2_HIGH + (f - (s * (f - tail) - exponent * _LN2_LOW))
    special = x.equals(0).where(-math.inf, (x < 0).where(math.nan, x))
    ordinary: Vector = (x > 0) & (x < math.inf)
    return ordinary.where(result, special)


def log1p(x: Vector) -> Vector:
    rounded = x + 1
    ordinary: Vector = (rounded > 0) & (rounded < math.inf)
    # The correction restores what rounding the sum lost.
    return _unless_tiny(x, log(rounded) + ordinary.where((x - (rounded - 1)) / rounded, 0))
