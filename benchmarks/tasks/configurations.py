"""Seeded random training configurations, which nothing has been tuned to."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, Literal

import numpy as np

from benchmarks.contenders import COMPILED, JAX, TORCH_EAGER
from benchmarks.harness.trial import Pace
from benchmarks.tasks.layers import (
    Activation,
    Bag,
    Convolution,
    Dense,
    Dropout,
    Embedding,
    FlatDense,
    Layer,
    Norm,
    Pool,
    Recurrence,
    Residual,
    TransformerBlock,
    outline,
)
from benchmarks.tasks.workloads import Workload

PEERS = {TORCH_EAGER: "torch.wide:Eager", JAX: "jax.wide:Jitted"}
CONTENDERS = PEERS | {COMPILED: "dlplugins.wide:Compiled"}

OPTIMIZERS = ("SGD", "Momentum", "Adam", "AdamW", "AdaMax", "Adagrad", "RMSProp", "Lion")
MOMENTUM = 0.9
ACTIVATIONS = ("relu", "relu", "tanh", "sigmoid", "gelu", "silu", "elu", "leaky_relu")
LARGE_TABLE = 50_000
# Adaptive optimizers turn the rounding of a gradient near zero into a whole step.
TOLERANCES = {"float32": 1e-3, "float64": 1e-6}
PACE = Pace(wake=0.02, turn=0.08)

# A rough model of PyTorch on two cores, so that a seed draws the same set on every machine.
MOST_SECONDS = 0.03
SECONDS_PER_MULTIPLY_ADD = 6e-11
SECONDS_PER_OUTPUT = 5e-9
SECONDS_PER_WEIGHT = 6e-9
SECONDS_PER_TIME_STEP = 1.5e-4
FLOAT64_SLOWDOWN = 3


@dataclass(frozen=True, kw_only=True)
class Configuration(Workload):
    layers: tuple[Layer, ...]
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    """Both are those of one example. Classes lie on the last axis."""
    optimizer: str
    dtype: str
    dropout: float
    """The probability in every `Dropout` layer, or 0 if there is none."""
    summary: str = ""
    """What is printed in place of the layers, where they are too many to read."""

    @property
    def contenders(self) -> Mapping[str, str]:
        absent = TORCH_EAGER if self.optimizer == "Lion" else None
        return {name: place for name, place in CONTENDERS.items() if name != absent}

    def draw_inputs(self, random: np.random.Generator) -> np.ndarray:
        shape = (self.batch_size, *self.input_shape)
        if isinstance(first := self.layers[0], Embedding):
            return random.integers(first.count, size=shape)
        return random.standard_normal(shape).astype(self.dtype)

    def draw_labels(self, random: np.random.Generator) -> np.ndarray:
        *positions, classes = self.output_shape
        return random.integers(classes, size=(self.batch_size, *positions))

    def without_dropout(self) -> "Configuration":
        return replace(self, name=f"{self.name} without dropout", dropout=0.0)

    def __str__(self) -> str:
        shape = "x".join(map(str, self.input_shape))
        settings = f"{self.optimizer}, {self.dtype}, batch {self.batch_size}"
        return f"{settings}, input {shape}: {self.summary or outline(self.layers)}"


@dataclass
class Sketch:
    """A model as it is drawn, with the shape of one example's output and the cost of a step."""

    random: Random
    batch_size: int
    layers: list[Layer] = field(default_factory=list)
    input_shape: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()
    seconds: float = 0.0
    dropout: float = 0.0

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def size(self, least: int, most: int) -> int:
        return draw_size(self.random, least, most)

    def start(self, *shape: int) -> None:
        self.input_shape = self.shape = shape

    def add(self, layer: Layer, shape: Sequence[int] = (), weights: int = 0, uses: int = 0) -> None:
        """Append a layer, each of whose weights is multiplied `uses` times for an example."""
        self.layers.append(layer)
        self.shape = tuple(shape) or self.shape
        self.seconds += weights * SECONDS_PER_WEIGHT + self.batch_size * (
            weights * uses * SECONDS_PER_MULTIPLY_ADD + math.prod(self.shape) * SECONDS_PER_OUTPUT
        )

    def dense(self, outputs: int) -> None:
        *positions, inputs = self.shape
        layer = Dense(inputs, outputs)
        self.add(layer, (*positions, outputs), inputs * outputs, math.prod(positions))

    def convolution(self, outputs: int, stride: int = 1) -> None:
        inputs = self.shape[0]
        # PyTorch 2.13 can hang on a strided 1x1 kernel over a few channels, when they lie last.
        sizes = (3, 3, 5) if stride > 1 and inputs < 8 else (1, 3, 3, 5)
        self.convolve(Convolution(inputs, outputs, self.random.choice(sizes), stride))

    def convolve(self, layer: Convolution) -> None:
        side = math.ceil(self.shape[1] / layer.stride)
        weights = layer.inputs // layer.groups * layer.outputs * layer.size**2
        self.add(layer, (layer.outputs, side, side), weights, side**2)

    def pool(self, kind: Literal["max", "avg"]) -> None:
        channels, side, _ = self.shape
        self.add(Pool(kind), (channels, side // 2, side // 2))

    def embedding(self, width: int, large: bool) -> None:
        self.start(self.size(4, 100))
        self.look_up(LARGE_TABLE if large else self.size(20, 2000), width)

    def look_up(self, count: int, width: int) -> None:
        self.add(Embedding(count, width), (*self.shape, width), count * width)

    def recurrence(self, kind: Literal["GRU", "LSTM"], hidden: int) -> None:
        length, inputs = self.shape
        layer = Recurrence(kind, inputs, hidden)
        self.add(layer, (length, hidden), (inputs + hidden) * layer.gates * hidden, length)
        self.seconds += length * SECONDS_PER_TIME_STEP

    def transformer_blocks(self, count: int, heads: int) -> None:
        length, width = self.shape
        for _ in range(count):
            # Attention costs about as much as keys and values that were weights.
            weights = 12 * width**2 + 2 * length * width
            self.add(TransformerBlock(width, heads), weights=weights, uses=length)
            self.seconds += self.batch_size * length * 10 * width * SECONDS_PER_OUTPUT
        self.add(Norm("layer", width))

    def sometimes_dropout(self, probability: float) -> None:
        if self.chance(probability):
            self.dropout = self.dropout or self.random.choice((0.1, 0.25, 0.5))
            self.add(Dropout())

    def skip_from(self, start: int) -> None:
        self.layers.append(Residual(self.take_from(start)))

    def take_from(self, start: int) -> tuple[Layer, ...]:
        """Remove the last layers, for a layer that holds them. Their cost stays counted."""
        taken = tuple(self.layers[start:])
        del self.layers[start:]
        return taken

    def finish(self, **settings: Any) -> Configuration:
        return Configuration(
            batch_size=self.batch_size,
            layers=tuple(self.layers),
            input_shape=self.input_shape,
            output_shape=self.shape,
            dropout=self.dropout,
            **settings,
        )


def draw_size(random: Random, least: int, most: int) -> int:
    """Uniform in the logarithm, so as often odd as even, and often prime."""
    return int(least * ((most + 1) / least) ** random.random())


def perceptron(sketch: Sketch) -> None:
    sketch.start(sketch.size(5, 1500))
    hidden_layers(sketch)


def bag_of_tokens(sketch: Sketch) -> None:
    sketch.start(sketch.size(4, 100))
    width = sketch.size(8, 64)
    sketch.add(Bag(LARGE_TABLE, width), (width,), LARGE_TABLE * width)
    hidden_layers(sketch)


def hidden_layers(sketch: Sketch) -> None:
    activation = Activation(sketch.random.choice(ACTIVATIONS))
    norm = sketch.random.choice((None, "layer", "batch" if sketch.batch_size >= 4 else None))
    for _ in range(sketch.random.randint(1, 3)):
        sketch.dense(width := sketch.size(11, 1100))
        if norm:
            sketch.add(Norm(norm, width))
        sketch.add(activation)
        sketch.sometimes_dropout(0.3)
        if sketch.chance(0.3):
            start = len(sketch.layers)
            sketch.dense(sketch.size(11, 1100))
            sketch.add(activation)
            sketch.dense(width)
            sketch.skip_from(start)
    sketch.dense(sketch.size(2, 100))


def convolutional(sketch: Sketch) -> None:
    side = sketch.size(12, 48)
    sketch.start(sketch.random.choice((3, 3, sketch.size(3, 16))), side, side)
    activation, normalised = Activation(sketch.random.choice(ACTIVATIONS)), sketch.chance(0.5)

    def stage(channels: int, stride: int = 1) -> None:
        sketch.convolution(channels, stride)
        if normalised:
            sketch.add(Norm("batch", channels, on_images=True))
        sketch.add(activation)

    for _ in range(sketch.random.randint(1, 3)):
        channels = sketch.size(3, 64)
        stage(channels, stride=2 if sketch.shape[1] >= 6 and sketch.chance(0.5) else 1)
        if sketch.chance(0.25):
            start = len(sketch.layers)
            stage(channels)
            sketch.skip_from(start)
        if sketch.shape[1] >= 6 and sketch.chance(0.5):
            sketch.pool(sketch.random.choice(("max", "max", "avg")))
    features, classes = math.prod(sketch.shape), sketch.size(2, 100)
    sketch.add(FlatDense(features, classes, sketch.shape[0]), (classes,), features * classes, 1)


def recurrent(sketch: Sketch) -> None:
    sketch.embedding(sketch.size(8, 100), large=sketch.chance(0.25))
    kind, hidden = sketch.random.choice(("GRU", "LSTM")), sketch.size(16, 300)
    for _ in range(sketch.random.choice((1, 1, 2))):
        sketch.recurrence(kind, hidden)
    sketch.sometimes_dropout(0.3)
    sketch.dense(sketch.size(2, 200))


def transformer(sketch: Sketch) -> None:
    heads = sketch.random.randint(1, 6)
    width = heads * sketch.size(7, 40)
    sketch.embedding(width, large=False)
    sketch.transformer_blocks(sketch.random.randint(1, 2), heads)
    sketch.dense(sketch.size(2, 200))


# Taken in turn, as the optimizers are, so that every set has all of them.
KINDS = (
    *(perceptron, convolutional, recurrent),
    *(perceptron, convolutional, transformer),
    *(perceptron, convolutional, recurrent),
    *(perceptron, bag_of_tokens),
)


def draw_configuration(seed: int, number: int) -> Configuration:
    random = Random(f"{seed} {number}")
    dtype = "float64" if random.random() < 0.15 else "float32"
    budget = MOST_SECONDS / (FLOAT64_SLOWDOWN if dtype == "float64" else 1)
    while True:
        sketch = Sketch(random, batch_size=draw_size(random, 1, 1000))
        KINDS[number % len(KINDS)](sketch)
        if sketch.seconds <= budget:
            break
    return sketch.finish(
        name=f"configuration {number}",
        optimizer=OPTIMIZERS[(seed + number) % len(OPTIMIZERS)],
        dtype=dtype,
        tolerance=TOLERANCES[dtype],
        pace=PACE,
        warm_up_steps=2,
    )
