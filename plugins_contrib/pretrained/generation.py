"""Continues prompts a token at a time, over a cache of keys and values."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dlplugins import (
    ArgumentError,
    NonFiniteError,
    ShapeError,
    SharedVariable,
    Value,
    add_update,
    create_shared_variable,
    symbolic,
)
from plugins_contrib.pretrained.inputs import as_mask, as_tokens

if TYPE_CHECKING:
    from plugins_contrib.pretrained.text import TextModel

_CHUNK = 32
"""A prompt is read this many tokens at a time, so that its length compiles nothing."""
_SHORTEST_CHUNK = 3
_CAPACITY_STEP, _USUAL_LENGTH, _USUAL_BYTES = 64, 2048, 512 << 20


@dataclass
class Sampling:
    temperature: float | None
    top_k: int | None
    top_p: float | None
    rng: "np.random.Generator"

    def __post_init__(self) -> None:
        if self.temperature is not None and not 0 <= self.temperature < np.inf:
            raise ArgumentError(f"`temperature` must be 0 or more, not {self.temperature!r}.")
        if self.top_k is not None and not (hasattr(self.top_k, "__index__") and self.top_k > 0):
            raise ArgumentError(f"`top_k` must be a positive integer, not {self.top_k!r}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ArgumentError(f"`top_p` must be above 0 and at most 1, not {self.top_p!r}.")

    def choose(self, logits: np.ndarray) -> np.ndarray:
        if not np.isfinite(peaks := logits.max(axis=1, keepdims=True)).all():
            raise NonFiniteError("The model gave NaN or infinite logits.")
        if self.temperature == 0 or (self.temperature, self.top_k, self.top_p) == (None,) * 3:
            return np.asarray(logits.argmax(axis=1))
        scores = (logits - peaks).astype(float) / (self.temperature or 1)
        return np.array([self._draw(row) for row in np.exp(scores)])

    def _draw(self, weights: np.ndarray) -> int:
        tokens = np.arange(len(weights))
        if self.top_k is not None and self.top_k < len(weights):
            tokens = np.argpartition(weights, -self.top_k)[-self.top_k :]
        if self.top_p is not None:
            total = weights[tokens].sum()
            # All that is under this bound together falls outside the nucleus, and needs no sorting.
            tokens = tokens[weights[tokens] >= (1 - self.top_p) * total / len(tokens)]
            tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
            tokens = tokens[: np.searchsorted(np.cumsum(weights[tokens]), self.top_p * total) + 1]
        bounds = np.cumsum(weights[tokens])
        return int(tokens[np.searchsorted(bounds, self.rng.random() * bounds[-1])])


class Decoder:
    """A cache for each block, and the compiled code that fills them."""

    def __init__(self, model: "TextModel", batch: int, capacity: int) -> None:
        self.serves, self.capacity, design = (batch, len(model.blocks)), capacity, model.design
        shape = batch, design.key_heads, capacity, design.head_width
        empty = np.zeros(shape, model.tokens.weight.dtype)
        caches = [[create_shared_variable(empty) for _ in "kv"] for _ in model.blocks]

        def advance(ids: Value, positions: Value, start: Value, mask: Value) -> Value | None:
            places = start + np.arange(ids.shape[1])
            writers = [partial(_write, pair, places) for pair in caches]
            x = model.hidden_states(ids, mask, positions, caches=writers)
            return model.logits(x[:, 0]) if ids.shape[1] == 1 else None

        self.advance = symbolic(advance).compile(training=False)


def _write(
    pair: list[SharedVariable], places: Value, keys: Value, values: Value
) -> tuple[Value, Value, Value]:
    written = [x.at[:, :, places].set(new) for x, new in zip(pair, (keys, values), strict=True)]
    for variable, value in zip(pair, written, strict=True):
        add_update(variable, value)
    return written[0], written[1], places[-1] + 1


class Decoders:
    """Those that no call is using. A copy of a model starts with none."""

    def __init__(self) -> None:
        self._idle: list[Decoder] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def take(self, model: "TextModel", batch: int, length: int) -> Decoder:
        try:
            decoder = self._idle.pop()
            if decoder.serves == (batch, len(model.blocks)) and decoder.capacity >= length + _CHUNK:
                return decoder
            del decoder
        except IndexError:
            pass
        return Decoder(model, batch, _capacity(model, batch, length))

    def put_back(self, decoder: Decoder) -> None:
        self._idle.append(decoder)


def _capacity(model: "TextModel", batch: int, length: int) -> int:
    """Enough for any usual length if memory allows, and otherwise for the next power of two."""
    design, room = model.design, _USUAL_LENGTH
    per_token = 2 * batch * design.depth * design.key_heads * design.head_width
    affordable = _USUAL_BYTES // (per_token * model.tokens.weight.dtype.itemsize)
    while room > max(affordable, _CAPACITY_STEP):
        room //= 2
    room = min(max(room, 1 << (length - 1).bit_length()), model.lexicon.longest)
    return -(-(room + _CHUNK) // _CAPACITY_STEP) * _CAPACITY_STEP


def _prompts(
    model: "TextModel", ids: object, mask: object, new: Any
) -> tuple[np.ndarray, np.ndarray]:
    ids = np.asarray(as_tokens(ids, "ids"))
    real = np.ones(ids.shape, bool) if mask is None else np.asarray(as_mask(mask, ids))
    if not real[:, -1].all():
        raise ArgumentError(
            "`generate` continues each row's last token, which must be real. Pad on the left."
        )
    if not (hasattr(new, "__index__") and new >= 0):
        raise ArgumentError(f"`max_new_tokens` must be an integer, 0 or more, not {new!r}.")
    if ids.shape[1] + int(new) > model.lexicon.longest:
        raise ShapeError(
            f"The text would be too long: {ids.shape[1]} tokens and {new} new ones, where this "
            f"model has positions for {model.lexicon.longest}. Lower `max_new_tokens`."
        )
    return ids, real


def continued(
    model: "TextModel",
    decoders: Decoders,
    ids: object,
    mask: object,
    new: int,
    sampling: Sampling,
    stop_tokens: Any,
    pad: int | None,
) -> np.ndarray:
    prompts, real = _prompts(model, ids, mask, new)
    (batch, length), stops = prompts.shape, _listed(stop_tokens)
    if not (new and batch):
        return prompts.astype(np.int64)
    decoder = decoders.take(model, batch, length + int(new))
    tokens = np.zeros((batch, decoder.capacity), np.int64)
    seen = np.ones(tokens.shape, bool)
    tokens[:, :length], seen[:, :length] = prompts, real
    positions = np.clip(np.cumsum(seen, axis=1) - 1, 0, model.lexicon.longest - 1)

    def advance(start: int, count: int) -> Any:
        taken = slice(start, start + count)
        return decoder.advance(tokens[:, taken], positions[:, taken], np.array(start), seen)

    at, last = 0, length - 1
    while at < last:  # A chunk may run past the prompt: those places are written again before use.
        count = _CHUNK if last - at >= _SHORTEST_CHUNK else 1
        advance(at, count)
        at += count
    has_ended = np.zeros(batch, bool)
    filler = next(
        int(x) for x in (pad, *stops, 0) if x is not None and x in range(model.lexicon.tokens)
    )
    for at in range(length, length + int(new)):
        tokens[:, at] = np.where(has_ended, filler, sampling.choose(advance(at - 1, 1)))
        if (has_ended := has_ended | (tokens[:, at, None] == stops).any(axis=1)).all():
            break
    decoders.put_back(decoder)  # Not after an error, which may have left NaN in its cache.
    return tokens[:, : at + 1].copy()


def _listed(tokens: Any) -> np.ndarray:
    listed = np.array([] if tokens is None else list(tokens) if np.iterable(tokens) else [tokens])
    if listed.size and (listed.dtype.kind not in "iu" or listed.ndim != 1):
        raise ArgumentError(f"`stop_tokens` are the ids of tokens, and not {tokens!r}.")
    return listed.astype(np.int64)
