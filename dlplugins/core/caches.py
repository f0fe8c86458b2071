"""A bounded cache."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

V = TypeVar("V")


class RecentlyUsed(Generic[V]):
    """Keeps the most recently used entries, up to a total weight. The newest always stays."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._weight = 0
        self._entries: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], V], weight: int = 1) -> V:
        entry = self._entries.pop(key, None)
        if entry is None:
            entry = make(), weight
            self._weight += weight
            while self._weight > self._capacity and self._entries:
                self._weight -= self._entries.popitem(last=False)[1][1]
        self._entries[key] = entry
        return entry[0]

    def replace(self, key: Hashable, value: V) -> None:
        self._entries[key] = value, self._entries[key][1]

    def discard(self, is_stale: Callable[[Any], bool]) -> None:
        """Drops the entries whose keys are stale."""
        for key in list(filter(is_stale, self._entries)):
            self._weight -= self._entries.pop(key)[1]

    def values(self) -> list[V]:
        return [value for value, _ in self._entries.values()]

    def __len__(self) -> int:
        return len(self._entries)

    def __copy__(self) -> "RecentlyUsed[V]":
        copied: RecentlyUsed[V] = RecentlyUsed(self._capacity)
        copied._weight, copied._entries = self._weight, self._entries.copy()
        return copied
