"""Shampoo for matrices, with its roots under `cond`, and Adam for biases."""

import jax
import jax.numpy as jnp
import optax
import scipy.linalg  # noqa: F401  JAX would import it for LAPACK, and imports are not to be timed.

from benchmarks.contenders.jax.parts import Tree
from benchmarks.contenders.jax.research.training import Training, classifier_loss


class Jitted(Training):
    compute_loss = staticmethod(classifier_loss)

    def root(self, factor: jax.Array) -> jax.Array:
        values, vectors = jnp.linalg.eigh(factor / jnp.trace(factor), symmetrize_input=False)
        return (vectors * (jnp.maximum(values, 0) + self.job.epsilon) ** -0.25) @ vectors.T

    def make_optimizer(self) -> optax.GradientTransformation:
        job, adam = self.job, optax.scale_by_adam()

        def start(layers: Tree) -> Tree:
            factors = [[jnp.zeros((side, side)) for side in weight.shape] for weight, _ in layers]
            return adam.init(layers), factors, factors

        def update(gradients: Tree, state: Tree, layers: Tree) -> tuple[Tree, Tree]:
            moments, factors, roots = state
            is_due = moments.count % job.precondition_every == 0
            adams, moments = adam.update(gradients, moments)
            grams = [[slope @ slope.T, slope.T @ slope] for slope, _ in gradients]
            factors = optax.incremental_update(grams, factors, 1 - job.beta)
            roots = jax.lax.cond(is_due, lambda: jax.tree.map(self.root, factors), lambda: roots)
            updates = []
            for (graft, bias), (mean, _), (left, right) in zip(
                adams, moments.mu, roots, strict=True
            ):
                direction = left @ mean @ right
                updates.append(
                    (direction * (jnp.linalg.norm(graft) / jnp.linalg.norm(direction)), bias)
                )
            return updates, (moments, factors, roots)

        shampoo = optax.GradientTransformation(start, update)
        return optax.chain(shampoo, optax.scale_by_learning_rate(job.learning_rate))
