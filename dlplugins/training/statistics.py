"""Lets plugins follow the statistics that `nn.batch_norm` moves in a model's shared variables."""

from typing import Any

from dlplugins.core.fusible import fusible
from dlplugins.graph.node import Node, is_weight
from dlplugins.graph.program import flatten
from dlplugins.graph.spec import Value
from dlplugins.graph.state import State
from dlplugins.nn.model import VARIABLE, Model
from dlplugins.ops.modes import Running, moving

FOLLOWER = "_statistic"
"""The entry of `vars(variable)` that holds its `Statistic`, so that both are copied together."""


class Statistic(Model):
    """Holds plugins' `State` for one shared variable. Declare it `of_training`."""

    value = State(0.0)
    """The variable itself."""

    @classmethod
    def of(cls, variable: Node) -> Any:
        if FOLLOWER not in vars(variable):
            vars(vars(variable).setdefault(FOLLOWER, cls()))["value"] = variable.source
        return vars(variable)[FOLLOWER]

    @classmethod
    def within(cls, model: Model) -> list[Any]:
        """Those that have been made for the model's variables."""
        parts = (part for part in model.parts_by_path().values() if isinstance(part, Node))
        return [each for part in parts if isinstance(each := vars(part).get(FOLLOWER), cls)]

    @classmethod
    def following(cls, layer: Any) -> Any:
        """For an override of `apply`. If `layer` moves a variable, its `Statistic` hears of it."""
        if getattr(layer, "op", None) is not moving or layer.operands[1].owner is not None:
            return layer
        _, running, observed = layer.operands
        variable = vars(running.source).get(VARIABLE, lambda: None)()
        weights = list(filter(is_weight, flatten([observed]).inputs))
        if variable is None or not weights:
            return layer
        leaf = Running(running.source, cls.of(variable), variable.name, weights)
        return moving(layer, leaf, observed, **dict(layer.params))

    @fusible
    def update_statistic(self, name: str, observed: Value, momentum: float | None) -> None:
        """A step calls it with a batch's statistic, if it trains a weight which that depends on."""
