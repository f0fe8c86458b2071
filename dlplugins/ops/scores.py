"""What is done to attention's scores, whether they are all there or only a tile of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dlplugins.graph.spec import BOOL, Value
from dlplugins.ops.draws import dropped_at
from dlplugins.ops.elementwise import cast


class Extras(NamedTuple):
    """The operands of attention that it may lack."""

    masks: Sequence[Value]
    """One or none."""
    dropout: Sequence[Value]
    """Its probability and its counters, or nothing."""

    @classmethod
    def of(cls, operands: Sequence[Value], is_masked: bool) -> "Extras":
        return cls(operands[:is_masked], operands[is_masked:])

    def dropped(self, x: Value, places: Value) -> Value:
        return dropped_at(places, x, *self.dropout) if self.dropout else x


def masked(scores: Value, masks: Sequence[Value]) -> Value:
    for mask in masks:
        if mask.dtype == BOOL:
            scores = np.where(mask, scores, -math.inf)
        else:
            scores = scores + cast(mask, scores.dtype)
    return scores


def reciprocal_of_total(total: Value) -> Value:
    """A total of shifted exponentials is at least 1, unless the whole row is masked."""
    return 1 / np.where(total == 0, 1, total)


def shift_from(peak: Value) -> Value:
    return np.where(np.isfinite(peak), peak, 0)


def running_softmax(peak: Value, total: Value, scores: Value, axis: int) -> Sequence[Value]:
    """The peak and total with a tile more, its exponentials, and the factor for earlier ones."""
    keeps = peak.ndim == scores.ndim
    higher: Value = np.maximum(peak, scores.max(axis, keepdims=keeps))
    shift = shift_from(higher)
    weights, decay = np.exp(scores - shift), np.exp(peak - shift)
    return higher, total * decay + weights.sum(axis, keepdims=keeps), weights, decay
