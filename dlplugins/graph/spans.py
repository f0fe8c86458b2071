"""Evenly spaced positions along an axis: a `range`, or its like where they depend on a size."""

from typing import NamedTuple, cast

from dlplugins.graph.sizes import Size, ceil_div, larger, smaller, varies


class VaryingRange(NamedTuple):
    start: int
    length: int
    step: int

    @property
    def stop(self) -> int:
        return self.start + self.length * self.step


def span(start: int, length: int, step: int = 1) -> range:
    if type(start) is Size or type(length) is Size:
        return cast(range, VaryingRange(start, length, step))
    return range(start, start + length * step, step)


def whole(extent: int) -> range:
    return span(0, extent) if type(extent) is Size else range(extent)


def length_of(positions: range) -> int:
    return positions.length if isinstance(positions, VaryingRange) else len(positions)


def taken(extent: int, item: slice) -> range:
    """What a slice takes of an axis."""
    if not varies(extent, item.start, item.stop):
        return range(extent)[item]
    step = item.step or 1
    first, last = (0, extent) if step > 0 else (-1, extent - 1)

    def bound(given: int | None, default: int) -> int:
        if given is None:
            return default
        return larger(given + extent, first) if given < 0 else smaller(given, last)

    start, stop = map(bound, (item.start, item.stop), (first, last)[:: 1 if step > 0 else -1])
    distance = stop - start if step > 0 else start - stop
    return span(start, larger(ceil_div(distance, abs(step)), 0), step)
