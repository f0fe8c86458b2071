"""A Fourier neural operator. Complex weights are kept as parts, so that Adam acts as in PyTorch."""

import jax
import jax.numpy as jnp

from benchmarks.contenders.jax.parts import Tree
from benchmarks.contenders.jax.research.training import Training
from benchmarks.tasks.research import Fourier


def pointwise(layer: Tree, x: jax.Array) -> jax.Array:
    """`x` is (channels, batch, points): one plain product, and transforms along the last axis."""
    weight, bias = layer
    return (weight.T @ x.reshape(len(x), -1) + bias[:, None]).reshape(-1, *x.shape[1:])


class Jitted(Training):
    def __init__(self, job: Fourier, weights: Tree) -> None:
        parts = [(each.real, each.imag) for each in weights["spectral"]]
        super().__init__(job, weights | {"spectral": parts})

    def compute_loss(self, weights: Tree, x: jax.Array, y: jax.Array) -> jax.Array:
        x = pointwise(weights["lift"], x.transpose(2, 0, 1))
        for parts, layer in zip(weights["spectral"], weights["pointwise"], strict=True):
            low = jnp.fft.rfft(x)[..., : self.job.modes]
            mixed = jnp.einsum("ibm,mio->obm", low, jax.lax.complex(*parts))
            x = pointwise(layer, x) + jnp.fft.irfft(mixed, self.job.points)
            x = jax.nn.gelu(x, approximate=False)
        return jnp.mean((pointwise(weights["head"], x).transpose(1, 2, 0) - y) ** 2)
