"""Brings what a checkpoint of an older format holds up to date, as it is read."""

from collections.abc import Callable
from typing import Any

from dlplugins.graph.arrays import Array

Migration = Callable[[dict[str, Array], dict[str, Any]], None]
"""Changes a file's tensors and record in place."""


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


_FROM_FORMAT: dict[int, list[Migration]] = {1: [_take_definitions_from_fit]}
"""What turns a file of each format into one of the next, in order."""


def migrate(tensors: dict[str, Array], record: dict[str, Any]) -> None:
    """Changes both in place. `record["format"]` stays the format that the file was written in."""
    for number, migrations in _FROM_FORMAT.items():
        if number >= record["format"]:
            for migration in migrations:
                migration(tensors, record)
