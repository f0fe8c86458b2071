"""An ensemble with stacked weights, by batched products."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from benchmarks.contenders.torch.research.training import (
    Training,
    fused_adam,
    stacked_perceptron,
    trainable,
)
from benchmarks.tasks.research import Ensemble


class Eager(Training):
    def __init__(self, job: Ensemble, layers: Any) -> None:
        self.members = job.members
        self.weights = [trainable(each) for w, bias in layers for each in (w, bias[:, None])]
        self.optimizers = [fused_adam(job, self.weights)]

    def compute_loss(self, x: Tensor, y: Tensor) -> Tensor:
        logits = stacked_perceptron(self.weights, x.expand(self.members, -1, -1))
        return functional.cross_entropy(logits.mT, y.expand(self.members, -1))
