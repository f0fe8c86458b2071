"""Everything that a checkpoint holds of a model and its contexts, by name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dlplugins.core.errors import ArgumentError, CheckpointError
from dlplugins.graph.arrays import on_host
from dlplugins.graph.cell import Cell
from dlplugins.graph.locking import exclusively, in_order
from dlplugins.graph.node import Node, is_weight
from dlplugins.graph.spec import Spec, Value, spec_of
from dlplugins.graph.state import State, declared_states
from dlplugins.nn.model import Model
from dlplugins.nn.ownership import UNLISTED, Buffer, is_changing, is_constant
from dlplugins.symbolic.recording import CONSTANTS

T = TypeVar("T")


class CellSlot(NamedTuple):
    """A cell, or a `State` and its owner."""

    holder: Any
    state: State | None = None
    is_models: bool = True
    """Whether it belongs to the model itself, and not to its training."""

    def _cell(self) -> Cell | None:
        cell: Cell | None = (
            self.holder if self.state is None else vars(self.holder).get(self.state.name)
        )
        return cell

    def read(self) -> Value:
        """None for a `State` that was never used."""
        return cell.read() if (cell := self._cell()) else None

    def spec(self) -> Spec | None:
        return cell.layout.value if (cell := self._cell()) else None

    def write(self, value: Value) -> None:
        (self.holder if self.state is None else self.state.cell(self.holder)).write(value)

    def reset(self) -> None:
        if self.state is not None and self._cell() is not None:
            self.state.reset(self.holder)


@dataclass
class ConstantSlot:
    """The array of an `hp.constant`, or one that a model keeps as it is."""

    place: Buffer
    state = None
    is_models = True

    def read(self) -> Value:
        holder, key = self.place
        return on_host(holder.get(key) if isinstance(holder, dict) else holder[key])

    def spec(self) -> Spec | None:
        return None if (value := self.read()) is None else spec_of(value)

    def write(self, value: Value) -> None:
        """The array is replaced, and not changed, since its user may hold it too."""
        if not np.array_equal(self.read(), value):
            self.place.holder[self.place.key] = np.array(value)
            CONSTANTS.set(CONSTANTS.value + 1, "a constant that was loaded")


Slot = CellSlot | ConstantSlot


def contexts_of(model: Model, *others: Any) -> list[Any]:
    """The model's come first, so that `save` and `fit` number them alike."""
    if not isinstance(model, Model):
        raise ArgumentError(f"A checkpoint is of an `nn.Model`, not of {type(model).__name__}.")
    owners = [*model.weights().values(), model, *model.models().values()]
    found = [*(getattr(type(owner), "hp", None) for owner in owners), *others]
    return [hp for hp in dict.fromkeys(found) if hp is not None]


def between_steps(model: Model, contexts: list[Any], action: Callable[[], T]) -> T:
    """Calls `action` while no other thread trains the model, or predicts with it."""
    cells = [
        part.source
        for part in model._parts().values()
        if isinstance(part, Node) and is_changing(part)
    ]
    domains = [*(cell.domain for cell in cells), *(hp.executor.domain for hp in contexts)]
    return exclusively(in_order(domains), action)


def slots_of(model: Model, contexts: list[Any]) -> dict[str, Slot]:
    """What is the model's own has its path. What training adds has an `@` in its name."""
    slots: dict[str, Slot] = {}
    states_of: Callable[[type], list[State]] = cache(declared_states)
    for path, part in {"": model, **model._parts()}.items():
        if isinstance(part, Model):
            for state in states_of(type(part)):
                name = f"{path}@{state.name}" if state.of_training else f"{path}.{state.name}"
                slots[name.removeprefix(".")] = CellSlot(part, state, not state.of_training)
        elif isinstance(part, Buffer) or is_constant(part):
            slots[path] = ConstantSlot(
                part if isinstance(part, Buffer) else Buffer(vars(part), "source")
            )
        else:
            slots[path] = CellSlot(part.source)
            for state in states_of(type(part)) if is_weight(part) else ():
                slots[f"{path}@{state.name}"] = CellSlot(part, state, is_models=False)
    for number, hp in enumerate(contexts):
        for state in declared_states(type(hp)):
            slots[f"@{number}.{state.name}"] = CellSlot(hp, state, is_models=False)
        for use, stepping in (("steps", True), ("predictions", False), ("updates", None)):
            cell = hp.random.stream.cell(stepping)
            slots[f"@{number}.random.{use}"] = CellSlot(cell, is_models=False)
    return slots


def require_listed(model: Model, error: type[Exception] = CheckpointError) -> None:
    """A model that is built afresh, and not yet called, could not find what only a call shows."""
    for path, part in model._parts().items():
        if UNLISTED in path:
            name = part.describe() if hasattr(part, "describe") else f"a {type(part).__name__}"
            raise error(
                f"This {type(model).__name__} uses {name}, which it holds in no way that `load` "
                "could find again. Keep it in an attribute of the model, or in a list or a dict."
            )
