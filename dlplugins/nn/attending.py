"""Attention, and the models made of it."""

import math
from functools import partial
from typing import TYPE_CHECKING

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.op import as_input, as_operand, as_value
from dlplugins.graph.op_types import Composite, broadcast_shape, promoted
from dlplugins.graph.spec import Shape, Value, broadcast_shapes, spec_of
from dlplugins.nn.activations import gelu
from dlplugins.nn.convolution import positive
from dlplugins.nn.init import uniform
from dlplugins.nn.model import Model
from dlplugins.nn.normalization import dropout, dropout_operands
from dlplugins.ops import attention as attending
from dlplugins.ops.cached_attention import cached_attention
from dlplugins.ops.checks import bounded
from dlplugins.ops.elementwise import cast, floating
from dlplugins.ops.modes import Modal
from dlplugins.ops.rounding import in_bfloat16, variant
from dlplugins.ops.shapes import shape_of
from dlplugins.plugins.differentiable import Data, Output

if TYPE_CHECKING:
    from dlplugins.nn.models import Models


@Modal
def _dropped_attention(*operands: Value, training: bool, is_masked: bool, **how: object) -> Value:
    kept = operands if training else operands[: 3 + is_masked]
    return attending.attention(*kept, is_masked=is_masked, **how)


@variant(_dropped_attention, "bfloat16")
def _(mode: Value, *operands: Value, **params: object) -> Value:
    return in_bfloat16(partial(_dropped_attention, mode), operands[:3], *operands[3:], **params)


def _require_fit(mask: Value, scores: Shape) -> None:
    shape = shape_of(mask)
    if len(shape) != len(scores) or broadcast_shapes(shape, scores) != scores:
        raise ShapeError(
            f"An attention mask must have the rank of the scores, {scores}, and broadcast "
            f"to them, but it is {shape}. For padded keys, write `mask[:, None, None, :]`."
        )
    if mask.dtype.kind in "iu":
        raise ArgumentError("An attention mask is boolean, or floats to add. Write `mask != 0`.")


@Composite
def _group_heads(x: Value, groups: int) -> Value:
    """From (..., heads, length, width) to (..., groups, heads in a group, length, width)."""
    groups = 1 if x.shape[-3] == 1 else groups
    return x.reshape(*x.shape[:-3], groups, x.shape[-3] // groups, *x.shape[-2:])


@Composite
def _ungroup_heads(x: Value) -> Value:
    return x.reshape(*x.shape[:-4], x.shape[-4] * x.shape[-3], *x.shape[-2:])


def _groups(q: Value, k: Value, v: Value) -> int:
    """How many heads of keys and values there are, if several heads of queries share each."""
    if min(q.ndim, k.ndim, v.ndim) < 4 or k.shape[-3] != v.shape[-3]:
        return 0
    heads, groups = q.shape[-3], k.shape[-3]
    return groups if 1 < groups < heads and heads % groups == 0 else 0


def _checked_count(given: Data, keys: int) -> Value:
    if shape_of(count := as_value(given)):
        raise ShapeError(f"`key_count` is one integer, and not of shape {shape_of(count)}.")
    return bounded(count, size=keys + 1, wraps=False, noun="key_count")


def attention(
    q: Data,
    k: Data,
    v: Data,
    mask: Data | None = None,
    causal: bool = False,
    *,
    dropout_p: float = 0.0,
    scale: float | None = None,
    key_count: Data | None = None,
) -> Output:
    """`softmax(q @ k.mT / sqrt(width)) @ v`, for (..., length, width).

    A boolean `mask` is True where a query may attend, and has the rank of the scores. `causal`
    aligns the last query with the last key. A query with nothing to attend to gives zeros.
    In (batch, heads, length, width), `k` and `v` may have fewer heads, each for a run of `q`'s.
    With `key_count`, they are a cache with only that many positions filled, and cost only those.
    """
    q, k, v = floating(q), floating(k), floating(v)
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise ShapeError(
            f"attention needs (..., length, width), not {q.shape}, {k.shape} and {v.shape}."
        )
    dtype, groups = promoted(*map(spec_of, (q, k, v))), _groups(q, k, v)
    operands = [cast(each, dtype) for each in (q, k, v)]
    if mask is not None:
        operands.append(as_value(mask))
        batch = broadcast_shape(
            "attention", [q.shape[:-2], (*k.shape[:-3], 1) if groups else k.shape[:-2]]
        )
        _require_fit(operands[-1], (*batch, q.shape[-2], k.shape[-2]))
    if groups:
        operands = [_group_heads(each, groups=groups) for each in operands]
    scale = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else float(scale)
    how = {"is_masked": mask is not None, "causal": bool(causal), "scale": scale}
    if key_count is not None:
        if dropout_p:
            raise ArgumentError("Attention takes a `key_count` or a `dropout_p`, but not both.")
        operands.insert(3, _checked_count(key_count, k.shape[-2]))
        out = cached_attention(*operands, causal=bool(causal), scale=scale)
    elif dropping := dropout_operands(operands, dropout_p, None):
        out = _dropped_attention(dropping[0], *map(as_input, operands), *dropping[1:], **how)
    else:
        out = attending.attention(*operands, **how)
    return _ungroup_heads(out) if groups else out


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
