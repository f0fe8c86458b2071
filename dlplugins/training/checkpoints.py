"""`save` and `load`: a model's weights, all `State`, and its contexts' steps and random state."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import BinaryIO, Literal, get_args

import numpy as np

from dlplugins.core.errors import ArgumentError, CheckpointError
from dlplugins.graph.cell import Transaction, current, within
from dlplugins.graph.columns import COLUMNS
from dlplugins.nn.model import Model
from dlplugins.plugins.training import Training
from dlplugins.training import separating
from dlplugins.training.deferred import Tensor
from dlplugins.training.definitions import definitions_of, require_same_definitions
from dlplugins.training.exchange import as_lazy, require_one_file
from dlplugins.training.files import LAYOUTS, opened, write_to
from dlplugins.training.frozen import fingerprint, frozen_in, with_owners
from dlplugins.training.journal import Journal, all_or_nothing
from dlplugins.training.outlying import KEPT_BY_LOAD, Outlying
from dlplugins.training.packed import kept_packed
from dlplugins.training.records import Record, Tensors
from dlplugins.training.replacing import PathLike, replace_file_by
from dlplugins.training.restoring import (
    Choice,
    Mismatch,
    dispute_over,
    listed,
    planned,
    refusal,
    restore,
)
from dlplugins.training.slots import (
    CellSlot,
    Slot,
    between_steps,
    contexts_of,
    require_listed,
    slots_of,
)
from dlplugins.training.tensor_files import write_tensors
from dlplugins.training.ties import under_first_names
from dlplugins.training.torch_layout import TorchLayout
from dlplugins.training.variables import KEPT_PREFIX, read_variables

Layout = Literal["dlplugins", "torch"]


def contents(
    model: Model, contexts: list[Training], left_out: Container[str] = ()
) -> tuple[Tensors, Record]:
    """The tensors and the record of a checkpoint. The tensors are the model's own, and no copies,
    so call it and use them `between_steps`.

    Weights whose paths are `left_out` are omitted, with their `State`.
    """
    slots = slots_of(model, contexts).items()
    read = {n: slot.view() for n, slot in slots if n.partition("@")[0] not in left_out}
    values = {name: value for name, value in read.items() if value is not None}
    numbers: Tensors = {n: np.array(x) for n, x in values.items() if not isinstance(x, Tensor)}
    own: Tensors = {n: x if isinstance(x, Tensor) else numbers[n] for n, x in values.items()}
    kept, arrays = read_variables(model)
    outlying = Outlying(model)
    others, more = outlying.read()
    checksums, sums = outlying.checksums()
    record: Record = {
        "unused": [name for name in read if name not in values],
        "numbers": [*numbers],
        "constants": [name for name, slot in slots if slot.is_constant],
        "kept": kept,
        "generators": [hp.rng.bit_generator.state for hp in contexts],
        "defining": definitions_of(model, contexts),
        "columns": vars(model).get(COLUMNS),
        "others": others,
        "globals": checksums,
    }
    weights = ((n, x.weight) for n, x in slots if isinstance(x, CellSlot) and x.weight is not None)
    chosen = ((n, w.frozen_storage) for n, w in weights if n in own and not w.storage)
    if whole := {name: storage for name, storage in chosen if storage}:
        record["whole"] = whole
    return own | arrays | more | sums, record


def gather(
    model: Model, contexts: list[Training], left_out: Container[str] = ()
) -> tuple[Tensors, Record]:
    """A copy of the `contents` in memory, all from between the same two steps."""

    def copied() -> tuple[Tensors, Record]:
        tensors, record = contents(model, contexts, left_out)
        return {
            name: kept_packed(partial(np.array, order="C"), x) for name, x in tensors.items()
        }, record

    return between_steps(model, contexts, copied)


def write_checkpoint(
    path: PathLike,
    model: Model,
    contexts: list[Training],
    find: Callable[[], tuple[Tensors, Mapping[str, object]]],
) -> None:
    """Writes what `find` gives. Steps wait for that, but not for it to reach the disk."""
    require_listed(model)
    replace_file_by(
        path, lambda file: between_steps(model, contexts, lambda: write_to(file, *find()))
    )


def save(
    path: PathLike, model: Model, *, layout: Layout | None = None, trainable_only: bool = False
) -> None:
    """Writes weights by path, all `State`, the step and the random state. No pickle is involved.

    `trainable_only` leaves out frozen weights and constants. `layout="torch"` writes only what
    PyTorch's `load_state_dict` takes, by its names and in its layout.
    """
    contexts = contexts_of(model)
    _require_layout(layout)
    require_one_file(path)
    if layout != "torch":
        find = _trainable_contents if trainable_only else contents
        write_checkpoint(path, model, contexts, partial(find, model, contexts))
        _forget_sizes(contexts)
    elif trainable_only:
        raise ArgumentError(
            '`layout="torch"` writes a whole `state_dict`, so it takes no `trainable_only`.'
        )
    else:
        _save_for_torch(path, model, contexts)


def _require_layout(layout: object) -> None:
    if layout not in (None, *get_args(Layout)):
        raise ArgumentError(f'`layout` must be "torch" or "dlplugins", not {layout!r}.')


def _trainable_contents(model: Model, contexts: list[Training]) -> tuple[Tensors, Record]:
    if not any(weight.trainable for weight in model.weights().values()):
        raise CheckpointError("No weight is trainable, so `trainable_only` would save none.")
    frozen = frozen_in(model)
    tensors, record = contents(model, contexts, with_owners({*frozen}))
    others = tuple(f"{KEPT_PREFIX}{path}/" for path in record.pop("others"))
    record["frozen"] = {name: fingerprint(slot) for name, slot in frozen.items()}
    return {name: x for name, x in tensors.items() if not name.startswith(others)}, record


def _save_for_torch(path: PathLike, model: Model, contexts: list[Training]) -> None:
    def write(file: BinaryIO) -> None:
        write_tensors(file, TorchLayout(model).tensors(), lambda: {"format": "pt"})

    require_listed(model)
    replace_file_by(path, lambda file: between_steps(model, contexts, partial(write, file)))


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
    layout: Layout | None = None,
    keep: Collection[str] = (),
    replace: Collection[str] = (),
) -> Mismatch:
    """Loads a checkpoint, or a dict of arrays by path, all or nothing.

    `weights_only` loads weights and models' own `State`, and leaves optimizers and the context
    alone. Unless `strict`, names that do not match are returned and not refused.
    PyTorch's tensors and other programs' files need a `layout`: "torch" renames and transposes
    them, and "dlplugins" takes them as they are. A tied weight loads by any of its names.
    `keep` names arrays that are meant to differ from the saved ones: globals, or the model's own.
    `replace` names those of the model's own that are to take the saved values, where it must be told.
    """
    contexts = contexts_of(model)
    keep, replace = ([names] if isinstance(names, str) else [*names] for names in (keep, replace))
    _require_layout(layout)
    with ExitStack() as files:
        if isinstance(source, Mapping):
            found: tuple[Tensors, Record] = _given(source, layout), {}
        else:
            found = files.enter_context(opened(source, takes_foreign=layout is not None))
        require_same_definitions(*found, model, contexts)
        _require_known(keep, replace, found[1], model)
        if layout == "torch" and not found[1]:
            return _load_from_torch(found[0], model, contexts, strict, keep)
        tensors, record = _keeping(keep, *under_first_names(*found, model), model)
        if not record:
            return restore(tensors, record, model, contexts, True, strict)
        _require_same_globals(tensors, record, model, strict)
        choose = partial(_as_told, replace)
        if not weights_only and (shared := separating.shared_with_original(model)):
            mismatch = _load_into_copy(tensors, record, model, shared, strict, choose)
        else:
            mismatch = restore(tensors, record, model, contexts, weights_only, strict, choose)
            _forget_sizes(contexts)
    vars(model).pop(KEPT_BY_LOAD, None)
    if kept := [path for path in found[1].get("others", ()) if _is_within(path, keep)]:
        vars(model)[KEPT_BY_LOAD] = kept
    return mismatch


def _load_from_torch(
    given: Tensors, model: Model, contexts: list[Training], strict: bool, keep: list[str]
) -> Mismatch:
    layout = TorchLayout(model)
    tensors, mismatch = layout.by_path(given, kept=_keeping(keep, {}, {}, model)[0])
    if strict and any(mismatch):
        raise refusal(*mismatch, "strict=False")
    load_weights = planned(tensors, {}, model, contexts, True, False)

    def change(journal: Journal) -> None:
        load_weights(journal)
        layout.load_counts(given, journal)

    between_steps(model, contexts, partial(all_or_nothing, change))
    return mismatch


def _given(tensors: Mapping[str, object], layout: str | None) -> Tensors:
    for name, tensor in tensors.items():
        if layout is None and _is_pytorchs(tensor):
            raise CheckpointError(
                f"`{name}` is a PyTorch tensor, so `load` needs to be told its `layout`. "
                f"Nothing was loaded. {LAYOUTS}"
            )
    return dict(as_lazy(tensors, "load"))


def _is_within(path: str, names: Iterable[str]) -> bool:
    return f"{path}.".startswith(tuple(f"{name}." for name in names))


def _require_known(keep: list[str], replace: list[str], record: Record, model: Model) -> None:
    if not (keep or replace):
        return
    outlying = Outlying(model)
    own = [name for name, slot in slots_of(model, []).items() if slot.is_constant]
    own += [*record.get("others", ()), *outlying.paths()]
    every = [*own, *record.get("globals", ()), *outlying.global_names()]
    for option, names, known, kinds in (
        ("keep", keep, every, "constant arrays and of global ones"),
        ("replace", replace, own, "the model's constant arrays"),
    ):
        if unknown := [name for name in names if not any(_is_within(x, [name]) for x in known)]:
            raise ArgumentError(
                f"`{option}` takes the names of {kinds}, and not {listed(unknown)}. "
                "Nothing was loaded."
            )
    if both := [path for path in own if _is_within(path, keep) and _is_within(path, replace)]:
        raise ArgumentError(f"Both `keep` and `replace` name `{both[0]}`. Nothing was loaded.")


def _keeping(
    keep: list[str], tensors: Tensors, given: Record, model: Model
) -> tuple[Tensors, Record]:
    """The checkpoint, as if it agreed with the program on these arrays and on those within them."""
    if not keep:
        return tensors, given
    record, is_kept = given.copy(), partial(_is_within, names=keep)
    slots = slots_of(model, []).items()
    own: Tensors = {
        n: np.asarray(slot.read()) for n, slot in slots if slot.is_constant and is_kept(n)
    }
    if record:
        record["others"] = {n: x for n, x in record.get("others", {}).items() if not is_kept(n)}
        record["globals"] = {n: x for n, x in record.get("globals", {}).items() if not is_kept(n)}
    return tensors | own, record


def _require_same_globals(tensors: Tensors, record: Record, model: Model, strict: bool) -> None:
    if names := Outlying(model).changed_globals(record.get("globals", {}), tensors, strict):
        raise CheckpointError(
            f"The model reads {listed(names)} from a global variable, which a checkpoint does not "
            "hold, and which is not as it was when this one was saved. Nothing was loaded. If it is "
            "random, keep it in an attribute of the model before saving, or draw it from a seed. "
            f"If it is meant to differ, pass `keep={names!r}` to `load`."
        )


def _as_told(replace: list[str], disputed: list[str]) -> list[str]:
    if undecided := [path for path in disputed if not _is_within(path, replace)]:
        raise CheckpointError(
            f"{dispute_over(undecided)} Nothing was loaded. To leave the model's own, pass "
            f"`keep={undecided!r}` to `load`. To take the checkpoint's, pass `replace={undecided!r}`."
        )
    return disputed


def _load_into_copy(
    tensors: Tensors,
    record: Record,
    model: Model,
    shared: list[Training],
    strict: bool,
    choose: Choice,
) -> Mismatch:
    """The original keeps its step count and random state, so the copy may need a context."""
    contexts = contexts_of(model)
    planned(tensors, record, model, contexts, False, strict, choose)  # It refuses before a move.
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
    return restore(tensors, record, model, contexts_of(model), False, strict, choose, left)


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
