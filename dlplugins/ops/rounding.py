"""Products whose factors are rounded to fewer bits.

Every value here is float32, so a product of them means what any product does. The compiler sees
that its factors are narrow, and keeps and multiplies them so.
"""

from collections.abc import Callable, Sequence

import numpy as np

from dlplugins.graph.cell import Cell
from dlplugins.graph.node import Node
from dlplugins.graph.op import Op
from dlplugins.graph.op_types import Composite, Elementwise, LazyDeltas, Rule
from dlplugins.graph.spec import FLOAT32, Value, spec_of
from dlplugins.graph.storage import LARGEST_INT8, storage_of
from dlplugins.ops.einsum import einsum
from dlplugins.ops.elementwise import to_bfloat16
from dlplugins.ops.products import contract, letters, matmul
from dlplugins.ops.shapes import VIEWS, embed

_GROUP = 32
"""How many neighbouring inputs share a scale. An outlier costs only those their precision."""

# The products of the backward pass take this delta as a factor.
rounding_delta = Elementwise(
    np.asarray,
    lambda delta, out, x: to_bfloat16(delta),
    name="rounding_delta",
    dtypes=lambda x: [FLOAT32] * 2,
)
# A whole number that int8 holds, times its scale.
dequantize = Elementwise(np.multiply, name="dequantize", dtypes=lambda *_: [FLOAT32] * 3)


@Composite
def to_int8(x: Value) -> Value:
    """Rounds to whole steps of 1/127 of the largest magnitude along the last axis."""
    step = np.abs(x).max(-1, keepdims=True) * np.float32(1 / LARGEST_INT8)
    return dequantize(np.rint(x * (1 / np.maximum(step, np.finfo(FLOAT32).tiny))), step)


@to_int8.derivative
def _(delta: Value, out: Value, x: Value) -> LazyDeltas:
    return [delta]


def in_bfloat16(product: Rule, factors: Sequence[Value], *others: Value, **params: object) -> Value:
    """A product of float32 matrices, with bfloat16 factors in both passes. Any other is as it was.

    One with a vector is seldom a layer, and often a part of the loss.
    """
    specs = list(map(spec_of, factors))
    if len(specs) < 2 or any(spec.dtype != FLOAT32 or len(spec.shape) < 2 for spec in specs):
        return product(*factors, *others, **params)
    out = product(*map(to_bfloat16, factors), *others, **params)
    return rounding_delta(out) if out.dtype == FLOAT32 else out


def int8_matmul(x: Value, weight: Value) -> Value:
    """`x @ weight`, with each group of a row of `x` rounded to int8."""
    *rows, depth = x.shape
    labels = letters(len(rows)) + "gk", "gkj", letters(len(rows)) + "j"

    def part(start: int, groups: int, size: int) -> Value:
        taken = slice(start, start + groups * size)
        inputs = to_int8(x[..., taken].reshape(*rows, groups, size))
        return contract(inputs, weight[taken].reshape(groups, size, weight.shape[1]), labels=labels)

    groups, rest = divmod(depth, _GROUP)
    if groups and rest:
        return part(0, groups, _GROUP) + part(depth - rest, 1, rest)
    return part(0, 1, rest) if rest else part(0, groups, _GROUP)


_IN_BFLOAT16: dict[Op, Op] = {}
_IN_INT8: dict[Op, Op] = {}
UNROUNDED: dict[Op, Op] = {}
"""The product that each variant stands for."""


def variant(op: Op, precision: str) -> Callable[[Rule], Composite]:
    """Declares what stands for a product in "bfloat16", or in "int8" if its weight is stored so."""

    def declare(body: Rule) -> Composite:
        composite = Composite(body, f"{op.name}_{precision}")
        (_IN_INT8 if precision == "int8" else _IN_BFLOAT16)[op] = composite
        UNROUNDED[composite] = op
        return composite

    return declare


def rounds_factors(op: Op) -> None:
    """Declares the plain variant of a product, all of whose operands are factors."""
    variant(op, "bfloat16")(lambda *factors, **params: in_bfloat16(op, factors, **params))


rounds_factors(matmul)
rounds_factors(einsum)


def _viewed(node: Node) -> Node:
    while node.op in VIEWS or node.op is embed:
        node = node.operands[0]
    return node


def is_rounded(node: Node) -> bool:
    """Whether it was rounded to bfloat16."""
    return _viewed(node).op is to_bfloat16


def _storage(operand: object) -> str:
    """Of the weight that it is, or is a view of."""
    cell = _viewed(operand).source if isinstance(operand, Node) else None
    return (storage_of(cell.layout.get().dtype) or "") if type(cell) is Cell else ""


def with_bfloat16_factors(op: Op, operands: Sequence[object]) -> Op:
    """For `apply`: what to build in place of `op`, so that a product's factors are bfloat16."""
    if op not in _IN_BFLOAT16 or any(_storage(each).startswith("int8") for each in operands):
        return op
    return _IN_BFLOAT16[op]


def with_int8_factors(op: Op, operands: Sequence[object]) -> Op:
    """For `apply`: the same, so that a `Dense` with an int8 weight rounds its input to int8 too."""
    return _IN_INT8[op] if op in _IN_INT8 and _storage(operands[1]) == "int8" else op
