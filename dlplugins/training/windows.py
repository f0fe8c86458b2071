"""A window of batches whose gradients make one update, and the `State` in which weights keep it.

A weight has a slot for each way in which terms of the loss are reduced. The slot of a mean holds the
mean so far, weighted by the batches' sizes, and that of a sum holds the sum.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from toolz import concat, unique

from dlplugins.graph.op import sum_of
from dlplugins.graph.spec import FLOAT64, Operand, Value
from dlplugins.ops.elementwise import cast
from dlplugins.training.terms import Kind

PLAIN = -1
"""The code of the one slot of a window that takes the plain mean of its batches' gradients."""
_KINDS = 8


def slot_code(kind: Kind, occurrence: int) -> int:
    return occurrence * _KINDS + kind


def _is_total(code: int) -> bool:
    return code == PLAIN or code % _KINDS == Kind.SUM


class Part(NamedTuple):
    """What a batch gives to one slot."""

    code: int
    size: Operand
    deltas: Mapping[Any, Value]


class Window(NamedTuple):
    """The weights that have had a gradient since they were last updated together."""

    weights: tuple[Any, ...]
    codes: tuple[int, ...]
    batches: int

    @classmethod
    def of(cls, weights: Sequence[Any]) -> "Window":
        cells = vars(weights[0])  # Every batch reads these, and an attribute would copy its array.
        codes = [int(row[0]) for row in cells["window_tally"].read().tolist() if row[0]]
        return cls(tuple(weights), tuple(codes), cells["accumulations"].read())

    def slot(self, weight: Any, code: int) -> Value:
        at = self.codes.index(code)
        held: Value = weight.accumulated_more[at - 1] if at else weight.accumulated
        return held

    def tally(self, code: int) -> tuple[Operand, Operand]:
        """The size of what a slot holds, and from how many batches."""
        if code not in self.codes:
            return 0.0, 0.0
        row = self.weights[0].window_tally[self.codes.index(code)]
        return row[1], row[2]


class Merged:
    """Open windows and a batch, as one window. On traced values, it builds the step that does so."""

    def __init__(self, windows: Sequence[Window], parts: Sequence[Part]) -> None:
        self._windows, self._parts = windows, {part.code: part for part in parts}
        self._codes = [*unique(concat([*(each.codes for each in windows), self._parts]))]
        self._window_of = {weight: window for window in windows for weight in window.weights}
        self.weights = [*unique(concat([*(part.deltas for part in parts), self._window_of]))]
        self._batches = sum(each.weights[0].accumulations for each in windows) + bool(parts)
        self._tallies = {code: self._tally(code) for code in self._codes}

    def _tally(self, code: int) -> tuple[Value, Value]:
        tallies = [window.tally(code) for window in self._windows]
        tallies += [(self._parts[code].size, 1.0)] if code in self._parts else []
        sizes, batches = zip(*tallies, strict=True)
        return cast(sum(sizes), FLOAT64), cast(sum(batches), FLOAT64)

    def _slot(self, weight: Any, code: int) -> Value | None:
        """None if nothing has reached it."""
        window, part = self._window_of.get(weight), self._parts.get(code)
        pieces = []
        if window is not None and code in window.codes:
            pieces.append((window.slot(weight, code), window.tally(code)[0]))
        if part is not None and weight in part.deltas:
            pieces.append((part.deltas[weight], part.size))
        if not pieces or _is_total(code):
            return sum_of(value for value, _ in pieces)
        size = self._tallies[code][0]
        divisor = np.where(size > 0, size, 1)
        # While nothing has counted, all that there can be is a penalty, the same in every batch.
        shares = [np.where(size > 0, own / divisor, 1 / len(pieces)) for _, own in pieces]
        return sum_of([x * cast(s, x.dtype) for (x, _), s in zip(pieces, shares, strict=True)])

    def deltas(self) -> dict[Any, Value]:
        """Those of one batch that had all the rows."""

        def counted(value: Value, code: int) -> Value:
            if code == PLAIN:
                return value / cast(self._batches, value.dtype)
            if _is_total(code):
                return value
            return value * cast(self._tallies[code][1] / self._batches, value.dtype)

        found = {}
        for weight in self.weights:
            slots = ((self._slot(weight, code), code) for code in self._codes)
            first, *more = (counted(value, code) for value, code in slots if value is not None)
            found[weight] = sum(more, first)
        return found

    def store(self, new_number: Value) -> None:
        """`new_number` names the window, if it has only now been opened."""
        number = self._windows[0].weights[0].window if self._windows else new_number
        rows = [np.stack([np.float64(code), *self._tallies[code]]) for code in self._codes]
        slots = {w: [self._slot(w, code) for code in self._codes] for w in self.weights}
        for weight, values in slots.items():
            # Room is never given back, since a change of shape would compile the step again.
            spare = max(len(weight.window_tally) - len(rows), 0)
            zeros = np.zeros(weight.shape, weight.dtype)
            first, *more = (zeros if value is None else value for value in values + [None] * spare)
            weight.accumulated = first
            if more:
                weight.accumulated_more = np.stack(more)
            weight.window_tally = np.stack(rows + [np.zeros(3)] * spare)
            weight.accumulations, weight.window = self._batches, number

    def close(self) -> None:
        for weight in self._window_of:
            weight.accumulations = weight.window = 0
