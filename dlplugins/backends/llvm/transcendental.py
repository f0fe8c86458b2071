"""Inline exponentials and logarithms: reduce the argument, then sum a short series."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from dlplugins.backends.llvm.vectors import Vector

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
    """The lesser of `x` and `limit`. NaN stays NaN."""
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
    integer = shifted.view(form.bits) - rounder.view(form.bits)
    return integer, (r * r).intrinsic("fmuladd", series, r)


def _power_of_two(n: Vector, like: Vector) -> Vector:
    form = _FORMATS[like.dtype.itemsize]
    return ((n + form.bias) << form.mantissa).view(like.dtype)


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
    result = fraction.intrinsic("fmuladd", first, first) * _power_of_two(n - half, x)
    return vanishes.where(0, result)


def _expm1_in_range(x: Vector) -> Vector:
    n, fraction = _reduced(x)
    half = _power_of_two(n - 1, x)
    return half.intrinsic("fmuladd", fraction, half - 0.5) * 2


def _unless_tiny(x: Vector, result: Vector) -> Vector:
    """For functions that are `x` itself near 0. It keeps subnormals and the sign of zero."""
    return (abs(x) < float(np.finfo(x.dtype).eps) / 4).where(x, result)


def expm1(x: Vector) -> Vector:
    return _unless_tiny(x, _expm1_in_range((x < -50).where(-50, at_most(x, _overflow(x)))))


def tanh(x: Vector) -> Vector:
    grown = _expm1_in_range(at_most(abs(x), 20) * 2)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def log(x: Vector) -> Vector:
    form = _FORMATS[x.dtype.itemsize]
    subnormal = x < float(np.finfo(x.dtype).smallest_normal)
    bits = subnormal.where(x * 2.0**form.mantissa, x).view(form.bits)
    # x = 2**n * (1 + f), with 1 + f between the square roots of 1/2 and of 2.
    n = (bits - x.like(math.sqrt(0.5)).view(form.bits)) >> form.mantissa
    f = (bits - (n << form.mantissa)).view(x.dtype) - 1
    exponent = n.astype(np.int32).astype(x.dtype) - subnormal.where(x.like(form.mantissa), 0)
    # log(1 + f) = 2 atanh(s), arranged so that the leading term, f, is exact.
    s = f / (f + 2)
    tail = s * s * polynomial(s * s, [2 / (2 * k + 3) for k in range(form.log_terms)])
    small = s.intrinsic("fmuladd", tail - f, exponent * _LN2_LOW)
    result = exponent.intrinsic("fmuladd", _LN2_HIGH, f + small)
    special = x.equals(0).where(-math.inf, (x < 0).where(math.nan, x))
    ordinary = (x > 0) & (x < math.inf)
    return ordinary.where(result, special)


def log1p(x: Vector) -> Vector:
    rounded = x + 1
    ordinary = (rounded > 0) & (rounded < math.inf)
    # The correction restores what rounding the sum lost.
    return _unless_tiny(x, log(rounded) + ordinary.where((x - (rounded - 1)) / rounded, 0))


def in_single(library: str) -> Callable[[Callable[..., Vector]], Callable[..., Vector]]:
    """For a formula that is good to float32 alone. Float64 goes to the C library."""
    return lambda formula: (
        lambda x, *others: (
            formula(x, *others) if x.dtype.itemsize == 4 else x.library(library, *others)
        )
    )


@cache
def fitted(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """A polynomial through the Chebyshev points of an interval, which is close to the best one."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return list(series.convert(kind=np.polynomial.Polynomial).coef)


@cache
def _erf_series() -> tuple[float, list[float]]:
    """The slope at 0 of `erfc(x) ** -0.25`, and a polynomial for the rest of it, over `x`."""
    x = 2 + 2 * np.cos(np.linspace(0, np.pi, 200)[:-1])
    tail = np.vectorize(math.erfc)(x)
    weights = x * tail**1.25 / (1 - tail)  # By what each point does to the relative error.
    series = np.polynomial.polynomial.polyfit(x, np.expm1(-np.log(tail) / 4) / x, 10, w=weights)
    slope = float(np.float32(series[0]))
    return slope, [series[0] - slope, *series[1:]]


