"""Random integers, categories and orders, from the bits of `draws.py`."""

import numpy as np

from dlplugins.core.errors import ArgumentError
from dlplugins.graph.op_types import Composite
from dlplugins.graph.spec import FLOAT64, UINT64, DType, Shape, Value, spec_of
from dlplugins.ops.checks import guarded
from dlplugins.ops.draws import UINT32, bits_at, random_key
from dlplugins.ops.elementwise import cast, stop_gradient
from dlplugins.ops.searching import searchsorted
from dlplugins.ops.shapes import positions
from dlplugins.ops.statistics import argsort

_LOW_HALF = 2**32 - 1
_LONGEST_RANKED = 256
_BAD_LOGITS = "The largest of each row of `logits` must be finite, and none can be NaN."
_BAD_WEIGHTS = "Each row of `p` must have a finite sum above 0, and nothing negative."


def _word(counters: tuple[Value, ...], shape: Shape, word: int) -> Value:
    places = cast(positions(counters[0], shape=shape), UINT32)
    return bits_at(places, random_key(*counters, word=word))


@Composite
def random_bits(*counters: Value, shape: Shape, dtype: DType) -> Value:
    """64 at each position."""
    high, low = (cast(_word(counters, shape, word), UINT64) for word in (0, 1))
    return cast((high << 32) | low, dtype)


def _upper_product(a: Value, b: Value) -> Value:
    """The upper 64 bits of the 128."""
    a1, a0, b1, b0 = a >> 32, a & _LOW_HALF, b >> 32, b & _LOW_HALF
    middle = a1 * b0 + (a0 * b0 >> 32)
    return a1 * b1 + (middle >> 32) + ((a0 * b1 + (middle & _LOW_HALF)) >> 32)


@Composite
def integer_between(upper: Value, lower: Value, low: Value, high: Value, dtype: DType) -> Value:
    """Scales a fraction of 128 bits, so the chances of two results differ by under 2**-64 of either."""
    low, high = (cast(cast(each, spec_of(each).dtype), UINT64) for each in (low, high))
    with np.errstate(over="ignore"):  # The arithmetic is meant to wrap.
        span = high - low
        fraction = upper * span
        carry = fraction + _upper_product(lower, span) < fraction
        return cast(low + _upper_product(upper, span) + cast(carry, UINT64), dtype)


@Composite
def category_at(unit: Value, weights: Value, are_logits: bool) -> Value:
    """Inverts the running total. In float64, so that rounding parts the machines next to never."""
    weights = cast(stop_gradient(weights), FLOAT64)
    if are_logits:
        with np.errstate(invalid="ignore"):
            weights = np.exp(weights - weights.max(-1, keepdims=True))
    totals = np.cumsum(weights, -1)
    total = totals[..., -1]
    if totals.ndim == 1:
        found = searchsorted(totals[:-1], unit * total, side="right")
    else:
        found = np.sum(totals[..., :-1] <= (unit * total)[..., None], -1)
    is_valid = (weights.min(-1) >= 0) & (total > 0) & np.isfinite(total)
    message = _BAD_LOGITS if are_logits else _BAD_WEIGHTS
    return guarded(found, is_valid, error=ArgumentError, message=message)


category_at.differentiable = False


@Composite
def permutation(*counters: Value, shape: Shape, dtype: DType) -> Value:
    """Orders random words. Those of one key all differ, so there is no tie to favour anything."""
    words = _word(counters, shape, 0)
    if shape[0] <= _LONGEST_RANKED:  # Their ranks are as random, and need no call to NumPy.
        return cast(np.sum(words[:, None] < words, 0), dtype)
    return cast(argsort(words, axis=0, kind=None), dtype)
