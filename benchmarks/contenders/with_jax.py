"""JAX: the whole step under `jax.jit`, with Optax and donated buffers."""

from collections.abc import Callable
from functools import singledispatch
from typing import Any

import jax
import numpy as np
import optax

from benchmarks.contenders import Contender, Step
from benchmarks.workloads import LEARNING_RATE, Perceptron, Workload

# The loss is read at every step, so handing the step to another thread only adds a wake-up.
jax.config.update("jax_cpu_enable_async_dispatch", False)

Tree = Any
Forward = Callable[[Tree, jax.Array], jax.Array]


@singledispatch
def build_model(workload: Workload) -> tuple[Tree, Forward]:
    raise NotImplementedError(f"no JAX model for {workload.name}")


@build_model.register
def build_perceptron(workload: Perceptron) -> tuple[Tree, Forward]:
    def forward(layers: Tree, x: jax.Array) -> jax.Array:
        for weight, bias in layers:
            logits = x @ weight + bias
            x = jax.nn.relu(logits)
        return logits

    return workload.initial_layers(), forward


class Jitted(Contender):
    def __init__(self, workload: Workload) -> None:
        weights, self.forward = build_model(workload)
        self.optimizer = optax.adam(LEARNING_RATE)
        # A flat list is cheaper to pass through `jit` than Optax's named tuples.
        leaves, self.structure = jax.tree.flatten((weights, self.optimizer.init(weights)))
        self.leaves = [self.convert(leaf) for leaf in leaves]

    def convert(self, array: np.ndarray) -> jax.Array:
        return jax.numpy.asarray(array)

    def compute_loss(self, weights: Tree, x: jax.Array, y: jax.Array) -> jax.Array:
        logits = self.forward(weights, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def update(
        self, leaves: list[jax.Array], x: jax.Array, y: jax.Array
    ) -> tuple[list[jax.Array], jax.Array]:
        weights, state = jax.tree.unflatten(self.structure, leaves)
        loss, gradients = jax.value_and_grad(self.compute_loss)(weights, x, y)
        updates, state = self.optimizer.update(gradients, state)
        return jax.tree.leaves((optax.apply_updates(weights, updates), state)), loss

    def make_step(self) -> Step:
        update = jax.jit(self.update, donate_argnums=0)

        def step(x: jax.Array, y: jax.Array) -> np.ndarray:
            self.leaves, loss = update(self.leaves, x, y)
            # Some 20 us quicker than calling `float` on the JAX array itself.
            return np.asarray(loss)

        return step
