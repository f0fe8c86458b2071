"""What JAX's research jobs share: one jitted step, with donated buffers."""

from abc import abstractmethod
from typing import Any

import jax
import numpy as np
import optax

from benchmarks.contenders.jax.parts import Tree, dense
from benchmarks.harness.training import Contender, Step


def perceptron(layers: Tree, x: jax.Array) -> jax.Array:
    for layer in layers[:-1]:
        x = jax.nn.relu(dense(layer, x))
    return dense(layers[-1], x)


def classifier_loss(layers: Tree, x: jax.Array, y: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(perceptron(layers, x), y).mean()


class Stepping(Contender):
    state: Tree

    convert = staticmethod(jax.device_put)

    @abstractmethod
    def advance(self, state: Tree, x: Any, y: Any) -> tuple[Tree, jax.Array]: ...

    def make_step(self) -> Step:
        # A flat list is cheaper to pass through `jit` than Optax's named tuples.
        leaves, structure = jax.tree.flatten(jax.device_put(self.state))
        del self.state

        def advance(leaves: list[jax.Array], x: Any, y: Any) -> tuple[list[jax.Array], jax.Array]:
            state, result = self.advance(jax.tree.unflatten(structure, leaves), x, y)
            return jax.tree.leaves(state), result

        jitted = jax.jit(advance, donate_argnums=0)

        def step(x: Any, y: Any) -> np.ndarray:
            nonlocal leaves
            leaves, result = jitted(leaves, x, y)
            return np.asarray(result)

        return step


class Training(Stepping):
    def __init__(self, job: Any, weights: Tree) -> None:
        self.job = job
        self.optimizer = self.make_optimizer()
        # Under `jit`, or the zeros of each shape would be compiled apart.
        self.state = weights, jax.jit(self.optimizer.init)(weights)

    def make_optimizer(self) -> optax.GradientTransformation:
        return optax.adam(self.job.learning_rate)

    @abstractmethod
    def compute_loss(self, weights: Tree, x: Any, y: Any) -> jax.Array: ...

    def differentiate(self, weights: Tree, x: Any, y: Any) -> tuple[jax.Array, Tree]:
        return jax.value_and_grad(self.compute_loss)(weights, x, y)

    def advance(self, state: Tree, x: Any, y: Any) -> tuple[Tree, jax.Array]:
        weights, kept = state
        loss, gradients = self.differentiate(weights, x, y)
        updates, kept = self.optimizer.update(gradients, kept, weights)
        return (optax.apply_updates(weights, updates), kept), loss
