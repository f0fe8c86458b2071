"""A context, and dlplugins' layers with given weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.tasks.workloads import (
    LEARNING_RATE,
    Affine,
)
from dlplugins import Builtins, Factory, nn
from plugins_contrib import Adam, MixedPrecision, Quantized

PLUGINS_FOR = {"float32": (), "bfloat16": (MixedPrecision,), "int8": (Quantized,)}


def make_context(optimizer: type = Adam, *plugins: type, **settings: Any) -> Any:
    return Factory(Builtins, optimizer, *plugins).new(
        learning_rate=LEARNING_RATE, seed=0, **settings
    )


def filled(model: Any, layer: Affine) -> Any:
    model.weight.data, model.bias.data = layer
    return model


def filled_norm(model: Any, layer: Affine) -> Any:
    model.gain.data, model.bias.data = layer
    return model


def filled_recurrence(model: Any, of_input: Affine, of_hidden: Affine) -> Any:
    cell = model.cells[0]
    cell.input_weight.data, cell.input_bias.data = of_input
    cell.hidden_weight.data, cell.hidden_bias.data = of_hidden
    return model


def flatten(x: Any) -> Any:
    return x.reshape(x.shape[0], -1)


def dense(hp: Any, layer: Affine) -> nn.Model:
    return filled(hp.Dense(*layer[0].shape), layer)


def perceptron(hp: Any, layers: Sequence[Affine]) -> nn.Model:
    parts = [part for layer in layers for part in (dense(hp, layer), nn.relu)]
    return nn.Sequential(*parts[:-1])


def embedding(hp: Any, table: np.ndarray) -> nn.Model:
    model = hp.Embedding(*table.shape)
    model.weight.data = table
    return model


def convolution(
    hp: Any, kernel: np.ndarray, bias: np.ndarray | None = None, stride: int = 1, groups: int = 1
) -> nn.Model:
    outputs, inputs, size, _ = kernel.shape
    model = hp.Conv2d(
        inputs * groups, outputs, size, stride, size // 2, groups=groups, bias=bias is not None
    )
    model.weight.data = kernel
    if bias is not None:
        model.bias.data = bias
    return model


def classes_last(images: Any) -> Any:
    return images.transpose(0, 2, 3, 1)


class Upsampling(nn.Model):
    def __init__(self, hp: Any, layer: Affine) -> None:
        self.weight, self.bias = map(hp.NDArrayWeight, layer)

    def forward(self, x: Any) -> Any:
        return nn.conv_transpose2d(x, self.weight, self.bias, stride=2)


class Residual(nn.Model):
    def __init__(self, inner: nn.Model, shortcut: nn.Model | None = None) -> None:
        self.inner, self.shortcut = inner, shortcut

    def forward(self, x: Any) -> Any:
        return (x if self.shortcut is None else self.shortcut(x)) + self.inner(x)


class Concatenated(nn.Model):
    def __init__(self, inner: nn.Model) -> None:
        self.inner = inner

    def forward(self, x: Any) -> Any:
        return np.concatenate([x, self.inner(x)], axis=1)


def transformer_block(
    hp: Any,
    width: int,
    heads: int,
    weights: dict[str, Affine],
    causal: bool = True,
    dropout: float = 0.0,
) -> nn.Model:
    block = hp.TransformerBlock(width, heads, dropout=dropout, causal=causal)
    attention = block.attention
    thirds = zip(*(np.split(each, 3, axis=-1) for each in weights["projections"]), strict=True)
    for part, layer in zip((attention.query, attention.key, attention.value), thirds, strict=True):
        filled(part, layer)
    filled(attention.output, weights["output"])
    filled(block.expand, weights["expand"])
    filled(block.contract, weights["contract"])
    filled_norm(block.attention_norm, weights["attention_norm"])
    filled_norm(block.feed_norm, weights["feed_norm"])
    return block


class RecurrentModel(nn.Model):
    def __init__(self, hp: Any, weights: dict[str, Any]) -> None:
        self.embedding = embedding(hp, weights["embedding"])
        lstm = hp.LSTM(len(weights["input"][0]), len(weights["hidden"][0]))
        self.lstm = filled_recurrence(lstm, weights["input"], weights["hidden"])
        self.head = dense(hp, weights["head"])

    def forward(self, tokens: Any) -> Any:
        outputs, _ = self.lstm(self.embedding(tokens))
        return self.head(outputs)
