"""The transaction under which code runs once, on nodes, on behalf of many runs."""

from typing import Any

from dlplugins.core.errors import TracingError
from dlplugins.graph.cell import Cell, Setting, T, Transaction
from dlplugins.graph.guards.conditions import Guards, is_same
from dlplugins.graph.guards.observing import depend_on
from dlplugins.graph.locking import Domains, clock, in_order
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_node, input_node
from dlplugins.graph.spec import Value


class Assumptions:
    """The settings and the Python values that a trace read. It is good for as long as they hold."""

    def __init__(self) -> None:
        self._values: dict[Setting[Any], object] = {}
        self.domains: Domains = ()
        self._clock, self._checked_at = clock((), "settings"), -1
        self.guards = Guards()

    def add(self, setting: Setting[T]) -> None:
        if setting not in self._values:
            self._values[setting] = setting.value
            if setting.domain not in self.domains:
                self.domains = in_order([*self.domains, setting.domain])
                self._clock = clock(self.domains, "settings")
            depend_on(setting.value, setting.label.strip("`"))

    def _changed_settings(self) -> list[str]:
        return [each.label for each, old in self._values.items() if not is_same(each.value, old)]

    def changes(self) -> list[str]:
        return list(dict.fromkeys(self._changed_settings() + self.guards.broken()))

    def hold(self) -> bool:
        if self._checked_at != (now := self._clock()):
            if self._changed_settings():
                return False
            self._checked_at = now
        return self.guards.hold()


class Tracing(Transaction):
    """Reads give nodes. Writes, checks and the settings consulted are recorded."""

    traced = takes_nodes = True

    def __init__(self) -> None:
        super().__init__()
        self.reads: dict[Cell, Node] = {}
        self.conditions: list[Node] = []
        self.assumptions = Assumptions()
        self.branches: list[range] = []
        """The births of the nodes of each branch, which nothing outside it may use."""

    def read(self, cell: Cell) -> Value:
        return self.writes[cell] if cell in self.writes else self.before(cell)

    def before(self, cell: Cell) -> Node:
        """Its value as the run starts."""
        if cell not in self.reads:
            self.reads[cell] = input_node(cell.layout.get(), cell)
        return self.reads[cell]

    def write(self, cell: Cell, value: Value) -> None:
        self.consult(cell.layout)
        self.writes[cell] = as_node(value)

    def consult(self, setting: Setting[T]) -> None:
        self.assumptions.add(setting)

    def refuse(self, action: str) -> None:
        raise TracingError(
            f"A `@fusible` method cannot {action}: it is traced once, and that would not happen "
            "again. Keep what changes in `State`, or remove `@fusible`."
        )
