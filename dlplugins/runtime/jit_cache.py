"""What a context remembers of the programs that it has run."""

from collections import deque
from collections.abc import Callable, Hashable
from copy import copy
from typing import TYPE_CHECKING, Self

from dlplugins.core.caches import RecentlyUsed
from dlplugins.graph.cell import Cell
from dlplugins.graph.program import Program
from dlplugins.graph.skeleton import split
from dlplugins.graph.variants import Samples
from dlplugins.runtime.families import Family

if TYPE_CHECKING:
    from dlplugins.runtime.job import Job
    from dlplugins.runtime.step import Prepared

Sources = tuple[object, ...]
JobKey = tuple[Program | None, Hashable, Sources]

_CAPACITY = 50_000
"""In operations."""
_MOST_FAMILIES = 256
_MOST_HASHES = 4096


class JitCache:
    def __init__(self) -> None:
        self.jobs: RecentlyUsed[Job] = RecentlyUsed(_CAPACITY)
        self.collected: deque[object] = deque(maxlen=1)
        """Not empty if the owner of a cell has gone since the jobs were last looked through."""
        self.forget_counts()

    def forget_counts(self) -> None:
        self.recent_steps: dict[Hashable, Prepared] = {}
        self.families: RecentlyUsed[Family] = RecentlyUsed(_MOST_FAMILIES)
        self._samples: RecentlyUsed[Samples] = RecentlyUsed(_MOST_FAMILIES)
        """By skeleton, so that a step's stages learn of its sizes together."""
        self._firsts: RecentlyUsed[tuple[int, Program | None] | None] = RecentlyUsed(_CAPACITY)
        """By wiring: the hash of the one program that has had it, and that program; or None for many."""
        self._met: set[int] = set()
        for job in self.jobs.values():
            job.restart()

    def __copy__(self) -> Self:
        made = object.__new__(type(self))
        vars(made).update({name: copy(held) for name, held in vars(self).items()})
        return made

    def job(self, key: JobKey, make: Callable[[], "Job"], weight: int) -> "Job":
        if self.collected:
            self.collected.clear()
            self.recent_steps.clear()
            for known in (self.jobs, self.families):
                known.discard(lambda each: any(map(_is_abandoned, each[-1])))
        return self.jobs.get(key, make, weight)

    def is_new(self, program: Program) -> bool:
        """Keeping each program that comes only once would cost more than building it did."""
        if hash(program) in self._met:
            return False
        if len(self._met) >= _MOST_HASHES:
            self._met.clear()
        self._met.add(hash(program))
        return True

    def has_varied(self, program: Program, is_passing: bool) -> bool:
        """Whether programs with its operations have differed. Until then none need be split."""
        own, wiring = (hash(program), None if is_passing else program), program.wiring
        first = self._firsts.get(wiring, lambda: own, len(own[1] or ()) + 100)
        if first is None or first[0] == own[0]:
            return first is None
        if first[1] is not None:
            run = split(first[1])
            self._samples.get(run.skeleton, Samples).note(run)
        self._firsts.replace(wiring, None)
        return True

    def family(self, skeleton: Hashable, purpose: Hashable, sources: Sources) -> Family:
        def make() -> Family:
            return Family(self._samples.get(skeleton, Samples))

        return self.families.get((skeleton, purpose, sources), make)


def _is_abandoned(cell: object) -> bool:
    return type(cell) is Cell and cell.owner is not None and cell.owner() is None
