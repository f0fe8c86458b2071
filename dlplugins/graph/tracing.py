"""The transaction under which code runs once, on nodes, on behalf of many runs."""

import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from dlplugins.core.errors import TracingError
from dlplugins.graph.cell import Cell, Setting, Transaction, clock
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_node, input_node
from dlplugins.graph.spec import Value
from dlplugins.graph.watch import Watch

_BY_VALUE = (bool, int, float, str, frozenset)


class Assumptions:
    """The settings that a trace read. The trace is good for as long as they hold."""

    def __init__(self) -> None:
        self._values: dict[Setting[Any], Any] = {}
        self._checked_at = -1
        self.contents = Watch()

    def add(self, setting: Setting[Any]) -> None:
        if setting not in self._values:
            self._values[setting] = setting.value
            self.contents.contents_of(setting.value, 3, setting.label)

    def changes(self) -> list[str]:
        changed = [
            each.label for each, value in self._values.items() if not _same(each.value, value)
        ]
        return list(dict.fromkeys(changed + self.contents.changes()))

    def hold(self) -> bool:
        if self._checked_at != clock.settings:
            if not all(_same(each.value, value) for each, value in self._values.items()):
                return False
            self._checked_at = clock.settings
        return self.contents.is_empty or self.contents.unchanged()


def _same(left: object, right: object) -> bool:
    if left is right or type(left) is not type(right):
        return left is right
    if isinstance(left, tuple) and isinstance(right, tuple):
        return len(left) == len(right) and all(map(_same, left, right))
    return isinstance(left, _BY_VALUE) and left == right


class Tracing(Transaction):
    """Reads give nodes. Writes, checks and the settings consulted are recorded."""

    traced = True

    def __init__(self) -> None:
        super().__init__()
        self.reads: dict[Cell, Node] = {}
        self.conditions: list[Node] = []
        self.assumptions = Assumptions()
        self.watched: set[int] = set()

    def read(self, cell: Cell) -> Value:
        if cell in self.writes:
            return self.writes[cell]
        if cell not in self.reads:
            self.reads[cell] = input_node(cell.layout.get(), cell)
        return self.reads[cell]

    def write(self, cell: Cell, value: Value) -> None:
        self.consult(cell.layout)
        self.writes[cell] = as_node(value)

    def consult(self, setting: Setting[Any]) -> None:
        self.assumptions.add(setting)

    def refuse(self, action: str) -> None:
        raise TracingError(
            f"A `@fusible` method cannot {action}: it is traced once, and that would not happen "
            "again. Keep what changes in `State`, or remove `@fusible`."
        )


def _state_of(generator: Any) -> object:
    return generator.getstate() if isinstance(generator, random.Random) else pickle.dumps(generator)


@contextmanager
def no_random_draws(generators: Sequence[Any] = ()) -> Iterator[None]:
    """Raises if the block draws from the global random states, or from `generators`."""

    def states() -> list[object]:
        return [
            random.getstate(),
            *map(_state_of, [np.random.get_state(legacy=False), *generators]),
        ]

    before = states()
    yield
    if states() != before:
        raise TracingError(
            "Traced code drew from NumPy's or Python's random state, so every run would see the "
            "same draw. Use `hp.random`, pass the draw as an argument, or remove `@fusible`."
        )
