"""What is trained: the models, their starting weights, their data and their targets."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise
from typing import Any

import numpy as np

from benchmarks.contenders import COMPILED, FIT, JAX, PLAIN, PYTENSOR, TORCH_COMPILE, TORCH_EAGER
from benchmarks.harness.training import Batch, Training
from benchmarks.harness.trial import Target, Task, Trial

LEARNING_RATE, WEIGHT_DECAY = 1e-3, 1e-2
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
NORM_EPSILON = 1e-5
INPUT_BATCHES = 8
LABELLINGS = 8

PEERS = {
    TORCH_EAGER: "torch.steps:Eager",
    TORCH_COMPILE: "torch.steps:Compiled",
    JAX: "jax.steps:Jitted",
    PYTENSOR: "pytensor.steps:Compiled",
}
CONTENDERS = PEERS | {
    COMPILED: "dlplugins.steps:Compiled",
    PLAIN: "dlplugins.steps:Plain",
    FIT: "dlplugins.steps:Fit",
}

Affine = tuple[np.ndarray, np.ndarray]
Convert = Callable[[np.ndarray], Any]


class Initialiser:
    """Draws the same starting weights in every process."""

    def __init__(self, dtype: str = "float32") -> None:
        self.random, self.dtype = np.random.default_rng(1), dtype

    def normal(self, *shape: int, fan_in: int = 1) -> np.ndarray:
        return self.random.standard_normal(shape, dtype=self.dtype) * fan_in**-0.5

    def dense(self, inputs: int, outputs: int) -> Affine:
        """Return a weight, shaped (inputs, outputs), and its bias."""
        return self.normal(inputs, outputs, fan_in=inputs), self.normal(outputs, fan_in=inputs)

    def perceptron(self, *widths: int) -> list[Affine]:
        return [self.dense(*pair) for pair in pairwise(widths)]

    def kernel(self, inputs: int, outputs: int, size: int = 3) -> np.ndarray:
        return self.normal(outputs, inputs, size, size, fan_in=size**2 * inputs)

    def convolution(self, inputs: int, outputs: int, size: int = 3) -> Affine:
        """Return a weight, shaped (outputs, inputs, size, size), and its bias."""
        return self.kernel(inputs, outputs, size), self.normal(outputs, fan_in=size**2 * inputs)

    def upsampling(self, inputs: int, outputs: int) -> Affine:
        """Return a transposed convolution's weight, shaped (inputs, outputs, 2, 2), and its bias."""
        return self.normal(inputs, outputs, 2, 2, fan_in=inputs), self.normal(
            outputs, fan_in=inputs
        )

    def norm(self, width: int) -> Affine:
        return np.ones(width, self.dtype), np.zeros(width, self.dtype)

    def transformer_block(self, width: int) -> dict[str, Affine]:
        """`projections` is the queries', keys' and values', side by side."""
        return {
            "attention_norm": self.norm(width),
            "projections": self.dense(width, 3 * width),
            "output": self.dense(width, width),
            "feed_norm": self.norm(width),
            "expand": self.dense(width, 4 * width),
            "contract": self.dense(4 * width, width),
        }

    def transformer(
        self, tokens: int, length: int, width: int, blocks: int, classes: int | None
    ) -> dict[str, Any]:
        """With no `classes` the embedding serves as the head, and so has a dense layer's scale."""
        fan_in = 1 if classes else width
        return {
            "embedding": self.normal(tokens, width, fan_in=fan_in),
            "positions": self.normal(length, width, fan_in=fan_in),
            "blocks": [self.transformer_block(width) for _ in range(blocks)],
            "norm": self.norm(width),
            "head": self.dense(width, classes) if classes else None,
        }

    def recurrent(self, tokens: int, width: int, hidden: int, classes: int) -> dict[str, Any]:
        return {
            "embedding": self.normal(tokens, width),
            "input": self.dense(width, 4 * hidden),
            "hidden": self.dense(hidden, 4 * hidden),
            "head": self.dense(hidden, classes),
        }


