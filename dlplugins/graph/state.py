"""`State`: an attribute that lives in a cell, so that it is compiled, and rolled back, with a step."""

import operator
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from dlplugins.core.errors import ArgumentError, CompositionError, DTypeError, ShapeError
from dlplugins.graph.arrays import read_only, snapshot
from dlplugins.graph.cell import Cell, StandIns, Transaction, assigned, current, within
from dlplugins.graph.locking import UNOWNED
from dlplugins.graph.node import Node, is_weight
from dlplugins.graph.op_types import identity
from dlplugins.graph.spec import Value


def _writing_back(
    operation: Callable[[Node, object], Node],
) -> Callable[["_Mutable", object], Node]:
    def in_place(self: "_Mutable", other: object) -> Node:
        result = operation(self, other).astype(self.dtype)
        if result.shape != self.shape:
            raise ShapeError(f"A State of shape {self.shape} cannot take {result.shape} in place.")
        self.cell.write(result)
        return _Mutable(result, self.cell)

    return in_place


class _Mutable(Node):
    """A traced State array. As with the real one, `velocity *= 0.5` changes the State."""

    def __init__(self, value: Node, cell: Cell) -> None:
        super().__init__(identity, (value,), (), value.spec)
        self.cell = cell

    __iadd__, __isub__ = _writing_back(operator.add), _writing_back(operator.sub)
    __imul__, __itruediv__ = _writing_back(operator.mul), _writing_back(operator.truediv)
    __ipow__ = _writing_back(operator.pow)


def _unless_traced(in_place: Callable[..., object]) -> Any:
    return lambda self, other: NotImplemented if isinstance(other, Node) else in_place(self, other)


class _InBody(np.ndarray):
    """A State array in a scan's step, where `total += item` must become an assignment."""

    __iadd__, __isub__ = _unless_traced(np.ndarray.__iadd__), _unless_traced(np.ndarray.__isub__)
    __imul__, __ipow__ = _unless_traced(np.ndarray.__imul__), _unless_traced(np.ndarray.__ipow__)
    __itruediv__ = _unless_traced(np.ndarray.__itruediv__)


class State:
    """Declares state on a weight, a model or a plugin.

    It starts as `initial`: a number, an array, or a function of the owner that gives one. With
    none, it is zeros like the weight. It holds what is written to it exactly, in any shape or
    dtype, except that a weight's takes subnormal numbers as zero. A model's is part of the model,
    unless it is `of_training`: then, like an optimizer's, it is not loaded with the weights
    alone, which start it again.
    """

    is_state = True
    """For the Factory, which refuses two of one name."""

    def __init__(
        self, initial: Callable[[Any], object] | object = None, *, of_training: bool = False
    ) -> None:
        self._initial, self.of_training = initial, of_training
        self.name = "state"

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @property
    def is_computed(self) -> bool:
        """Whether a function gives its start, which may then depend on when it is made."""
        return callable(self._initial)

    def cell(self, owner: object) -> Cell:
        """Made at first use, from values as they were before the current step."""
        cell: Cell | None = vars(owner).get(self.name)
        if cell is None:
            context: Any = getattr(type(owner), "hp", owner)
            domain = context.executor.domain if hasattr(type(context), "executor") else UNOWNED
            with assigned(current, None):
                start = self._stored(self._start(owner))
                cell = vars(owner).setdefault(self.name, Cell(start, domain))
            cell.label = f"the State `{self.name}`"
        return cell

    def reset(self, owner: object) -> None:
        self.cell(owner).write(self._stored(self._start(owner)))

    def _start(self, owner: Any) -> object:
        is_weights = isinstance(owner, Node) and hasattr(type(owner), "starting")
        return owner.starting(self._initial_for, owner) if is_weights else self._initial_for(owner)

    def _initial_for(self, owner: object) -> object:
        if callable(self._initial):
            return self._initial(owner)
        if self._initial is not None:
            return self._initial
        if not isinstance(owner, Node):
            raise CompositionError(
                f"`{self.name} = State()` means zeros like a weight, but {type(owner).__name__} "
                "is not one. Give it a starting value, as in `State(0.0)`."
            )
        return np.zeros(owner.shape, owner.dtype)

    def _stored(self, value: object) -> Value:
        try:
            return snapshot(value)
        except DTypeError as error:
            raise DTypeError(f"The State `{self.name}` cannot hold that. {error}") from None

    def __get__(self, owner: object, owner_type: type | None = None) -> Any:
        if owner is None:
            return self
        cell, transaction = vars(owner).get(self.name) or self.cell(owner), current.get()
        if transaction is None or not transaction.holds_back:
            return read_only(cell.copy_out())
        value = transaction.read(cell)
        if type(value) is not np.ndarray:
            return _Mutable(value, cell) if isinstance(value, Node) and value.shape else value
        if not value.ndim:
            return value[()]
        # Within a step the array is the pending value itself, so that writing into it counts.
        if transaction.writes.get(cell, cell.buffers[1]) is cell.buffers[1]:
            value = transaction.writes[cell] = value.copy()
        return value.view(_InBody) if transaction.takes_nodes else value

    def __set__(self, owner: object, value: object) -> None:
        is_node = isinstance(value, Node)
        stored = storable(value, f"the State `{self.name}`") if is_node else self._stored(value)
        (vars(owner).get(self.name) or self.cell(owner)).write(stored)


def storable(value: object, target: str) -> Value:
    """What a cell may take: a copy of plain data, or a bare node while tracing."""
    if not isinstance(value, Node):
        return snapshot(value)
    transaction = current.get()
    if value.hp is None and transaction is not None and transaction.takes_nodes:
        return value
    raise DTypeError(
        f"A layer is a formula, and {target} takes numbers. Compute with `weight.data` in place "
        "of the weight, or assign `layer.predict()`."
    )


def declared_states(cls: type) -> list[State]:
    members = {name: each for base in reversed(cls.__mro__) for name, each in vars(base).items()}
    return [member for member in members.values() if isinstance(member, State)]


def standing_in(
    given: Mapping[object, object], resident: Callable[..., Value]
) -> AbstractContextManager[object]:
    """A block in which each weight, or `(owner, name)` of a State, has the value given."""
    scratch = Transaction()
    for key, value in given.items():
        owner, name = key if isinstance(key, tuple) else (key, "data")
        is_state = isinstance(getattr(type(owner), name, None), State)
        if not (is_state or (isinstance(owner, Node) and is_weight(owner) and name == "data")):
            raise ArgumentError(f"Expected a weight, or an owner and its State, not {key!r}.")
        within(current, scratch, setattr, owner, name, value)
    return assigned(current, StandIns({cell: resident(x) for cell, x in scratch.writes.items()}))
