"""The `Defining` hyperparameters that a checkpoint records, and that `load` insists on."""

import re
import sys
from collections.abc import Container
from functools import partial
from pathlib import Path

import numpy as np

from dlplugins.core.errors import CheckpointError
from dlplugins.core.trees import children
from dlplugins.nn.model import Model
from dlplugins.plugins.training import Training
from dlplugins.training.dataset import digest
from dlplugins.training.descriptions import describe
from dlplugins.training.records import Record

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_CODE = f"code under {sys.implementation.cache_tag}"
"""Bytecode can be compared only under the Python that wrote it."""


def _as_json(value: object) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Path | np.dtype):
        return str(value)
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape} and checksum {digest([value]):08x}"
    if isinstance(value, partial):
        return _as_json([value.func, value.args, value.keywords])
    if isinstance(value, set | frozenset):
        return sorted(map(_as_json, value), key=repr)
    if isinstance(value, tuple | list):
        return [_as_json(each) for each in value]
    if (parts := children(value)) is not None:
        return {str(key): _as_json(part) for key, part in parts.items()}
    return getattr(value, "__qualname__", None) or _ADDRESS.sub("", repr(value))


def _defining_values(hp: Training) -> dict[str, object]:
    declared = hp.hyperparameters.items()
    return {name: _as_json(getattr(hp, name)) for name, each in declared if each.is_defining}


def _has_code(value: object) -> bool:
    """Two functions may have one name, and two objects one `repr`."""
    if (parts := children(value)) is not None:
        return any(map(_has_code, parts.values()))
    return callable(value) or _ADDRESS.search(repr(value)) is not None


def _defining_code(hp: Training) -> dict[str, str]:
    values = {name: getattr(hp, name) for name in _defining_values(hp)}
    return {name: describe(x, is_lenient=True) for name, x in values.items() if _has_code(x)}


def _context_numbers(model: Model, contexts: list[Training]) -> dict[str, int]:
    """For each weight and inner model, by path."""
    owners = {"": model, **model.weights(), **model.models()}
    found = {path: getattr(type(owner), "hp", None) for path, owner in owners.items()}
    return {path: contexts.index(hp) for path, hp in found.items() if hp in contexts}


def definitions_of(model: Model, contexts: list[Training]) -> dict[str, object]:
    """The values in each context, and whose context each is: another model may number them anew."""
    values = [_defining_values(hp) for hp in contexts]
    numbers = _context_numbers(model, contexts) if any(values) else {}
    code = [_defining_code(hp) for hp in contexts]
    return {"contexts": values, "numbers": numbers} | ({_CODE: code} if any(code) else {})


def require_same_definitions(
    names: Container[str], record: Record, model: Model, contexts: list[Training]
) -> None:
    """Refuses a checkpoint whose tensors, of these `names`, would compute something else here."""
    if "defining" not in record:
        return
    saved, numbers = record["defining"]["contexts"], _context_numbers(model, contexts)
    # Format 1 does not say whose context each is.
    assumed = {path: min(n, len(saved) - 1) for path, n in numbers.items() if path in names}
    then = record["defining"].get("numbers", assumed)
    for old, new in sorted({(then[path], n) for path, n in numbers.items() if path in then}):
        for name, value in _defining_values(contexts[new]).items():
            if saved[old].get(name, value) != value:
                raise CheckpointError(
                    f"The checkpoint was saved with `{name}={saved[old][name]!r}`, but the model "
                    f"has `{name}={value!r}`, so its weights would compute something else. "
                    f"Nothing was loaded. Give `{name}` the saved value first."
                )
        codes = record["defining"].get(_CODE, [])
        for name, code in _defining_code(contexts[new]).items() if codes else ():
            if codes[old].get(name, code) != code:
                raise CheckpointError(
                    f"The checkpoint was saved with a `{name}` of other code or contents, so the "
                    "model's weights would compute something else. "
                    f"Nothing was loaded. Give `{name}` the saved value first."
                )
