"""Repeats a model's Python arithmetic on `Size`s, so that each comparison becomes a guard."""

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from dlplugins.core.origins import Origin
from dlplugins.graph.sizes import NeedsValueError, Size, ceil_div, hint, varies
from dlplugins.graph.spans import taken
from dlplugins.onnx.axes import FreeAxes, distance
from dlplugins.onnx.known import KnownSizes
from dlplugins.onnx.watching import Event, Tape

_FINEST = 10**6


class MismatchError(Exception):
    """The traces are not one program. With no `reason`, it is their graphs that differ."""

    def __init__(self, reason: str | None = None, origin: Origin | None = None) -> None:
        self.reason, self.origin = reason, origin


class _Ratio(NamedTuple):
    """A number that varies. `below` is positive."""

    above: int
    below: int = 1


def _ratio(x: Any) -> _Ratio:
    if isinstance(x, _Ratio):
        return x
    if isinstance(x, int) or float(x).is_integer():
        return _Ratio(int(x))
    return _Ratio(*Fraction(float(x)).limit_denominator(_FINEST).as_integer_ratio())


def _divided(a: _Ratio, b: _Ratio) -> _Ratio:
    sign = 1 if b.above > 0 else -1
    return _Ratio(a.above * b.below * sign, a.below * b.above * sign)


def _gap(a: _Ratio, b: _Ratio) -> int:
    return a.above * b.below - b.above * a.below


def _floored(a: _Ratio, b: _Ratio) -> int:
    return (a.above * b.below) // (a.below * b.above)


def _power(a: _Ratio, b: _Ratio) -> _Ratio | None:
    if b not in [_Ratio(2), _Ratio(3)]:
        return None
    return _Ratio(math.prod([a.above] * b.above), math.prod([a.below] * b.above))


