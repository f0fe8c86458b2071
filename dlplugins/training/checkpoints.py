"""`save` and `load`: a model's weights, all `State`, and its contexts' steps and random state."""

import os
from collections.abc import Callable, Container, Iterator, Mapping
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from dlplugins.core.errors import ArgumentError, CheckpointError, DLPluginsError
from dlplugins.core.trees import children
from dlplugins.graph.arrays import Array, snapshot
from dlplugins.graph.cell import LOCK, Cell, atomically
from dlplugins.graph.spec import Value
from dlplugins.graph.state import State, declared_states
from dlplugins.nn.model import Model
from dlplugins.symbolic.shared import SharedVariable
from dlplugins.training.definitions import definitions_of, require_same_definitions
from dlplugins.training.files import TRANSPOSING_BY_HAND, read_file, write_file

PathLike = str | os.PathLike[str]
BEST_PREFIX = "@best/"
"""Starts the names of tensors that `fit` keeps for itself, and that `restore` ignores."""
_NAMES_SHOWN = 6


class Mismatch(NamedTuple):
    """Names that the model has and the checkpoint lacks, and the other way round."""

    missing: list[str]
    unexpected: list[str]


class _Slot(NamedTuple):
    """Something that is saved: a cell, or a `State` and its owner."""

    holder: Any
    state: State | None = None
    is_models: bool = True
    """Whether it belongs to the model itself, and not to its training."""

    def cell(self) -> Cell | None:
        """None for a `State` that was never used."""
        cell: Cell | None = (
            self.holder if self.state is None else vars(self.holder).get(self.state.name)
        )
        return cell


def contexts_of(model: Model, *others: Any) -> list[Any]:
    """The model's come first, so that `save` and `fit` number them alike."""
    if not isinstance(model, Model):
        raise ArgumentError(f"A checkpoint is of an `nn.Model`, not of {type(model).__name__}.")
    owners = [*model.weights().values(), model, *model.models().values()]
    found = [*(getattr(type(owner), "hp", None) for owner in owners), *others]
    return [hp for hp in dict.fromkeys(found) if hp is not None]


def _shared_variables(
    members: dict[Any, Any], prefix: str, seen: set[int]
) -> Iterator[tuple[str, SharedVariable]]:
    for key, member in members.items():
        if isinstance(member, SharedVariable):
            yield f"{prefix}{key}", member
        elif not isinstance(member, Model) and id(member) not in seen:
            seen.add(id(member))
            yield from _shared_variables(children(member) or {}, f"{prefix}{key}.", seen)


def _slots(model: Model, contexts: list[Any]) -> dict[str, _Slot]:
    """Weights and models' own state have their paths. What training adds has an `@` in its name."""
    slots = {}
    states_of: Callable[[type], list[State]] = cache(declared_states)
    for path, weight in model.weights().items():
        slots[path] = _Slot(weight.source)
        for state in states_of(type(weight)):
            slots[f"{path}@{state.name}"] = _Slot(weight, state, is_models=False)
    parts = {f"{path}.": part for path, part in model.models().items()}
    for prefix, part in {"": model, **parts}.items():
        for state in states_of(type(part)):
            slots[prefix + state.name] = _Slot(part, state)
        for path, variable in _shared_variables(vars(part), prefix, set()):
            slots[path] = _Slot(variable.source)
    for number, hp in enumerate(contexts):
        for state in declared_states(type(hp)):
            slots[f"@{number}.{state.name}"] = _Slot(hp, state, is_models=False)
        for use, stepping in (("steps", True), ("predictions", False), ("updates", None)):
            cell = hp.random.stream.cell(stepping)
            slots[f"@{number}.random.{use}"] = _Slot(cell, is_models=False)
    return slots


def gather(
    model: Model, contexts: list[Any], left_out: Container[str] = ()
) -> tuple[dict[str, Array], dict[str, Any]]:
    """The tensors and the record of a checkpoint, all from between the same two steps.

    Weights whose paths are `left_out` are omitted, with their `State`.
    """
    with LOCK:
        slots = _slots(model, contexts).items()
        cells = {n: slot.cell() for n, slot in slots if n.partition("@")[0] not in left_out}
        values = {name: cell.read() for name, cell in cells.items() if cell}
        record = {
            "unused": [name for name in cells if name not in values],
            "numbers": [
                name for name, value in values.items() if not isinstance(value, np.ndarray)
            ],
            "generators": [hp.rng.bit_generator.state for hp in contexts],
            "defining": definitions_of(model, contexts),
            "columns": vars(model).get("_model_columns"),
        }
        return {name: np.array(value, order="C") for name, value in values.items()}, record


def save(path: PathLike, model: Model) -> None:
    """Writes weights by path, all `State`, the step and the random state. No pickle is involved."""
    write_file(path, *gather(model, contexts_of(model)))


