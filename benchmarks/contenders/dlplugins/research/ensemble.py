"""An ensemble with stacked weights, by `vmap`."""

from typing import Any

from benchmarks.contenders.dlplugins.research.training import Stepping, apply_perceptron
from benchmarks.tasks.research import Ensemble
from dlplugins import nn, vmap


class Compiled(Stepping):
    def __init__(self, job: Ensemble, layers: Any) -> None:
        super().__init__(job)
        self.stacked = self.as_weights(layers)

    def advance(self, x: Any, y: Any) -> Any:
        losses = vmap(lambda layers: nn.cross_entropy(apply_perceptron(layers, x), y))(self.stacked)
        return losses.mean().train()
