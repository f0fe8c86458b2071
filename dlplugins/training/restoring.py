"""Checks that a checkpoint fits a model, and then gives the model its values."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from dlplugins.core.errors import CheckpointError
from dlplugins.core.origins import warn
from dlplugins.graph.arrays import Array
from dlplugins.graph.cell import is_tracing
from dlplugins.graph.columns import COLUMNS
from dlplugins.graph.spec import DType
from dlplugins.graph.storage import Storage, pack, storage_of
from dlplugins.nn.model import Model
from dlplugins.plugins.training import Training
from dlplugins.training import separating
from dlplugins.training.deferred import LazyTensor, Tensor
from dlplugins.training.frozen import changed_since, frozen_in, with_owners
from dlplugins.training.journal import Journal, all_or_nothing
from dlplugins.training.migrations import absent_from_format_1
from dlplugins.training.outlying import Outlying
from dlplugins.training.packed import as_stored
from dlplugins.training.records import Record
from dlplugins.training.slots import (
    CellSlot,
    ConstantSlot,
    Slot,
    between_steps,
    contexts_of,
    slots_of,
)
from dlplugins.training.variables import KEPT_PREFIX, outdated, write_variables

BEST_PREFIX = "@best/"
"""Starts the names of tensors that `fit` keeps for itself, and that `restore` ignores."""
_NAMES_SHOWN = 6

Choice = Callable[[list[str]], Collection[str]]
"""Of the arrays that only other methods than `forward` read, and whose values are disputed between
the model and the checkpoint, gives those to load. It may refuse instead.
"""


class Mismatch(NamedTuple):
    """Names that the model has and the checkpoint lacks, and the other way round."""

    missing: list[str]
    unexpected: list[str]


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
    return ", ".join(f"`{name}`" for name in names[:_NAMES_SHOWN]) + more


def dispute_over(paths: list[str]) -> str:
    return (
        f"The model and the checkpoint have different values of {listed(paths)}. Only methods other "
        "than `forward` read that, so it may be new data, or a constant that the weights depend on."
    )


def refusal(missing: list[str], extra: list[str], option: str) -> CheckpointError:
    titled = ("lacks", missing), ("also has", extra)
    faults = " and ".join(f"{title} {listed(names)}" for title, names in titled if names)
    cure = f"To load the rest, pass `{option}`."
    return CheckpointError(f"The checkpoint {faults}. Nothing was loaded. {cure}")


def restore(
    tensors: Mapping[str, Tensor],
    record: Record,
    model: Model,
    contexts: list[Training],
    weights_only: bool,
    strict: bool | Literal["model"],
    choose: Choice | None = None,
    left: Collection[int] = (),
) -> Mismatch:
    """Carries out what is `planned`, all or nothing."""
    change = planned(tensors, record, model, contexts, weights_only, strict, choose, left)
    return between_steps(model, contexts, lambda: all_or_nothing(change))


def planned(
    tensors: Mapping[str, Tensor],
    record: Record,
    model: Model,
    contexts: list[Training],
    weights_only: bool,
    strict: bool | Literal["model"],
    choose: Choice | None = None,
    left: Collection[int] = (),
) -> Callable[[Journal], Mismatch]:
    """Checks a load, and gives what carries it out between steps.

    With `strict="model"`, only the names that training adds may differ.
    It leaves the contexts of the numbers `left`, and without `choose`, all that only other methods
    read: the best epoch must not cut a log short, nor rank 0 replace a shard.
    """
    untouched = tuple(f"@{number}." for number in left)
    every = slots_of(model, contexts, record.get("constants", ()))
    every = {name: slot for name, slot in every.items() if not name.startswith(untouched)}
    unused, changed = record.get("unused", []), []
    if "frozen" in record:
        # The model may have a base of other names, and need not have been frozen.
        unknown = frozen_in(model).keys() - record["frozen"].keys() - tensors.keys()
        changed = changed_since(record["frozen"], every) + sorted(unknown)
        base = with_owners(unknown | record["frozen"].keys())
        every = {name: slot for name, slot in every.items() if name.partition("@")[0] not in base}
    slots = {name: slot for name, slot in every.items() if slot.is_models or not weights_only}
    apart = BEST_PREFIX, KEPT_PREFIX, *untouched
    offered = dict.fromkeys(n for n in (*tensors, *unused) if not n.startswith(apart))
    lacking = {name: slot for name, slot in slots.items() if name not in offered}
    if not record:  # A dict of weights need not repeat the constants.
        excused = [name for name, slot in lacking.items() if slot.is_constant]
    else:
        excused = absent_from_format_1(lacking, record, model) if record.get("format") == 1 else []
    # Where a constant has another shape, the model is for other data, and keeps its own.
    for name in () if strict else slots.keys() & tensors.keys() & {*record.get("constants", ())}:
        if (spec := slots[name].spec()) and spec.shape not in ((), tensors[name].shape):
            del slots[name]
    missing = [name for name in lacking if name not in excused]
    extra = [name for name in offered if name not in slots and not (weights_only and "@" in name)]
    is_trainings = all("@" in name for name in missing + extra)
    if strict and (missing or extra) and not (strict == "model" and is_trainings):
        raise refusal(missing, extra, "weights_only=True" if is_trainings else "strict=False")
    arrays = {name: tensors[name] for name in slots if name in tensors}
    # `State` may have changed its shape or dtype in training. This very model takes it as it was.
    specs = ((slots[name].spec(), x) for name, x in arrays.items() if slots[name].state is None)
    is_same = bool(record) and is_trainings and all((s or x).dtype == x.dtype for s, x in specs)
    # Others' tensors are read once, and the journal undoes a refusal. Within a step it cannot.
    checks_first = bool(record) or is_tracing()
    numbers = set(record.get("numbers", ()))
    values: dict[str, Any] = {
        name: np.asarray(array).item()
        if name in numbers
        else _fitted(name, array, slots[name], is_same, checks_first)
        for name, array in arrays.items()
    }

    constants = {name: values.pop(name) for name in arrays if slots[name].is_constant}
    others = _chosen(record.get("others", {}), tensors, model, choose)
    restarted = [*unused, *excused]
    if weights_only:  # A model's `State` of training goes with the rest of that model.
        loaded = {*values, *(name.rpartition(".")[0] for name in values)}
        restarted += [name for name in every if name.partition("@")[0] in loaded and "@" in name]

    def writers(journal: Journal) -> Iterator[Callable[[], None]]:
        for name, value in values.items():  # First, since `State` may start from a weight.
            if isinstance(slot := slots[name], CellSlot):
                # The run that goes on has trained this weight, and may again.
                is_whole = not weights_only and record.get("whole", {}).get(name) == slot.storage
                storage = None if is_whole else slot.storage
                yield partial(_write, slot, _stored(value, storage), journal)
        for name, slot in ((name, every[name]) for name in restarted if name in every):
            if slot.state and slot.spec() and (name in slots or isinstance(slot.holder, Model)):
                yield partial(slot.state.reset, slot.holder)
        if weights_only:
            yield from (
                weight.restart for name, weight in model.weights().items() if name in values
            )

    lost = sorted(model.weights().keys() & excused) if excused else []

    def commit(journal: Journal) -> Mismatch:
        if lost:
            warn(
                f"The release that wrote this checkpoint left out {listed(lost)}, which the model "
                "reaches through a function or an object. Those weights keep the values that they have."
            )
        if changed:
            warn(
                f"This checkpoint holds only what trained, and was saved with other values of "
                f"{listed(changed)}, which it leaves as they are. Unless that is meant, load the "
                "weights that it was trained on."
            )
        kept = record.get("kept", {})
        bindings = {}
        for name, value in constants.items():
            if isinstance(bound := slots[name], ConstantSlot) and bound.binding:
                constants[name] = np.asarray(value) if isinstance(value, LazyTensor) else value
                if bound.differs_from(constants[name]):
                    bindings[name] = bound.binding
        separating.separate_bindings(model, bindings, outdated(model, kept, tensors))
        for slot in every.values():
            if slot.state and slot.spec() is None:  # `State` that was unused must be so again.
                journal.note(vars(slot.holder).pop, slot.state.name, None)
        journal.write_cells(writers(journal))
        places = slots_of(model, [], record.get("constants", ())) if constants else {}
        for name, value in constants.items():
            if isinstance(place := places[name], ConstantSlot):
                place.replace(_own(value), journal)
        first = next(iter(contexts_of(model)), None)
        write_variables(model, kept, tensors, first, journal)
        if others:
            Outlying(model).write(others, tensors, first, journal)
        for hp, state in zip(contexts, () if weights_only else record["generators"], strict=False):
            if contexts.index(hp) not in left:
                generator = hp.rng.bit_generator
                journal.note(setattr, generator, "state", generator.state)
                generator.state = state
        journal.note_item(vars(model), COLUMNS)
        if values and (columns := record.get("columns")) is not None:
            vars(model)[COLUMNS] = columns
        elif "columns" in record and is_trainings:  # Every weight is from a model that had none.
            vars(model).pop(COLUMNS, None)
        return Mismatch(missing + lost, extra)

    return commit


def _chosen(
    entries: dict[str, Any], tensors: Mapping[str, Tensor], model: Model, choose: Choice | None
) -> dict[str, Any]:
    """Of what only other methods read, the entries to load."""
    if choose is None or not entries:
        return {}
    vacant, disputed = Outlying(model).differences(entries, tensors)
    return {path: entries[path] for path in (*vacant, *choose(disputed))}


def _own(value: Any) -> Any:
    """The model may write into what it is given, and the source must stay as it is."""
    return np.array(value, order="C") if isinstance(value, np.ndarray | LazyTensor) else value


def _stored(value: Any, storage: Storage | None) -> Any:
    if storage is None:
        return value
    is_ready = storage_of(as_stored(value).dtype) == storage
    return as_stored(value) if is_ready else pack(storage, np.asarray(value))


def _write(slot: CellSlot, value: Tensor | float, journal: Journal) -> None:
    if slot.state and slot.spec() is None:
        journal.new_cells.add(slot.state.cell(slot.holder))
    slot.write(_own(value))


def _fitted(
    name: str, array: Tensor, slot: Slot, is_same_model: bool, checks_first: bool
) -> Tensor:
    """A weight keeps its shape and dtype, and so does an array of `State` from another model."""
    spec = slot.spec()
    if spec is None or not slot.is_models or (slot.state and (is_same_model or not spec.shape)):
        return array
    shape, dtype, _ = spec
    if array.shape != shape:
        raise CheckpointError(
            f"`{name}` has the shape {array.shape} there, but {shape} in the model. "
            "Nothing was loaded."
        )
    if array.dtype == dtype:
        return array
    if checks_first:
        _converted(name, array, dtype)
    return LazyTensor(shape, dtype, partial(_converted, name, array, dtype), is_fresh=True)


def _converted(name: str, tensor: Tensor, dtype: DType) -> Array:
    array = np.asarray(tensor)
    if array.dtype.kind == "c" != dtype.kind:
        raise CheckpointError(f"`{name}` is complex there, but {dtype} here. Nothing was loaded.")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
    lost = (
        np.isfinite(array) != np.isfinite(converted) if dtype.kind in "fc" else array != converted
    )
    if np.any(lost):
        raise CheckpointError(f"`{name}` does not fit in {dtype}. Nothing was loaded.")
    return converted
