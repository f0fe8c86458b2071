"""Layers described without any framework. Each prints as a few characters."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from benchmarks.tasks.workloads import Initialiser


class Layer:
    def weights(self, draw: Initialiser) -> Any:
        return ()


def outline(layers: Iterable[Layer]) -> str:
    return ", ".join(map(str, layers))


@dataclass(frozen=True)
class Dense(Layer):
    inputs: int
    outputs: int

    def weights(self, draw: Initialiser) -> Any:
        return draw.dense(self.inputs, self.outputs)

    def __str__(self) -> str:
        return f"dense {self.outputs}"


@dataclass(frozen=True)
class FlatDense(Dense):
    """A dense layer on images, flattened channel by channel."""

    channels: int


@dataclass(frozen=True)
class Activation(Layer):
    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Dropout(Layer):
    def __str__(self) -> str:
        return "dropout"


@dataclass(frozen=True)
class Norm(Layer):
    kind: Literal["batch", "layer"]
    width: int
    on_images: bool = False

    def weights(self, draw: Initialiser) -> Any:
        return draw.norm(self.width)

    def __str__(self) -> str:
        return f"{self.kind} norm"


@dataclass(frozen=True)
class Residual(Layer):
    layers: tuple[Layer, ...]
    shortcut: tuple[Layer, ...] = ()
    """What the input passes through before it is added."""

    def __str__(self) -> str:
        shortcut = f"({outline(self.shortcut)})" if self.shortcut else ""
        return f"{shortcut}+({outline(self.layers)})"


@dataclass(frozen=True)
class Concatenated(Layer):
    """An image's channels, and then those that `layers` make of it."""

    layers: tuple[Layer, ...]

    def __str__(self) -> str:
        return f"&({outline(self.layers)})"


@dataclass(frozen=True)
class Convolution(Layer):
    """Padded by half the kernel's size."""

    inputs: int
    outputs: int
    size: int
    stride: int
    groups: int = 1
    bias: bool = True

    def weights(self, draw: Initialiser) -> Any:
        kernel, bias = draw.convolution(self.inputs // self.groups, self.outputs, self.size)
        return kernel, bias if self.bias else None

    def __str__(self) -> str:
        stride = f"/{self.stride}" if self.stride > 1 else ""
        kind = "depthwise" if self.groups > 1 else "conv"
        return f"{kind} {self.size}x{self.size}{stride} {self.outputs}"


@dataclass(frozen=True)
class Upsampling(Layer):
    """A transposed convolution whose kernel and stride are 2."""

    inputs: int
    outputs: int

    def weights(self, draw: Initialiser) -> Any:
        return draw.upsampling(self.inputs, self.outputs)

    def __str__(self) -> str:
        return f"up {self.outputs}"


@dataclass(frozen=True)
class GlobalPool(Layer):
    def __str__(self) -> str:
        return "global pool"


@dataclass(frozen=True)
class ClassesLast(Layer):
    """An image's channels become each pixel's logits."""

    def __str__(self) -> str:
        return "per pixel"


@dataclass(frozen=True)
class Pool(Layer):
    """Over 2x2 windows. An odd last row and column are dropped."""

    kind: Literal["max", "avg"]

    def __str__(self) -> str:
        return f"{self.kind} pool"


@dataclass(frozen=True)
class Embedding(Layer):
    count: int
    width: int

    def weights(self, draw: Initialiser) -> Any:
        return draw.normal(self.count, self.width)

    def __str__(self) -> str:
        return f"embedding {self.count:,}x{self.width}"


@dataclass(frozen=True)
class Bag(Embedding):
    """The mean of an example's embedded tokens."""

    def __str__(self) -> str:
        return f"mean of {super().__str__()}"


@dataclass(frozen=True)
class Recurrence(Layer):
    """With gates in PyTorch's order."""

    kind: Literal["GRU", "LSTM"]
    inputs: int
    hidden: int

    @property
    def gates(self) -> int:
        return 3 if self.kind == "GRU" else 4

    def weights(self, draw: Initialiser) -> Any:
        return [draw.dense(rows, self.gates * self.hidden) for rows in (self.inputs, self.hidden)]

    def __str__(self) -> str:
        return f"{self.kind} {self.hidden}"


@dataclass(frozen=True)
class TransformerBlock(Layer):
    """Causal and pre-norm, with GELU."""

    width: int
    heads: int

    def weights(self, draw: Initialiser) -> Any:
        return draw.transformer_block(self.width)

    def __str__(self) -> str:
        return f"{self.heads}-head block"
