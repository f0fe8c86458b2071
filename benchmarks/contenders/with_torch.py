"""PyTorch with fused Adam, eager and through `torch.compile`."""

from collections.abc import Callable
from functools import singledispatch

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.contenders import Contender, Step
from benchmarks.workloads import LEARNING_RATE, Perceptron, Workload


@singledispatch
def build_model(workload: Workload) -> nn.Module:
    raise NotImplementedError(f"no PyTorch model for {workload.name}")


@build_model.register
def build_perceptron(workload: Perceptron) -> nn.Module:
    parts: list[nn.Module] = []
    for weight, bias in workload.initial_layers():
        linear = nn.Linear(*weight.shape)
        linear.load_state_dict({"weight": torch.tensor(weight.T), "bias": torch.tensor(bias)})
        parts += [linear, nn.ReLU()]
    return nn.Sequential(*parts[:-1])


class Eager(Contender):
    def __init__(self, workload: Workload) -> None:
        self.model = build_model(workload)
        self.optimizer = torch.optim.Adam(self.model.parameters(), LEARNING_RATE, fused=True)

    def convert(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array)

    def make_loss(self) -> Callable[[Tensor, Tensor], Tensor]:
        model = self.model
        return lambda x, y: nn.functional.cross_entropy(model(x), y)

    def make_step(self) -> Step:
        compute_loss, optimizer = self.make_loss(), self.optimizer

        def step(x: Tensor, y: Tensor) -> float:
            optimizer.zero_grad()
            loss = compute_loss(x, y)
            loss.backward()
            optimizer.step()
            return loss.item()

        return step


class Compiled(Eager):
    def make_loss(self) -> Callable[[Tensor, Tensor], Tensor]:
        return torch.compile(super().make_loss(), fullgraph=True, dynamic=False)
