"""Layers as functions of their weights, in JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.tasks.workloads import (
    NORM_EPSILON,
)

Tree = Any


def dense(layer: Tree, x: jax.Array) -> jax.Array:
    weight, bias = layer
    return x @ weight + bias


def norm(layer: Tree, x: jax.Array) -> jax.Array:
    gain, bias = layer
    return jax.nn.standardize(x, epsilon=NORM_EPSILON) * gain + bias


def convolve(layer: Tree, x: jax.Array, stride: int = 1, groups: int = 1) -> jax.Array:
    kernel, bias = layer
    padding, layouts = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    x = jax.lax.conv_general_dilated(
        x, kernel, (stride,) * 2, padding, dimension_numbers=layouts, feature_group_count=groups
    )
    return x if bias is None else x + bias


def upsample(layer: Tree, x: jax.Array) -> jax.Array:
    """The stamps of a transposed convolution of kernel and stride 2 do not overlap: one product."""
    kernel, bias = layer
    batch, height, width, _ = x.shape
    stamps = jnp.einsum("nhwc,corq->nhrwqo", x, kernel)
    return stamps.reshape(batch, 2 * height, 2 * width, -1) + bias


def pool(x: jax.Array, reduce: Callable[..., jax.Array]) -> jax.Array:
    batch, height, width, channels = x.shape
    even = x[:, : height - height % 2, : width - width % 2]
    return reduce(even.reshape(batch, height // 2, 2, width // 2, 2, channels), (2, 4))


def lstm(of_input: Tree, of_hidden: Tree, x: jax.Array) -> jax.Array:
    """Time is the first axis."""

    def step(state: Tree, driven: jax.Array) -> tuple[Tree, jax.Array]:
        hidden, cell = state
        admit, keep, new, emit = jnp.split(driven + hidden @ recurrent, 4, axis=-1)
        cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(admit) * jnp.tanh(new)
        hidden = jax.nn.sigmoid(emit) * jnp.tanh(cell)
        return (hidden, cell), hidden

    recurrent, bias = of_hidden
    zeros = jnp.zeros((x.shape[1], len(recurrent)))
    # The inputs' share of the gates is one product, outside the loop.
    return jax.lax.scan(step, (zeros, zeros), dense(of_input, x) + bias)[1]


def transformer_block(block: Tree, x: jax.Array, sequences: int, heads: int) -> jax.Array:
    """`x` has the rows of all sequences in one matrix, so that dense layers are plain products."""
    projected = dense(block["projections"], norm(block["attention_norm"], x))
    q, k, v = jnp.unstack(projected.reshape(sequences, len(x) // sequences, 3, heads, -1), axis=2)
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    x += dense(block["output"], attended.reshape(x.shape))
    expanded = dense(block["expand"], norm(block["feed_norm"], x))
    return x + dense(block["contract"], jax.nn.gelu(expanded, approximate=False))
