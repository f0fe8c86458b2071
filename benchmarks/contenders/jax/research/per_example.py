"""Clipped per-example gradients, by `jax.vmap`, on channels-last images."""

import jax
import jax.numpy as jnp

from benchmarks.contenders.jax.parts import Tree, convolve, pool
from benchmarks.contenders.jax.research.training import Training, classifier_loss
from benchmarks.tasks.research import PerExample
from benchmarks.tasks.workloads import channels_last_dense, channels_last_kernel


class Jitted(Training):
    def __init__(self, job: PerExample, layers: Tree) -> None:
        hidden = channels_last_dense(layers[2], job.channels[-1])
        super().__init__(job, [*map(channels_last_kernel, layers[:2]), hidden, layers[3]])

    def compute_loss(self, layers: Tree, image: jax.Array, label: jax.Array) -> jax.Array:
        x = image.transpose(1, 2, 0)[None]
        for layer in layers[:2]:
            x = jax.nn.relu(pool(convolve(layer, x), jnp.max))
        return classifier_loss(layers[2:], x.reshape(1, -1), label[None])

    def differentiate(self, layers: Tree, x: jax.Array, y: jax.Array) -> tuple[jax.Array, Tree]:
        losses, gradients = jax.vmap(super().differentiate, (None, 0, 0))(layers, x, y)
        squares = [(each**2).reshape(len(x), -1).sum(1) for each in jax.tree.leaves(gradients)]
        shares = self.job.clip / len(x) / jnp.maximum(jnp.sqrt(sum(squares)), self.job.clip)
        return losses.mean(), jax.tree.map(lambda each: jnp.tensordot(shares, each, 1), gradients)
