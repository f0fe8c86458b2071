"""Each elementwise primitive on vectors, by name, with NumPy's results for NaN and infinity."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from dlplugins.backends.llvm import narrow, transcendental, trigonometric
from dlplugins.backends.llvm.builder import Function
from dlplugins.backends.llvm.vectors import Operand, Vector
from dlplugins.graph.spec import BOOL, FLOAT32, DType
from dlplugins.ops import draws


def _extreme(beats: Callable[[Vector, Vector], Vector], a: Vector, b: Vector) -> Vector:
    winner = beats(b, a).where(b, a)
    return b.differs(b).where(b, winner) if a.dtype.kind == "f" else winner


def _sign(x: Vector) -> Vector:
    zero = x.equals(0).where(0, x)
    return (x > 0).where(1, zero if x.dtype.kind == "u" else (x < 0).where(-1, zero))


def _power(base: Vector, exponent: Vector) -> Vector:
    if base.dtype.kind == "f":
        return transcendental.power(base, exponent)
    result = base.like(1)
    for bit in range(8 * base.dtype.itemsize):
        result = ((exponent >> bit) & 1).differs(0).where(result * base, result)
        base = base * base
    return result


def _truncated(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """The integer quotient and remainder. Both are 0 for a zero divisor, which must not trap."""
    sign, by_zero = "s" if a.dtype.kind == "i" else "u", b.equals(0)
    by_minus_one = b.equals(-1) if sign == "s" else by_zero  # The most negative integer traps too.
    safe = (by_zero | by_minus_one).where(1, b)
    quotient = by_zero.where(0, by_minus_one.where(-a, a.binary(f"{sign}div", safe)))
    return quotient, a.binary(f"{sign}rem", safe)


def _fmod(a: Vector, b: Vector) -> Vector:
    if a.dtype.kind != "f":
        return _truncated(a, b)[1]
    if a.dtype.itemsize == 8:
        return a.library("fmod", b)
    # In double precision, a quotient of under 2**24 and its product with `b` are exact.
    x, y = a.astype(float), b.astype(float)
    quotient = (x / y).intrinsic("trunc")
    exact = (x - quotient * y).astype(a.dtype).intrinsic("copysign", a)
    is_exact = (abs(quotient) < 2.0**24) & (abs(b) < math.inf)
    return exact.patched(~is_exact, lambda: a.library("fmod", b))


def _divmod(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """As Python divides: the remainder has the sign of the divisor."""
    rest = _fmod(a, b)
    overshot = rest.differs(0) & ((rest < 0) ^ (b < 0))
    rest_after = overshot.where(rest + b, rest)
    if a.dtype.kind != "f":
        return _truncated(a, b)[0] - overshot.astype(a.dtype), rest_after
    near = (a - rest) / b - overshot.astype(a.dtype)
    whole = near.intrinsic("floor")
    is_zero, zero = near.equals(0), a.like(0).intrinsic("copysign", a / b)
    whole = is_zero.where(zero, (near - whole > 0.5).where(whole + 1, whole))
    quotient = b.equals(0).where(a / b, whole)
    return quotient, rest.equals(0).where(a.like(0).intrinsic("copysign", b), rest_after)


def _shift(shift: Callable[[Vector, Operand], Vector], a: Vector, by: Vector) -> Vector:
    """LLVM leaves a shift by the width or more undefined. NumPy shifts everything out."""
    last = 8 * a.dtype.itemsize - 1
    in_range = by.binary("icmp ule", last, BOOL)
    return in_range.where(shift(a, by & last), shift(shift(a, last), 1))


def _rounded(name: str, x: Vector) -> Vector:
    return x.intrinsic(name) if x.dtype.kind == "f" else x


def _scaled(entry: Vector, *scales: Vector) -> Vector:
    return reduce(operator.mul, scales, entry.astype(FLOAT32))


def _word(*entries: Vector) -> Vector:
    """The first lies at the lowest address."""
    size = entries[0].dtype.itemsize
    parts = (x.view(f"u{size}").astype(np.uint32) << 8 * size * at for at, x in enumerate(entries))
    return reduce(operator.or_, parts)


def _to_int8(whole: Vector) -> Vector:
    """Adding 1.5 * 2**23 leaves a small whole number in the lowest bits."""
    return (whole + 1.5 * 2**23).view(np.int32).astype(np.int8)


FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "absolute": abs,
    "sign": _sign,
    "power": _power,
    "chain": lambda delta, slope: delta.equals(0).where(0, delta * slope),
    "maximum": partial(_extreme, operator.gt),
    "minimum": partial(_extreme, operator.lt),
    "where": Vector.where,
    "choose": Vector.where,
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
    "isfinite": lambda x: abs(x) < math.inf if x.dtype.kind == "f" else x.equals(x),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "reciprocal": lambda x: 1 / x if x.dtype.kind == "f" else _truncated(x.like(1), x)[0],
    "fmod": _fmod,
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "remainder": lambda a, b: _divmod(a, b)[1],
    "left_shift": partial(_shift, operator.lshift),
    "right_shift": partial(_shift, operator.rshift),
    "signbit": lambda x: x.view(f"i{x.dtype.itemsize}") < 0,
    "copysign": lambda a, b: a.intrinsic("copysign", b),
    "nextafter": lambda a, b: a.library("nextafter", b),
    **{name: partial(_rounded, name) for name in ("floor", "ceil", "trunc", "rint")},
    "to_bfloat16": narrow.nearest_bfloat16,
    "rounded": narrow.nearest_bfloat16,
    "widen": _scaled,
    "scaled": _scaled,
    "shifted": lambda scaled, *offsets: scaled + reduce(operator.mul, offsets),
    "to_int8": _to_int8,
    "float_bits": lambda x: x.view(np.uint32),
    "float_of_bits": lambda bits: bits.view(FLOAT32),
    "word": _word,
    "unsigned": operator.xor,
    "mixed_key": draws.mixed_key,
    "keyed_bits": draws.keyed_bits,
    **transcendental.FUNCTIONS,
    **trigonometric.FUNCTIONS,
}


def combination(code: Function, name: str, dtype: DType) -> tuple[Callable[..., Vector], Vector]:
    """How a reduction takes in a term, and what it starts from."""
    combine = Vector.accumulate if name == "add" else FUNCTIONS[name]
    return combine, Vector.constant(code, _identity(name, dtype), dtype)


def _identity(combine: str, dtype: DType) -> float:
    identity: float | None = getattr(np, combine).identity
    if identity is not None:
        return identity
    if dtype.kind == "f":
        low, high = -np.inf, np.inf
    else:
        low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if combine == "maximum" else high
