"""Kernels, which are stages after scheduling, and the offsets of the temporaries that they use."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from dlplugins.compiler.loop_ir import Buffer, Callback, Loop, MemorySpace, Stage
from dlplugins.graph.arrays import CACHE_LINE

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
        return list(dict.fromkeys(each.buffer for stage in stages for each in stage.in_memory))


Scheduled = Kernel | Callback | Loop["Scheduled"]


class UsesBuffers(Protocol):
    def buffers(self) -> list[Buffer]: ...


def padded(nbytes: int) -> int:
    return -(-nbytes // CACHE_LINE) * CACHE_LINE + _STAGGER * (nbytes >= _STAGGERED_FROM)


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

    def _walk(self, statements: Sequence[UsesBuffers], is_parallel: bool) -> None:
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
            if isinstance(statement, Loop):
                self._walk(statement.body, is_parallel or statement.parallel)
                # What was made before the loop and is used in it is needed again at the next turn.
                for life in self._lives.values():
                    if life[0] <= start <= life[1]:
                        life[1] = self._now

    def _place(self, buffers: Sequence[Buffer], base: int) -> int:
        """First fit, from `base`. Returns the end of the room used."""
        taken: list[tuple[int, int, int]] = []  # Start, end, and the time of the last use.
        end = base
        for buffer in buffers:
            first, last = self._lives[buffer]
            taken = sorted(block for block in taken if block[2] >= first)
            size, start = padded(buffer.nbytes), base
            for block_start, block_end, _ in taken:
                if block_start - start >= size:
                    break
                start = block_end
            taken.append((start, start + size, last))
            self.offsets[buffer], end = start, max(end, start + size)
        return end


def size_class(nbytes: int) -> int:
    """A size, rounded up by at most a quarter, so that like sizes can share an arena."""
    grain = max(1 << 16, 1 << max(nbytes.bit_length() - 3, 0))
    return -(-nbytes // grain) * grain
