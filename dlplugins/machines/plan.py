"""Scheduled work, and where its buffers lie."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from dlplugins.graph.arrays import CACHE_LINE
from dlplugins.machines.kernel import Buffer, Home, Loop, Stage

# Large buffers are shifted by this against one another, so that they use different cache sets.
_STAGGER = 5 * CACHE_LINE
_STAGGERED_FROM = 16384


class Nest(NamedTuple):
    """A stage with its schedule.

    Its axes are those of the task grid, then loops, then the rows and the columns of a register
    tile, then the reduced axes. Vectors of `lanes` run along the columns, or, if it `folds`, along
    the last reduced axis.
    """

    stage: Stage
    lanes: int
    folds: bool = False


class Part(NamedTuple):
    """One task for each position along the first `grid` axes. A task runs every nest in turn."""

    grid: int
    nests: list[Nest]

    @property
    def tasks(self) -> int:
        return math.prod(self.nests[0].stage.extents[: self.grid])


class Kernel(NamedTuple):
    """Tasks that may run in any order, and, if `parallel`, on several threads."""

    parts: list[Part]
    parallel: bool
    stage: Stage | None = None
    """What it computes, as it was before scheduling. A copy that packs a factor has none."""

    @property
    def tasks(self) -> int:
        return sum(part.tasks for part in self.parts)

    def buffers(self) -> list[Buffer]:
        stages = (nest.stage for part in self.parts for nest in part.nests)
        return list(dict.fromkeys(each.buffer for stage in stages for each in stage.in_memory()))


def padded(nbytes: int) -> int:
    return -(-nbytes // CACHE_LINE) * CACHE_LINE + _STAGGER * (nbytes >= _STAGGERED_FROM)


class Memory:
    """Places temporaries in one arena, reusing the room of each once it is dead."""

    def __init__(self, steps: Sequence[Any]) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.arena_bytes = CACHE_LINE  # The status comes first.
        self.scratch_bytes = 0
        self._lives: dict[Buffer, list[int]] = {}
        self._now = 0
        self._walk(steps)
        self._place()

    def _walk(self, steps: Sequence[Any]) -> None:
        for step in steps:
            self._now += 1
            if isinstance(step, Loop):
                self._walk_loop(step)
            else:
                self._touch(step.buffers())
            if isinstance(step, Kernel):
                self._place_scratch(step)

    def _walk_loop(self, loop: Loop) -> None:
        start = self._now
        self._touch(loop.buffers())
        self._walk(loop.body)
        # What was made before the loop and is used in it is needed again at the next step.
        for life in self._lives.values():
            if life[0] <= start <= life[1]:
                life[1] = self._now

    def _touch(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            if buffer.home is Home.ARENA:
                self._lives.setdefault(buffer, [self._now, self._now])[1] = self._now

    def _place_scratch(self, kernel: Kernel) -> None:
        end = 0
        for buffer in kernel.buffers():
            if buffer.home is Home.SCRATCH:
                self.offsets[buffer] = end
                end += padded(buffer.nbytes)
        self.scratch_bytes = max(self.scratch_bytes, end)

    def _place(self) -> None:
        taken: list[tuple[int, int, int]] = []  # Start, end, and the time of the last use.
        for buffer, (first, last) in self._lives.items():
            taken = sorted(block for block in taken if block[2] >= first)
            size, start = padded(buffer.nbytes), CACHE_LINE
            for block_start, block_end, _ in taken:
                if block_start - start >= size:
                    break
                start = block_end
            taken.append((start, start + size, last))
            self.offsets[buffer] = start
            self.arena_bytes = max(self.arena_bytes, start + size)
