"""JAX: the whole step under `jax.jit`, with Optax and donated buffers."""

from collections.abc import Callable
from functools import singledispatch

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.contenders.jax.parts import (
    Tree,
    convolve,
    dense,
    lstm,
    norm,
    pool,
    transformer_block,
)
from benchmarks.harness.training import Contender, Step
from benchmarks.tasks.workloads import (
    LEARNING_RATE,
    Convolutional,
    Perceptron,
    Recurrent,
    Transformer,
    Workload,
)

Forward = Callable[[Tree, jax.Array], jax.Array]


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


@build_model.register
def build_recurrent(workload: Recurrent) -> tuple[Tree, Forward]:
    def forward(weights: Tree, tokens: jax.Array) -> jax.Array:
        outputs = lstm(weights["input"], weights["hidden"], weights["embedding"][tokens.T])
        return dense(weights["head"], outputs).swapaxes(0, 1)

    return workload.initial_weights(), forward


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
