"""What `forward` keeps from one call to the next, such as an array that it draws at the first.

A fresh model has none of it, so a checkpoint records its structure as well as its arrays.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from dlplugins.core.trees import children
from dlplugins.graph.node import Node
from dlplugins.graph.program import flatten
from dlplugins.nn.buffers import Buffer
from dlplugins.nn.model import Model
from dlplugins.nn.ownership import Search
from dlplugins.training.deferred import Tensor
from dlplugins.training.journal import Journal
from dlplugins.training.records import Tensors
from dlplugins.training.rehearsal import interpreted

KEPT_PREFIX = "@kept/"
UNSET = ["unset"]
_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list, "dict": dict}


class _NotDataError(Exception):
    pass


def variables_in(model: Model) -> dict[str, Buffer]:
    search = Search(model)
    list(search.everything(model.path_members()))
    return search.variables()


def _is_fixed(layer: Node) -> bool:
    sources = (leaf.source for leaf in flatten([layer]).inputs)
    return all(isinstance(source, np.ndarray | np.generic | int | float) for source in sources)


def _encoded(value: Any, path: str, tensors: Tensors) -> Any:
    """As JSON holds it, with the names of its tensors."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in _CONTAINERS.values():
        items = [*value.items()] if isinstance(value, dict) else value
        return [type(value).__name__, *(_encoded(each, path, tensors) for each in items)]
    if isinstance(value, Node) and value.hp is not None and _is_fixed(value):
        kind, array = "constant", interpreted([value], training=False)[0]
    elif (
        type(value) is np.ndarray or isinstance(value, np.generic)
    ) and value.dtype.kind in "fiubc":
        kind, array = "scalar" if isinstance(value, np.generic) else "array", np.asarray(value)
    else:
        raise _NotDataError
    name = f"{KEPT_PREFIX}{path}/{len(tensors)}"
    tensors[name] = array
    return [kind, name]


def decoded(
    entry: Any,
    tensors: Mapping[str, Tensor],
    constant: Callable[[Any], object],
    read: Callable[[Any], Any] = np.array,
) -> Any:
    if not isinstance(entry, list):
        return entry
    kind, *parts = entry
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](decoded(part, tensors, constant, read) for part in parts)
    array = read(tensors[parts[0]])
    return constant(array) if kind == "constant" else array[()] if kind == "scalar" else array


def read_by(path: str, place: Buffer) -> tuple[Any, Tensors] | None:
    """None for what is not plain data, as an activation is not."""
    tensors: Tensors = {}
    try:
        return _encoded(place.holder[place.key], path, tensors), tensors
    except (KeyError, ValueError):
        return UNSET, {}
    except (_NotDataError, RecursionError):
        return None


def read_variables(model: Model) -> tuple[dict[str, Any], Tensors]:
    found = {path: x for path, place in variables_in(model).items() if (x := read_by(path, place))}
    # Copies, since a call of `forward` may change them in place.
    tensors: Tensors = {n: np.array(x) for _, own in found.values() for n, x in own.items()}
    return {path: entry for path, (entry, _) in found.items()}, tensors


def outdated(
    model: Model, entries: dict[str, Any], tensors: Mapping[str, Tensor]
) -> dict[str, Buffer]:
    """The variables that a checkpoint would change. One that holds a part of the model stays."""

    def differs(path: str, place: Buffer) -> bool:
        if (now := read_by(path, place)) is None:
            return _is_activation(place.holder[place.key])
        same = (np.array_equal(x, tensors.get(name, ())) for name, x in now[1].items())
        return now[0] != entries[path] or not all(same)

    places = variables_in(model).items() if entries else ()
    return {path: place for path, place in places if path in entries and differs(path, place)}


def _is_activation(value: object) -> bool:
    if (parts := children(value)) is not None:
        return all(map(_is_activation, parts.values()))
    return isinstance(value, Node) and bool(value.operands)


def write_variables(
    model: Model, entries: dict[str, Any], tensors: Mapping[str, Tensor], hp: Any, journal: Journal
) -> None:
    for path, (holder, key, _) in outdated(model, entries, tensors).items():
        journal.note_item(holder, key)
        if entries[path] == UNSET:
            del holder[key]
            continue
        new, old = decoded(entries[path], tensors, hp.constant if hp else np.asarray), None
        with suppress(KeyError, ValueError):
            old = holder[key]
        # `forward` changes these in place, and whoever else holds one follows it.
        if type(old) is type(new) and isinstance(old, list | dict):
            journal.note(_refill, old, old.copy())
            _refill(old, new)
        else:
            holder[key] = new


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(items)
