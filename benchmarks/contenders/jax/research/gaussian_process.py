"""A Gaussian process's marginal likelihood, by Cholesky and one triangular solve."""

import jax
import jax.numpy as jnp
import scipy.linalg  # noqa: F401  JAX would import it for LAPACK, and imports are not to be timed.
from jax.scipy.linalg import solve_triangular

from benchmarks.contenders.jax.parts import Tree
from benchmarks.contenders.jax.research.training import Training
from benchmarks.tasks.research import GaussianProcess


class Jitted(Training):
    def __init__(self, job: GaussianProcess, arrays: Tree) -> None:
        logs, self.distances, self.values = arrays
        super().__init__(job, logs)

    def compute_loss(self, logs: jax.Array, x: Tree, y: Tree) -> jax.Array:
        length, variance, noise = jnp.exp(logs)
        kernel = variance * jnp.exp(self.distances * (-0.5 / length**2))
        lower = jnp.linalg.cholesky(kernel + noise * jnp.eye(len(kernel)), symmetrize_input=False)
        whitened = solve_triangular(lower, self.values, lower=True)
        return jnp.sum(whitened**2) / 2 + jnp.log(jnp.diagonal(lower)).sum()
