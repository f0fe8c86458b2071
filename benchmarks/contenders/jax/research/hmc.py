"""Hamiltonian Monte Carlo, with a scan over the leaps."""

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

from benchmarks.contenders.jax.parts import Tree
from benchmarks.contenders.jax.research.training import Stepping
from benchmarks.tasks.research import Hmc


class Jitted(Stepping):
    def __init__(self, job: Hmc, arrays: Tree) -> None:
        self.job = job
        self.state, self.features, self.counts = arrays

    def energy(self, position: jax.Array) -> jax.Array:
        counts, dispersion = self.counts, jnp.exp(position[-1])
        logits, totals = self.features @ position[:-1] - position[-1], counts + dispersion
        each = gammaln(totals) + counts * logits - totals * jax.nn.softplus(logits)
        return position @ position / 2 + len(counts) * gammaln(dispersion) - each.sum()

    def advance(self, start: jax.Array, drawn: jax.Array, threshold: jax.Array) -> Tree:
        size = self.job.leap_size

        def leap(carry: Tree, _: None) -> tuple[Tree, None]:
            position, momentum, slope = carry
            halfway = momentum - size / 2 * slope
            position = position + size * halfway
            slope = jax.grad(self.energy)(position)
            return (position, halfway - size / 2 * slope, slope), None

        before, slope = jax.value_and_grad(self.energy)(start)
        (end, momentum, _), _ = jax.lax.scan(leap, (start, drawn, slope), length=self.job.leaps)
        after = self.energy(end)
        accepted = threshold < before - after + (drawn @ drawn - momentum @ momentum) / 2
        return jnp.where(accepted, end, start), jnp.where(accepted, after, before)
