"""Elementwise primitives. Each rule is `(delta, out, *operands)`."""

import functools
import math
import operator

import numpy as np
from numpy.typing import DTypeLike

from dlplugins.core.errors import DTypeError, UnsupportedError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_value, constant_node
from dlplugins.graph.op_types import Elementwise, Rule, promoted
from dlplugins.graph.spec import (
    BOOL,
    FLOAT32,
    FLOAT64,
    HUGE_INTEGER,
    PYTHON_NUMBERS,
    HugeInteger,
    Operand,
    Spec,
    Value,
    is_numeric,
    real_dtype,
    spec_of,
)
from dlplugins.graph.storage import is_bfloat16, nearest_bfloat16


def ufunc(function: np.ufunc, *rules: Rule | None) -> Elementwise:
    return implements(function)(Elementwise(function, *rules))


def _chain(delta: Value, partial: Value) -> Value:
    product = np.multiply(delta, partial)
    # A sum of squares is the quickest way to look for NaN.
    return np.where(delta == 0, 0, product) if math.isnan(np.vdot(product, product)) else product


# A product in which a zero delta stays zero, so that a branch not taken leaks no NaN.
chain: Elementwise = Elementwise(
    _chain,
    lambda d, out, delta, partial: chain(d, partial),
    lambda d, out, delta, partial: chain(d, delta),
    name="chain",
    dtypes=lambda *specs: [promoted(*specs)] * 3,
)


def unchanged(delta: Value, *_: Value, **params: object) -> Value:
    return delta


def _extreme(function: np.ufunc, wins: Rule) -> Elementwise:
    def share(delta: Value, out: Value, a: Value, b: Value, first: bool) -> Value:
        chosen = wins(a, b) if first else wins(b, a)
        return np.where(chosen, delta, np.where(a == b, delta * 0.5, 0))

    return ufunc(
        function, functools.partial(share, first=True), functools.partial(share, first=False)
    )


add = ufunc(np.add, unchanged, unchanged)
subtract = ufunc(np.subtract, unchanged, lambda d, out, a, b: -d)
multiply = ufunc(np.multiply, lambda d, out, a, b: chain(d, b), lambda d, out, a, b: chain(d, a))
divide = ufunc(
    np.divide,
    lambda d, out, a, b: chain(d, _reciprocal(b, out)),
    lambda d, out, a, b: chain(d, -out / b),
)
negative = ufunc(np.negative, lambda d, out, x: -d)
absolute = ufunc(np.absolute, lambda d, out, x: chain(d, np.sign(x)))
sign = ufunc(np.sign)
sqrt = ufunc(np.sqrt, lambda d, out, x: chain(d, 0.5 / out))
exp = ufunc(np.exp, lambda d, out, x: chain(d, out))
expm1 = ufunc(np.expm1, lambda d, out, x: chain(d, np.exp(x)))
log = ufunc(np.log, lambda d, out, x: chain(d, 1 / x))
log1p = ufunc(np.log1p, lambda d, out, x: chain(d, 1 / (1 + x)))
tanh = ufunc(np.tanh, lambda d, out, x: chain(d, 1 - out * out))
maximum, minimum = _extreme(np.maximum, operator.gt), _extreme(np.minimum, operator.lt)
# Adding `== 0` steps around 0 ** -1 and log(0), where the other factor is zero anyway.
power = Elementwise(
    np.power,
    lambda d, out, a, b: chain(d, b * a ** (b + (b == 0) - 1)),
    lambda d, out, a, b: chain(d, out * np.log(astype(a + (a == 0), dtype=out.dtype))),
)


def _comparable(x: Operand, other: Value) -> Operand:
    """A Python integer that is beyond the range of `other`'s integers compares as an infinity."""
    if isinstance(x, Node):
        if x.spec != HUGE_INTEGER:
            return x
        return x * (1.0 if spec_of(as_value(other)).dtype.kind == "f" else math.inf)
    if not (type(x) is int or type(x) is HugeInteger) or other.dtype.kind not in "iu":
        return x
    limits = np.iinfo(other.dtype)
    fits = type(x) is int and limits.min <= x <= limits.max
    return x if fits else math.inf if x > 0 else -math.inf


def _comparison(function: np.ufunc) -> Elementwise:
    op = Elementwise(function)
    implements(function)(lambda a, b, /: op(_comparable(a, b), _comparable(b, a)))
    return op


