"""Attention. Over a long sequence, its backward pass computes the scores again and keeps none.

The bodies here are its definition. `tiled_attention` has the forms that work a tile at a time.
"""

from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import numpy as np

from dlplugins.graph.differentiation import linearize
from dlplugins.graph.op import Flags, Linearized, Values
from dlplugins.graph.op_types import Composite, LazyDeltas, bundle, pick, unbundled
from dlplugins.graph.sizes import usually_within
from dlplugins.graph.spec import Delta, Named, Parts, Spec, Value, broadcast_shapes, spec_of
from dlplugins.ops import tiled_attention
from dlplugins.ops.activations import shift_of, softmax
from dlplugins.ops.bodies import or_zeros
from dlplugins.ops.draws import places_in
from dlplugins.ops.elementwise import cast
from dlplugins.ops.rounding import in_bfloat16, variant
from dlplugins.ops.scores import Extras, masked, reciprocal_of_total
from dlplugins.ops.shapes import positions

_MOST_STORED_SCORES = 192 * 192
"""For each head. Up to here, storing them is quicker."""
_THINNEST = 31
_INTERPRETED_TILE = 512

# Set while a graph is built whose derivatives must be the same operations at every length.
storing_scores: ContextVar[bool] = ContextVar("storing_scores", default=False)


def _scores(q: Value, k: Value, extras: Extras, causal: bool, scale: float) -> Value:
    scores, masks = q @ k.mT * scale, [*extras.masks]
    if causal:
        queries, keys = scores.shape[-2:]
        query = cast(positions(scores, shape=(queries, 1)), np.int32)
        masks.append(cast(positions(scores, shape=(keys,)), np.int32) <= query + (keys - queries))
    return masked(scores, masks)


def _dropped(shares: Value, extras: Extras) -> Value:
    return extras.dropped(shares, places_in(shares)) if extras.dropout else shares


def _attention(q: Value, k: Value, v: Value, *rest: Value, is_masked: bool, **how: Any) -> Value:
    extras = Extras.of(rest, is_masked)
    scores = _scores(q, k, extras, **how)
    return _dropped(softmax(scores, axes=(scores.ndim - 1,)), extras) @ v


@Composite
def attend(q: Value, k: Value, v: Value, *rest: Value, is_masked: bool, **how: Any) -> Value:
    """The result, and for each query the shift and the total of its exponentials."""
    extras = Extras.of(rest, is_masked)
    scores = _scores(q, k, extras, **how)
    shift = shift_of(scores, axes=(scores.ndim - 1,))
    weights: Value = np.exp(scores - shift)
    total = weights.sum(-1, keepdims=True)
    return bundle(_dropped(weights, extras) @ v * reciprocal_of_total(total), shift, total)


@Composite
def attend_backward(
    q: Value,
    k: Value,
    v: Value,
    shift: Value,
    delta: Value,
    centre: Value,
    *rest: Value,
    is_masked: bool,
    **how: Any,
) -> Value:
    """The deltas of `q`, `k` and `v`. `delta` and `centre` have been divided by the total."""
    extras = Extras.of(rest, is_masked)
    weights: Value = np.exp(_scores(q, k, extras, **how) - shift)
    of_scores = weights * (_dropped(delta @ v.mT, extras) - centre) * how["scale"]
    return bundle(of_scores @ k, of_scores.mT @ q, _dropped(weights, extras).mT @ delta)


@attend.derivative
def _(deltas: Parts, made: Value, *operands: Value, **params: Any) -> LazyDeltas:
    out, shift, total = unbundled(made, 3)
    delta = or_zeros(deltas.get(0), spec_of(out)) * reciprocal_of_total(total)
    centre = (delta * out).sum(-1, keepdims=True)
    centre = centre - deltas[2] if 2 in deltas else centre
    given = *operands[:3], shift, delta, centre, *operands[3:]
    backward = cache(lambda: attend_backward(*given, **params))

    def of_operand(at: int) -> Any:
        if at < 3:
            return pick(backward(), part=at)
        # A mask or a rate that is learnt needs all the scores.
        wanted = [each == at for each in range(len(operands))]
        return linearize(attend.body_for(operands, params), operands, wanted)[1]([deltas])[at]

    return [partial(of_operand, at) for at in range(len(operands))]


def _in_large_tiles(tiled: Composite, *operands: Value, **params: object) -> Value:
    return tiled.body_for(operands, params | {"tile": _INTERPRETED_TILE})(*operands)[0]


attend.interpreted(partial(_in_large_tiles, tiled_attention.forward))
attend_backward.interpreted(partial(_in_large_tiles, tiled_attention.backward))


@partial(Composite, listed=False)
def long_attention(*operands: Value, **params: object) -> Value:
    return pick(attend(*operands, **params), part=0)


def is_long(q: Spec | Value, k: Spec | Value, v: Spec | Value) -> bool:
    queries, keys = q.shape[-2], k.shape[-2]
    if usually_within(queries * keys, _MOST_STORED_SCORES) or q.dtype.itemsize not in (4, 8):
        return False
    batch = broadcast_shapes(q.shape[:-2], k.shape[:-2])
    fits = batch is not None and broadcast_shapes(batch, v.shape[:-2]) == batch
    is_thin = usually_within(queries, _THINNEST) or usually_within(keys, _THINNEST)
    return fits and not is_thin and all(each.size for each in (q, k, v))


class _Attention(Composite):
    """Its operands are `q`, `k` and `v`, of one dtype, and then its `Extras`."""

    def evaluate(self, *operands: Value, **params: object) -> Value:
        if not is_long(*operands[:3]):
            return super().evaluate(*operands, **params)
        self.infer(*map(spec_of, operands), **params)  # Names any mistake.
        return long_attention(*operands, **params)

    def linearize(
        self, operands: Values, wanted: Flags, params: Named, out: Value | None
    ) -> Linearized[Delta]:
        if is_long(*operands[:3]) and not storing_scores.get():
            return long_attention.linearize(operands, wanted, params, out)
        return super().linearize(operands, wanted, params, out)


attention = _Attention(_attention)


@variant(attention, "bfloat16")
def _(q: Value, k: Value, v: Value, *rest: Value, **params: object) -> Value:
    return in_bfloat16(attention, (q, k, v), *rest, **params)
