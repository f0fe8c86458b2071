"""Brings what a checkpoint of an older format holds up to date, as it is read."""

from collections.abc import Mapping

import numpy as np

from dlplugins.nn.model import Model
from dlplugins.nn.ownership import Search
from dlplugins.training.records import Record, Tensors
from dlplugins.training.slots import Slot
from dlplugins.training.windows import PLAIN

_DEFERRED = "steps_without_update"
"""It starts at 0, so schedules go on from where that run, which counted batches, had them."""


def _is_exact(value: object) -> bool:
    """Format 1 has a dict in place of whatever JSON could not hold."""
    return all(map(_is_exact, value)) if isinstance(value, list) else not isinstance(value, dict)


def _take_definitions_from_fit(tensors: Tensors, record: Record) -> None:
    """Only `fit` recorded hyperparameters. It does not say which are `Defining`, so all are kept."""
    contexts: list[dict[str, object]] = [{} for _ in record["generators"]]
    for key, value in record.get("fit", {}).get("now", {}).items():
        owner, _, name = key.partition("/")
        if owner.isdecimal() and _is_exact(value):
            contexts[int(owner)][name] = value
    record["defining"] = {"contexts": contexts}


def _describe_windows(tensors: Tensors, record: Record) -> None:
    """Format 1 has the sum of a window's gradients and their count, so it ends as a plain mean."""
    names = [name for name in (*tensors, *record["unused"]) if name.endswith("@accumulations")]
    for path in (name.removesuffix("@accumulations") for name in names):
        count = int(np.asarray(tensors.get(f"{path}@accumulations", 0)))
        record["unused"].append(f"{path}@accumulated_more")
        tensors[f"{path}@window"] = np.array(-count)
        tensors[f"{path}@window_tally"] = np.array([[PLAIN, count, count]], float)
        record["numbers"].append(f"{path}@window")
    fit = record.get("fit", {})
    for number, plugins in enumerate(fit.get("plugins", ())):
        if "GradientAccumulation" in plugins:  # It is now built in, and so not listed.
            plugins.remove("GradientAccumulation")
            for settings in (fit["start"], fit["now"]):
                settings[f"{number}/accumulation_exact"] = True


def absent_from_format_1(lacking: Mapping[str, Slot], record: Record, model: Model) -> list[str]:
    """Of the slots that a file lacks, those that format 1 had no place for."""
    direct = {"", *(path for path, _ in Search(model).direct(model.path_members()))}

    def is_new(name: str, slot: Slot) -> bool:
        if slot.state is not None and (slot.state.of_training or slot.state.name == _DEFERRED):
            return True
        if name.startswith("@"):
            return int(name[1:].partition(".")[0]) >= len(record["generators"])
        is_models_state = slot.state is not None and "@" not in name
        owner = name.rpartition(".")[0] if is_models_state else name.partition("@")[0]
        return owner not in direct

    return [name for name, slot in lacking.items() if is_new(name, slot)]


_FROM_FORMAT = {1: [_take_definitions_from_fit, _describe_windows]}
"""What turns a file of each format into one of the next, in order."""


def migrate(tensors: Tensors, record: Record) -> None:
    """Changes both in place. `record["format"]` stays the format that the file was written in."""
    for number in range(record["format"], max(_FROM_FORMAT) + 1):
        for migration in _FROM_FORMAT[number]:
            migration(tensors, record)
