"""Chooses the sizes at which a model's Python is run, and keeps what it built at each."""

import math
from collections.abc import Callable, Iterator

from dlplugins.onnx.axes import Axis, Point, described
from dlplugins.onnx.operators import ExportError
from dlplugins.onnx.tracing import Trace
from dlplugins.onnx.watching import Tape

CURE = "To export for the example's shapes alone, pass `batch_axes=None` and no `dynamic_axes`."
SMALL = 4
"""Up to here axes broadcast, squeeze and run empty, so each extent may have a graph of its own."""
_STEPS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 32, 64, 128)
# Odd and even, prime and round.
_FAR = (16, 97, 1024, 10_080, 100_003)
# A size is not tried if the model's constants look set to grow by more bytes than this.
_MOST_GROWTH = 80_000_000
# A larger number in the model's code is taken for a seed or a mask, and not for a size.
_LARGEST_LITERAL = 2**24


class Sampler:
    def __init__(self, trace: Callable[[Point], Trace], watch: Callable[[Trace], Tape]) -> None:
        self._trace, self._watch = trace, watch
        self._traces: dict[tuple[int, ...], Trace | Exception] = {}
        self._tapes: dict[tuple[int, ...], Tape] = {}

    def _outcome(self, point: Point) -> Trace | Exception:
        key = tuple(point.values())
        if key not in self._traces:
            try:
                self._traces[key] = self._trace(point)
            except ExportError:
                raise
            except Exception as error:
                self._traces[key] = error
        return self._traces[key]

    def at(self, point: Point) -> Trace | None:
        """None if the model has no result there for the file to match."""
        found = self._outcome(point)
        return found if isinstance(found, Trace) else None

    def tape(self, trace: Trace) -> Tape:
        key = tuple(trace.point.values())
        if key not in self._tapes:
            try:
                self._tapes[key] = self._watch(trace)
            except Exception as error:
                raise ExportError(
                    f"The model's use of its sizes could not be followed: {error}\n  {CURE}"
                ) from error
        return self._tapes[key]

    def base(self, example: Point) -> Point:
        """The example's sizes, but for any that is small."""
        base = example
        for name, extent in example.items():
            if extent < SMALL:
                points = [base | {name: n} for n in (SMALL, 2 * extent + 2, 2 * extent)]
                found = next((x for x in points if x[name] >= SMALL and self.at(x)), None)
                if found is None:
                    raise self._refusal(base, points[0])
                base = found
        return base

    def neighbours(self, base: Point, name: str) -> tuple[Axis, list[Trace]]:
        """How finely an axis can vary, and two traces that show it."""
        for step in _STEPS:
            points = (base | {name: base[name] + step * by} for by in (-1, 1, -2, 2))
            found: dict[int, Trace] = {}
            for point in points:
                if point[name] >= SMALL - 1 and (trace := self.at(point)):
                    found[point[name]] = trace
                    extents = [base[name], *found]
                    if len(found) > 1 and max(extents) - min(extents) == 2 * step:
                        return Axis(name, step, base[name] % step), list(found.values())
        beside = (base | {name: base[name] + by} for by in (-1, 1, 2, -2))
        raise self._refusal(base, next(x for x in beside if not self.at(x)))

    def _refusal(self, base: Point, point: Point) -> ExportError:
        return ExportError(
            f"The model takes {described(base)}, but not {described(point)}: {self._outcome(point)}"
            "\n  If an input has its batch on another axis, or has none, say so in `batch_axes`. "
            f"Axes that must be equal need one name in `dynamic_axes`. {CURE}"
        )

    def growth(self, base: Point, point: Point) -> float:
        """About how many more bytes the constants have there, going by the traces so far."""
        first, total = self.at(base), 0.0
        assert first is not None
        for name in (name for name in base if point[name] > base[name]):
            found = (x for x in self._traces.values() if isinstance(x, Trace))
            line = [x for x in found if x.point | {name: base[name]} == base]
            far = max(line, key=lambda trace: abs(trace.point[name] - base[name]))
            times = (point[name] - base[name]) / (far.point[name] - base[name] or 1)
            for a, b in zip(first.data, far.data, strict=False):
                extents = (n + (m - n) * times for n, m in zip(a.shape, b.shape, strict=False))
                total += (math.prod(extents) - a.size) * a.dtype.itemsize
        return total

    def can_afford(self, base: Point, point: Point) -> bool:
        return self.growth(base, point) <= _MOST_GROWTH

    def far(self, base: Point, axis: Axis) -> Iterator[Trace]:
        """A size that has become a plain number can no longer be followed. So those beside the
        numbers that the code holds or reads are tried as well.
        """
        extents = set(_FAR)
        first = self.at(base)
        if first and (readers := self.tape(first).readers):
            held = [*first.numbers, *(x for code in readers for x in code.co_consts)]
            numbers = (x for x in held if type(x) is int and x <= _LARGEST_LITERAL)
            extents.update(x + by for x in numbers for by in (0, 1))
        for extent in sorted({axis.near(n) for n in extents if n > SMALL}):
            point = base | {axis.name: extent}
            if self.can_afford(base, point) and (trace := self.at(point)):
                yield trace

    def longest(self, base: Point, axis: Axis) -> Trace | None:
        """At the end of a table that the model slices in NumPy, if there is one."""
        name, step, _ = axis
        points = (base | {name: axis.near(n)} for n in (base[name] + step, *_FAR))
        tried = (x for x in points if x[name] > base[name] and self.can_afford(base, x))
        beyond = next((x for x in tried if not self.at(x)), None)
        if beyond is None or not self.growth(base, beyond):
            return None
        low, high = base[name], beyond[name]
        while high - low > step:
            middle = low + (high - low) // step // 2 * step
            low, high = (middle, high) if self.at(base | {name: middle}) else (low, middle)
        return self.at(base | {name: low})
