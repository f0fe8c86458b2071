"""What each linear layer takes in a pass, and the delta that comes back to it."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

from dlplugins.graph.node import Node
from dlplugins.graph.op import Op
from dlplugins.graph.program import Program
from dlplugins.graph.spec import Value
from dlplugins.ops.elementwise import cast
from dlplugins.ops.products import matmul

Rows = Callable[..., tuple[Value, Value] | None]
"""From an input, the delta of the result, the weight and the parameters, the first two as rows."""


def rows_of_product(x: Value, delta: Value, weight: Node) -> tuple[Value, Value] | None:
    if weight.ndim != 2:
        return None
    return x.reshape(-1, weight.shape[0]), delta.reshape(-1, weight.shape[1])


AS_ROWS: dict[Op, Rows] = {matmul: rows_of_product}
"""The operations that apply their second operand, a weight, to their first."""


@dataclass(frozen=True)
class LinearMap:
    """One use of a weight. It adds `inputs.T @ deltas` to the delta of a matrix, and the transpose
    of that to the delta of a convolution's kernel, taken as (outputs, everything else).
    """

    weight: Any
    inputs: Value = field(repr=False)
    """A row for each example, token or window."""
    deltas: Value = field(repr=False)
    """The derivative of the loss by the outputs of those rows."""


def linear_slots(program: Program, weights: Container[int]) -> list[int]:
    """The instructions that apply the weight in one of those slots."""
    steps = enumerate(program.instructions)
    return [at for at, (op, slots, _, _) in steps if op in AS_ROWS and slots[1] in weights]


def linear_map(node: Node, x: Value, delta: Value | None) -> LinearMap | None:
    weight = node.operands[1]
    rows = None if delta is None else AS_ROWS[node.op](x, delta, weight, **dict(node.params))
    return rows and LinearMap(weight, *(cast(each, weight.dtype) for each in rows))
