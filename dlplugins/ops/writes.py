"""Writes to cells from within a branch or a loop, which become results of it."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from dlplugins.core.errors import TracingError
from dlplugins.graph.cell import Cell, Transaction, current, is_tracing, within
from dlplugins.graph.node import Node
from dlplugins.graph.op_types import promoted
from dlplugins.graph.spec import Spec, Value, spec_of
from dlplugins.graph.storage import unpacked
from dlplugins.ops.elementwise import cast

T = TypeVar("T")
Writes = dict[Cell, Value]


class _Body(Transaction):
    takes_nodes = True


def with_writes_held(action: Callable[[], T], carried: Mapping[Cell, Node]) -> tuple[T, Writes]:
    """Calls `action` with `carried` as the values of those cells, and gives what it would write."""
    transaction = current.get()
    if transaction is not None and transaction.traced:
        before, transaction.writes = transaction.writes, transaction.writes | dict(carried)
        try:
            result, after = action(), transaction.writes
        finally:
            transaction.writes = before
        return result, {cell: x for cell, x in after.items() if before.get(cell) is not x}
    body = _Body()
    body.writes = dict(carried)
    result = within(current, body, action)
    return result, {cell: x for cell, x in body.writes.items() if _is_new(x, cell)}


def _is_new(value: Value, cell: Cell) -> bool:
    """Reading an array of `State` holds a copy, in case it is changed in place."""
    return isinstance(value, Node) or not np.array_equal(
        value, unpacked(cell.read()), equal_nan=True
    )


def common_spec(cell: Cell, left: Spec, right: Spec) -> Spec:
    """What a cell holds after a branch or a loop that may leave it either way."""
    if left.shape != right.shape and () not in (left.shape, right.shape):
        raise TracingError(
            f"A branch or a loop cannot change the shape of {cell.label}, from {left.shape} to "
            f"{right.shape}. Start it with the shape that it will have."
        )
    return Spec(left.shape or right.shape, promoted(left, right), left.weak and right.weak)


def conformed(value: Value, spec: Spec) -> Value:
    if spec_of(value) == spec:
        return value
    if spec.weak:
        one: float = spec.dtype.type(1).item()
        return value * one
    value = cast(value, spec.dtype)
    return value if value.shape == spec.shape else np.broadcast_to(value, spec.shape)


def write_all(writes: Writes) -> None:
    for cell, value in writes.items():
        if isinstance(value, Node) and not (is_tracing() or type(current.get()) is _Body):
            raise TracingError(
                f"A `scan` or `cond` on layers cannot assign {cell.label}: its functions run as the "
                "layer is built, and not as it is computed. Return the value, or use `add_update`."
            )
        cell.write(np.array(value) if isinstance(value, np.ndarray) else value)
