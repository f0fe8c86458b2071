"""Notices changes to Python objects, quickly enough to run before every compiled call."""

import operator
import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

_ABSENT = object()


class Watch:
    """A list of probes, each a built-in call that must keep giving the same answer."""

    def __init__(self) -> None:
        self.is_empty = True
        self._identity_probes: list[Callable[[], Any]] = []
        self._identities: list[Any] = []
        self._value_probes: list[Callable[[], Any]] = []
        self._values: list[Any] = []

    def unchanged(self) -> bool:
        try:
            return (
                all(map(operator.is_, map(operator.call, self._identity_probes), self._identities))
                and [*map(operator.call, self._value_probes)] == self._values
            )
        except (LookupError, ValueError):  # An item or a closure variable was deleted.
            return False

    def identity(self, probe: Callable[[], Any]) -> Any:
        self.is_empty = False
        self._identities.append(probe())
        self._identity_probes.append(probe)
        return self._identities[-1]

    def value(self, probe: Callable[[], Any]) -> None:
        self.is_empty = False
        self._values.append(probe())
        self._value_probes.append(probe)

    def entry(self, mapping: Mapping[Any, Any], key: object) -> Any:
        """Watches one key, which may be absent."""
        return self.identity(partial(mapping.get, key, _ABSENT))

    def contents_of(self, holder: object, depth: int) -> list[Any]:
        """Watches an array's data or a container's items, and returns the items found."""
        if isinstance(holder, np.ndarray):
            if holder.flags.writeable or holder.base is not None:
                self.value(holder.tobytes)
            return []
        if hasattr(type(holder), "to_numpy"):  # A table or a column, whose cells change in place.
            self.value(lambda: pickle.dumps(np.asarray(holder)))
            return []
        if not depth or not isinstance(holder, tuple | list | dict | set):
            return []
        if isinstance(holder, set):
            self.value(holder.copy)
            return []
        items = list(holder)
        if not isinstance(holder, tuple):
            self.value(holder.__len__)
            keys = items if isinstance(holder, dict) else range(len(holder))
            items = [self.identity(partial(operator.getitem, holder, key)) for key in keys]
        return items + [inner for item in items for inner in self.contents_of(item, depth - 1)]
