"""ONNX's operators as nodes of our own graph, so that a rule can mix them with NumPy."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np

from dlplugins.core.errors import UnsupportedError
from dlplugins.core.origins import Origin, describe_origin
from dlplugins.graph.node import Node
from dlplugins.graph.op import OPERATIONS, Op, as_node
from dlplugins.graph.sizes import varies
from dlplugins.graph.spec import FLOAT32, INT64, DType, Operand, Shape, Spec, Value
from dlplugins.ops.elementwise import cast

# Takes a node, its operands and its parameters. It gives the same value from operators and simpler
# operations, or None to have a composite's body used.
Rule = Callable[..., Value | None]

RULES: dict[Op, Rule] = {}
# A vector of numbers, sizes, and the names of free axes. The file computes it from its inputs.
SIZES = Op("sizes", listed=False)


class ExportError(UnsupportedError):
    """A model does something that an ONNX file cannot. Nothing was written."""

    def __init__(self, message: str, origin: Origin | None = None) -> None:
        super().__init__(message + (f"\n  At {describe_origin(origin)}" if origin else ""))
        self.origin = origin


class Operator(Op):
    """Its parameters are ONNX attributes. Whatever may vary with a free axis is an operand."""


@cache
def operator_named(name: str) -> Operator:
    return Operator(name, listed=False)


def operator(name: str, spec: Any, /, *operands: Operand, **attributes: object) -> Node:
    """`spec` is that of the result."""
    nodes = tuple(map(as_node, operands))
    return Node(operator_named(name), nodes, tuple(attributes.items()), spec)


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Registers by identity, so that a user's own operation called `relu` is not taken for ours."""

    def register(function: Rule) -> Rule:
        RULES.update({OPERATIONS[name]: function for name in names})
        return function

    return register


def int64s(numbers: Iterable[int]) -> Value:
    sizes = tuple(numbers)
    if varies(*sizes):
        return Node(SIZES, (), (("sizes", sizes),), Spec((len(sizes),), INT64))
    return np.array(sizes, INT64)


def extent_of(axis: str) -> Node:
    vector = Node(SIZES, (), (("sizes", (axis,)),), Spec((1,), INT64))
    return operator("Squeeze", Spec((), INT64), vector, int64s([0]))


def zero_unless(failure: Value) -> Node:
    """ONNX cannot raise. But what uses this waits on an index that a failure puts out of bounds."""
    return operator("Gather", Spec((), INT64), int64s([0]), cast(np.any(failure), INT64))


def widened(x: Value, modular: bool = True, dtype: DType | None = None) -> Value:
    """In a type that runtimes have kernels for, and that holds every value of `dtype`.

    For uint64 there is only int64, which serves if the work is `modular`: if it is the same on
    signed and unsigned bits.
    """
    dtype = x.dtype if dtype is None else dtype
    if dtype.kind == "f":
        return cast(cast(x, dtype), np.promote_types(dtype, FLOAT32))
    if dtype == np.uint64 and not modular:
        raise ExportError("runtimes cannot order or divide uint64. Cast with `.astype(np.int64)`")
    return cast(x, dtype if dtype == np.int32 else INT64)


def holds_array(node: Node) -> bool:
    return isinstance(node.source, np.ndarray)


def reshaped(x: Value, shape: Shape) -> Value:
    """Adds no node where there is nothing to change."""
    return x if x.shape == shape else x.reshape(shape)
