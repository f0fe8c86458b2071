"""Each elementwise primitive on vectors, by name, with NumPy's results for NaN and infinity."""

import math
import operator
from collections.abc import Callable

from dlplugins.machines.llvm import transcendental
from dlplugins.machines.llvm.vectors import Vector, element_type


def _extreme(beats: Callable[[Vector, Vector], Vector]) -> Callable[[Vector, Vector], Vector]:
    def pick(a: Vector, b: Vector) -> Vector:
        winner = beats(b, a).where(b, a)
        return b.differs(b).where(b, winner) if a.dtype.kind == "f" else winner

    return pick


def _sign(x: Vector) -> Vector:
    zero = x.equals(0).where(0, x)
    return (x > 0).where(1, zero if x.dtype.kind == "u" else (x < 0).where(-1, zero))


def from_c_library(name: str) -> Callable[..., Vector]:
    def call(x: Vector, *others: Vector) -> Vector:
        element, function = element_type(x.dtype), name + "f" * (x.dtype.itemsize == 4)
        parameters = ", ".join([element] * (1 + len(others)))
        x.code.module.declare(f"declare {element} @{function}({parameters}) nounwind")
        return x.by_lane(function, *others)

    return call


def _power(base: Vector, exponent: Vector) -> Vector:
    if base.dtype.kind == "f":
        return from_c_library("pow")(base, exponent)
    result = base.like(1)
    for bit in range(8 * base.dtype.itemsize):
        result = ((exponent >> bit) & 1).differs(0).where(result * base, result)
        base = base * base
    return result


def _isfinite(x: Vector) -> Vector:
    return abs(x) < math.inf if x.dtype.kind == "f" else x.equals(x)


FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "absolute": abs,
    "sign": _sign,
    "power": _power,
    "chain": lambda delta, partial: delta.equals(0).where(0, delta * partial),
    "maximum": _extreme(operator.gt),
    "minimum": _extreme(operator.lt),
    "where": Vector.where,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": Vector.equals,
    "not_equal": Vector.differs,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "isfinite": _isfinite,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "exp": transcendental.exp,
    "expm1": transcendental.expm1,
    "log": transcendental.log,
    "log1p": transcendental.log1p,
    "tanh": transcendental.tanh,
}
