"""A rule for each elementwise operation: an operator where ONNX has one, and else a formula."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from dlplugins.graph.node import Node
from dlplugins.graph.op_types import Elementwise, broadcast_shape
from dlplugins.graph.spec import BOOL, FLOAT32, FLOAT64, DType, Spec, Value
from dlplugins.onnx.operators import holds_array, operator, rule, widened
from dlplugins.ops.elementwise import absolute, cast, exp, log, maximum, minimum, sqrt, tanh, where

Computation = Callable[..., Value]

_LN2, _BITS = math.log(2), 64
_BFLOAT16 = 16
"""Its number among ONNX's types."""


def _apply(name: str, *operands: Value, dtype: DType | None = None, **attributes: object) -> Value:
    shape = broadcast_shape(name, [each.shape for each in operands])
    spec = Spec(shape, operands[-1].dtype if dtype is None else dtype)
    return operator(name, spec, *operands, **attributes)


def _plain(name: str) -> Computation:
    return partial(_apply, name)


def _test(name: str) -> Computation:
    return partial(_apply, name, dtype=BOOL)


def _by_kind(of_floats: Computation, of_integers: Computation) -> Computation:
    return lambda x, *rest: (of_floats if x.dtype.kind == "f" else of_integers)(x, *rest)


def _rounding(formula: Computation) -> Computation:
    return _by_kind(formula, lambda x: x)


def _single(name: str, of_float64: Computation | None = None) -> Computation:
    """For an operator that ONNX Runtime has in float32 alone."""

    def apply(x: Value) -> Value:
        if of_float64 and x.dtype == FLOAT64:
            return of_float64(x)
        return _apply(name, cast(x, FLOAT32))

    return apply


def _expm1(x: Value) -> Value:
    return tanh(x / 2) * (exp(x) + 1)


def _log1p(x: Value) -> Value:
    """The quotient undoes the rounding of `1 + x`."""
    whole = 1 + x
    return where((whole == 1) | (x == math.inf), x, log(whole) * (x / (whole - 1)))


def _hypot(a: Value, b: Value) -> Value:
    long, short = maximum(absolute(a), absolute(b)), minimum(absolute(a), absolute(b))
    ratio = where(long == short, 1, short / long)
    return long * sqrt(1 + ratio * ratio)


def _arcsinh(x: Value) -> Value:
    size = absolute(x)
    return np.sign(x) * _log1p(size + size / (1 / size + np.hypot(1 / size, 1)))


def _arctan2(y: Value, x: Value) -> Value:
    angle = np.arctan(where(absolute(y) == absolute(x), y != 0, absolute(y / x)))
    return np.copysign(where(np.signbit(x), math.pi - angle, angle), y)


def _log_sum(scale: float, a: Value, b: Value) -> Value:
    gap = where(a == b, 0, absolute(a - b))
    return maximum(a, b) + _log1p(exp(gap * -scale)) / scale


def _quotient(a: Value, b: Value) -> Value:
    """Of integers, towards zero. Dividing by 0, or the least integer by -1, would stop a runtime."""
    is_trivial = (b == 0) | (b == -1)
    return where(is_trivial, a * b, _apply("Div", a, where(is_trivial, 1, b)))


def _overshoots(rest: Value, b: Value) -> Value:
    """Whether a division towards zero rounded up."""
    overshoots: Value = (rest != 0) & ((rest < 0) != (b < 0))
    return overshoots


def _remainder(a: Value, b: Value) -> Value:
    rest = np.fmod(a, b)
    return where(_overshoots(rest, b), rest + b, rest)


def _floor_divide(a: Value, b: Value) -> Value:
    rest = np.fmod(a, b)
    whole = np.rint((a - rest) / b) if a.dtype.kind == "f" else _quotient(a, b)
    floored = whole - cast(_overshoots(rest, b), a.dtype)
    return where(b == 0, a / b, floored) if a.dtype.kind == "f" else floored


def _shifted(direction: str, a: Value, b: Value) -> Value:
    """ONNX shifts unsigned integers alone."""
    moved = _apply("BitShift", cast(a, np.uint64), cast(b, np.uint64), direction=direction)
    return where((b >= 0) & (b < _BITS), cast(moved, a.dtype), 0)


def _right_shift(a: Value, b: Value) -> Value:
    sign = -cast(a < 0, a.dtype)
    return _shifted("RIGHT", a ^ sign, b) ^ sign


