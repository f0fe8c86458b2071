"""Elementary functions of a complex value, on its parts. Branch cuts are NumPy's.

Derivatives are those of the formulas, so none may have a kink where its function is smooth.
"""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from dlplugins.graph.spec import Value
from dlplugins.ops.complex_parts import Complex
from dlplugins.ops.elementwise import stop_gradient

Formula = Callable[[Complex], Complex]


def _nonzero(x: Value) -> Value:
    return np.where(x == 0, 1, x)


def _scaled(z: Complex, factor: float) -> Complex:
    return z.map(np.multiply, factor)


def _ones(like: Value) -> Complex:
    return Complex(np.ones_like(like))


def divide(a: Complex, b: Complex) -> Complex:
    if b.im is None:
        return a.map(lambda part: part / b.re)
    # Scaled first, so that the squares neither overflow nor vanish.
    scale = stop_gradient(np.maximum(np.abs(b.re), np.abs(b.im)))
    x, y = b.re / scale, b.im / scale
    return (a * Complex(x, -y)).map(np.divide, (x * x + y * y) * scale)


def reciprocal(z: Complex) -> Complex:
    return divide(_ones(z.re), z)


def sign(z: Complex) -> Complex:
    length = np.hypot(*z.both)
    return z.map(lambda part: np.where(length == 0, 0, part / _nonzero(length)))


def exp(z: Complex) -> Complex:
    x, y = z.both
    length = np.exp(x)
    return Complex(length * np.cos(y), length * np.sin(y))


def expm1(z: Complex) -> Complex:
    x, y = z.both
    half = np.sin(y / 2)
    return Complex(np.expm1(x) * np.cos(y) - 2 * half * half, np.exp(x) * np.sin(y))


def log(z: Complex) -> Complex:
    x, y = z.both
    return Complex(np.log(np.hypot(x, y)), np.arctan2(y, x))


def log1p(z: Complex) -> Complex:
    x, y = z.both
    far, is_near = log(Complex(1 + x, y)), np.maximum(np.abs(x), np.abs(y)) < 0.25
    return Complex(np.where(is_near, np.log1p(x * (2 + x) + y * y) / 2, far.re), far.im)


def sqrt(z: Complex) -> Complex:
    """The larger part has no cancellation, and the other is found from it."""
    x, y = z.both
    is_right, side = x >= 0, stop_gradient(np.copysign(np.ones_like(y), y))
    large = np.sqrt(np.where(is_right, x, -x) / 2 + np.hypot(x, y) / 2)
    small = y / (2 * _nonzero(large))
    return Complex(np.where(is_right, large, side * small), np.where(is_right, small, side * large))


def power(base: Complex, exponent: Complex) -> Complex:
    x, y = base.both
    u, v = exponent.both
    is_zero = (x == 0) & (y == 0) & (u > 0)
    is_one = (x == 0) & (y == 0) & (u == 0) & (v == 0)
    found = exp(exponent * log(Complex(np.where(is_zero | is_one, 1, x), y)))
    # At 0, only the first power has a slope that is neither 0 nor infinite.
    at_zero = (np.where((u == 1) & (v == 0), part, 0) for part in (x, y))
    return Complex(*map(np.where, [is_zero] * 2, at_zero, found.both))


def whole_power(z: Complex, exponent: int) -> Complex:
    """By repeated squaring, which is exact where the parts are small integers."""
    if exponent <= 0:
        return reciprocal(whole_power(z, -exponent)) if exponent else _ones(z.re)
    factors = []
    for digit in reversed(f"{exponent:b}"):
        factors += [z] * int(digit)
        z = z * z
    return reduce(Complex.__mul__, factors)


def sinh(z: Complex) -> Complex:
    x, y = z.both
    return Complex(np.sinh(x) * np.cos(y), np.cosh(x) * np.sin(y))


def cosh(z: Complex) -> Complex:
    x, y = z.both
    return Complex(np.cosh(x) * np.cos(y), np.sinh(x) * np.sin(y))


def tanh(z: Complex) -> Complex:
    """The addition formula, in which nothing overflows."""
    x, y = z.both
    a, b = np.tanh(x), np.tan(y)
    divisor = 1 + a * a * b * b
    return Complex(a * (1 + b * b) / divisor, b * (1 - a * a) / divisor)


def _turned(z: Complex) -> Complex:
    """`1j * z`."""
    x, y = z.both
    return Complex(-y, x)


def _across(function: Formula) -> Formula:
    """`-1j * function(1j * z)`, which swaps an odd circular function and its hyperbolic one."""
    return lambda z: -_turned(function(_turned(z)))


def arcsin(z: Complex) -> Complex:
    """This and the next two use products of roots, which keep the side of each cut."""
    x, y = z.both
    (a, b), (c, d) = sqrt(Complex(1 - x, -y)).both, sqrt(Complex(1 + x, y)).both
    return Complex(np.arctan2(x, a * c - b * d), np.arcsinh(a * d - b * c))


def arccos(z: Complex) -> Complex:
    x, y = z.both
    (a, b), (c, d) = sqrt(Complex(1 - x, -y)).both, sqrt(Complex(1 + x, y)).both
    return Complex(2 * np.arctan2(a, c), np.arcsinh(b * c - a * d))


def arccosh(z: Complex) -> Complex:
    x, y = z.both
    (a, b), (c, d) = sqrt(Complex(x - 1, y)).both, sqrt(Complex(x + 1, y)).both
    return Complex(np.arcsinh(a * c + b * d), 2 * np.arctan2(b, c))


def arctanh(z: Complex) -> Complex:
    return _scaled(log1p(z) + -log1p(-z), 0.5)


FORMULAS: dict[np.ufunc, Callable[..., Complex]] = {
    np.add: Complex.__add__,
    np.subtract: lambda a, b: a + -b,
    np.multiply: Complex.__mul__,
    np.negative: Complex.__neg__,
    np.divide: divide,
    np.reciprocal: reciprocal,
    np.sign: sign,
    np.rint: lambda z: z.map(np.rint),
    np.exp: exp,
    np.exp2: lambda z: exp(_scaled(z, math.log(2))),
    np.expm1: expm1,
    np.log: log,
    np.log2: lambda z: _scaled(log(z), 1 / math.log(2)),
    np.log10: lambda z: _scaled(log(z), 1 / math.log(10)),
    np.log1p: log1p,
    np.sqrt: sqrt,
    np.power: power,
    np.sinh: sinh,
    np.cosh: cosh,
    np.tanh: tanh,
    np.sin: _across(sinh),
    np.cos: lambda z: cosh(_turned(z)),
    np.tan: _across(tanh),
    np.arcsin: arcsin,
    np.arccos: arccos,
    np.arctan: _across(arctanh),
    np.arcsinh: _across(arcsin),
    np.arccosh: arccosh,
    np.arctanh: arctanh,
}
