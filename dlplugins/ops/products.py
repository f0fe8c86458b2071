"""Products. Every one is a `contract`: a sum of products of two operands over labelled axes."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from dlplugins.core.errors import ShapeError
from dlplugins.graph.op_types import Composite, Primitive, broadcast_shape, promoted
from dlplugins.graph.spec import Shape, Spec, Value, spec_of
from dlplugins.ops.elementwise import cast
from dlplugins.ops.shapes import reshape

# A letter for each axis of the left operand, the right operand and the result. No letter occurs
# twice in one of the three, and each occurs in at least two.
Labels = tuple[str, str, str]
Matrix = tuple[tuple[float, ...], ...]


def label_extents(left: Shape, right: Shape, labels: Labels) -> dict[str, int]:
    return dict(zip(labels[0] + labels[1], left + right, strict=True))


def _infer_contract(left: Spec, right: Spec, labels: Labels) -> Spec:
    extents = label_extents(left.shape, right.shape, labels)
    return Spec(tuple(extents[label] for label in labels[2]), left.dtype)


@lru_cache(maxsize=1024)
def _as_matmul(left: Shape, right: Shape, labels: Labels) -> Callable[[Value, Value], Value]:
    """Groups the axes into batch, rows, depth and columns, so that BLAS does the work."""
    of_left, of_right, of_out = labels
    extents = label_extents(left, right, labels)
    batch = [label for label in of_out if label in of_left and label in of_right]
    rows = [label for label in of_out if label not in of_right]
    columns = [label for label in of_out if label not in of_left]
    depth = [label for label in of_left if label not in of_out]

    def arrangement(own: str, *groups: list[str]) -> tuple[list[int], list[int]]:
        order = [own.index(label) for group in (batch, *groups) for label in group]
        merged = [math.prod(extents[label] for label in group) for group in groups]
        return order, [*(extents[label] for label in batch), *merged]

    left_order, left_shape = arrangement(of_left, rows, depth)
    right_order, right_shape = arrangement(of_right, depth, columns)
    produced = batch + rows + columns
    out_shape = [extents[label] for label in produced]
    out_order = [produced.index(label) for label in of_out]

    if not batch and len(rows) == len(depth) == len(columns) == 1 and out_order == [0, 1]:
        flip_left, flip_right = left_order[0], right_order[0]
        return lambda a, b: (a.T if flip_left else a) @ (b.T if flip_right else b)

    def multiply(a: Value, b: Value) -> Value:
        a = a.transpose(left_order).reshape(left_shape)
        b = b.transpose(right_order).reshape(right_shape)
        return (a @ b).reshape(out_shape).transpose(out_order)

    return multiply


contract: Primitive = Primitive(
    "contract",
    lambda a, b, labels: _as_matmul(a.shape, b.shape, labels)(a, b),
    _infer_contract,
    [
        lambda d, out, a, b, labels: contract(d, b, labels=(labels[2], labels[1], labels[0])),
        lambda d, out, a, b, labels: contract(a, d, labels=(labels[0], labels[2], labels[1])),
    ],
    linear=2,
)


def _mix(x: Value, matrix: Matrix, axis: int) -> Value:
    return np.tensordot(np.array(matrix, x.dtype), x, (1, axis))


def _infer_mix(x: Spec, matrix: Matrix, axis: int) -> Spec:
    return Spec((len(matrix), *x.shape[:axis], *x.shape[axis + 1 :]), x.dtype)


# Multiplies one axis by a small, fixed matrix, whose rows become the first axis. It serves
# algorithms that stand in for composites, and so has no derivative.
mix = Primitive("mix", _mix, _infer_mix)


def product(a: Value, b: Value, of_a: str, of_b: str, of_out: str) -> Value:
    """`contract`, with promotion, and with shared axes of length 1 broadcast."""
    dtype = promoted(spec_of(a), spec_of(b))
    a, b = cast(a, dtype), cast(b, dtype)
    in_a, in_b = dict(zip(of_a, a.shape, strict=True)), dict(zip(of_b, b.shape, strict=True))

    def without_stretched(
        x: Value, own: dict[str, int], other: dict[str, int]
    ) -> tuple[Value, str]:
        stay = {key: n for key, n in own.items() if n != 1 or other.get(key, 1) == 1}
        return (x if stay == own else reshape(x, shape=tuple(stay.values()))), "".join(stay)

    (a, of_a), (b, of_b) = without_stretched(a, in_a, in_b), without_stretched(b, in_b, in_a)
    return contract(a, b, labels=(of_a, of_b, of_out))


@lru_cache(maxsize=256)
def letters(count: int, start: int = 0) -> str:
    """Labels that no user's subscripts can clash with."""
    return "".join(chr(0x3B1 + start + index) for index in range(count))


@Composite
def matmul(a: Value, b: Value) -> Value:
    left, right = spec_of(a).shape, spec_of(b).shape
    if not left or not right:
        raise ShapeError(f"matmul cannot multiply {left} by {right}: for a scalar, write `*`.")
    depth = right[-2:][0]
    if left[-1] != depth:
        raise ShapeError(f"matmul cannot multiply {left} by {right}: {left[-1]} is not {depth}.")
    batch = letters(len(broadcast_shape("matmul", [left[:-2], right[:-2]])))
    row, column = "i" * (len(left) > 1), "j" * (len(right) > 1)
    of_a, of_b = f"{batch}{row}k"[-len(left) :], f"{batch}k{column}"[-len(right) :]
    return product(a, b, of_a, of_b, batch + row + column)
