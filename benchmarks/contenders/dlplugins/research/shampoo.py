"""A perceptron trained by Shampoo."""

from typing import Any

from benchmarks.contenders.dlplugins.parts import perceptron
from benchmarks.contenders.dlplugins.research.training import Stepping
from benchmarks.tasks import research
from dlplugins import nn
from plugins_contrib import Shampoo


class Compiled(Stepping):
    def __init__(self, job: research.Shampoo, layers: Any) -> None:
        super().__init__(job, (Shampoo,), weight_decay=0, precondition_every=job.precondition_every)
        self.model = perceptron(self.hp, layers)

    def advance(self, x: Any, y: Any) -> Any:
        return nn.cross_entropy(self.model(x), y).train()
