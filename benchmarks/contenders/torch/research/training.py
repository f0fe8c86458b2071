"""What PyTorch's research jobs share."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch._dynamo  # The first optimizer would import it, and imports are not to be timed.
from torch import Tensor

from benchmarks.harness.training import Contender, Step
from benchmarks.tasks.research import ResearchJob


def trainable(array: np.ndarray) -> Tensor:
    return torch.tensor(array, requires_grad=True)


def fused_adam(job: ResearchJob, weights: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.Adam(weights, job.learning_rate, fused=True)


def stacked_perceptron(weights: Sequence[Tensor], x: Tensor) -> Tensor:
    """Matrices and biases alternate, each with a first axis of models. This beats `torch.vmap`."""
    for index in range(0, len(weights), 2):
        x = torch.baddbmm(weights[index + 1], x.relu_() if index else x, weights[index])
    return x


class Training(Contender):
    optimizers: Sequence[Any]

    convert = staticmethod(torch.from_numpy)

    @abstractmethod
    def compute_loss(self, x: Any, y: Any) -> Tensor: ...

    def make_step(self) -> Step:
        def step(x: Any, y: Any) -> float:
            loss = self.compute_loss(x, y)
            loss.backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
            return loss.item()

        return step
