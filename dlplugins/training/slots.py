"""Everything that a checkpoint holds of a model and its contexts, by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np

from dlplugins.core.errors import ArgumentError, CheckpointError
from dlplugins.graph.arrays import on_host
from dlplugins.graph.cell import Cell, current
from dlplugins.graph.locking import exclusively
from dlplugins.graph.node import Node, is_weight
from dlplugins.graph.spec import Spec, Value, spec_of
from dlplugins.graph.state import State, declared_states
from dlplugins.graph.storage import Storage, unpacked, unpacked_spec
from dlplugins.nn.buffers import Buffer
from dlplugins.nn.members import is_changing, is_constant
from dlplugins.nn.model import Model
from dlplugins.nn.ownership import UNLISTED
from dlplugins.plugins.training import Training
from dlplugins.runtime.job import domains_of
from dlplugins.symbolic.recording import CONSTANTS
from dlplugins.training.deferred import LazyTensor
from dlplugins.training.journal import Journal
from dlplugins.training.packed import PackedTensor
from dlplugins.training.statistics import Statistic

T = TypeVar("T")


@dataclass
class CellSlot:
    """A cell, or a `State` and its owner."""

    holder: Any
    state: State | None = None
    is_models: bool = True
    """Whether it belongs to the model itself, and not to its training."""
    weight: Any = None
    """The one whose value the cell is, if any."""
    is_constant = False

    @property
    def storage(self) -> Storage | None:
        """That of a frozen weight which is stored in few bits when it is loaded."""
        is_frozen = self.weight is not None and not self.weight.trainable
        return self.weight.frozen_storage if is_frozen else None

    def _cell(self) -> Cell | None:
        cell = self.holder if self.state is None else vars(self.holder).get(self.state.name)
        return cell if isinstance(cell, Cell) else None

    def read(self) -> Value | None:
        """None for a `State` that was never used."""
        return unpacked(cell.read()) if (cell := self._cell()) else None

    def view(self) -> Value | LazyTensor | None:
        """As `read`, but an array stays where it lies, as on a GPU, until it is needed."""
        spec, cell = self.spec(), self._cell()
        if cell and (dtype := cell.layout.value.dtype).names and not current.get():
            return PackedTensor(LazyTensor((), dtype, cell.read))
        if spec is None or not spec.shape or current.get():  # A pending value has its own spec.
            return self.read()
        return LazyTensor(spec.shape, spec.dtype, self.read)

    def spec(self) -> Spec | None:
        return unpacked_spec(cell.layout.value) if (cell := self._cell()) else None

    def write(self, value: Value) -> None:
        if self.weight is not None:
            self.weight.take_stored(value)
        else:
            (self.holder if self.state is None else self.state.cell(self.holder)).write(value)


@dataclass
class ConstantSlot:
    """The array of an `hp.constant`, or one that a model keeps as it is."""

    holder: Any
    key: object
    binding: object = None
    state = None
    is_models = is_constant = True

    def read(self) -> Value | None:
        value = held.get(self.key) if isinstance(held := self.holder, dict) else held[self.key]
        return None if value is None else on_host(value)

    view = read

    def spec(self) -> Spec | None:
        return None if (value := self.read()) is None else spec_of(value)

    def differs_from(self, value: Value) -> bool:
        return (old := self.read()) is None or not np.array_equal(old, value)

    def replace(self, value: Value, journal: Journal) -> None:
        """Takes ownership of `value`. The old array is not changed, since its user may hold it too."""
        if self.differs_from(value):
            array, is_scalar = np.asarray(value), isinstance(self.read(), np.generic)
            journal.note_item(self.holder, self.key)
            self.holder[self.key] = array[()] if is_scalar else array
            CONSTANTS.set(CONSTANTS.value + 1, "a constant that was loaded")


Slot = CellSlot | ConstantSlot


def contexts_of(model: Model, *others: Training) -> list[Training]:
    """The model's come first, so that `save` and `fit` number them alike."""
    if not isinstance(model, Model):
        raise ArgumentError(f"A checkpoint is of an `nn.Model`, not of {type(model).__name__}.")
    owners = [*model.weights().values(), model, *model.models().values()]
    found = [*(getattr(type(owner), "hp", None) for owner in owners), *others]
    return [hp for hp in dict.fromkeys(found) if hp is not None]


def between_steps(model: Model, contexts: list[Training], action: Callable[[], T]) -> T:
    """Calls `action` while no other thread trains the model, or predicts with it."""
    parts = model.parts_by_path().values()
    cells = (part.source for part in parts if isinstance(part, Node) and is_changing(part))
    return exclusively(domains_of([hp.executor for hp in contexts], cells), action)


def slots_of(model: Model, contexts: list[Training], saved: Sequence[str] = ()) -> dict[str, Slot]:
    """What is the model's own has its path. What training adds has an `@` in its name.

    `saved` constants have places though the model has yet to be given them, as its data's mean.
    """
    slots: dict[str, Slot] = {}
    states_of: Callable[[type], list[State]] = cache(declared_states)
    for path, part in {"": model, **model.parts_by_path()}.items():
        if isinstance(part, Model):
            for state in states_of(type(part)):
                name = f"{path}@{state.name}" if state.of_training else f"{path}.{state.name}"
                slots[name.removeprefix(".")] = CellSlot(part, state, not state.of_training)
        elif isinstance(part, Buffer) or is_constant(part):
            place = part if isinstance(part, Buffer) else (vars(part), "source")
            slots[path] = ConstantSlot(*place)
        else:
            slots[path] = CellSlot(part.source, weight=part if is_weight(part) else None)
            for state in states_of(type(part)) if is_weight(part) else ():
                slots[f"{path}@{state.name}"] = CellSlot(part, state, is_models=False)
            for hp in contexts if hasattr(part, "set_value") else ():
                kind = getattr(hp, "Statistic", Statistic)
                for state in (each for each in states_of(kind) if each.of_training):
                    slots[f"{path}@{state.name}"] = CellSlot(kind.of(part), state, is_models=False)
    for number, hp in enumerate(contexts):
        for state in declared_states(type(hp)):
            slots[f"@{number}.{state.name}"] = CellSlot(hp, state, is_models=False)
        for use, stepping in (("steps", True), ("predictions", False), ("updates", None)):
            cell = hp.random.stream.cell(stepping)
            slots[f"@{number}.random.{use}"] = CellSlot(cell, is_models=False)
    models = {"": model, **model.models()} if saved else {}
    for path in saved:
        owner, _, name = path.rpartition(".")
        if owner in models and getattr(models[owner], name, path) is None:
            slots[path] = ConstantSlot(vars(models[owner]), name)
    return slots


def require_listed(model: Model, error: type[Exception] = CheckpointError) -> None:
    """A model that is built afresh, and not yet called, could not find what only a call shows."""
    for path, part in model.parts_by_path().items():
        if UNLISTED in path:
            name = part.describe() if hasattr(part, "describe") else f"a {type(part).__name__}"
            raise error(
                f"This {type(model).__name__} uses {name}, which it holds in no way that `load` "
                "could find again. Keep it in an attribute of the model, or in a list or a dict."
            )
