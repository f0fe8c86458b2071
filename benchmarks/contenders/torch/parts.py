"""PyTorch's layers with given weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.tasks.workloads import (
    Affine,
)


def filled(module: nn.Module, *arrays: np.ndarray) -> nn.Module:
    """Load arrays in the order of the module's parameters."""
    module.load_state_dict(
        dict(zip(module.state_dict(), map(torch.from_numpy, arrays), strict=True))
    )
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


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def convolution(
    kernel: np.ndarray, bias: np.ndarray | None = None, stride: int = 1, groups: int = 1
) -> nn.Module:
    outputs, inputs, size, _ = kernel.shape
    module = nn.Conv2d(
        inputs * groups, outputs, size, stride, size // 2, groups=groups, bias=bias is not None
    )
    return filled(module, kernel) if bias is None else filled(module, kernel, bias)


def upsampling(layer: Affine) -> nn.Module:
    return filled(nn.ConvTranspose2d(*layer[0].shape[:2], 2, stride=2), *layer)


def global_pool() -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


class ClassesLast(nn.Module):
    """Of channels-last images this is a contiguous view, so the loss needs no copy."""

    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 2, 3, 1)


class Residual(nn.Module):
    def __init__(self, inner: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.inner, self.shortcut = inner, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return (x if self.shortcut is None else self.shortcut(x)) + self.inner(x)


class Concatenated(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, super().forward(x)], dim=1)


def with_dropout(module: nn.Module, probability: float) -> nn.Module:
    return nn.Sequential(module, nn.Dropout(probability)) if probability else module


class Block(nn.Module):
    """Causal, unless it is given a mask. Dropout is where `nn.TransformerEncoderLayer` has it."""

    def __init__(self, weights: dict[str, Affine], heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.project = nn.Sequential(norm(weights["attention_norm"]), dense(weights["projections"]))
        self.output = with_dropout(dense(weights["output"]), dropout)
        self.feed = nn.Sequential(
            norm(weights["feed_norm"]),
            dense(weights["expand"]),
            with_dropout(nn.GELU(), dropout),
            with_dropout(dense(weights["contract"]), dropout),
        )

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(
            q, k, v, mask, self.dropout, is_causal=mask is None
        )
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class RecurrentModel(nn.Module):
    def __init__(self, weights: dict[str, Any]) -> None:
        super().__init__()
        lstm = nn.LSTM(len(weights["input"][0]), len(weights["hidden"][0]), batch_first=True)
        self.embedding = embedding(weights["embedding"])
        self.lstm = filled_recurrence(lstm, weights["input"], weights["hidden"])
        self.head = dense(weights["head"])

    def forward(self, tokens: Tensor) -> Tensor:
        outputs, _ = self.lstm(self.embedding(tokens))
        return self.head(outputs)
