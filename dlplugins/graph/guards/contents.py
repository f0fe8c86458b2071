"""Guards on the contents of arrays and containers."""

import array
import math
import pickle
from collections import deque
from collections.abc import Iterable
from types import MappingProxyType, NoneType
from typing import Any

import numpy as np

from dlplugins.core.errors import DLPluginsError, TracingError
from dlplugins.graph.arrays import is_array, snapshot
from dlplugins.graph.cell import Cell
from dlplugins.graph.guards.conditions import Guard
from dlplugins.graph.guards.packages import is_users
from dlplugins.graph.node import Node

_IMMUTABLE = frozenset([NoneType, bool, int, float, complex, str, bytes, range, slice, object])
MAPPINGS = (dict, MappingProxyType)
_SEQUENCES = (list, deque)
CONTAINERS = (*MAPPINGS, *_SEQUENCES, tuple, set, frozenset)
LAYOUT = {"shape", "dtype", "ndim", "size", "nbytes", "itemsize"}
"""The attributes of an array that say nothing of its contents."""
MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "clear"}
_BUFFERS = (bytearray, array.array, memoryview)
_LARGEST_COPIED = 4096
_MOST_ITEMS_OF_A_SMALL_ONE = 256


def is_immutable(value: object) -> bool:
    if isinstance(value, Node):
        return type(value.source) is not Cell
    return type(value) in _IMMUTABLE or isinstance(value, np.generic | np.dtype | np.ufunc)


def is_data(value: object) -> bool:
    """Whether it is an array or a table. A user's own kind is watched through its methods."""
    if isinstance(value, (np.ndarray, *_BUFFERS)):
        return True
    return is_array(type(value)) and not isinstance(value, Node) and not is_users(type(value))


def is_large(value: Any) -> bool:
    if isinstance(value, CONTAINERS):
        return len(value) > _MOST_ITEMS_OF_A_SMALL_ONE
    return is_data(value) and math.prod(getattr(value, "shape", ())) > _MOST_ITEMS_OF_A_SMALL_ONE


def items_of(container: Any) -> Iterable[Any]:
    return [*container, *container.values()] if isinstance(container, MAPPINGS) else [*container]


def guard_on_items(container: Any, label: str) -> Guard | None:
    """None for one that cannot change."""
    if isinstance(container, set):
        return Guard("{0} == {1}", (container, set(container)), label)
    test = "len({0}) == {1} and all(map(is_, {0}, {2}))"
    if isinstance(container, MAPPINGS):
        operands = (container, len(container), [*container], [*container.values()])
        return Guard(test + " and all(map(is_, {0}.values(), {3}))", operands, label)
    if isinstance(container, _SEQUENCES):
        return Guard(test, (container, len(container), [*container]), label)
    return None


def guard_on_data(data: Any, label: str) -> Guard | None:
    """None for an array that cannot change."""
    if str(type(data).__module__).startswith("jax"):
        return None
    if type(data) is np.ndarray and data.dtype == object:
        test = "{0}.shape == {1} and all(map(is_, {0}.flat, {2}))"
        return Guard(test, (data, data.shape, [*data.flat]), label)
    if type(data) in (np.ndarray, np.memmap) and not data.dtype.hasobject:
        layout = "{0}.shape == {2} and "
        if data.nbytes > _LARGEST_COPIED and data.flags.c_contiguous:
            raw = np.asarray(data).reshape(-1).view(np.uint8).data  # Compared where it lies.
            return Guard(layout + "{1} == {3}", (data, bytearray(raw), data.shape, raw), label)
        return Guard(layout + "{0}.tobytes() == {1}", (data, data.tobytes(), data.shape), label)
    try:
        return Guard("{1}({0}) == {2}", (data, _serialised, _serialised(data)), label)
    except Exception as error:
        raise TracingError(
            f"Traced code uses {label}, in which a change could not be noticed ({error}). "
            "Pass it as an argument, or convert it to a NumPy array first."
        ) from None


def _serialised(data: Any) -> object:
    axes = (getattr(data, axis, None) for axis in ("columns", "index"))
    labels = [list(axis) for axis in axes if isinstance(axis, Iterable)]
    try:
        numbers = np.asarray(snapshot(data.detach() if hasattr(data, "grad_fn") else data))
    except DLPluginsError:  # It holds text, objects or masked entries.
        items = data.tolist() if isinstance(data, np.ndarray) else np.asarray(data)
        return labels, pickle.dumps(items)
    return labels, numbers.shape, numbers.dtype, numbers.tobytes()