def load(
    source: PathLike | Mapping[str, Any],
    model: Model,
    *,
    weights_only: bool = False,
    strict: bool = True,
    layout: Literal["dlplugins"] | None = None,
) -> Mismatch:
    """Loads a checkpoint, or a dict of arrays by path, all or nothing.

    `weights_only` loads weights and models' own `State`, and leaves optimizers and the context
    alone. Unless `strict`, names that do not match are returned and not refused.
    PyTorch's tensors and other programs' files need a `layout`: "dlplugins" takes them as they are.
    """
    contexts = contexts_of(model)
    if layout not in (None, "dlplugins"):
        raise ArgumentError(f'`layout` must be "dlplugins", not {layout!r}. {TRANSPOSING_BY_HAND}')
    if not isinstance(source, Mapping):
        source, record = read_file(source, takes_foreign=layout is not None)
        if record:
            require_same_definitions(source, record, model, contexts)
            return restore(source, record, model, contexts, weights_only, strict)
    tensors = {}
    for name, given in source.items():
        if layout is None and _is_pytorchs(given):
            raise CheckpointError(
                f"`{name}` is a PyTorch tensor, so `load` needs to be told its `layout`. "
                f"Nothing was loaded. {TRANSPOSING_BY_HAND}"
            )
        try:
            tensors[name] = np.asarray(snapshot(given))
        except DLPluginsError as error:
            raise CheckpointError(f"Cannot load `{name}`. {error}") from None
    return restore(tensors, {}, model, contexts, True, strict)


def _is_pytorchs(tensor: object) -> bool:
    return any(kind.__module__.partition(".")[0] == "torch" for kind in type(tensor).__mro__)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
    return ", ".join(f"`{name}`" for name in names[:_NAMES_SHOWN]) + more


def _refusal(mismatch: Mismatch, option: str) -> CheckpointError:
    titled = zip(("lacks", "also has"), mismatch, strict=True)
    faults = " and ".join(f"{title} {_listed(names)}" for title, names in titled if names)
    return CheckpointError(
        f"The checkpoint {faults}. Nothing was loaded. To load the rest, pass `{option}`."
    )


def restore(
    tensors: dict[str, Array],
    record: dict[str, Any],
    model: Model,
    contexts: list[Any],
    weights_only: bool,
    strict: bool | Literal["model"],
) -> Mismatch:
    """With `strict="model"`, only the names that training adds may differ."""
    slots = {
        name: slot
        for name, slot in _slots(model, contexts).items()
        if slot.is_models or not weights_only
    }
    offered = dict.fromkeys(
        name for name in (*tensors, *record.get("unused", ())) if not name.startswith(BEST_PREFIX)
    )
    mismatch = Mismatch(
        [name for name in slots if name not in offered],
        [name for name in offered if name not in slots and not (weights_only and "@" in name)],
    )
    is_trainings = all("@" in name for names in mismatch for name in names)
    if strict and any(mismatch) and not (strict == "model" and is_trainings):
        raise _refusal(mismatch, "weights_only=True" if is_trainings else "strict=False")
    arrays = {name: tensors[name] for name in slots if name in tensors}
    # `State` may have changed its shape or dtype in training. This very model takes it as it was.
    is_same_model = (
        bool(record)
        and is_trainings
        and all(
            slots[name].holder.layout.value.dtype == array.dtype
            for name, array in arrays.items()
            if slots[name].state is None
        )
    )
    numbers = set(record.get("numbers", ()))
    values = {
        name: array.item() if name in numbers else _fitted(name, array, slots[name], is_same_model)
        for name, array in arrays.items()
    }

    def write() -> None:
        for name, value in values.items():
            slot = slots[name]
            (slot.holder if slot.state is None else slot.state.cell(slot.holder)).write(value)
        for slot in (slots[name] for name in record.get("unused", ()) if name in slots):
            if slot.state is not None and slot.cell() is not None:
                slot.state.reset(slot.holder)
        for name, weight in model.weights().items() if weights_only else ():
            if name in values:
                weight.restart()

    with LOCK:
        atomically(write)
        for hp, state in zip(contexts, () if weights_only else record["generators"], strict=False):
            hp.rng.bit_generator.state = state
        if values and record.get("columns") is not None:
            vars(model)["_model_columns"] = record["columns"]
        elif "columns" in record and is_trainings:  # Every weight is from a model that had none.
            vars(model).pop("_model_columns", None)
    return mismatch


def _fitted(name: str, array: Array, slot: _Slot, is_same_model: bool) -> Value:
    """A weight keeps its shape and dtype, and so does an array of `State` from another model."""
    cell = slot.cell()
    if cell is None or not slot.is_models:
        return array
    shape, dtype, _ = cell.layout.value
    if slot.state is not None and (is_same_model or not shape):
        return array
    if array.shape != shape:
        raise CheckpointError(
            f"`{name}` has the shape {array.shape} there, but {shape} in the model. "
            "Nothing was loaded."
        )
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, copy=False)
    lost = np.isfinite(array) != np.isfinite(converted) if dtype.kind == "f" else array != converted
    if np.any(lost):
        raise CheckpointError(f"`{name}` does not fit in {dtype}. Nothing was loaded.")
    return converted