_ON_BOOLEANS = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "invert": "Not"}
# Each takes operands of one dtype: float32, float64, int32 or int64.
_FORMULAS: dict[str, Computation] = {
    "add": _plain("Add"),
    "subtract": _plain("Sub"),
    "multiply": _plain("Mul"),
    "divide": _plain("Div"),
    "negative": _plain("Neg"),
    "absolute": _plain("Abs"),
    **{name: _plain(name.title()) for name in ("sqrt", "exp", "log", "tanh", "sin")},
    "dequantize": _plain("Mul"),
    "to_bfloat16": lambda x: _apply("Cast", _apply("Cast", x, to=_BFLOAT16), to=FLOAT32),
    "power": _plain("Pow"),
    **{name: _plain(f"Bitwise{logic}") for name, logic in _ON_BOOLEANS.items()},
    "less": _test("Less"),
    "less_equal": _test("LessOrEqual"),
    "greater": _test("Greater"),
    "greater_equal": _test("GreaterOrEqual"),
    "equal": _test("Equal"),
    "not_equal": lambda a, b: ~(a == b),
    "isfinite": _by_kind(lambda x: absolute(x) < math.inf, lambda x: x == x),
    "maximum": _by_kind(_plain("Max"), lambda a, b: where(a > b, a, b)),
    "minimum": _by_kind(_plain("Min"), lambda a, b: where(a < b, a, b)),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "signbit": lambda x: (x < 0) | (1 / x < 0),
    "copysign": lambda a, b: absolute(a) * (1 - 2 * cast(np.signbit(b), a.dtype)),
    "chain": lambda delta, slope: where(delta == 0, 0, delta * slope),
    "floor": _rounding(_plain("Floor")),
    "ceil": _rounding(_plain("Ceil")),
    "rint": _rounding(_plain("Round")),
    "trunc": _rounding(lambda x: where(x < 0, np.ceil(x), np.floor(x))),
    "reciprocal": _by_kind(_plain("Reciprocal"), lambda x: _quotient(np.ones((), x.dtype), x)),
    "fmod": _by_kind(
        partial(_apply, "Mod", fmod=1), lambda a, b: where(b == 0, 0, a - _quotient(a, b) * b)
    ),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "left_shift": partial(_shifted, "LEFT"),
    "right_shift": _right_shift,
    "expm1": _expm1,
    "log1p": _log1p,
    "exp2": lambda x: 2**x,
    "log2": lambda x: cast(log(cast(x, FLOAT64)) / _LN2, x.dtype),
    "log10": lambda x: cast(log(cast(x, FLOAT64)) / math.log(10), x.dtype),
    "cbrt": lambda x: np.sign(x) * absolute(x) ** (1 / 3),
    "hypot": _hypot,
    "arctan2": _arctan2,
    "logaddexp": partial(_log_sum, 1.0),
    "logaddexp2": partial(_log_sum, _LN2),
    "erf": _single("Erf"),
    "arctan": _single("Atan"),
    "cos": _single("Cos", lambda x: 1 - 2 * np.sin(x / 2) ** 2),
    "tan": _single("Tan", lambda x: np.sin(x) / np.cos(x)),
    "arcsin": _single("Asin", lambda x: np.arctan(x / sqrt((1 - x) * (1 + x)))),
    "arccos": _single("Acos", lambda x: 2 * np.arctan(sqrt((1 - x) / (1 + x)))),
    "sinh": _single("Sinh", lambda x: tanh(x) * np.cosh(x)),
    "cosh": _single("Cosh", lambda x: (exp(x) + exp(-x)) / 2),
    "arcsinh": _single("Asinh", _arcsinh),
    "arccosh": _single("Acosh", lambda x: log(x + sqrt(x - 1) * sqrt(x + 1))),
    "arctanh": _single("Atanh", lambda x: (_log1p(x) - _log1p(-x)) / 2),
}
_MODULAR = {"add", "subtract", "multiply", "negative", "left_shift", *_ON_BOOLEANS}


@rule(*_FORMULAS)
def _elementwise(node: Node, *operands: Node) -> Value:
    assert isinstance(node.op, Elementwise)
    name, dtypes = node.op.name, node.op.dtypes(*(each.spec for each in operands))
    if name in _ON_BOOLEANS and node.dtype == BOOL:
        return _apply(_ON_BOOLEANS[name], *operands)
    wide = [widened(x, name in _MODULAR, dtype) for x, dtype in zip(operands, dtypes, strict=False)]
    if name == "power" and node.dtype.kind != "f":
        return cast(_whole_power(wide[0], wide[1], operands[1].source), node.dtype)
    return cast(_FORMULAS[name](*wide), node.dtype)


def _whole_power(base: Value, exponent: Value, known: object) -> Value:
    """By squaring, since a runtime's `Pow` rounds through floats."""
    bits = int(known.max()).bit_length() if isinstance(known, np.ndarray) else _BITS - 1
    result = np.ones((), base.dtype)
    for bit in range(max(bits, 1)):
        result = result * where((exponent & np.int64(1 << bit)) == 0, 1, base)
        base = base * base
    return result


@rule("where", "choose")
def _where(node: Node, test: Node, then: Node, otherwise: Node) -> Value:
    if holds_array(test) and not test.shape:
        # The test may be the mode, and the other side a draw that only training makes.
        return np.broadcast_to(cast(then if test.source else otherwise, node.dtype), node.shape)
    sides = (widened(each, dtype=node.dtype) for each in (then, otherwise))
    return cast(_apply("Where", cast(test, BOOL), *sides), node.dtype)


@rule("astype")
def _astype(node: Node, x: Node, dtype: DType) -> Value:
    return x if x.dtype == dtype else operator("Cast", node.spec, x, to=node.dtype)


rule("identity", "stop_gradient", "rounding_delta", "moving", "watch")(
    lambda node, x, *_, **params: x
)
