"""What each operation does with complex operands. One that is not named here refuses them.

A rule is the body of a composite, `complex_<name>`, which stands in for the operation as its node
is built.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from dlplugins.graph.node import Node, Params
from dlplugins.graph.op import CONSTANT, OPERATIONS, Op, constant_value
from dlplugins.graph.op_types import Elementwise, Rule, promoted
from dlplugins.graph.spec import BOOL, DType, Shape, Value, spec_of
from dlplugins.ops import (
    arranging,
    assignment,
    einsum,
    elementwise,
    indexing,
    reductions,
    shapes,
    sliding,
    statistics,
    ufuncs,
)
from dlplugins.ops.complex_formulas import FORMULAS, whole_power
from dlplugins.ops.complex_parts import Complex, joined, on_complex
from dlplugins.ops.products import contract

_FOUND_BY_NAME = (arranging, assignment, einsum, ufuncs)
"""Their operations must have been made before this table."""
_LARGEST_WHOLE_POWER = 100
"""NumPy multiplies up to here too."""


def _rule(op: Op, body: Rule, is_numpy_enough: bool = True) -> None:
    """If NumPy is enough, the interpreter hands it the complex arrays whole."""
    stand_in = on_complex(body, f"complex_{op.name}")
    if is_numpy_enough:
        stand_in.interpreted(cast(Rule, op.evaluate))
    op.on_parts = lambda operands, params: (stand_in, params)


def _promoted_parts(*operands: Value) -> list[Complex]:
    """In their common precision. Python numbers among themselves stay so."""
    specs = list(map(spec_of, operands))
    if all(spec.weak for spec in specs):
        return [
            Complex.of(x) if s.dtype.kind == "c" else Complex(x * 1.0)
            for x, s in zip(operands, specs, strict=True)
        ]
    return [Complex.of(x).astype(promoted(*specs)) for x in operands]


def _by_formula(formula: Callable[..., Complex], *operands: Value) -> Value:
    return formula(*_promoted_parts(*operands)).whole()


def _each_part(op: Op, count: int | None, *operands: Value, **params: object) -> Value:
    """For an operation that only moves or adds up its first `count` operands, or all of them."""
    split = [each.both for each in _promoted_parts(*operands[:count])]
    rest = operands[len(split) :]
    return joined(*(op(*parts, *rest, **params) for parts in zip(*split, strict=True)))


def _chosen(op: Elementwise, test: Value, then: Value, otherwise: Value) -> Value:
    test = elementwise.cast(test, BOOL)
    if promoted(spec_of(then), spec_of(otherwise)).kind != "c":
        return op(test, then, otherwise)
    sides = (each.both for each in _promoted_parts(then, otherwise))
    return joined(*map(op, [test] * 2, *sides))


def _cast(x: Value, dtype: DType) -> Value:
    if dtype == BOOL:
        return np.logical_or(*Complex.of(x).both)
    elementwise.require_both_parts(dtype)
    return Complex.of(x).astype(dtype).whole()


def _compared(compare: np.ufunc, combine: np.ufunc, a: Value, b: Value) -> Value:
    result: Value = combine(*map(compare, *(each.both for each in _promoted_parts(a, b))))
    return result


def _contracted(a: Value, b: Value, **params: object) -> Value:
    return Complex.of(a).times(Complex.of(b), partial(contract, **params)).whole()


def _correlated(a: Value, v: Value, mode: str, flips: bool) -> Value:
    kernel = Complex.of(v) if flips else Complex.of(v).conjugate()
    product = partial(sliding.vector_correlation, mode=mode, flips=flips)
    return Complex.of(a).times(kernel, product).whole()


def _assigned(op: Op, x: Value, values: Value, *indices: Value, **key: Any) -> Value:
    """A block of slices is chosen by a mask, through which the compiler sees what stays zero."""
    if indices:
        return _each_part(op, 2, x, values, *indices, **key)
    shape: Shape = key["shape"]
    block = shapes.select(x.reshape(shape), region=key["pattern"]).shape
    given = np.shape(values)
    while len(given) > len(block) and given[0] == 1:
        given = given[1:]
    values = shapes.broadcast(shapes.reshape(values, shape=given), shape=block)
    placed = partial(shapes.embed, shape=shape, region=key["pattern"])
    is_set = placed(shapes.broadcast(np.True_, shape=block))
    return np.where(is_set, placed(values), x.reshape(shape)).reshape(x.shape)


for _function, _formula in FORMULAS.items():
    _rule(OPERATIONS[_function.__name__], partial(_by_formula, _formula))
_rule(elementwise.absolute, lambda z: np.hypot(*Complex.of(z).both))
_rule(elementwise.isfinite, lambda z: np.logical_and(*Complex.of(z).map(np.isfinite).both))
_rule(elementwise.equal, partial(_compared, np.equal, np.logical_and))
_rule(elementwise.not_equal, partial(_compared, np.not_equal, np.logical_or))
_rule(elementwise.where, partial(_chosen, elementwise.where))
_rule(elementwise.choose, partial(_chosen, elementwise.choose))
_rule(elementwise.astype, _cast)
_rule(contract, _contracted)
_rule(sliding.vector_correlation, _correlated, is_numpy_enough=False)
_rule(sliding.long_windows, partial(_each_part, sliding.long_windows, 1))
_rule(shapes.concatenate, partial(_each_part, shapes.concatenate, None))
_rule(indexing.scatter_set, partial(_each_part, indexing.scatter_set, 2))
for _op in (*shapes.VIEWS, shapes.embed, shapes.windows, indexing.gather, indexing.scatter):
    _rule(_op, partial(_each_part, _op, 1))
_rule(elementwise.stop_gradient, partial(_each_part, elementwise.stop_gradient, 1))
for _sum in (reductions.total, reductions.mean, statistics.cumsum):
    _rule(_sum, partial(_each_part, _sum, 1), is_numpy_enough=False)
_rule(OPERATIONS["with_set"], partial(_assigned, OPERATIONS["with_set"]))

# These have bodies that are right as they are, and no derivative rule that assumes real values.
for _name in ("matmul", "einsum", "index", "prod", "cumprod", "with_added", "last_diagonal"):
    OPERATIONS[_name].takes_complex = True
shapes.positions.takes_complex = True


@on_complex
def complex_whole_power(z: Value, anchor: Value, exponent: int) -> Value:
    """The second operand is the exponent too, whose dtype counts."""
    return whole_power(_promoted_parts(z, anchor)[0], exponent).whole()


def _power(operands: tuple[Node, ...], params: Params) -> tuple[Op, Params]:
    exponent = operands[1]
    if exponent.op is CONSTANT and not exponent.shape and exponent.dtype.kind != "c":
        number = float(constant_value(exponent))
        if number.is_integer() and abs(number) < _LARGEST_WHOLE_POWER:
            return complex_whole_power, (("exponent", int(number)),)
    return OPERATIONS["complex_power"], params


elementwise.power.on_parts = _power
