"""dlplugins: a plain loop that rebuilds the graph, a compiled symbolic function, and a trainer."""

from collections.abc import Iterable, Sequence
from functools import partial, singledispatch
from typing import Any

import numpy as np

import dlplugins
from benchmarks.calling import Call
from benchmarks.digits import EPOCHS, MODEL, Digits
from benchmarks.predict import Prediction
from benchmarks.training import Batch, Contender, Step
from benchmarks.workloads import (
    LEARNING_RATE,
    Affine,
    Convolutional,
    Perceptron,
    Recurrent,
    Transformer,
    Workload,
)
from dlplugins import Builtins, Factory, nn, symbolic
from plugins_contrib import Adam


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


@build_model.register(Recurrent)
class RecurrentModel(nn.Model):
    def __init__(self, workload: Recurrent, hp: Any) -> None:
        weights = workload.initial_weights()
        self.embedding = embedding(hp, weights["embedding"])
        lstm = hp.LSTM(workload.width, workload.hidden)
        self.lstm = filled_recurrence(lstm, weights["input"], weights["hidden"])
        self.head = dense(hp, weights["head"])

    def forward(self, tokens: Any) -> Any:
        outputs, _ = self.lstm(self.embedding(tokens))
        return self.head(outputs)


def transformer_block(hp: Any, width: int, heads: int, weights: dict[str, Affine]) -> nn.Model:
    block = hp.TransformerBlock(width, heads, causal=True)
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
        self.hp = make_context(self.optimizer, *self.plugins)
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


def predict(task: Prediction) -> Call:
    model = build_model(task.workload, make_context())
    return partial(symbolic(lambda x: model(x)).compile(), task.inputs())


def fit_digits(task: Digits) -> Call:
    hp, layers = make_context(), MODEL.initial_layers()
    model = perceptron(hp, layers)
    dataset = dlplugins.Dataset(*task.data(), batch_size=MODEL.batch_size, shuffle=False)

    def fit() -> tuple[float, ...]:
        for part, layer in zip(model.models().values(), layers, strict=True):
            filled(part, layer)
        trainer = hp.Trainer(model, nn.cross_entropy)
        return tuple(trainer.fit(dataset, epochs=EPOCHS, progress=False)["loss"])

    return fit
