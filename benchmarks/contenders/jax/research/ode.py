"""An adaptive neural ODE, by a bounded scan whose spare turns are skipped."""

from functools import partial

import jax
import jax.numpy as jnp

from benchmarks.contenders.jax.parts import Tree, dense
from benchmarks.contenders.jax.research.training import Training


class Jitted(Training):
    def compute_loss(self, layers: Tree, x: jax.Array, y: jax.Array) -> jax.Array:
        job = self.job

        def field(state: jax.Array) -> jax.Array:
            return dense(layers[1], jnp.tanh(dense(layers[0], state)))

        # Otherwise a skipped turn would still fill its share of what the backward pass needs.
        @partial(jax.checkpoint, prevent_cse=False)
        def attempt(carry: Tree) -> Tree:
            state, slope, left, size = carry
            size = jax.lax.stop_gradient(jnp.minimum(size, left))
            moved, new_slope, errors = job.try_step(field, state, slope, size)
            error = jnp.sqrt(jnp.mean((errors / (1 + abs(state))) ** 2)) / job.accuracy
            error = jax.lax.stop_gradient(error)
            return (
                jnp.where(error <= 1, moved, state),
                jnp.where(error <= 1, new_slope, slope),
                jnp.where(error <= 1, left - size, left),
                size * jnp.clip(0.9 * (error + 1e-10) ** -0.2, 0.2, 5),
            )

        def turn(carry: Tree, _: None) -> tuple[Tree, None]:
            return jax.lax.cond(carry[2] > 0, attempt, lambda same: same, carry), None

        end = jnp.float32(job.end)
        (state, _, left, _), _ = jax.lax.scan(turn, (x, field(x), end, end), length=job.most_tries)
        return jnp.where(left > 0, jnp.nan, jnp.mean((state - y) ** 2))
