"""JAX on a random configuration: the whole step under `jax.jit`, with donated buffers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.contenders.jax import steps
from benchmarks.contenders.jax.parts import (
    Tree,
    convolve,
    dense,
    lstm,
    norm,
    pool,
    transformer_block,
    upsample,
)
from benchmarks.tasks import layers
from benchmarks.tasks.configurations import MOMENTUM, Configuration
from benchmarks.tasks.workloads import (
    LEARNING_RATE,
    NORM_EPSILON,
    WEIGHT_DECAY,
    Initialiser,
    channels_last_dense,
    channels_last_kernel,
)

NORM_MOMENTUM = 0.1
# Where Optax's defaults differ from PyTorch's and ours, these are the latter.
OPTIMIZERS = {
    "SGD": optax.sgd,
    "Momentum": partial(optax.sgd, momentum=MOMENTUM),
    "Adam": optax.adam,
    "AdamW": partial(optax.adamw, weight_decay=WEIGHT_DECAY),
    "AdaMax": optax.adamax,
    "Adagrad": partial(optax.adagrad, initial_accumulator_value=0.0, eps=1e-20),
    "RMSProp": partial(optax.rmsprop, decay=0.99, eps_in_sqrt=False),
    "Lion": partial(optax.lion, weight_decay=0.0),
}


def gru(of_input: Tree, of_hidden: Tree, x: jax.Array) -> jax.Array:
    """Time is the first axis."""

    def step(hidden: jax.Array, driven: jax.Array) -> tuple[jax.Array, jax.Array]:
        x_reset, x_keep, x_new = jnp.split(driven, 3, axis=-1)
        h_reset, h_keep, h_new = jnp.split(dense(of_hidden, hidden), 3, axis=-1)
        new = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * h_new)
        hidden = new + jax.nn.sigmoid(x_keep + h_keep) * (hidden - new)
        return hidden, hidden

    zeros = jnp.zeros((x.shape[1], len(of_hidden[0])))
    return jax.lax.scan(step, zeros, dense(of_input, x))[1]


def initial_weights(layer: layers.Layer, draw: Initialiser, statistics: list[Tree]) -> Tree:
    """Return a layer's weights for channels-last images, and append its running statistics."""
    weights = layer.weights(draw)
    match layer:
        case layers.Residual(inner, shortcut):
            return [
                [initial_weights(each, draw, statistics) for each in branch]
                for branch in (inner, shortcut)
            ]
        case layers.Concatenated(inner):
            return [initial_weights(each, draw, statistics) for each in inner]
        case layers.Convolution():
            return channels_last_kernel(weights)
        case layers.FlatDense(channels=channels):
            return channels_last_dense(weights, channels)
        case layers.Norm("batch", width):
            statistics.append((np.zeros(width, draw.dtype), np.ones(width, draw.dtype)))
    return weights


@dataclass
class Pass:
    """One forward pass, which uses up a random key and moves the running statistics."""

    dropout: float
    key: jax.Array | None
    statistics: list[Tree]
    moved: list[Tree] = field(default_factory=list)

    def chain(self, parts: Sequence[layers.Layer], weights: Tree, x: jax.Array) -> jax.Array:
        for layer, own in zip(parts, weights, strict=True):
            x = self.apply(layer, own, x)
        return x

    def apply(self, layer: layers.Layer, weights: Tree, x: jax.Array) -> jax.Array:
        match layer:
            case layers.FlatDense():
                return dense(weights, x.reshape(len(x), -1))
            case layers.Dense():
                return dense(weights, x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)
            case layers.Activation("gelu"):
                return jax.nn.gelu(x, approximate=False)
            case layers.Activation(name):
                return getattr(jax.nn, name)(x)
            case layers.Dropout():
                return self.thin(x) if self.dropout else x
            case layers.Norm(kind):
                return self.batch_norm(weights, x) if kind == "batch" else norm(weights, x)
            case layers.Residual(inner, shortcut):
                return self.chain(inner, weights[0], x) + self.chain(shortcut, weights[1], x)
            case layers.Concatenated(inner):
                return jnp.concatenate([x, self.chain(inner, weights, x)], axis=-1)
            case layers.Convolution(stride=stride, groups=groups):
                return convolve(weights, x, stride, groups)
            case layers.Upsampling():
                return upsample(weights, x)
            case layers.GlobalPool():
                return x.mean((1, 2))
            case layers.ClassesLast():
                return x
            case layers.Pool(kind):
                return pool(x, jnp.max if kind == "max" else jnp.mean)
            case layers.Bag():
                return weights[x].mean(1)
            case layers.Embedding():
                return weights[x]
            case layers.Recurrence(kind):
                return (gru if kind == "GRU" else lstm)(*weights, x)
            case layers.TransformerBlock(width, heads):
                rows = x.reshape(-1, width)
                return transformer_block(weights, rows, len(x), heads).reshape(x.shape)
        raise NotImplementedError(f"no JAX layer for {layer!r}")

    def thin(self, x: jax.Array) -> jax.Array:
        self.key, key = jax.random.split(self.key)
        keep = 1 - self.dropout
        return jnp.where(jax.random.bernoulli(key, np.float32(keep), x.shape), x / keep, 0)

    def batch_norm(self, weights: Tree, x: jax.Array) -> jax.Array:
        axes, count = tuple(range(x.ndim - 1)), x.size // x.shape[-1]
        mean, variance = x.mean(axes), x.var(axes)
        seen, before = (mean, variance * (count / (count - 1))), self.statistics[len(self.moved)]
        self.moved.append(optax.incremental_update(seen, before, NORM_MOMENTUM))
        gain, bias = weights
        return (x - mean) * (gain * jax.lax.rsqrt(variance + NORM_EPSILON)) + bias


class Jitted(steps.Jitted):
    def __init__(self, configuration: Configuration) -> None:
        jax.config.update("jax_enable_x64", configuration.dtype == "float64")
        self.configuration = configuration
        self.time_first = any(isinstance(each, layers.Recurrence) for each in configuration.layers)
        draw, statistics = Initialiser(configuration.dtype), []
        weights = [initial_weights(layer, draw, statistics) for layer in configuration.layers]
        key = jax.random.PRNGKey(0) if configuration.dropout else None
        self.hold(weights, OPTIMIZERS[configuration.optimizer](LEARNING_RATE), (key, statistics))

    def convert(self, array: np.ndarray) -> jax.Array:
        """Images have their channels last, and a recurrent model's sequences their time first."""
        if array.ndim == 4:
            array = array.transpose(0, 2, 3, 1)
        return super().convert(array.T if self.time_first else array)

    def run(self, weights: Tree, carried: Tree, x: jax.Array) -> tuple[jax.Array, Tree]:
        forward = Pass(self.configuration.dropout, *carried)
        logits = forward.chain(self.configuration.layers, weights, x)
        return logits, (forward.key, forward.moved)
