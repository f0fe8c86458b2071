"""An ensemble with stacked weights, by `jax.vmap`."""

import jax

from benchmarks.contenders.jax.parts import Tree
from benchmarks.contenders.jax.research.training import Training, classifier_loss


class Jitted(Training):
    def compute_loss(self, stacked: Tree, x: jax.Array, y: jax.Array) -> jax.Array:
        return jax.vmap(classifier_loss, (0, None, None))(stacked, x, y).mean()
