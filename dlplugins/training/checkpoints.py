"""`save` and `load`: a model's weights, all `State`, and its contexts' steps and random state."""

from collections.abc import Callable, Collection, Container, Mapping
from typing import Literal, NamedTuple, cast

import numpy as np

from dlplugins.core.errors import ArgumentError, CheckpointError, DLPluginsError
from dlplugins.core.origins import warn
from dlplugins.graph.arrays import Array, snapshot
from dlplugins.graph.cell import Transaction, atomically, current, within
from dlplugins.graph.columns import COLUMNS
from dlplugins.graph.spec import Value
from dlplugins.nn.model import Model
from dlplugins.plugins.training import Training
from dlplugins.training import separating
from dlplugins.training.definitions import definitions_of, require_same_definitions
from dlplugins.training.files import TRANSPOSING_BY_HAND, PathLike, read_file, write_file
from dlplugins.training.migrations import absent_from_format_1
from dlplugins.training.outlying import FullRecord, Outlying
from dlplugins.training.records import Record, Tensors
from dlplugins.training.slots import (
    ConstantSlot,
    Slot,
    between_steps,
    contexts_of,
    require_listed,
    slots_of,
)
from dlplugins.training.variables import KEPT_PREFIX, outdated, read_variables, write_variables

BEST_PREFIX = "@best/"
"""Starts the names of tensors that `fit` keeps for itself, and that `restore` ignores."""
_NAMES_SHOWN = 6


class Mismatch(NamedTuple):
    """Names that the model has and the checkpoint lacks, and the other way round."""

    missing: list[str]
    unexpected: list[str]


def gather(
    model: Model, contexts: list[Training], left_out: Container[str] = ()
) -> tuple[Tensors, Record]:
    """The tensors and the record of a checkpoint, all from between the same two steps.

    Weights whose paths are `left_out` are omitted, with their `State`.
    """

    def read_all() -> tuple[Tensors, Record]:
        slots = slots_of(model, contexts).items()
        read = {n: slot.read() for n, slot in slots if n.partition("@")[0] not in left_out}
        values = {name: value for name, value in read.items() if value is not None}
        kept, arrays = read_variables(model)
        record: FullRecord = {
            "unused": [name for name in read if name not in values],
            "numbers": [name for name, x in values.items() if not isinstance(x, np.ndarray)],
            "constants": [name for name, slot in slots if slot.is_constant],
            "kept": kept,
            "generators": [hp.rng.bit_generator.state for hp in contexts],
            "defining": definitions_of(model, contexts),
            "columns": vars(model).get(COLUMNS),
        }
        outlying = Outlying(model)
        record["others"], more = outlying.read()
        record["globals"] = outlying.checksums()
        own = {name: np.array(value, order="C") for name, value in values.items()}
        return own | arrays | more, record

    return between_steps(model, contexts, read_all)


def save(path: PathLike, model: Model) -> None:
    """Writes weights by path, all `State`, the step and the random state. No pickle is involved."""
    contexts = contexts_of(model)
    require_listed(model)
    write_file(path, *gather(model, contexts))
    _forget_sizes(contexts)


def _forget_sizes(contexts: list[Training]) -> None:
    """Code for one shape and for many round differently, so a run and its resumption choose alike."""
    for hp in contexts:
        if hp.machine == "native":
            hp.executor.restart()


def load(
    source: PathLike | Mapping[str, object],
    model: Model,
    *,
    weights_only: bool = False,
    strict: bool = True,
    layout: Literal["dlplugins"] | None = None,
    keep: Collection[str] = (),
) -> Mismatch:
    """Loads a checkpoint, or a dict of arrays by path, all or nothing.

    `weights_only` loads weights and models' own `State`, and leaves optimizers and the context
    alone. Unless `strict`, names that do not match are returned and not refused.
    PyTorch's tensors and other programs' files need a `layout`: "dlplugins" takes them as they are.
    `keep` names arrays that are meant to differ from the saved ones: globals, or the model's own.
    """
    contexts, keep = contexts_of(model), [keep] if isinstance(keep, str) else [*keep]
    if layout not in (None, "dlplugins"):
        raise ArgumentError(f'`layout` must be "dlplugins", not {layout!r}. {TRANSPOSING_BY_HAND}')
    if not isinstance(source, Mapping):
        source, record = read_file(source, takes_foreign=layout is not None)
        if record:
            require_same_definitions(source, record, model, contexts)
            source, record = _keeping(keep, source, record, model)
            Outlying(model).require_same_globals(record.get("globals", {}), strict)
            if not weights_only and (shared := separating.shared_with_original(model)):
                return _load_into_copy(source, record, model, shared, strict)
            mismatch = restore(source, record, model, contexts, weights_only, strict)
            _forget_sizes(contexts)
            return mismatch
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
    return restore(*_keeping(keep, tensors, {}, model), model, contexts, True, strict)


