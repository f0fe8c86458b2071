"""Second-order MAML, by `jax.grad` within `jax.vmap`."""

import jax
import jax.numpy as jnp

from benchmarks.contenders.jax.parts import Tree
from benchmarks.contenders.jax.research.training import Training, perceptron


def error(layers: Tree, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean((perceptron(layers, x) - y) ** 2)


class Jitted(Training):
    def adapted_error(self, layers: Tree, support: Tree, query: Tree) -> jax.Array:
        for _ in range(self.job.inner_steps):
            slopes = jax.grad(error)(layers, *support)
            layers = jax.tree.map(lambda w, slope: w - self.job.inner_rate * slope, layers, slopes)
        return error(layers, *query)

    def compute_loss(self, layers: Tree, support: Tree, query: Tree) -> jax.Array:
        return jax.vmap(self.adapted_error, (None, 0, 0))(layers, support, query).mean()
