"""What a step uses, for the passes that move steps past one another."""

import math
from typing import Any

from dlplugins.compiler.loop_ir import STATUS, Access, Buffer, Loop, Stage, all_steps
from dlplugins.graph.spec import Shape


class Unit:
    """A step, with what it reads and writes. A slice counts as the buffer that it is cut from."""

    def __init__(self, step: Any) -> None:
        self.step = step
        inner = list(all_steps([step]))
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
        self.work = sum(map(work, self.stages)) * math.prod(loop.length for loop in loops)

    def root(self, buffer: Buffer) -> Buffer:
        while buffer in self.slices:
            buffer = self.slices[buffer].parent
        return buffer

    def conflicts(self, touched: set[Buffer], written: set[Buffer]) -> bool:
        return not (self.touched.isdisjoint(written) and self.written.isdisjoint(touched))


def work(stage: Stage) -> int:
    """In multiply-adds, of which a product does about eight for each element of anything else."""
    return stage.outputs * (stage.depth * (1 if stage.factors else 8) + 8 * len(stage.stores))


def span_within(extents: Shape, access: Access, period: int) -> range:
    """The offsets that an access may reach, leaving out whole periods."""
    pairs = zip(access.strides, extents, strict=True)
    reaches = [stride * (extent - 1) for stride, extent in pairs if stride % period]
    start = access.offset % period
    return range(
        start + sum(min(n, 0) for n in reaches), start + sum(max(n, 0) for n in reaches) + 1
    )
