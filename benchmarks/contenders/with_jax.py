"""JAX: the whole step under `jax.jit`, with Optax and donated buffers."""

from collections.abc import Callable
from functools import partial, singledispatch
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.calling import Call
from benchmarks.contenders.jax_settings import dispatch_synchronously
from benchmarks.predict import Prediction
from benchmarks.training import Contender, Step
from benchmarks.workloads import (
    LEARNING_RATE,
    NORM_EPSILON,
    Convolutional,
    Perceptron,
    Recurrent,
    Transformer,
    Workload,
)

dispatch_synchronously()

Tree = Any
Forward = Callable[[Tree, jax.Array], jax.Array]


def dense(layer: Tree, x: jax.Array) -> jax.Array:
    weight, bias = layer
    return x @ weight + bias


def norm(layer: Tree, x: jax.Array) -> jax.Array:
    gain, bias = layer
    return jax.nn.standardize(x, epsilon=NORM_EPSILON) * gain + bias


@singledispatch
def build_model(workload: Workload) -> tuple[Tree, Forward]:
    raise NotImplementedError(f"no JAX model for {workload.name}")


@build_model.register
def build_perceptron(workload: Perceptron) -> tuple[Tree, Forward]:
    def forward(layers: Tree, x: jax.Array) -> jax.Array:
        for layer in layers:
            logits = dense(layer, x)
            x = jax.nn.relu(logits)
        return logits

    return workload.initial_layers(), forward


@build_model.register
def build_convolutional(workload: Convolutional) -> tuple[Tree, Forward]:
    def forward(layers: Tree, x: jax.Array) -> jax.Array:
        *convolutions, head = layers
        x = x.transpose(0, 2, 3, 1)
        for layer in convolutions:
            x = pool(jax.nn.relu(convolve(layer, x)), jnp.max)
        return dense(head, x.reshape(len(x), -1))

    return workload.channels_last_layers(), forward


def convolve(layer: Tree, x: jax.Array, stride: int = 1) -> jax.Array:
    kernel, bias = layer
    padding, layouts = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    x = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=layouts)
    return x + bias


def pool(x: jax.Array, reduce: Callable[..., jax.Array]) -> jax.Array:
    batch, height, width, channels = x.shape
    even = x[:, : height - height % 2, : width - width % 2]
    return reduce(even.reshape(batch, height // 2, 2, width // 2, 2, channels), (2, 4))


def lstm(of_input: Tree, of_hidden: Tree, x: jax.Array) -> jax.Array:
    """Time is the first axis."""

    def step(state: Tree, driven: jax.Array) -> tuple[Tree, jax.Array]:
        hidden, cell = state
        admit, keep, new, emit = jnp.split(driven + hidden @ recurrent, 4, axis=-1)
        cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(admit) * jnp.tanh(new)
        hidden = jax.nn.sigmoid(emit) * jnp.tanh(cell)
        return (hidden, cell), hidden

    recurrent, bias = of_hidden
    zeros = jnp.zeros((x.shape[1], len(recurrent)))
    # The inputs' share of the gates is one product, outside the loop.
    return jax.lax.scan(step, (zeros, zeros), dense(of_input, x) + bias)[1]


@build_model.register
def build_recurrent(workload: Recurrent) -> tuple[Tree, Forward]:
    def forward(weights: Tree, tokens: jax.Array) -> jax.Array:
        outputs = lstm(weights["input"], weights["hidden"], weights["embedding"][tokens.T])
        return dense(weights["head"], outputs).swapaxes(0, 1)

    return workload.initial_weights(), forward


def transformer_block(block: Tree, x: jax.Array, sequences: int, heads: int) -> jax.Array:
    """`x` has the rows of all sequences in one matrix, so that dense layers are plain products."""
    projected = dense(block["projections"], norm(block["attention_norm"], x))
    q, k, v = jnp.unstack(projected.reshape(sequences, len(x) // sequences, 3, heads, -1), axis=2)
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    x += dense(block["output"], attended.reshape(x.shape))
    expanded = dense(block["expand"], norm(block["feed_norm"], x))
    return x + dense(block["contract"], jax.nn.gelu(expanded, approximate=False))


@build_model.register
def build_transformer(workload: Transformer) -> tuple[Tree, Forward]:
    def forward(weights: Tree, tokens: jax.Array) -> jax.Array:
        x = (weights["embedding"][tokens] + weights["positions"]).reshape(tokens.size, -1)
        for block in weights["blocks"]:
            x = transformer_block(block, x, len(tokens), workload.heads)
        return dense(weights["head"], norm(weights["norm"], x)).reshape(*tokens.shape, -1)

    return workload.initial_weights(), forward


class Jitted(Contender):
    def __init__(self, workload: Workload) -> None:
        weights, self.forward = build_model(workload)
        self.hold(weights, optax.adam(LEARNING_RATE))

    def hold(
        self, weights: Tree, optimizer: optax.GradientTransformation, carried: Tree = ()
    ) -> None:
        """`carried` is whatever else one step hands to the next."""
        self.optimizer = optimizer
        # A flat list is cheaper to pass through `jit` than Optax's named tuples.
        leaves, self.structure = jax.tree.flatten((weights, optimizer.init(weights), carried))
        self.leaves = [jnp.asarray(leaf) for leaf in leaves]

    def convert(self, array: np.ndarray) -> jax.Array:
        return jnp.asarray(array)

    def run(self, weights: Tree, carried: Tree, x: jax.Array) -> tuple[jax.Array, Tree]:
        return self.forward(weights, x), carried

    def compute_loss(
        self, weights: Tree, carried: Tree, x: jax.Array, y: jax.Array
    ) -> tuple[jax.Array, Tree]:
        logits, carried = self.run(weights, carried, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), carried

    def update(
        self, leaves: list[jax.Array], x: jax.Array, y: jax.Array
    ) -> tuple[list[jax.Array], jax.Array]:
        weights, state, carried = jax.tree.unflatten(self.structure, leaves)
        differentiate = jax.value_and_grad(self.compute_loss, has_aux=True)
        (loss, carried), gradients = differentiate(weights, carried, x, y)
        updates, state = self.optimizer.update(gradients, state, weights)
        return jax.tree.leaves((optax.apply_updates(weights, updates), state, carried)), loss

    def make_step(self) -> Step:
        update = jax.jit(self.update, donate_argnums=0)

        def step(x: jax.Array, y: jax.Array) -> np.ndarray:
            self.leaves, loss = update(self.leaves, x, y)
            # Some 20 us quicker than calling `float` on the JAX array itself.
            return np.asarray(loss)

        return step


def predict(task: Prediction) -> Call:
    weights, forward = build_model(task.workload)
    # Weights stay arguments, as ours stay live: as constants they could never be trained again.
    call = partial(jax.jit(forward), *jax.device_put((weights, task.inputs())))
    return lambda: call().block_until_ready()