def channels_last_kernel(layer: Affine) -> Affine:
    kernel, bias = layer
    return kernel.transpose(2, 3, 1, 0).copy(), bias


def channels_last_dense(layer: Affine, channels: int) -> Affine:
    """Reorder the rows of a dense layer that takes flattened images."""
    weight, bias = layer
    return weight.reshape(channels, -1, len(bias)).swapaxes(0, 1).reshape(weight.shape), bias


@dataclass(frozen=True, kw_only=True)
class Workload(Task):
    """A classifier, described without any framework. Each contender builds its own from this."""

    batch_size: int
    compiled_target: float = 2.0
    plain_target: float = 2.0
    # Enough for the plain loop, which compiles a graph only once it has repeated.
    warm_up_steps: int = 45
    checked_steps: int = Training.checked_repetitions

    unit = "step"

    @property
    def contenders(self) -> Mapping[str, str]:
        return CONTENDERS

    def targets(self) -> Sequence[Target]:
        return (
            Target(COMPILED, tuple(PEERS), self.compiled_target),
            Target(PLAIN, (TORCH_EAGER,), self.plain_target),
            Target(FIT, (TORCH_EAGER,), self.plain_target),
            Target(COMPILED, (JAX,), 2, "first"),
            Target(COMPILED, (TORCH_EAGER,), 2, "memory"),
        )

    def trial(self, contender: str) -> Trial:
        trainee = self.build(contender)
        training = Training(trainee, self.stream(trainee.convert), self.warm_up_steps)
        training.checked_repetitions = self.checked_steps
        return training

    def matrix_flops(self) -> int:
        """Return the FLOPs of a step's matrix products: each forward one, and its two gradients."""
        on_data, others = self.multiply_adds()
        return 2 * self.batch_size * (2 * on_data + 3 * others)

    def multiply_adds(self) -> tuple[int, int]:
        """Count one example's, forward: those on the data, which needs no gradient, and the rest."""
        raise NotImplementedError(f"no count of the matrix work of {self.name}")

    @abstractmethod
    def draw_inputs(self, random: np.random.Generator) -> np.ndarray: ...

    @abstractmethod
    def draw_labels(self, random: np.random.Generator) -> np.ndarray: ...

    def batches(self) -> list[Batch]:
        """Return the batches that training cycles over, the same in every process.

        Each input comes back with other labels, so no model can memorise its way to a zero loss
        and denormal gradients, and yet the data stays small beside the process's memory.
        """
        random = np.random.default_rng(0)
        inputs = [self.draw_inputs(random) for _ in range(INPUT_BATCHES)]
        return [(x, self.draw_labels(random)) for x in inputs * LABELLINGS]

    def stream(self, convert: Convert) -> Iterator[Batch]:
        """Return endless batches, in a framework's own arrays."""
        batches = self.batches()
        # Batches share their inputs, and must go on sharing them in a framework that copies.
        arrays = {id(array): array for batch in batches for array in batch}
        converted = {key: convert(array) for key, array in arrays.items()}
        return cycle([(converted[id(x)], converted[id(y)]) for x, y in batches])


@dataclass(frozen=True, kw_only=True)
class Perceptron(Workload):
    """Dense layers with ReLU between them."""

    widths: tuple[int, ...]

    def draw_inputs(self, random: np.random.Generator) -> np.ndarray:
        return random.standard_normal((self.batch_size, self.widths[0]), dtype=np.float32)

    def draw_labels(self, random: np.random.Generator) -> np.ndarray:
        return random.integers(self.widths[-1], size=self.batch_size)

    def initial_layers(self) -> list[Affine]:
        return Initialiser().perceptron(*self.widths)

    def multiply_adds(self) -> tuple[int, int]:
        first, *others = (inputs * outputs for inputs, outputs in pairwise(self.widths))
        return first, sum(others)


