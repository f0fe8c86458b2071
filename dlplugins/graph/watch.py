"""Notices changes to Python objects, quickly enough to run before every compiled call."""

import operator
import pickle
from collections.abc import Callable, Mapping
from functools import partial
from operator import call, is_
from typing import Any

import numpy as np

_ABSENT = object()
_MOST_WRITTEN_OUT = 500
DELETED = (LookupError, ValueError)  # What probing a deleted item or closure variable raises.


class _Probes:
    """Built-in calls, the answer that each must keep giving, and what to call it if it does not."""

    def __init__(self) -> None:
        self.calls: list[Callable[[], Any]] = []
        self.answers: list[Any] = []
        self.labels: list[str] = []

    def add(self, probe: Callable[[], Any], label: str) -> Any:
        self.answers.append(probe())
        self.calls.append(probe)
        self.labels.append(label)
        return self.answers[-1]


def _answer(probe: Callable[[], Any]) -> Any:
    try:
        return probe()
    except DELETED:
        return _ABSENT


class Watch:
    def __init__(self) -> None:
        self._same, self._equal = _Probes(), _Probes()

    @property
    def is_empty(self) -> bool:
        return not (self._same.calls or self._equal.calls)

    def unchanged(self) -> bool:
        same, equal = self._same, self._equal
        try:
            return (not same.calls or all(map(is_, map(call, same.calls), same.answers))) and (
                not equal.calls or [*map(call, equal.calls)] == equal.answers
            )
        except DELETED:
            return False

    def frozen(self) -> Callable[[], bool]:
        """`unchanged` as it stands, written out as one expression, which is twice as quick."""
        names: dict[str, Any] = {}
        tests: list[str] = []
        for probes, relation in ((self._same, "is"), (self._equal, "==")):
            for probe, answer in zip(probes.calls, probes.answers, strict=True):
                tests.append(f"probe{len(tests)}() {relation} answer{len(tests)}")
                names |= {f"probe{len(tests) - 1}": probe, f"answer{len(tests) - 1}": answer}
        if len(tests) > _MOST_WRITTEN_OUT:
            return self.unchanged
        check: Callable[[], bool] = eval(f"lambda: {' and '.join(tests) or True}", names)
        return check

    def changes(self) -> list[str]:
        changed = [
            label
            for probes, agrees in ((self._same, is_), (self._equal, operator.eq))
            for probe, answer, label in zip(
                probes.calls, probes.answers, probes.labels, strict=True
            )
            if not agrees(_answer(probe), answer)
        ]
        return list(dict.fromkeys(changed))

    def refresh(self) -> None:
        """Accepts things as they are now."""
        for probes in (self._same, self._equal):
            probes.answers[:] = map(_answer, probes.calls)

    def extend(self, other: "Watch") -> None:
        for mine, theirs in ((self._same, other._same), (self._equal, other._equal)):
            mine.calls += theirs.calls
            mine.answers += theirs.answers
            mine.labels += theirs.labels

    def copy(self) -> "Watch":
        copy = Watch()
        copy.extend(self)
        return copy

    def identity(self, probe: Callable[[], Any], label: str) -> Any:
        return self._same.add(probe, label)

    def value(self, probe: Callable[[], Any], label: str) -> None:
        self._equal.add(probe, label)

    def entry(self, mapping: Mapping[Any, Any], key: object, label: str) -> Any:
        """Watches one key, which may be absent."""
        return self.identity(partial(mapping.get, key, _ABSENT), label)

    def contents_of(self, holder: object, depth: int, label: str) -> list[Any]:
        """Watches an array's data or a container's items, and returns the items found."""
        if isinstance(holder, np.ndarray):
            if holder.flags.writeable or holder.base is not None:
                self.value(holder.tobytes, label)
            return []
        if hasattr(type(holder), "to_numpy"):  # A table or a column, whose cells change in place.
            self.value(lambda: pickle.dumps(np.asarray(holder)), label)
            return []
        if not depth or not isinstance(holder, tuple | list | dict | set):
            return []
        if isinstance(holder, set):
            self.value(holder.copy, label)
            return []
        items = list(holder)
        if not isinstance(holder, tuple):
            self.value(holder.__len__, label)
            keys = items if isinstance(holder, dict) else range(len(holder))
            items = [self.identity(partial(operator.getitem, holder, key), label) for key in keys]
        return items + [
            inner for item in items for inner in self.contents_of(item, depth - 1, label)
        ]
