"""Second-order MAML, with all of a batch's tasks in each product."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.contenders.torch.research.training import (
    Training,
    fused_adam,
    stacked_perceptron,
    trainable,
)
from benchmarks.tasks.research import Maml


class Eager(Training):
    def __init__(self, job: Maml, layers: Any) -> None:
        self.job = job
        self.weights = [trainable(each) for w, bias in layers for each in (w, bias[None])]
        self.optimizers = [fused_adam(job, self.weights)]

    def compute_loss(self, support: Any, query: Any) -> Tensor:
        job = self.job
        # The loss is a mean over the tasks too, which divides each one's gradient.
        rate = job.inner_rate * job.batch_size

        def error(weights: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
            return functional.mse_loss(stacked_perceptron(weights, x), y)

        adapted = [each.expand(job.batch_size, -1, -1) for each in self.weights]
        for _ in range(job.inner_steps):
            slopes = torch.autograd.grad(error(adapted, *support), adapted, create_graph=True)
            adapted = [w.sub(slope, alpha=rate) for w, slope in zip(adapted, slopes, strict=True)]
        return error(adapted, *query)
