"""Inline trigonometric functions and their inverses."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial

import numpy as np

from dlplugins.backends.llvm.transcendental import fitted, in_single, polynomial
from dlplugins.backends.llvm.vectors import Vector

_LARGEST_REDUCED = 2.0**16

# pi / 2 in three parts. The first two have so few bits that their multiples are exact.
_HALF_PI = Fraction("3.14159265358979323846264338327950288419716939937510") / 2
_FIRST = math.floor(_HALF_PI * 2**35) / 2**35
_SECOND = math.floor((_HALF_PI - Fraction(_FIRST)) * 2**71) / 2**71
_THIRD = float(_HALF_PI - Fraction(_FIRST) - Fraction(_SECOND))


def _quadrant(x: Vector) -> tuple[Vector, Vector, Vector]:
    """An integer `n`, and the sine and cosine of `r`, where `x = n pi / 2 + r`."""
    n = (x * (2 / math.pi)).intrinsic("rint")
    wide = n.astype(float)
    r = x.astype(float)
    for part in (_FIRST, _SECOND, _THIRD):
        r = wide.intrinsic("fmuladd", -part, r)
    r = r.astype(x.dtype)
    terms = range(1, 5 if x.dtype.itemsize == 4 else 9)
    square = r * r
    excess = polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in terms])
    sine = excess.intrinsic("fmuladd", r * square, r)
    cosine = polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in (0, *terms)])
    rounder = 1.5 * 2 ** np.finfo(x.dtype).nmant
    return (n + rounder).view(f"i{x.dtype.itemsize}"), x.equals(0).where(x, sine), cosine


def _periodic(library: str, formula: Callable[..., Vector], x: Vector) -> Vector:
    return formula(*_quadrant(x)).patched(abs(x) > _LARGEST_REDUCED, lambda: x.library(library))


def _sine(n: Vector, sine: Vector, cosine: Vector) -> Vector:
    size = (n & 1).equals(0).where(sine, cosine)
    return (n & 2).equals(0).where(size, -size)


def _tangent(n: Vector, sine: Vector, cosine: Vector) -> Vector:
    even = (n & 1).equals(0)
    return even.where(sine, -cosine) / even.where(cosine, sine)


def _arctan_excess(square: float) -> float:
    root = math.sqrt(square)
    return (math.atan(root) / root - 1) / square


@in_single("atan2")
def arctan2(y: Vector, x: Vector) -> Vector:
    rise, run = abs(y), abs(x)
    steep = rise > run
    ratio = steep.where(run, rise) / steep.where(rise, run)
    ratio = rise.equals(run).where(rise.differs(0).astype(x.dtype), ratio)  # For 0/0 and inf/inf.
    square = ratio * ratio
    angle = ratio + square * ratio * polynomial(square, fitted(_arctan_excess, 0, 1, 8))
    angle = steep.where(math.pi / 2 - angle, angle)
    return (x.view(np.int32) < 0).where(math.pi - angle, angle).intrinsic("copysign", y)


def _other_side(x: Vector) -> Vector:
    return ((1 - x) * (1 + x)).intrinsic("sqrt")


FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "sin": partial(_periodic, "sin", _sine),
    "cos": partial(_periodic, "cos", lambda n, sine, cosine: _sine(n + 1, sine, cosine)),
    "tan": partial(_periodic, "tan", _tangent),
    "arctan2": arctan2,
    "arctan": in_single("atan")(lambda x: arctan2(x, x.like(1))),
    "arcsin": in_single("asin")(lambda x: arctan2(x, _other_side(x))),
    "arccos": in_single("acos")(lambda x: arctan2(_other_side(x), x)),
}
