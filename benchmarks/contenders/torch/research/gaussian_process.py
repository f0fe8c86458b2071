"""A Gaussian process's marginal likelihood, by Cholesky and one triangular solve."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.contenders.torch.research.training import Training, fused_adam, trainable
from benchmarks.tasks.research import GaussianProcess


class Eager(Training):
    def __init__(self, job: GaussianProcess, arrays: Any) -> None:
        self.logs = trainable(arrays[0])
        self.distances, self.values = map(torch.from_numpy, arrays[1:])
        self.optimizers = [fused_adam(job, [self.logs])]

    def compute_loss(self, x: Any, y: Any) -> Tensor:
        length, variance, noise = self.logs.exp()
        kernel = variance * (self.distances * (-0.5 / length**2)).exp()
        kernel.diagonal().add_(noise)
        lower = torch.linalg.cholesky(kernel)
        whitened = torch.linalg.solve_triangular(lower, self.values, upper=False)
        return whitened.square().sum() / 2 + lower.diagonal().log().sum()
