"""What statements read and write, for the passes that move them past one another."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from dlplugins.compiler.loop_ir import STATUS, Access, Buffer, Loop, Stage, Statement, walk
from dlplugins.graph.sizes import divides, hint, larger, long_division, smaller
from dlplugins.graph.spans import span
from dlplugins.graph.spec import Shape


class Unit:
    """A scheduling unit: a statement, and what it touches. A slice counts as its parent buffer."""

    def __init__(self, statement: Statement) -> None:
        self.statement = statement
        inner = list(walk([statement]))
        self.stages = [each for each in inner if isinstance(each, Stage)]
        loops = [each for each in inner if isinstance(each, Loop)]
        self.slices = {piece.buffer: piece for loop in loops for piece in loop.slices}
        self.touched = {self.root(buffer) for each in inner for buffer in each.buffers()} - {STATUS}
        self.written = {self.root(buffer) for each in inner for buffer in each.written()} - {STATUS}
        self.is_divisible = (
            len(self.stages) + len(loops) == len(inner)
            and not any(loop.guard or loop.parallel for loop in loops)
            and not any(stage.scatters for stage in self.stages)
        )
        self.work = hint(sum(map(work, self.stages)) * math.prod(loop.length for loop in loops))

    def root(self, buffer: Buffer) -> Buffer:
        while buffer in self.slices:
            buffer = self.slices[buffer].parent
        return buffer.owner

    def conflicts(self, touched: set[Buffer], written: set[Buffer]) -> bool:
        return not (self.touched.isdisjoint(written) and self.written.isdisjoint(touched))


def user_counts(statements: Iterable[Statement]) -> Counter[Buffer]:
    """How many statements, at any depth, use each buffer."""
    return Counter(buffer for each in walk(statements) for buffer in set(each.buffers()))


def work(stage: Stage) -> int:
    """A stage's cost in multiply-adds. An element of anything but a product counts as eight."""
    return stage.outputs * (stage.depth * (1 if stage.factors else 8) + 8 * len(stage.stores))


def total_work(statements: Sequence[Statement]) -> int:
    loops = [each for each in statements if isinstance(each, Loop)]
    direct = sum(work(each) for each in statements if isinstance(each, Stage))
    return direct + sum(loop.length * total_work(loop.body) for loop in loops)


def span_within(extents: Shape, access: Access, period: int) -> range:
    """The offsets that an access may reach, leaving out whole periods."""
    pairs = zip(access.strides, extents, strict=True)
    reaches = [stride * (extent - 1) for stride, extent in pairs if not divides(period, stride)]
    low, high = sum(smaller(n, 0) for n in reaches), sum(larger(n, 0) for n in reaches)
    return span(long_division(access.offset, period)[1] + low, high - low + 1)
