"""PyTorch with fused Adam, eager and through `torch.compile`."""

from collections.abc import Callable
from functools import singledispatch

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.contenders.torch.parts import (
    Block,
    RecurrentModel,
    dense,
    embedding,
    filled,
    norm,
    perceptron,
)
from benchmarks.harness.training import Contender, Step
from benchmarks.tasks.workloads import (
    LEARNING_RATE,
    Convolutional,
    Language,
    Perceptron,
    Recurrent,
    Transformer,
    Workload,
)


@singledispatch
def build_model(workload: Workload) -> nn.Module:
    raise NotImplementedError(f"no PyTorch model for {workload.name}")


@build_model.register
def build_perceptron(workload: Perceptron) -> nn.Module:
    return perceptron(workload.initial_layers())


@build_model.register
def build_convolutional(workload: Convolutional) -> nn.Module:
    *convolutions, head = workload.initial_layers()
    parts: list[nn.Module] = []
    for weight, bias in convolutions:
        outputs, inputs, size, _ = weight.shape
        convolution = filled(nn.Conv2d(inputs, outputs, size, padding=1), weight, bias)
        parts += [convolution, nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    # The layout that oneDNN's convolutions and the pooling kernels are quickest in.
    return nn.Sequential(*parts, nn.Flatten(), dense(head)).to(memory_format=torch.channels_last)


@build_model.register
def build_recurrent(workload: Recurrent) -> nn.Module:
    return RecurrentModel(workload.initial_weights())


@build_model.register(Transformer)
class TransformerModel(nn.Module):
    def __init__(self, workload: Transformer) -> None:
        super().__init__()
        weights = workload.initial_weights()
        self.embedding = embedding(weights["embedding"])
        self.positions = nn.Parameter(torch.tensor(weights["positions"]))
        blocks = [Block(each, workload.heads) for each in weights["blocks"]]
        self.layers = nn.Sequential(*blocks, norm(weights["norm"]), dense(weights["head"]))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layers(self.embedding(tokens) + self.positions)


def compiled(function: Callable[..., Tensor], workload: Workload) -> Callable[..., Tensor]:
    # Dynamo leaves the stock LSTM to its fused kernel, which breaks the graph.
    return torch.compile(function, fullgraph=not isinstance(workload, Recurrent), dynamic=False)


class Eager(Contender):
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.model = self.make_model(workload)
        self.optimizer = self.make_optimizer()

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.model.parameters(), LEARNING_RATE, fused=True)

    def labels_every_position(self) -> bool:
        return isinstance(self.workload, Language)

    def make_model(self, workload: Workload) -> nn.Module:
        return build_model(workload)

    def convert(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array)

    def make_loss(self) -> Callable[[Tensor, Tensor], Tensor]:
        model = self.model
        if self.labels_every_position():
            return lambda x, y: nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())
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
        return compiled(super().make_loss(), self.workload)
