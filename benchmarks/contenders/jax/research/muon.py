"""Muon for matrices and AdamW for biases. Optax's own Muon corrects its momentum for bias."""

import jax
import jax.numpy as jnp
import optax

from benchmarks.contenders.jax.parts import Tree
from benchmarks.contenders.jax.research.training import Training, classifier_loss
from benchmarks.tasks.workloads import WEIGHT_DECAY


class Jitted(Training):
    compute_loss = staticmethod(classifier_loss)

    def product(self, a: jax.Array, b: jax.Array) -> jax.Array:
        dtype = jnp.bfloat16 if self.job.is_bfloat16 else a.dtype
        return jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type=a.dtype)

    def orthogonalised(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        (inputs, outputs), (a, b, c) = weight.shape, self.job.coefficients
        x = x / jnp.maximum(jnp.linalg.norm(x), self.job.epsilon)
        x = x.T if inputs > outputs else x
        for _ in range(self.job.iterations):
            gram = self.product(x, x.T)
            x = a * x + self.product(b * gram + c * self.product(gram, gram), x)
        return (x.T if inputs > outputs else x) * max(1, outputs / inputs) ** 0.5

    def make_optimizer(self) -> optax.GradientTransformation:
        def ranks(weights: Tree) -> Tree:
            return jax.tree.map(jnp.ndim, weights)

        # This momentum lacks the factor `1 - momentum`, which the norm would divide out.
        muon = optax.chain(
            optax.trace(self.job.momentum, nesterov=True),
            optax.stateless_with_tree_map(self.orthogonalised),
        )
        return optax.chain(
            optax.partition({2: muon, 1: optax.scale_by_adam()}, ranks),
            optax.add_decayed_weights(WEIGHT_DECAY),
            optax.scale_by_learning_rate(self.job.learning_rate),
        )
