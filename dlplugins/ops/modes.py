"""Operations that depend on whether a run trains, and the statistics that only training moves."""

from collections.abc import Callable, Sequence
from typing import Any

from dlplugins.graph.cell import Cell
from dlplugins.graph.node import Node, is_plain
from dlplugins.graph.op import INPUT, Flags, Linearized, Values
from dlplugins.graph.op_types import Composite, Rule, passing
from dlplugins.graph.spec import Delta, Named, Value
from dlplugins.ops.conditionals import cond
from dlplugins.ops.elementwise import cast


class Modal(Composite):
    """Its first operand is the mode. Its function takes the rest, and a plain `training` keyword."""

    restates_derivative = True

    def __init__(self, function: Rule) -> None:
        name = function.__name__.lstrip("_")
        self._in_mode = in_mode = Composite(function, f"{name} in one mode")

        def either(mode: Value, *operands: Value, **params: object) -> Value:
            def side(training: bool) -> Callable[[], Value]:
                return lambda: in_mode(*operands, training=training, **params)

            return side(bool(mode))() if is_plain(mode) else cond(mode, side(True), side(False))

        super().__init__(either, name)

    def linearize(
        self, operands: Values, wanted: Flags, params: Named, out: Value | None
    ) -> Linearized[Delta]:
        """A step knows its mode, and so needs no branch."""
        if not is_plain(operands[0]):
            return super().linearize(operands, wanted, params, out)
        params = {"training": bool(operands[0]), **params}
        made, pull = self._in_mode.linearize(operands[1:], wanted[1:], params, out)
        return made, lambda delta: [None, *pull(delta)]


class Running(Node):
    """A running statistic, as a leaf. A step must update `owner`, or its `weights`, to move it."""

    source: Cell

    def __init__(
        self, cell: Cell, owner: Any = None, name: str = "", weights: Sequence[Node] = ()
    ) -> None:
        super().__init__(INPUT, (), (), cell.layout.get())
        self.source, self.owner, self.name, self.weights = cell, owner, name, weights

    def again(self) -> "Running":
        """The leaf of another call. A step moves a statistic once for each leaf."""
        return Running(self.source, self.owner, self.name, self.weights)

    def describe(self) -> str:
        return f"the statistic `{self.name}`"


def moved(running: Value, observed: Value, momentum: Value | float) -> Value:
    return cast(running + momentum * (observed - running), running.dtype)


# `moving(out, running, observed, momentum=...)` is `out`. A step that computes it also moves the
# running statistic towards the observed one.
moving = passing("moving", lambda out, *_, momentum: out)
