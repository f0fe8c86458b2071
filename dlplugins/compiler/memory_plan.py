"""Kernels, which are stages after scheduling, and the offsets of the temporaries that they use."""

import math
import sys
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import reduce
from heapq import heappop, heappush
from types import MappingProxyType
from typing import NamedTuple, Protocol

from toolz import unique

from dlplugins.compiler.loop_ir import Buffer, Callback, Loop, MemorySpace, Stage
from dlplugins.graph.arrays import CACHE_LINE
from dlplugins.graph.sizes import ceil_div, hint, larger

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
    bound: Mapping[Buffer, Buffer] = MappingProxyType({})
    """The buffer that each in its nests stands for: stages of one form share their nests."""

    @property
    def tasks(self) -> int:
        return sum(part.tasks for part in self.parts)

    def buffers(self) -> list[Buffer]:
        return [buffer.owner for buffer in self.bound.values()]


Scheduled = Kernel | Callback | Loop["Scheduled"]


class UsesBuffers(Protocol):
    def buffers(self) -> list[Buffer]: ...


def padded(nbytes: int) -> int:
    return ceil_div(nbytes, CACHE_LINE) * CACHE_LINE + _STAGGER * (hint(nbytes) >= _STAGGERED_FROM)


class Memory:
    """Places temporaries, reusing the room of each once it is dead.

    Shared ones lie in the arena. After it comes each thread's scratch, which also holds whatever
    is made and used up within one turn of a parallel loop.
    """

    def __init__(self, statements: Sequence[UsesBuffers]) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.private: set[Buffer] = set()
        self._lives: dict[Buffer, list[int]] = {}
        self._now = 0
        self._walk(statements, is_parallel=False)
        shared = [b for b in self._lives if b not in self.private]
        self.arena_bytes = self._place(shared, CACHE_LINE)
        self.scratch_bytes = self._place([b for b in self._lives if b in self.private], 0)

    def _walk(self, statements: Sequence[UsesBuffers], is_parallel: bool) -> set[Buffer]:
        """Gives the temporaries that they use."""
        used: set[Buffer] = set()
        for statement in statements:
            self._now += 1
            start = self._now
            for buffer in statement.buffers():
                if buffer.space in (MemorySpace.ARENA, MemorySpace.SCRATCH):
                    # Shared buffers reach a parallel loop as slices, or were made before it.
                    is_new_in_turn = is_parallel and buffer not in self._lives
                    if is_new_in_turn or buffer.space is MemorySpace.SCRATCH:
                        self.private.add(buffer)
                    self._lives.setdefault(buffer, [start, start])[1] = start
                    used.add(buffer)
            if isinstance(statement, Loop):
                inner = self._walk(statement.body, is_parallel or statement.parallel)
                used |= inner
                # What was made before the loop and is used in it is needed again at the next turn.
                for life in map(
                    self._lives.__getitem__, inner.union(self._lives.keys() & statement.buffers())
                ):
                    if life[0] <= start:
                        life[1] = self._now
        return used

    def _place(self, buffers: Sequence[Buffer], base: int) -> int:
        """From `base`. Returns the end of the room used.

        The hints decide which buffer lies on which, so that the order holds for any sizes.
        """
        sizes = [padded(buffer.nbytes) for buffer in buffers]
        lives = [self._lives[buffer] for buffer in buffers]
        starts, below = _first_fit([max(hint(size), 1) for size in sizes], lives)
        ends = [0] * len(buffers)
        for at in sorted(range(len(buffers)), key=starts.__getitem__):
            self.offsets[buffers[at]] = start = reduce(larger, (ends[x] for x in below[at]), base)
            ends[at] = start + sizes[at]
        return reduce(larger, unique(ends), base)


def _first_fit(
    sizes: Sequence[int], lives: Sequence[list[int]]
) -> tuple[list[int], list[list[int]]]:
    """Where each block starts, and the blocks that were ever next below it."""
    starts: list[int] = []
    below: list[list[int]] = [[] for _ in sizes]
    live: list[int] = []  # In order of address.
    dying: list[tuple[int, int]] = []
    gaps = [(0, sys.maxsize)]
    for block, (size, (first, last)) in enumerate(zip(sizes, lives, strict=True)):
        while dying and dying[0][0] < first:
            dead = heappop(dying)[1]
            del live[bisect_left(live, starts[dead], key=starts.__getitem__)]
            _free(gaps, starts[dead], starts[dead] + sizes[dead])
        at, (start, end) = next((at, gap) for at, gap in enumerate(gaps) if gap[1] - gap[0] >= size)
        gaps[at : at + 1] = [(start + size, end)] * (start + size < end)
        starts.append(start)
        at = bisect_left(live, start, key=starts.__getitem__)
        below[block] += live[at - 1 : at]
        for above in live[at : at + 1]:
            below[above].append(block)
        live.insert(at, block)
        heappush(dying, (last, block))
    return starts, below


def _free(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    at = bisect_left(gaps, (start, end))
    if gaps[at][0] == end:
        end = gaps.pop(at)[1]
    if at and gaps[at - 1][1] == start:
        at, start = at - 1, gaps.pop(at - 1)[0]
    gaps.insert(at, (start, end))
