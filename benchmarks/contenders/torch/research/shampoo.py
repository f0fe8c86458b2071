"""Shampoo for matrices, in place where it can be, and fused Adam for biases."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.contenders.torch.parts import perceptron
from benchmarks.contenders.torch.research.training import Training, fused_adam
from benchmarks.tasks.research import Shampoo
from benchmarks.tasks.workloads import BETA1, BETA2, EPSILON


class ShampooOptimizer(torch.optim.Optimizer):
    def __init__(self, job: Shampoo, matrices: list[Tensor]) -> None:
        super().__init__(matrices, {})
        self.job, self.updates = job, 0
        for each in matrices:
            self.state[each] = {
                "moments": (torch.zeros_like(each), torch.zeros_like(each)),
                "factors": [torch.zeros(side, side) for side in each.shape],
            }

    def root(self, factor: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(factor / factor.trace())
        return (vectors * (values.clamp_min(0) + self.job.epsilon) ** -0.25) @ vectors.T

    @torch.no_grad()
    def step(self) -> None:
        job, is_due = self.job, self.updates % self.job.precondition_every == 0
        self.updates += 1
        first_bias, second_bias = 1 - BETA1**self.updates, (1 - BETA2**self.updates) ** 0.5
        for weight, state in self.state.items():
            slope, (mean, square), (left, right) = weight.grad, state["moments"], state["factors"]
            mean.lerp_(slope, 1 - BETA1)
            square.mul_(BETA2).addcmul_(slope, slope, value=1 - BETA2)
            left.addmm_(slope, slope.T, beta=job.beta, alpha=1 - job.beta)
            right.addmm_(slope.T, slope, beta=job.beta, alpha=1 - job.beta)
            if is_due:
                state["roots"] = self.root(left), self.root(right)
            direction = state["roots"][0] @ mean @ state["roots"][1]
            adam = (mean / square.sqrt().add_(EPSILON * second_bias)).norm().item()
            scale = adam * second_bias / first_bias / direction.norm().item()
            weight.sub_(direction, alpha=job.learning_rate * scale)


class Eager(Training):
    def __init__(self, job: Shampoo, layers: Any) -> None:
        self.model = perceptron(layers)
        weights = list(self.model.parameters())
        self.optimizers = [ShampooOptimizer(job, weights[::2]), fused_adam(job, weights[1::2])]

    def compute_loss(self, x: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(self.model(x), y)
