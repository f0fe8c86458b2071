"""What tells one run from another, besides what its model and its loss compute."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from operator import length_hint
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
from toolz import keymap, valmap

from dlplugins.core.merging import is_builtin
from dlplugins.core.trees import children, flatten_tree
from dlplugins.graph.node import Node
from dlplugins.nn.members import is_constant
from dlplugins.nn.ownership import Search
from dlplugins.training.dataset import (
    Dataset,
    as_numbers,
    digest,
    digest_by_column,
    extras_of,
    has_own_batches,
)
from dlplugins.training.descriptions import UNKNOWN, describe, describe_code, is_library
from dlplugins.training.padding import Ragged

_OF_EVERY_DATASET = {"arrays", "rows", "batch_size", "shuffle", "seed", "drop_last"}


def settings_of(model: Any, contexts: list[Any]) -> dict[str, Any]:
    """Everything besides `State` that a run may change on the way."""
    found = {
        f"{number}/{name}": getattr(hp, name)
        for number, hp in enumerate(contexts)
        for name, declared in hp.hyperparameters.items()
        if not declared.is_incidental
    }
    for path, weight in model.weights().items():
        found[f"weight {path}/trainable"] = weight.trainable
        found |= {f"weight {path}/{name}": value for name, value in weight.group_settings.items()}
    for path, part in {"": model, **model.models()}.items():
        found[f"model {path}/training"] = part.training
    return found


def plain(value: Any, description: Callable[[Any], str] = describe) -> Any:
    """As JSON holds it. What JSON cannot hold is a dict that only describes it."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list):
        return [plain(each, description) for each in value]
    if isinstance(value, Path | np.dtype):
        return str(value)
    return {"described": description(value)}


def is_described(value: Any, description: str | None = None) -> bool:
    """Whether a result of `plain` holds any description, or that one."""
    if isinstance(value, list):
        return any(is_described(each, description) for each in value)
    return isinstance(value, dict) and description in (None, value["described"])


def plugins_of(contexts: list[Any]) -> list[list[str]]:
    return [[p.__name__ for p in hp.plugins if not is_builtin(p)] for hp in contexts]


def code_of(trainer: Any, contexts: list[Any]) -> dict[str, str]:
    """That of the user's own plugins, and of what overrides the trainer's methods."""
    own = [plugin for hp in contexts for plugin in hp.plugins if not is_library(plugin)]
    found: dict[str, Any] = {f"the code of {plugin.__name__}": plugin for plugin in own}
    methods = {name: vars(trainer)[name] for name in ("step", "evaluate") if name in vars(trainer)}
    if methods or not is_library(type(trainer)):
        found["the trainer's code"] = type(trainer), methods
    return {name: describe(each, is_lenient=True) for name, each in found.items()}


def wording_of(trainer: Any) -> str:
    """Of the code of the model, the loss and the metrics, and of the numbers that it looks up.

    While that is the same, so is what they do on the rows that no probe has tried.
    """
    model, search = trainer.model, Search(trainer.model)
    metrics = {name: getattr(each, "function", each) for name, each in trainer.metrics.items()}
    list(search.everything(model.path_members() | {"": [trainer.loss, metrics]}))
    code = [describe_code(function) for function in search.functions if not is_library(function)]
    values = [_as_compared(value) for value in search.values_read()]
    return describe((sorted(code), sorted(describe(x) for x in values if x is not None)))


def _as_compared(value: Any) -> Any:
    """None for text, and for a dict of options that is passed on whole: much of it is incidental."""
    if isinstance(value, np.ufunc | FunctionType):
        return value.__name__ if isinstance(value, np.ufunc) or is_library(value) else None
    if isinstance(value, Node):
        return value.source if is_constant(value) and type(value.source) is np.ndarray else None
    if isinstance(value, list | tuple | dict):
        parts = {k: _as_compared(x) for k, x in (children(value) or {}).items() if type(k) is int}
        return {key: part for key, part in parts.items() if part is not None} or None
    is_array = type(value) is np.ndarray or isinstance(value, np.generic)
    is_numbers = value.dtype.kind in "fiubc" if is_array else isinstance(value, int | float)
    return value if is_numbers else None


def contents_of(data: Any) -> str | None:
    """A loader's are unknown, since iterating might move its own shuffling on, or use it up."""
    if data is None:
        return None
    if type(data) in (list, tuple):
        return describe(data)
    if not isinstance(data, Dataset) or not vars(data).keys() >= _OF_EVERY_DATASET:
        return UNKNOWN
    digests = list(map(digest_by_column, data.arrays, data.names_of_columns()))
    parts = [digests, _options(data), len(data), *extras_of(data).to_compare()]
    if has_own_batches(data):
        ours = _OF_EVERY_DATASET | {"_columns", "_extras", "_passes"}
        parts += [type(data), {name: x for name, x in vars(data).items() if name not in ours}]
    return describe(parts)


def _options(data: Dataset) -> tuple[Any, ...]:
    return data.batch_size, data.shuffle, data.seed, data.drop_last


def plain_by_name(value: Any) -> Any:
    """`plain`, as it is in files that record no behaviour."""
    return plain(value, _name_of)


def _name_of(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return f"array {digest([np.asarray(value)]):08x}"
    if isinstance(value, partial):
        return _name_of({"function": value.func, "arguments": value.args, **value.keywords})
    if isinstance(value, dict):
        return json.dumps(keymap(str, valmap(plain_by_name, value)), sort_keys=True)
    name: str = getattr(value, "__qualname__", type(value).__qualname__)
    return name


def _has_later_options(data: Any) -> bool:
    arrays = getattr(data, "arrays", ()) if isinstance(data, Dataset) else ()
    return bool(extras_of(data).to_compare()) or any(isinstance(x, Ragged) for x in arrays)


def outlines_of(*sets: Any) -> Iterator[str]:
    """`contents_of`, as it is in files that record no behaviour."""
    for data in sets:
        if _has_later_options(data):
            yield "a Dataset that no such file can be of"
        elif isinstance(data, Dataset):
            yield f"Dataset{_options(data)} {digest(data.arrays):08x}"
        elif isinstance(data, list | tuple):
            leaves = (as_numbers(leaf) for batch in data for leaf in flatten_tree(batch)[0])
            yield f"batches {digest(leaves):08x}"
        elif data is not None:
            yield f"{type(data).__name__} of {length_hint(data) or 'unknown length'}"