def _keeping(
    keep: list[str], tensors: Tensors, given: Record, model: Model
) -> tuple[Tensors, FullRecord]:
    """The checkpoint, as if it agreed with the program on these arrays and on those within them."""
    record = cast(FullRecord, given.copy())
    if not keep:
        return tensors, record

    def is_kept(path: str, names: list[str] = keep) -> bool:
        return f"{path}.".startswith(tuple(f"{name}." for name in names))

    outlying = Outlying(model)
    constants = {n: slot for n, slot in slots_of(model, []).items() if slot.is_constant}
    saved = *record.get("others", ()), *record.get("globals", ())
    known = [*constants, *saved, *outlying.names()]
    if unknown := [name for name in keep if not any(is_kept(path, [name]) for path in known)]:
        raise ArgumentError(
            f"`keep` takes the names of constant arrays and of global ones, and not {_listed(unknown)}. "
            "Nothing was loaded."
        )
    own = {n: np.asarray(slot.read()) for n, slot in constants.items() if is_kept(n)}
    if record:
        record["others"] = {n: x for n, x in record.get("others", {}).items() if not is_kept(n)}
        record["globals"] = {n: x for n, x in record.get("globals", {}).items() if not is_kept(n)}
    return tensors | own, record


def _load_into_copy(
    tensors: Tensors, record: Record, model: Model, shared: list[Training], strict: bool
) -> Mismatch:
    """The original keeps its step count and random state, so the copy may need a context."""
    contexts = contexts_of(model)
    _planned(tensors, record, model, contexts, False, strict)  # It refuses before anything moves.
    slots, left = slots_of(model, contexts), []
    for number, hp in enumerate(contexts):
        own = {name: slot for name, slot in slots.items() if name.startswith(f"@{number}.")}
        if hp not in shared:
            continue
        is_same = within(current, Transaction(), _holds_already, own, tensors)
        if is_same or separating.is_part(model):  # A part goes by the steps of the whole.
            left.append(number)
        else:
            separating.move_to_own_context(model, hp)
    return _planned(tensors, record, model, contexts_of(model), False, strict, left)()


def _holds_already(slots: Mapping[str, Slot], tensors: Tensors) -> bool:
    """It starts any `State` that the file lacks again, so call it in a transaction that is dropped."""
    for name, slot in slots.items():
        now = getattr(slot.holder, slot.state.name) if slot.state else slot.read()
        if name not in tensors and slot.state:
            slot.state.reset(slot.holder)
        if not np.array_equal(np.asarray(now), np.asarray(tensors.get(name, slot.read()))):
            return False
    return True


def _is_pytorchs(tensor: object) -> bool:
    return any(kind.__module__.partition(".")[0] == "torch" for kind in type(tensor).__mro__)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
    return ", ".join(f"`{name}`" for name in names[:_NAMES_SHOWN]) + more


def _refusal(missing: list[str], extra: list[str], option: str) -> CheckpointError:
    titled = ("lacks", missing), ("also has", extra)
    faults = " and ".join(f"{title} {_listed(names)}" for title, names in titled if names)
    cure = f"To load the rest, pass `{option}`."
    return CheckpointError(f"The checkpoint {faults}. Nothing was loaded. {cure}")


def restore(
    tensors: Tensors,
    record: Record,
    model: Model,
    contexts: list[Training],
    weights_only: bool,
    strict: bool | Literal["model"],
) -> Mismatch:
    """With `strict="model"`, only the names that training adds may differ."""
    return _planned(tensors, record, model, contexts, weights_only, strict)()