_ARITHMETIC: dict[object, Callable[..., _Ratio | None]] = {
    operator.add: lambda a, b: _Ratio(a.above * b.below + b.above * a.below, a.below * b.below),
    operator.sub: lambda a, b: _Ratio(_gap(a, b), a.below * b.below),
    operator.mul: lambda a, b: _Ratio(a.above * b.above, a.below * b.below),
    operator.truediv: _divided,
    operator.floordiv: lambda a, b: _Ratio(_floored(a, b)),
    operator.mod: lambda a, b: _Ratio(
        _gap(a, _Ratio(_floored(a, b) * b.above, b.below)), a.below * b.below
    ),
    operator.pow: _power,
    operator.neg: lambda a: _Ratio(-a.above, a.below),
    operator.pos: lambda a: a,
    operator.abs: lambda a: _Ratio(distance(a.above, 0), a.below),
    math.floor: lambda a: _Ratio(a.above // a.below),
    math.ceil: lambda a: _Ratio(-(-a.above // a.below)),
    math.trunc: lambda a: _Ratio(a.above // a.below if a.above >= 0 else -(-a.above // a.below)),
    round: lambda a, *digits: a if a.below == 1 and not digits else None,
    operator.rshift: lambda a, b: None if varies(b.above) else _Ratio(a.above // 2**b.above),
}
# Each stays put over many sizes, so no samples can stand in for its formula.
_STEPS: set[object] = {round, math.floor, math.ceil, math.trunc, operator.floordiv, operator.mod}
_STEPS |= {operator.rshift, operator.and_, operator.or_, operator.xor}
# Each holds where this function of the difference between its sides is at least 0.
_MARGINS: dict[object, Callable[[int], int]] = {
    operator.lt: lambda gap: -gap - 1,
    operator.le: lambda gap: -gap,
    operator.gt: lambda gap: gap - 1,
    operator.ge: lambda gap: gap,
    operator.eq: lambda gap: -distance(gap, 0),
    operator.ne: lambda gap: distance(gap, 0) - 1,
    bool: lambda gap: distance(gap, 0) - 1,
}
# It varies, by no formula. Only a decision that rests on it is refused.
_UNKNOWN = object()


def _sliced(
    env: FreeAxes, extent: int, start: int | None, stop: int | None, step: int
) -> tuple[int, int]:
    """The start and length of a slice. Unlike `taken`, this guards where a bound is cut short."""
    first, last = (0, extent) if step > 0 else (-1, extent - 1)

    def least(a: int, b: int) -> int:
        low, high = sorted((a, b), key=lambda size: (hint(size), not varies(size)))
        env.require(high - low)
        return low

    def bound(given: int | None, default: int) -> int:
        if given is None:
            return default
        return -least(-given - extent, -first) if given < 0 else least(given, last)

    begin, end = map(bound, (start, stop), (first, last)[:: 1 if step > 0 else -1])
    return begin, -least(-ceil_div(end - begin if step > 0 else begin - end, abs(step)), 0)


class Replay:
    """An extent that was read is known only once inference reaches it, so events wait for that."""

    def __init__(self, tapes: Sequence[Tape], known: KnownSizes) -> None:
        if len({tuple(event[:2] for event in tape) for tape in tapes}) > 1:
            rows = zip(*tapes, strict=False)
            parted = (row[0].origin for row in rows if len({x[:2] for x in row}) > 1)
            raise MismatchError(None, next(parted, None))
        self._known = known
        self._waiting = dict(enumerate(zip(*tapes, strict=True)))
        self._values: dict[int, Any] = {}
        self.origins: dict[Size, Origin | None] = {}
        """The line behind each guard."""

    def advance(self, is_last: bool = False) -> None:
        for at, row in list(self._waiting.items()):
            action, places, _, origin = row[0]
            if not all(place in self._values for place in places):
                continue
            value = self._result(row) if action else self._given(row, is_last)
            if action or is_last or value is not _UNKNOWN:
                self._values[at] = value
                del self._waiting[at]
            if action:
                self.origins = dict.fromkeys(self._known.env.guards, origin) | self.origins

    def _given(self, row: Sequence[Event], is_last: bool) -> Any:
        column = tuple(event.result for event in row)
        if all(x is column[0] or x == column[0] for x in column):
            return column[0]
        if not all(hasattr(x, "__index__") for x in column):
            return _UNKNOWN
        size = (self._known.find if is_last else self._known.exactly)(tuple(map(int, column)))
        return _UNKNOWN if size is None else _Ratio(size)

    def _result(self, row: Sequence[Event]) -> Any:
        action, places, result, origin = row[0]
        operands = [self._values[place] for place in places]
        if not any(x is _UNKNOWN or isinstance(x, _Ratio) for x in operands):
            return result
        if action in _MARGINS and any(type(x) is float and math.isinf(x) for x in operands):
            return result
        if all(x is not _UNKNOWN for x in operands):
            try:
                if (value := self._symbolic(row, operands)) is not _UNKNOWN:
                    return value
            except (NeedsValueError, KeyError, OverflowError, ValueError):
                pass
        if action in (*_MARGINS, *_STEPS, hash, taken):
            raise MismatchError(
                "The model's Python compares, rounds, slices by or looks up a number that follows a "
                "free axis by no formula that can be exported, as `len(x) in {33, 35}` does.",
                origin,
            )
        return _UNKNOWN

    def _symbolic(self, row: Sequence[Event], operands: list[Any]) -> Any:
        action, _, result, origin = row[0]
        if action is taken:
            bounds: list[Any] = [x if x is None else _ratio(x).above for x in operands]
            return self._known.add(*_sliced(self._known.env, *bounds))
        ratios = list(map(_ratio, operands))
        if action in _MARGINS:
            if any(event.result != result for event in row):
                raise MismatchError(None, origin)
            room = _MARGINS[action](_gap(*[*ratios, _Ratio(0)][:2]))
            self._known.env.require(room if result else -room - 1)
            return result
        if (made := _ARITHMETIC[action](*ratios)) is None:
            return _UNKNOWN
        self._known.add(*made)
        return made