less, less_equal = _comparison(np.less), _comparison(np.less_equal)
greater, greater_equal = _comparison(np.greater), _comparison(np.greater_equal)
equal, not_equal = _comparison(np.equal), _comparison(np.not_equal)
bitwise_and, bitwise_or = ufunc(np.bitwise_and), ufunc(np.bitwise_or)
bitwise_xor, invert = ufunc(np.bitwise_xor), ufunc(np.invert)
isfinite = ufunc(np.isfinite)


def _reciprocal(x: Value, like: Value) -> Value:
    """By NumPy's rules even for a Python number, whose division by zero would raise."""
    return 1 / astype(x, dtype=like.dtype)


def _where_dtypes(test: Spec, then: Spec, otherwise: Spec) -> list[np.dtype]:
    return [BOOL, *[promoted(then, otherwise)] * 3]


where = Elementwise(
    np.where,
    None,
    lambda d, out, test, a, b: np.where(test, d, 0),
    lambda d, out, test, a, b: np.where(test, 0, d),
    dtypes=_where_dtypes,
)
# Between two values of a cell. Unlike `np.where`, it leaves Python numbers so.
choose = Elementwise(
    np.where, name="choose", dtypes=_where_dtypes, is_weak=lambda _, a, b: bool(a.weak and b.weak)
)


def _astype(x: Operand, dtype: np.dtype) -> Value:
    """An array wraps to fit, but a Python integer that does not fit is an `OverflowError`."""
    if type(x) is int:
        return np.asarray(x, dtype)
    if type(x) is HugeInteger:
        astype.infer(HUGE_INTEGER, dtype=dtype)  # Refuses an integer dtype.
    array = np.asarray(x)
    if array.dtype.kind == "c":
        require_both_parts(dtype)
    return array.astype(dtype, copy=False)


def require_both_parts(dtype: np.dtype) -> None:
    """Refuses a cast of complex numbers that would drop their imaginary parts."""
    if dtype.kind not in "cb":
        raise DTypeError(
            f"Expected real numbers, but got complex ones, which {dtype} cannot hold. "
            "Take `.real`, `.imag` or `abs(...)` of them."
        )


def require_real(x: Value) -> Value:
    if (dtype := spec_of(x).dtype).kind == "c":
        require_both_parts(real_dtype(dtype))
    return x


astype: Elementwise = Elementwise(
    _astype, unchanged, name="astype", dtypes=lambda x, dtype: [dtype, dtype]
)
# Float32 numbers, rounded to those that bfloat16 holds.
to_bfloat16 = Elementwise(
    nearest_bfloat16,
    unchanged,
    name="to_bfloat16",
    dtypes=lambda x: [FLOAT32] * 2,
)
stop_gradient = Elementwise(np.asarray, name="stop_gradient", dtypes=lambda x: [x.dtype] * 2)


@implements(np.power)
def raised(base: Operand, exponent: Operand) -> Value:
    # A literal exponent belongs to the program, which can then multiply in place of calling pow.
    literal = type(exponent) in PYTHON_NUMBERS or isinstance(exponent, np.number)
    return power(base, constant_node(exponent) if literal else exponent)


@implements(np.where)
def _where(condition: Value, x: Operand | None = None, y: Operand | None = None, /) -> Value:
    if x is None or y is None:
        raise UnsupportedError(
            "`np.where(layer)` has a shape that depends on values. Write `np.where(test, a, b)`."
        )
    return where(condition, x, y)


@implements(np.astype)
def cast(x: Operand, /, dtype: DTypeLike, *, copy: bool = True) -> Value:
    """Adds no node where `x` has that dtype already."""
    if type(x) is np.ndarray and x.dtype is dtype:
        return x
    if is_bfloat16(np.dtype(dtype)):
        return to_bfloat16(cast(x, FLOAT32))
    dtype = np.dtype(dtype).newbyteorder("=")
    if not is_numeric(dtype):
        raise DTypeError(f"Layers hold real numbers, complex64 or complex128, not {dtype}.")
    if isinstance(x, Node) and x.spec.dtype == dtype and not x.spec.weak:
        return x
    return astype(x, dtype=dtype)


def as_dtype(x: object, dtype: DTypeLike | None) -> Value:
    """Users' data, cast if a `dtype` is given."""
    return as_value(x) if dtype is None else cast(as_value(x), dtype)


def floating(x: object) -> Value:
    """Users' data as floating point, for functions that make no sense on integers."""
    x = as_value(x)
    _, dtype, weak = x.spec if isinstance(x, Node) else spec_of(x)
    return x if dtype.kind == "f" and not weak else astype(x, dtype=FLOAT64)
