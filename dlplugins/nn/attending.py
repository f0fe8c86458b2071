"""Attention, and the models made of it."""

import math
from typing import TYPE_CHECKING

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.op import as_operand, as_value
from dlplugins.graph.op_types import Composite
from dlplugins.graph.spec import BOOL, Value
from dlplugins.nn.activations import gelu
from dlplugins.nn.convolution import positive
from dlplugins.nn.init import uniform
from dlplugins.nn.model import Model
from dlplugins.nn.normalization import dropout
from dlplugins.ops.activations import softmax
from dlplugins.ops.elementwise import cast, floating
from dlplugins.ops.shapes import positions, shape_of
from dlplugins.plugins.differentiable import Data, Output

if TYPE_CHECKING:
    from dlplugins.nn.models import Models


@Composite
def _attention_weights(q: Value, k: Value, *mask: Value, causal: bool, scale: float) -> Value:
    scores = q @ k.mT * scale
    for each in mask:
        shape = shape_of(each)
        lengths = zip(shape, scores.shape, strict=True)
        if len(shape) != scores.ndim or any(n not in (1, m) for n, m in lengths):
            raise ShapeError(
                f"An attention mask must have the rank of the scores, {scores.shape}, and broadcast "
                f"to them, but it is {shape}. For padded keys, write `mask[:, None, None, :]`."
            )
        if each.dtype.kind in "iu":
            raise ArgumentError(
                "An attention mask is boolean, or floats to add. Write `mask != 0`."
            )
        if each.dtype == BOOL:
            scores = np.where(each, scores, -math.inf)
        else:
            scores = scores + cast(each, scores.dtype)
    if causal:
        queries, keys = scores.shape[-2:]
        query = cast(positions(scores, shape=(queries, 1)), np.int32)
        key = cast(positions(scores, shape=(keys,)), np.int32)
        scores = np.where(key <= query + (keys - queries), scores, -math.inf)
    return softmax(scores, axes=(scores.ndim - 1,))


def attention(
    q: Data,
    k: Data,
    v: Data,
    mask: Data | None = None,
    causal: bool = False,
    *,
    dropout_p: float = 0.0,
    scale: float | None = None,
) -> Output:
    """`softmax(q @ k.mT / sqrt(width)) @ v`, for (..., length, width).

    A boolean `mask` is True where a query may attend, and has the rank of the scores. `causal`
    aligns the last query with the last key. A query with nothing to attend to gives zeros.
    """
    q, k, v = floating(q), floating(k), floating(v)
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise ShapeError(
            f"attention needs (..., length, width), not {q.shape}, {k.shape} and {v.shape}."
        )
    scale = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else float(scale)
    masks = () if mask is None else [as_value(mask)]
    shares = _attention_weights(q, k, *masks, causal=bool(causal), scale=scale)
    return dropout(shares, dropout_p) @ v


class MultiHeadAttention(Model):
    """On (batch, length, width). `mask` broadcasts to (batch, heads, queries, keys)."""

    hp: "Models"

    def __init__(self, width: int, heads: int, dropout: float = 0.0, bias: bool = True) -> None:
        if positive("width", width) % positive("heads", heads):
            raise ArgumentError(f"A width of {width} does not divide into {heads} heads.")
        self.heads, self.dropout = heads, dropout
        # As in PyTorch: Glorot's bound for the three projections as one matrix, and zero biases.
        bounds = [math.sqrt(6 / (width + 3 * width))] * 3 + [1 / math.sqrt(width)]
        self.query, self.key, self.value, self.output = (
            self.hp.Dense(width, width, bias, init=uniform(-bound, bound)) for bound in bounds
        )

    def forward(
        self,
        query: Data,
        key: Data | None = None,
        value: Data | None = None,
        mask: Data | None = None,
        causal: bool = False,
    ) -> Output:
        """`key` is `query` by default, and `value` is `key`."""
        key = query if key is None else key
        projected = self.query(query), self.key(key), self.value(key if value is None else value)
        q, k, v = (_split_heads(each, heads=self.heads) for each in projected)
        return self.output(_join_heads(attention(q, k, v, mask, causal, dropout_p=self.dropout)))


@Composite
def _split_heads(x: Value, heads: int) -> Value:
    if x.ndim < 2:
        raise ShapeError(f"Attention needs (batch, length, width), not {x.shape}.")
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).swapaxes(-2, -3)


@Composite
def _join_heads(x: Value) -> Value:
    *batch, heads, length, width = x.shape
    return x.swapaxes(-2, -3).reshape(*batch, length, heads * width)


class TransformerBlock(Model):
    """Pre-norm: `x += attention(norm(x))`, then `x += contract(gelu(expand(norm(x))))`."""

    hp: "Models"

    def __init__(
        self,
        width: int,
        heads: int,
        hidden: int | None = None,
        dropout: float = 0.0,
        causal: bool = False,
    ) -> None:
        hp, hidden = self.hp, 4 * width if hidden is None else hidden
        self.dropout, self.causal = dropout, causal
        self.attention_norm = hp.LayerNorm(width)
        self.attention = hp.MultiHeadAttention(width, heads, dropout)
        self.feed_norm = hp.LayerNorm(width)
        self.expand, self.contract = hp.Dense(width, hidden), hp.Dense(hidden, width)

    def forward(self, x: Data, mask: Data | None = None, causal: bool | None = None) -> Output:
        x = cast(as_operand(x), self.expand.weight.dtype)
        causal = self.causal if causal is None else causal
        attended = self.attention(self.attention_norm(x), mask=mask, causal=causal)
        x = x + dropout(attended, self.dropout)
        hidden = dropout(gelu(self.expand(self.feed_norm(x))), self.dropout)
        return x + dropout(self.contract(hidden), self.dropout)
