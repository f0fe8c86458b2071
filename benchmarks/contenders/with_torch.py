"""PyTorch with fused Adam, eager and through `torch.compile`."""

from collections.abc import Callable, Sequence
from functools import partial, singledispatch

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.calling import Call
from benchmarks.predict import Prediction
from benchmarks.training import Contender, Step
from benchmarks.workloads import (
    LEARNING_RATE,
    Affine,
    Convolutional,
    Language,
    Perceptron,
    Recurrent,
    Transformer,
    Workload,
)


def filled(module: nn.Module, *arrays: np.ndarray) -> nn.Module:
    """Load arrays in the order of the module's parameters."""
    module.load_state_dict(dict(zip(module.state_dict(), map(torch.tensor, arrays), strict=True)))
    return module


def filled_recurrence(module: nn.Module, of_input: Affine, of_hidden: Affine) -> nn.Module:
    matrices, biases = zip(of_input, of_hidden, strict=True)
    return filled(module, *(matrix.T for matrix in matrices), *biases)


def dense(layer: Affine) -> nn.Module:
    weight, bias = layer
    return filled(nn.Linear(*weight.shape), weight.T, bias)


def perceptron(layers: Sequence[Affine]) -> nn.Module:
    parts = [part for layer in layers for part in (dense(layer), nn.ReLU())]
    return nn.Sequential(*parts[:-1])


def embedding(table: np.ndarray) -> nn.Module:
    return filled(nn.Embedding(*table.shape), table)


def norm(layer: Affine) -> nn.Module:
    return filled(nn.LayerNorm(len(layer[0])), *layer)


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


@build_model.register(Recurrent)
class RecurrentModel(nn.Module):
    def __init__(self, workload: Recurrent) -> None:
        super().__init__()
        weights = workload.initial_weights()
        lstm = nn.LSTM(workload.width, workload.hidden, batch_first=True)
        self.embedding = embedding(weights["embedding"])
        self.lstm = filled_recurrence(lstm, weights["input"], weights["hidden"])
        self.head = dense(weights["head"])

    def forward(self, tokens: Tensor) -> Tensor:
        outputs, _ = self.lstm(self.embedding(tokens))
        return self.head(outputs)


class Block(nn.Module):
    def __init__(self, weights: dict[str, Affine], heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(norm(weights["attention_norm"]), dense(weights["projections"]))
        self.output = dense(weights["output"])
        self.feed = nn.Sequential(
            norm(weights["feed_norm"]),
            dense(weights["expand"]),
            nn.GELU(),
            dense(weights["contract"]),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)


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
            return lambda x, y: nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())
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


def inference(model: Callable[[Tensor], Tensor], task: Prediction) -> Call:
    return partial(model, torch.from_numpy(task.inputs()))


def inference_model(task: Prediction) -> nn.Module:
    # For the whole process, which spares each call the entering of a context.
    torch.set_grad_enabled(False)
    return build_model(task.workload).eval().requires_grad_(False)


def predict(task: Prediction) -> Call:
    return inference(inference_model(task), task)


def predict_compiled(task: Prediction) -> Call:
    return inference(compiled(inference_model(task), task.workload), task)