@dataclass(frozen=True, kw_only=True)
class Convolutional(Workload):
    """Padded 3x3 convolutions, each with ReLU and 2x2 max pooling, then a dense layer."""

    channels: tuple[int, ...] = (1, 16, 32)
    side: int = 28
    classes: int = 10

    def draw_inputs(self, random: np.random.Generator) -> np.ndarray:
        shape = (self.batch_size, self.channels[0], self.side, self.side)
        return random.standard_normal(shape, dtype=np.float32)

    def draw_labels(self, random: np.random.Generator) -> np.ndarray:
        return random.integers(self.classes, size=self.batch_size)

    def initial_layers(self) -> list[Affine]:
        draw = Initialiser()
        convolutions = [draw.convolution(*pair) for pair in pairwise(self.channels)]
        features = self.channels[-1] * (self.side >> len(convolutions)) ** 2
        return [*convolutions, draw.dense(features, self.classes)]

    def channels_last_layers(self) -> list[Affine]:
        """Return the same model for (batch, height, width, channels), which some peers prefer."""
        *convolutions, head = self.initial_layers()
        return [
            *map(channels_last_kernel, convolutions),
            channels_last_dense(head, self.channels[-1]),
        ]

    def multiply_adds(self) -> tuple[int, int]:
        *kernels, head = (weight.size for weight, _ in self.initial_layers())
        first, *others = (size * (self.side >> depth) ** 2 for depth, size in enumerate(kernels))
        return first, sum(others) + head


@dataclass(frozen=True, kw_only=True)
class Language(Workload):
    """Tokens in, and a token to predict at each position."""

    length: int
    tokens: int = 65

    def draw_inputs(self, random: np.random.Generator) -> np.ndarray:
        return random.integers(self.tokens, size=(self.batch_size, self.length))

    def draw_labels(self, random: np.random.Generator) -> np.ndarray:
        return self.draw_inputs(random)


@dataclass(frozen=True, kw_only=True)
class Recurrent(Language):
    """An embedding, an LSTM with gates in PyTorch's order, and a dense layer."""

    width: int = 32
    hidden: int = 128

    def initial_weights(self) -> dict[str, Any]:
        return Initialiser().recurrent(self.tokens, self.width, self.hidden, self.tokens)

    def multiply_adds(self) -> tuple[int, int]:
        return 0, self.length * self.hidden * (4 * (self.width + self.hidden) + self.tokens)


@dataclass(frozen=True, kw_only=True)
class Transformer(Language):
    """Embedded tokens and positions, causal pre-norm blocks with GELU, a norm and a dense layer."""

    width: int = 128
    heads: int = 4
    blocks: int = 2

    def initial_weights(self) -> dict[str, Any]:
        return Initialiser().transformer(
            self.tokens, self.length, self.width, self.blocks, self.tokens
        )

    def multiply_adds(self) -> tuple[int, int]:
        """Attention is counted in full, masked half and all."""
        block = 12 * self.width + 2 * self.length
        return 0, self.length * self.width * (self.blocks * block + self.tokens)


WORKLOADS: dict[str, Workload] = {
    workload.name: workload
    for workload in (
        Perceptron(name="linear", widths=(20, 4), batch_size=1, compiled_target=2),
        Perceptron(name="mlp_small", widths=(64, 128, 10), batch_size=32, compiled_target=3),
        Perceptron(name="mlp_mnist", widths=(784, 256, 128, 10), batch_size=64, compiled_target=2),
        Perceptron(
            name="mlp_wide",
            widths=(1024, 2048, 2048, 10),
            batch_size=256,
            compiled_target=1.2,
            # Rounding the inputs' last bit differently moves this model's fourth loss by 1e-4.
            tolerance=2e-3,
        ),
        Convolutional(name="cnn", batch_size=64, compiled_target=2.5),
        Recurrent(name="lstm", length=32, batch_size=32, compiled_target=1.6, plain_target=1.5),
        Transformer(name="transformer", length=64, batch_size=16, compiled_target=2),
    )
}
