"""dlplugins on a random configuration, as a compiled symbolic function."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import plugins_contrib
from benchmarks.contenders.dlplugins import steps
from benchmarks.contenders.dlplugins.parts import (
    Concatenated,
    Residual,
    Upsampling,
    classes_last,
    convolution,
    dense,
    embedding,
    filled_norm,
    filled_recurrence,
    flatten,
    make_context,
    transformer_block,
)
from benchmarks.tasks import layers
from benchmarks.tasks.configurations import MOMENTUM, Configuration
from benchmarks.tasks.workloads import WEIGHT_DECAY, Initialiser
from dlplugins import explain, nn

SETTINGS = {"Momentum": {"momentum": MOMENTUM}, "AdamW": {"weight_decay": WEIGHT_DECAY}}


class Compiled(steps.Compiled):
    def __init__(self, configuration: Configuration) -> None:
        self.configuration, self.draw = configuration, Initialiser(configuration.dtype)
        name = configuration.optimizer
        optimizer = getattr(plugins_contrib, "LearningRate" if name == "SGD" else name)
        self.hp = make_context(
            optimizer, *self.plugins, dtype=configuration.dtype, **SETTINGS.get(name, {})
        )
        self.model = self.chain(configuration.layers)

    def chain(self, parts: Iterable[layers.Layer]) -> nn.Model:
        return nn.Sequential(*map(self.build, parts))

    def build(self, layer: layers.Layer) -> Callable[[Any], Any]:
        hp, weights = self.hp, layer.weights(self.draw)
        match layer:
            case layers.FlatDense():
                return nn.Sequential(flatten, dense(hp, weights))
            case layers.Dense():
                return dense(hp, weights)
            case layers.Activation(name):
                return getattr(nn, name)
            case layers.Dropout():
                return hp.Dropout(self.configuration.dropout)
            case layers.Norm(kind, width):
                norm = hp.BatchNorm if kind == "batch" else hp.LayerNorm
                return filled_norm(norm(width), weights)
            case layers.Residual(inner, shortcut):
                return Residual(self.chain(inner), self.chain(shortcut) if shortcut else None)
            case layers.Concatenated(inner):
                return Concatenated(self.chain(inner))
            case layers.Convolution(stride=stride, groups=groups):
                return convolution(hp, *weights, stride, groups)
            case layers.Upsampling():
                return Upsampling(hp, weights)
            case layers.GlobalPool():
                return nn.global_avg_pool
            case layers.ClassesLast():
                return classes_last
            case layers.Pool(kind):
                return partial(getattr(nn, f"{kind}_pool2d"), kernel_size=2)
            case layers.Bag():
                return nn.Sequential(embedding(hp, weights), lambda x: x.mean(1))
            case layers.Embedding():
                return embedding(hp, weights)
            case layers.Recurrence(kind, inputs, hidden):
                model = filled_recurrence(getattr(hp, kind)(inputs, hidden), *weights)
                return nn.Sequential(model, lambda pair: pair[0])
            case layers.TransformerBlock(width, heads):
                return transformer_block(hp, width, heads, weights)
        raise NotImplementedError(f"no dlplugins layer for {layer!r}")

    def explain(self) -> str:
        x, y = self.configuration.batches()[0]
        return explain(nn.cross_entropy(self.model(x), y), profile=True)
