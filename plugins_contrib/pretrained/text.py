"""Transformers over tokens: BERT and its kin, GPT-2 and Llama."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlplugins import ArgumentError, Models, ShapeError, UnsupportedError, Value, nn
from plugins_contrib.pretrained.folders import CONFIG, GENERATION_CONFIG
from plugins_contrib.pretrained.generation import Decoders, Sampling, continued
from plugins_contrib.pretrained.heads import Vocabulary
from plugins_contrib.pretrained.inputs import as_mask, as_tokens
from plugins_contrib.pretrained.model import Head, PretrainedModel, blank
from plugins_contrib.pretrained.transformer import Block, Cache, Design, dropped


@dataclass(frozen=True, kw_only=True)
class Lexicon:
    """How tokens and their positions are embedded."""

    tokens: int
    positions: int
    token_types: int = 0
    pad: int | None = None
    is_pad_fixed: bool = True
    """Whether its embedding gets no delta."""
    counts_from_pad: bool = False
    """RoBERTa numbers the real tokens from `pad + 1`."""

    @property
    def longest(self) -> int:
        return self.positions - ((self.pad or 0) + 1) * self.counts_from_pad


class TextModel(PretrainedModel):
    def __init__(
        self,
        design: Design,
        lexicon: Lexicon,
        kind: Head,
        make_head: Callable[[Models], nn.Model] | None,
        hp: Models,
    ) -> None:
        def table(rows: int, pad: int | None = None) -> Any:
            return hp.Embedding(rows, design.width, pad, init=blank) if rows else None

        self.design, self.lexicon, self.kind, pad = design, lexicon, kind, lexicon.pad
        self.tokens = table(lexicon.tokens, pad if lexicon.is_pad_fixed else None)
        learnt = 0 if design.frequencies else lexicon.positions
        self.positions = table(learnt, pad if lexicon.counts_from_pad else None)
        self.token_types = table(lexicon.token_types)
        self.blocks = [Block(hp, design) for _ in range(design.depth)]
        self.norm = design.norm(hp)  # It follows the blocks if theirs come first, or else leads.
        self.head = make_head and make_head(hp)
        self._decoders = Decoders()

    def forward(self, ids: object, mask: object = None, token_types: object = None) -> Value:
        """`ids` is (batch, length), and `mask` is true on real tokens."""
        ids = as_tokens(ids, "ids")
        mask = as_mask(mask, ids)
        x = self.encode(ids, mask, token_types)
        return self.logits(self._pooled(x, ids, mask) if self.kind == "sequence" else x)

    def encode(self, ids: object, mask: object = None, token_types: object = None) -> Value:
        """The last hidden states, of shape (batch, length, width), whatever the head."""
        ids, lexicon = as_tokens(ids, "ids"), self.lexicon
        if (length := ids.shape[1]) > lexicon.longest:
            raise ShapeError(
                f"The input is too long: it has {length} tokens, and this model has positions for "
                f"{lexicon.longest}. Have the tokenizer truncate it."
            )
        if token_types is not None:
            token_types = as_tokens(token_types, "token_types", like=ids)
            if self.token_types is None:
                raise ArgumentError("This model takes no `token_types`.")
        mask, positions = as_mask(mask, ids), None if self.positions is None else np.arange(length)
        if lexicon.counts_from_pad:
            is_real = ids != lexicon.pad
            positions = np.cumsum(is_real, axis=1) * is_real + lexicon.pad
        elif positions is not None and mask is not None:  # Padding on the left moves nothing.
            positions = np.maximum(positions - np.argmax(mask, axis=1)[:, None], 0)
        return self.hidden_states(ids, mask, positions, token_types)

    def hidden_states(
        self,
        ids: Value,
        mask: Value | None,
        positions: Value | None,
        token_types: Value | None = None,
        caches: Sequence[Cache] = (),
    ) -> Value:
        """From inputs that have been checked."""
        x = self.tokens(ids)
        if self.token_types is not None:
            x = x + self.token_types(0 if token_types is None else token_types)
        if self.positions is not None:
            x, positions = x + self.positions(positions), None
        x = dropped(x if self.design.norm_first else self.norm(x), self.design.embedding_dropout)
        mask = None if mask is None else mask[:, None, None, :]
        positions = None if positions is None else positions[:, None]
        for at, block in enumerate(self.blocks):
            x = block(x, mask, positions, caches[at] if caches else None)
        return self.norm(x) if self.design.norm_first else x

    def logits(self, x: Value) -> Value:
        """Applies the head, if any, to hidden states of shape (..., width)."""
        if isinstance(self.head, Vocabulary):
            return self.head(x, self.tokens)
        return x if self.head is None else self.head(x)

    def _pooled(self, x: Value, ids: Value, mask: Value | None) -> Value:
        """The state of a token that has seen all the others."""
        if not self.design.causal:
            return x[:, 0] if mask is None else x[np.arange(len(ids)), np.argmax(mask, axis=1)]
        places = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
        places = places if mask is None else places * mask
        places = places if self.lexicon.pad is None else places * (ids != self.lexicon.pad)
        return x[np.arange(len(ids)), places.max(axis=1)]

    def generate(
        self,
        ids: object,
        mask: object = None,
        *,
        max_new_tokens: int = 20,
        stop_tokens: Iterable[int] | int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> np.ndarray:
        """Each prompt and what follows it. A batch is padded on the left.

        It is greedy unless `temperature`, `top_k` or `top_p` is given. A row that has produced one
        of `stop_tokens`, by default the model's end token, is padded from there on.
        """
        if self.kind != "next-word":
            raise UnsupportedError(f"`generate` needs a next-word head, and not {self.kind!r}.")
        settings = {**self._origin.files[CONFIG], **self._origin.files.get(GENERATION_CONFIG, {})}
        stops = settings.get("eos_token_id") if stop_tokens is None else stop_tokens
        rng = self.tokens.hp.rng if seed is None else np.random.default_rng(seed)
        sampling = Sampling(temperature, top_k, top_p, rng)
        ending = stops, settings.get("pad_token_id")
        return continued(self, self._decoders, ids, mask, max_new_tokens, sampling, *ending)