@in_single("erf")
def erf(x: Vector) -> Vector:
    """It is `1 - (1 + u) ** -4` for a polynomial `u`, arranged so that nothing cancels."""
    size, (slope, rest) = at_most(abs(x), 4), _erf_series()  # Beyond 4, it rounds to 1.
    u = size.intrinsic("fmuladd", slope, size * polynomial(size, rest))
    for _ in range(2):
        u = u.intrinsic("fmuladd", u, u + u)
    return (u / (u + 1)).intrinsic("copysign", x)


@in_single("pow")
def power(base: Vector, exponent: Vector) -> Vector:
    result = exp(exponent.astype(float) * log(base.astype(float))).astype(base.dtype)
    ordinary = (base > 0) & (base < math.inf) & (abs(exponent) < math.inf)
    return result.patched(~ordinary, lambda: base.library("pow", exponent))


@in_single("cbrt")
def cbrt(x: Vector) -> Vector:
    return exp(log(abs(x).astype(float)) * (1 / 3)).astype(x.dtype).intrinsic("copysign", x)


@in_single("hypot")
def hypot(a: Vector, b: Vector) -> Vector:
    x, y = a.astype(float), b.astype(float)
    length = (x * x + y * y).intrinsic("sqrt").astype(a.dtype)
    return (abs(a).equals(math.inf) | abs(b).equals(math.inf)).where(math.inf, length)


@in_single("exp2")
def exp2(x: Vector) -> Vector:
    return exp(x.astype(float) * math.log(2)).astype(x.dtype)


def _logarithm(base: int, x: Vector) -> Vector:
    """Through double precision, so that it is exact at powers of the base."""
    return (log(x.astype(float)) * (1 / math.log(base))).astype(x.dtype)


def _log_sum(scale: float, a: Vector, b: Vector) -> Vector:
    excess = log1p(exp(-abs(a - b) * scale)) * (1 / scale)
    return a.equals(b).where(a + math.log(2) / scale, (a > b).where(a, b) + excess)


def _with_huge(x: Vector, ordinary: Vector, library: str) -> Vector:
    """For results whose intermediate values overflow before they do."""
    return ordinary.patched(abs(x) > 80, lambda: x.library(library))


def sinh(x: Vector) -> Vector:
    grown = _expm1_in_range(at_most(abs(x), 80))
    result = ((grown + grown / (grown + 1)) * 0.5).intrinsic("copysign", x)
    return _with_huge(x, _unless_tiny(x, result), "sinh")


def cosh(x: Vector) -> Vector:
    grown = exp(abs(x))
    return _with_huge(x, (grown + 1 / grown) * 0.5, "cosh")


def arcsinh(x: Vector) -> Vector:
    size, square = abs(x), x * x
    result = log1p(size + square / (1 + (1 + square).intrinsic("sqrt"))).intrinsic("copysign", x)
    return result.patched(size > 1e18, lambda: x.library("asinh"))


def arccosh(x: Vector) -> Vector:
    excess = x - 1
    result = log1p(excess + (excess * (x + 1)).intrinsic("sqrt"))
    return result.patched((x > 1e18) | (x < 1), lambda: x.library("acosh"))


def arctanh(x: Vector) -> Vector:
    size = abs(x)
    return _unless_tiny(x, (log1p((size + size) / (1 - size)) * 0.5).intrinsic("copysign", x))


FUNCTIONS: dict[str, Callable[..., Vector]] = {
    **{each.__name__: each for each in (exp, expm1, log, log1p)},
    **{each.__name__: each for each in (sinh, cosh, tanh, arcsinh, arccosh, arctanh)},
    "exp2": exp2,
    "log2": in_single("log2")(partial(_logarithm, 2)),
    "log10": in_single("log10")(partial(_logarithm, 10)),
    "logaddexp": partial(_log_sum, 1.0),
    "logaddexp2": partial(_log_sum, math.log(2)),
    "erf": erf,
    "cbrt": cbrt,
    "hypot": hypot,
}