def _planned(
    tensors: Tensors,
    record: Record,
    model: Model,
    contexts: list[Training],
    weights_only: bool,
    strict: bool | Literal["model"],
    left: Collection[int] = (),
) -> Callable[[], Mismatch]:
    """Checks a load, and gives what carries it out. It leaves the contexts of the numbers `left`."""
    untouched = tuple(f"@{number}." for number in left)
    every = slots_of(model, contexts, record.get("constants", ()))
    every = {name: slot for name, slot in every.items() if not name.startswith(untouched)}
    slots = {name: slot for name, slot in every.items() if slot.is_models or not weights_only}
    unused = record.get("unused", [])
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
        raise _refusal(missing, extra, "weights_only=True" if is_trainings else "strict=False")
    arrays = {name: tensors[name] for name in slots if name in tensors}
    # `State` may have changed its shape or dtype in training. This very model takes it as it was.
    specs = ((slots[name].spec(), x) for name, x in arrays.items() if slots[name].state is None)
    is_same = bool(record) and is_trainings and all((s or x).dtype == x.dtype for s, x in specs)
    numbers = set(record.get("numbers", ()))
    values = {
        name: array.item() if name in numbers else _fitted(name, array, slots[name], is_same)
        for name, array in arrays.items()
    }

    constants = {name: values.pop(name) for name in arrays if slots[name].is_constant}
    restarted = [*unused, *excused]
    if weights_only:  # A model's `State` of training goes with the rest of that model.
        loaded = {*values, *(name.rpartition(".")[0] for name in values)}
        restarted += [name for name in every if name.partition("@")[0] in loaded and "@" in name]

    def write() -> None:
        for name, value in values.items():  # First, since `State` may start from a weight.
            slots[name].write(value)
        for name, slot in ((name, every[name]) for name in restarted if name in every):
            if slot.state and slot.spec() and (name in slots or isinstance(slot.holder, Model)):
                slot.state.reset(slot.holder)
        for name, weight in model.weights().items() if weights_only else ():
            if name in values:
                weight.restart()

    lost = sorted(model.weights().keys() & excused) if excused else []

    def commit() -> Mismatch:
        if lost:
            warn(
                f"The release that wrote this checkpoint left out {_listed(lost)}, which the model "
                "reaches through a function or an object. Those weights keep the values that they have."
            )
        kept = record.get("kept", {})
        # Only from a file: the best epoch must not cut a log short, nor rank 0 replace a shard.
        others = cast(FullRecord, record).get("others", {}) if "format" in record else {}
        if others and (unfit := Outlying(model).unfit(others, tensors)):
            warn(
                f"The checkpoint has {_listed(unfit)} in another shape than the model, which keeps "
                f"its own. If that is meant, pass `keep={unfit!r}` to `load`."
            )
        bindings = {
            name: slot.binding
            for name, value in constants.items()
            if isinstance(slot := slots[name], ConstantSlot)
            and slot.binding
            and slot.differs_from(value)
        }
        separating.separate_bindings(model, bindings, outdated(model, kept, tensors))
        atomically(write)
        places = slots_of(model, [], record.get("constants", ())) if constants else {}
        for name, value in constants.items():
            places[name].write(value)
        first = next(iter(contexts_of(model)), None)
        write_variables(model, kept, tensors, first)
        if others:
            Outlying(model).write(others, tensors, first)
        for hp, state in zip(contexts, () if weights_only else record["generators"], strict=False):
            if contexts.index(hp) not in left:
                hp.rng.bit_generator.state = state
        if values and (columns := record.get("columns")) is not None:
            vars(model)[COLUMNS] = columns
        elif "columns" in record and is_trainings:  # Every weight is from a model that had none.
            vars(model).pop(COLUMNS, None)
        return Mismatch(missing + lost, extra)

    return lambda: between_steps(model, contexts, commit)


def _fitted(name: str, array: Array, slot: Slot, is_same_model: bool) -> Value:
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
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, copy=False)
    lost = np.isfinite(array) != np.isfinite(converted) if dtype.kind == "f" else array != converted
    if np.any(lost):
        raise CheckpointError(f"`{name}` does not fit in {dtype}. Nothing was loaded.")
    return converted
