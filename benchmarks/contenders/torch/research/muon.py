"""Muon for matrices and fused AdamW for biases: the stock one, and the same in float32."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.contenders.torch.parts import perceptron
from benchmarks.contenders.torch.research.training import Training
from benchmarks.tasks.research import Muon
from benchmarks.tasks.workloads import WEIGHT_DECAY


class Eager(Training):
    def __init__(self, job: Muon, layers: Any) -> None:
        self.model = perceptron(layers)
        weights = list(self.model.parameters())
        self.optimizers = [
            self.make_muon(job, weights[::2]),
            torch.optim.AdamW(
                weights[1::2], job.learning_rate, weight_decay=WEIGHT_DECAY, fused=True
            ),
        ]

    def make_muon(self, job: Muon, matrices: list[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.Muon(matrices, job.learning_rate, WEIGHT_DECAY)

    def compute_loss(self, x: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(self.model(x), y)


class Float32Muon(torch.optim.Optimizer):
    """The stock one iterates in bfloat16, which is slow on a processor that lacks it."""

    def __init__(self, job: Muon, matrices: list[Tensor]) -> None:
        super().__init__(matrices, {})
        self.job, self.moments = job, {each: torch.zeros_like(each) for each in matrices}

    @torch.no_grad()
    def step(self) -> None:
        job, (a, b, c) = self.job, self.job.coefficients
        for weight, moment in self.moments.items():
            outputs, inputs = weight.shape
            x = weight.grad.lerp_(moment.lerp_(weight.grad, 1 - job.momentum), job.momentum)
            x = x.div_(x.norm().clamp_min(job.epsilon))
            x = x.T if outputs > inputs else x
            for _ in range(job.iterations):
                gram = x @ x.T
                x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
            rate = job.learning_rate * max(1, outputs / inputs) ** 0.5
            weight.mul_(1 - job.learning_rate * WEIGHT_DECAY)
            weight.sub_(x.T if outputs > inputs else x, alpha=rate)


class Float32(Eager):
    def make_muon(self, job: Muon, matrices: list[Tensor]) -> torch.optim.Optimizer:
        return Float32Muon(job, matrices)
