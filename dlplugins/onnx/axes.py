"""The free axes of a file, as the variables of a `ShapeEnv`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dlplugins.graph.arrays import Array
from dlplugins.graph.sizes import Atom, ShapeEnv, Size, evaluator, larger, never_above

BATCH = "batch"
# An extent for each free axis, by name.
Point = dict[str, int]

_LONGEST_SEARCHED = 2**16


def described(point: Point) -> str:
    parts = (f"a batch of {n}" if name == BATCH else f"{name}={n}" for name, n in point.items())
    return " and ".join(parts)


class Axis(NamedTuple):
    """Its extent is `step * variable + rest`. A U-Net, say, takes only every eighth size."""

    name: str
    step: int
    rest: int

    def near(self, extent: int) -> int:
        """The first extent that it can have, from this one up."""
        return extent + (self.rest - extent) % self.step


class FreeAxes(ShapeEnv):
    """Unlike the runtime's variables, these may be 1, and so less is taken as proved."""

    def __init__(self, axes: Sequence[Axis], base: Point) -> None:
        super().__init__()
        self.axes, self.base = axes, base
        self.extents = dict(base)
        """As sizes, for the axes that are free here."""
        for at, (name, step, rest) in enumerate(axes):
            variable = self.atom(Atom("variable", at), base[name] // step, int(not rest))
            self.variables.append(variable)
            self.extents[name] = variable * step + rest

    def at(self, size: int, point: Point) -> int:
        return evaluator([point[name] // step for name, step, _ in self.axes])(size)

    def require(self, room: int) -> None:
        """Makes it a guard that `room` is at least 0."""
        if isinstance(room, Size) and not never_above(0, room):
            self.guards[room] = None

    def counterexamples(self, room: int) -> Iterator[tuple[str, Point, Array]]:
        """Moves one axis at a time, from the base and from the least point, until `room` < 0."""
        least = self.base | {axis.name: axis.near(1) for axis in self.axes}
        for start in (self.base, least):
            for name, step, _ in self.axes:
                line = np.arange(least[name], _LONGEST_SEARCHED, step)
                values = [(line if x == name else start[x]) // by for x, by, _ in self.axes]
                fails = np.broadcast_to(evaluator(values, np.maximum)(room) < 0, line.shape)
                if fails.any():
                    yield name, start, line[fails]


def distance(a: int, b: int) -> int:
    """Unlike `abs`, it records no guard."""
    return larger(a - b, b - a)
