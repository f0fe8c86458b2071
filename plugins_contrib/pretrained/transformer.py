"""The transformer block of every family."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dlplugins import CheckpointError, Models, Value, nn
from plugins_contrib.pretrained.model import blank
from plugins_contrib.pretrained.settings import ACTIVATIONS


@dataclass(frozen=True, kw_only=True)
class Design:
    depth: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    head_width: int
    activation: str
    eps: float
    norm_first: bool = True
    rms: bool = False
    gated: bool = False
    causal: bool = False
    projection_bias: bool = True
    """Of the queries, keys and values."""
    output_bias: bool = True
    feed_bias: bool = True
    scale: float | None = None
    frequencies: tuple[float, ...] | None = None
    """Of rotary positions."""
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    output_dropout: float = 0.0
    feed_dropout: float = 0.0

    def norm(self, hp: Models) -> Models.RMSNorm | Models.LayerNorm:
        return (hp.RMSNorm if self.rms else hp.LayerNorm)(self.width, self.eps)


def even_heads(width: int, heads: int) -> dict[str, Any]:
    """The fields of a `Design` whose heads share out its width."""
    if width % heads:
        raise CheckpointError(f"In config.json, a width of {width} has {heads} heads.")
    return {"width": width, "heads": heads, "key_heads": heads, "head_width": width // heads}


class Cache(Protocol):
    def __call__(self, keys: Value, values: Value) -> tuple[Value, Value, Value]:
        """Takes those of the new tokens. Gives all that it holds, and how many are filled."""


def dropped(x: Value, p: float) -> Value:
    return nn.dropout(x, p) if p else x


class Attention(nn.Model):
    def __init__(self, hp: Models, design: Design) -> None:
        self.design, width, bias = design, design.width, design.projection_bias
        inner, shared = (design.head_width * n for n in (design.heads, design.key_heads))
        self.query = hp.Dense(width, inner, bias, init=blank)
        self.key = hp.Dense(width, shared, bias, init=blank)
        self.value = hp.Dense(width, shared, bias, init=blank)
        self.output = hp.Dense(inner, width, design.output_bias, init=blank)

    def forward(
        self, x: Value, mask: Value | None, positions: Value | None, cache: Cache | None
    ) -> Value:
        design, rows, count = self.design, x.shape[:2], None
        q, k, v = (
            project(x).reshape(*rows, heads, design.head_width).swapaxes(1, 2)
            for project, heads in (
                (self.query, design.heads),
                (self.key, design.key_heads),
                (self.value, design.key_heads),
            )
        )
        if design.frequencies:
            q, k = (nn.rotary(each, positions, frequencies=design.frequencies) for each in (q, k))
        if cache:
            k, v, count = cache(k, v)
        p = 0.0 if cache else design.attention_dropout
        out = nn.attention(
            q, k, v, mask, design.causal, dropout_p=p, scale=design.scale, key_count=count
        )
        return self.output(np.swapaxes(out, 1, 2).reshape(*rows, design.heads * design.head_width))


class Block(nn.Model):
    """On (batch, length, width). Its parts are named as a `TransformerBlock`'s."""

    def __init__(self, hp: Models, design: Design) -> None:
        self.design, width, hidden, bias = design, design.width, design.hidden, design.feed_bias
        self.attention_norm, self.attention = design.norm(hp), Attention(hp, design)
        self.feed_norm = design.norm(hp)
        self.gate = hp.Dense(width, hidden, bias, init=blank) if design.gated else None
        self.expand = hp.Dense(width, hidden, bias, init=blank)
        self.contract = hp.Dense(hidden, width, bias, init=blank)

    def forward(
        self,
        x: Value,
        mask: Value | None = None,
        positions: Value | None = None,
        cache: Cache | None = None,
    ) -> Value:
        def attend(x: Value) -> Value:
            return dropped(self.attention(x, mask, positions, cache), self.design.output_dropout)

        for norm, sublayer in ((self.attention_norm, attend), (self.feed_norm, self._feed)):
            x = x + sublayer(norm(x)) if self.design.norm_first else norm(x + sublayer(x))
        return x

    def _feed(self, x: Value) -> Value:
        activate, hidden = ACTIVATIONS[self.design.activation], self.expand(x)
        hidden = activate(hidden) if self.gate is None else activate(self.gate(x)) * hidden
        return dropped(self.contract(hidden), self.design.feed_dropout)
