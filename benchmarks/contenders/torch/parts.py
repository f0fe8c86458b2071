"""PyTorch's layers with given weights."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.tasks.workloads import (
    Affine,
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
