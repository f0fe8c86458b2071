"""dlplugins: a plain loop that rebuilds the graph, a compiled symbolic function, and a trainer."""

from collections.abc import Iterable
from functools import singledispatch
from typing import Any

import numpy as np

from benchmarks.contenders.dlplugins.parts import (
    PLUGINS_FOR,
    RecurrentModel,
    dense,
    embedding,
    filled,
    filled_norm,
    flatten,
    make_context,
    perceptron,
    transformer_block,
)
from benchmarks.harness.training import Batch, Contender, Step
from benchmarks.tasks.workloads import (
    Convolutional,
    Perceptron,
    Recurrent,
    Transformer,
    Workload,
)
from dlplugins import nn, symbolic
from plugins_contrib import Adam


@singledispatch
def build_model(workload: Workload, hp: Any) -> nn.Model:
    raise NotImplementedError(f"no dlplugins model for {workload.name}")


@build_model.register
def build_perceptron(workload: Perceptron, hp: Any) -> nn.Model:
    return perceptron(hp, workload.initial_layers())


@build_model.register
def build_convolutional(workload: Convolutional, hp: Any) -> nn.Model:
    *convolutions, head = workload.initial_layers()
    parts = []
    for layer in convolutions:
        outputs, inputs, size, _ = layer[0].shape
        convolution = filled(hp.Conv2d(inputs, outputs, size, padding=1), layer)
        parts += [convolution, nn.relu, lambda x: nn.max_pool2d(x, 2)]
    return nn.Sequential(*parts, flatten, dense(hp, head))


@build_model.register
def build_recurrent(workload: Recurrent, hp: Any) -> nn.Model:
    return RecurrentModel(hp, workload.initial_weights())


@build_model.register(Transformer)
class TransformerModel(nn.Model):
    def __init__(self, workload: Transformer, hp: Any) -> None:
        weights = workload.initial_weights()
        self.embedding = embedding(hp, weights["embedding"])
        self.positions = hp.NDArrayWeight(weights["positions"])
        blocks = [
            transformer_block(hp, workload.width, workload.heads, each)
            for each in weights["blocks"]
        ]
        norm = filled_norm(hp.LayerNorm(workload.width), weights["norm"])
        self.layers = nn.Sequential(*blocks, norm, dense(hp, weights["head"]))

    def forward(self, tokens: Any) -> Any:
        return self.layers(self.embedding(tokens) + self.positions)


class Plain(Contender):
    optimizer: type = Adam
    plugins: tuple[type, ...] = ()

    def __init__(self, workload: Workload) -> None:
        self.hp = make_context(self.optimizer, *self.plugins, *PLUGINS_FOR[workload.precision])
        self.model = build_model(workload, self.hp)

    def make_step(self) -> Step:
        model = self.model

        def step(x: np.ndarray, y: np.ndarray) -> Any:
            return nn.cross_entropy(model(x), y).train()

        return step


class Compiled(Plain):
    def make_step(self) -> Step:
        return symbolic(super().make_step()).compile()


class Fit(Plain):
    def train(self, batches: Iterable[Batch]) -> float:
        epoch, before = list(batches), self.hp.step
        history = self.hp.Trainer(self.model, nn.cross_entropy).fit(epoch, epochs=1, progress=False)
        # `epochs` is a total, so a trainer that thought it was resuming would look very fast.
        if self.hp.step != before + len(epoch):
            raise RuntimeError(f"`fit` took {self.hp.step - before} of {len(epoch)} steps")
        return float(history["loss"][-1])
