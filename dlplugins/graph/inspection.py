"""Shows a plugin every value and delta that the interpreter computes."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from dlplugins.core.origins import describe_origin
from dlplugins.graph.node import Node


class Inspected(NamedTuple):
    """An operation, and the layer that it computes or is a part of."""

    name: str
    layer: Node

    def __str__(self) -> str:
        within = "" if self.name == self.layer.op.name else f" within `{self.layer.op.name}`"
        named = f" ({description})" if (description := self.layer.describe()) else ""
        origin = f", built at {describe_origin(self.layer.origin)}" if self.layer.origin else ""
        return f"`{self.name}`{within}{named}{origin}"


class Inspector:
    """Follows the run of one program, and of the bodies within it."""

    def __init__(self, hp: Any, program: object, nodes: Sequence[Node]) -> None:
        self._hp, self._program, self._nodes = hp, program, nodes
        self._layer = nodes[-1]

    def enter(self, program: object, slot: int) -> None:
        if program is self._program:
            self._layer = self._nodes[slot]

    def value(self, name: str, operands: Sequence[object], value: object) -> None:
        if not isinstance(value, tuple | Node):
            arrays = [x for each in operands for x in (each if isinstance(each, tuple) else [each])]
            self._hp.inspect_value(Inspected(name, self._layer), arrays, value)

    def delta(self, name: str, delta: object) -> None:
        if not isinstance(delta, dict | Node):
            self._hp.inspect_delta(Inspected(name, self._layer), delta)


inspecting: ContextVar[Inspector | None] = ContextVar("inspector", default=None)
