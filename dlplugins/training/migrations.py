"""Brings what a checkpoint of an older format holds up to date, as it is read."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dlplugins.graph.arrays import Array
from dlplugins.nn.ownership import Search
from dlplugins.training.windows import PLAIN

Migration = Callable[[dict[str, Array], dict[str, Any]], None]
"""Changes a file's tensors and record in place."""
_DEFERRED = "steps_without_update"
"""It starts at 0, so schedules go on from where that run, which counted batches, had them."""


def _is_exact(value: Any) -> bool:
    """Format 1 has a dict in place of whatever JSON could not hold."""
    return all(map(_is_exact, value)) if isinstance(value, list) else not isinstance(value, dict)


def _take_definitions_from_fit(tensors: dict[str, Array], record: dict[str, Any]) -> None:
    """Only `fit` recorded hyperparameters. It does not say which are `Defining`, so all are kept."""
    contexts: list[dict[str, Any]] = [{} for _ in record["generators"]]
    for key, value in record.get("fit", {}).get("now", {}).items():
        owner, _, name = key.partition("/")
        if owner.isdecimal() and _is_exact(value):
            contexts[int(owner)][name] = value
    record["defining"] = {"contexts": contexts}


def _describe_windows(tensors: dict[str, Array], record: dict[str, Any]) -> None:
    """Format 1 has the sum of a window's gradients and their count, so it ends as a plain mean."""
    names = [name for name in (*tensors, *record["unused"]) if name.endswith("@accumulations")]
    for path in (name.removesuffix("@accumulations") for name in names):
        count = int(tensors.get(f"{path}@accumulations", 0))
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


def absent_from_format_1(
    lacking: Mapping[str, Any], record: dict[str, Any], model: Any
) -> list[str]:
    """Of the slots that a file lacks, those that format 1 had no place for."""
    direct = {"", *(path for path, _ in Search(model).direct(model._members()))}

    def is_new(name: str, slot: Any) -> bool:
        if slot.state is not None and (slot.state.of_training or slot.state.name == _DEFERRED):
            return True
        if name.startswith("@"):
            return int(name[1:].partition(".")[0]) >= len(record["generators"])
        is_models_state = slot.state is not None and "@" not in name
        return (
            name.rpartition(".")[0] if is_models_state else name.partition("@")[0]
        ) not in direct

    return [name for name, slot in lacking.items() if is_new(name, slot)]


_FROM_FORMAT: dict[int, list[Migration]] = {1: [_take_definitions_from_fit, _describe_windows]}
"""What turns a file of each format into one of the next, in order."""


def migrate(tensors: dict[str, Array], record: dict[str, Any]) -> None:
    """Changes both in place. `record["format"]` stays the format that the file was written in."""
    for number, migrations in _FROM_FORMAT.items():
        if number >= record["format"]:
            for migration in migrations:
                migration(tensors, record)
