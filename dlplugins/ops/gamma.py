"""The logarithm of the gamma function, its derivatives, and that of the beta function."""

import itertools
import math
from fractions import Fraction
from functools import cache

import numpy as np

from dlplugins.graph.op_types import LazyDeltas
from dlplugins.graph.spec import FLOAT64, Value
from dlplugins.ops.approximating import fitted, piecewise, polynomial, set_slope
from dlplugins.ops.elementwise import cast, chain

_FAR = 8
"""From here on, the asymptotic series serve."""
_LOG_ROOT_TAU = 0.9189385332046728
_DIGAMMA_ROOT = Fraction("1.4616321449683623412626595423257213284682")


def _is_pole(x: Value) -> Value:
    found: Value = (x <= 0) & (x == np.rint(x))
    return found


def _stirling_error(z: Value) -> Value:
    inverse = 1 / z
    return inverse * fitted("gammaln_far", inverse * inverse)


@piecewise
def gammaln(x: Value) -> Value:
    z = np.abs(x)
    log, is_small = np.log(z), z < 0.5
    # The zeros at 1 and 2 are factors, so that the error beside them is relative.
    zeros = (z - 1) * np.where(is_small, z, z - 2)
    near = zeros * fitted("gammaln_near", np.where(is_small, z + 1, z)) - np.where(is_small, log, 0)
    far = (z - 0.5) * (log - 1) + (_stirling_error(z) + (_LOG_ROOT_TAU - 0.5))
    positive = np.where(z < _FAR, near + 0, far)  # Adding 0 makes -0 into 0.
    offset = np.abs(z - np.rint(z))
    reflected = -np.log(offset * fitted("sine", offset * offset)) - (log + positive)
    negative = np.where(offset == 0, math.inf, reflected)
    return np.where(np.isfinite(x), np.where(x < 0, negative, positive), x)


def _cotangent(x: Value) -> Value:
    """`pi cot(pi x)`."""
    offset = x - np.rint(x)
    return (0.5 - offset) * (0.5 + offset) * fitted("cotangent", offset * offset) / offset


@piecewise
def digamma(x: Value) -> Value:
    z = np.where(x < 0, 1 - x, x)
    inverse, root = 1 / z, float(x.dtype.type(float(_DIGAMMA_ROOT)))
    from_root = (z - root) - float(_DIGAMMA_ROOT - Fraction(root))
    near = from_root * fitted("digamma_near", z) * inverse
    far = np.log(z) - inverse * (0.5 + inverse * fitted("digamma_far", inverse * inverse))
    positive = np.where(z < _FAR, near, far)
    return np.where(x < 0, np.where(x == np.rint(x), math.nan, positive - _cotangent(x)), positive)


@cache
def _bernoulli(n: int) -> Fraction:
    earlier = sum(math.comb(n + 1, k) * _bernoulli(k) for k in range(n))
    return Fraction(-earlier, n + 1) if n else Fraction(1)


@cache
def _euler_maclaurin(power: int, bits: int) -> tuple[int, list[float]]:
    """For the sum of `(z + k) ** -power`: how many terms to add up, and a series for the rest."""
    count = bits // 8
    *series, dropped = (
        float(_bernoulli(2 * k) * math.perm(power + 2 * k - 2, 2 * k - 1) / math.factorial(2 * k))
        for k in range(1, count + 2)
    )
    # Against the first term, the one that is dropped is largest where z = terms * worst.
    worst = power / (2 * count + 1)
    error = abs(dropped) * (worst / (worst + 1)) ** power / (worst + 1) ** (2 * count + 1)
    allowed = 2.0 ** (-26 if bits == 32 else -55)
    return next(n for n in itertools.count(1) if error < allowed * n ** (2 * count + 1)), series


@cache
def _cotangent_derivative(order: int) -> list[float]:
    """As a polynomial in `c = pi cot(pi x)`, whose own derivative is `-(pi**2 + c**2)`."""
    found = np.polynomial.Polynomial([0, 1])
    for _ in range(order):
        found = found.deriv() * np.polynomial.Polynomial([-(math.pi**2), 0, -1])
    return list(map(float, found.coef))


def _whole_power(x: Value, power: int) -> Value:
    if power == 1:
        return x
    half = _whole_power(x, power // 2)
    return half * half * x if power % 2 else half * half


@piecewise
def polygamma(x: Value, order: int) -> Value:
    """Of an order from 1 up. It works in float64, since the powers magnify rounding."""
    terms, series = _euler_maclaurin(order + 1, 8 * x.dtype.itemsize)
    wide = cast(x, FLOAT64)
    z = np.where(wide < 0, 1 - wide, wide)
    inverse = 1 / (z + terms)
    corrections = inverse * (0.5 + inverse * polynomial(inverse * inverse, series))
    factorial = float(math.factorial(order))
    total = factorial * inverse * (1 / order + corrections)  # Scaled before it can underflow.
    total = total * _whole_power(inverse, order - 1) if order > 1 else total
    for k in reversed(range(terms)):
        total = total + factorial / _whole_power(z + k, order + 1)
    sign, cotangent = (-1.0) ** (order + 1), _cotangent(wide)
    periodic = polynomial(cotangent * cotangent, _cotangent_derivative(order)[1 - order % 2 :: 2])
    reflected = -total - (periodic if order % 2 else periodic * cotangent)
    found = np.where(_is_pole(wide), sign * math.inf, np.where(wide < 0, reflected, sign * total))
    return cast(found, x.dtype)


set_slope(gammaln, lambda x, out: digamma(x))
set_slope(digamma, lambda x, out: polygamma(x, order=1))
set_slope(polygamma, lambda x, out, order: polygamma(x, order=order + 1))


@piecewise
def betaln(a: Value, b: Value) -> Value:
    """In float64, and with the large terms of Stirling's series cancelled on paper."""
    low, high = cast(np.minimum(a, b), FLOAT64), cast(np.maximum(a, b), FLOAT64)
    # Where a pole above meets one below, the limit is that of positive arguments.
    has_limit = _is_pole(low) & _is_pole(1 - high) & (low + high <= 0) & (low > -math.inf)
    mirrored = np.where(has_limit, 1 - low - high, low)
    low, high = np.minimum(mirrored, high), np.maximum(mirrored, high)
    total, of_low = low + high, gammaln(low)
    errors = _stirling_error(high) - _stirling_error(total)
    shared = errors - np.where(high == math.inf, low, (high - 0.5) * np.log1p(low / high))
    one_far = of_low + low * (1 - np.log(total))
    both_far = _stirling_error(low) + _LOG_ROOT_TAU - 0.5 * np.log(low) - low * np.log1p(high / low)
    far = shared + np.where(low < _FAR, one_far, both_far)
    near = of_low + (gammaln(high) - gammaln(total))
    found = np.where(np.minimum(high, total) < _FAR, near, far)
    return cast(np.where((_is_pole(a) | _is_pole(b)) & ~has_limit, math.inf, found), a.dtype)


@betaln.derivative
def _(delta: Value, out: Value, a: Value, b: Value) -> LazyDeltas:
    a, b = cast(a, FLOAT64), cast(b, FLOAT64)
    of_total = digamma(a + b)
    return [
        lambda: chain(delta, cast(digamma(a) - of_total, out.dtype)),
        lambda: chain(delta, cast(digamma(b) - of_total, out.dtype)),
    ]
