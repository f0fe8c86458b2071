"""A perceptron trained by Muon, which leaves its biases to AdamW."""

from typing import Any

from benchmarks.contenders.dlplugins.parts import perceptron
from benchmarks.contenders.dlplugins.research.training import Stepping
from benchmarks.tasks import research
from benchmarks.tasks.workloads import WEIGHT_DECAY
from dlplugins import nn
from plugins_contrib import AdamW, Muon


class Compiled(Stepping):
    def __init__(self, job: research.Muon, layers: Any) -> None:
        super().__init__(
            job, (AdamW, Muon), weight_decay=WEIGHT_DECAY, muon_bfloat16=job.is_bfloat16
        )
        self.model = perceptron(self.hp, layers)

    def advance(self, x: Any, y: Any) -> Any:
        return nn.cross_entropy(self.model(x), y).train()
