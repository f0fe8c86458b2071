"""Chooses between the interpreter and native code, by counts and estimates and never by the clock."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np

from dlplugins.core.caches import RecentlyUsed
from dlplugins.graph.cell import Cell, atomically
from dlplugins.graph.program import Program, inlined_count
from dlplugins.graph.spec import Spec, Value, spec_of
from dlplugins.runtime.native_call import Body, NativeCall
from dlplugins.runtime.op_by_op import Stitcher

Machine = Literal["auto", "numpy", "native"]
# Gives the operations that the interpreter runs, loops unrolled, and the elements that they make.
Size = Callable[[], tuple[int, int]]

LARGEST_COMPILED = 5000
"""In operations. LLVM would take longer on more than it is likely to save."""
LARGEST_EAGER = 1000
"""A larger job takes seconds to compile, and so must first run often enough to repay them."""
WARM_UP_RUNS = 8
EAGER_COMPILATIONS = 8
_MOST_VARIANTS = 8
_MOST_COUNTED = 1024

# Rough costs in seconds. Only their ratios matter.
_INTERPRET_OPERATION, _INTERPRET_ELEMENT = 12e-6, 1e-9
_COMPILE_PROGRAM, _COMPILE_OPERATION = 30e-3, 5e-3


class Executor:
    """A context's jobs, and how much compiling they have cost it."""

    is_on_gpu = False

    def __init__(self, machine: Callable[[], Machine]) -> None:
        self.machine = machine
        self.new_routine: Callable[[Body, Sequence[Spec]], NativeCall] = NativeCall
        self.programs: set[int] = set()
        """Hashes of the first few programs compiled. What other contexts did must not count."""
        self.stitcher = Stitcher()
        self.recent: dict[Hashable, Any] = {}
        """For callers to note what led to a job. It is emptied whenever that might not hold."""
        self.hurry = 0
        """How many more jobs to compile at their first run."""
        self.jobs: RecentlyUsed[Job] = RecentlyUsed(capacity=50_000)
        self.collected: deque[object] = deque(maxlen=1)
        """Not empty if the owner of a cell has gone since the jobs were last looked through."""

    @property
    def compilations(self) -> int:
        return len(self.programs)

    @property
    def largest_compiled(self) -> int:
        return LARGEST_COMPILED

    def compiles_at_once(self) -> bool:
        return self.machine() == "native"

    def lasting(self, value: Value) -> Value:
        """An argument that never changes, in the form that is quickest to pass again and again."""
        return value

    def note_interpreted(self, reason: str) -> None:
        """Hears of a run that only the interpreter can make."""

    def note_uncompiled(self, job: "Job") -> None:
        """Hears of each run of a job that is interpreted."""

    def restart(self) -> None:
        """Makes later choices those of a new process, which is what lets a run resume bit for bit."""
        self.programs.clear()
        self.recent.clear()
        self.stitcher.restart()
        for job in self.jobs.values():
            job.rest()

    def job(
        self,
        key: Hashable,
        cells: tuple[Any, ...],
        operations: int,
        size: Size,
        program: Program | None = None,
    ) -> "Job":
        """`key` and `cells` together must fix the arguments' specs and what the body does."""
        if self.collected:
            self.collected.clear()
            self.recent.clear()
            self.jobs.discard(lambda known: any(map(_is_abandoned, known[1])))
        return self.jobs.get(
            (key, cells), lambda: Job(self, operations, size, program), operations + 100
        )


class Job:
    """A body that is interpreted until it has run often enough to be worth compiling."""

    def __init__(
        self, tiers: Executor, operations: int, size: Size, program: Program | None
    ) -> None:
        self._tiers, self._program = tiers, program
        self.operations = operations
        interpreted, elements = size()
        self._saving = interpreted * _INTERPRET_OPERATION + elements * _INTERPRET_ELEMENT
        self.runs = 0
        """Since it was last compiled."""
        self.urgent = False
        """Whether the user has said that it will run often."""
        self._routines: list[NativeCall] = []
        self._resting: list[NativeCall] = []
        self._is_hurried = False

    @cached_property
    def obstacle(self) -> str | None:
        """Why it is never compiled. Finding out traces composites, so it is asked late."""
        operations, limit = self.operations, self._tiers.largest_compiled
        if self._program is not None and operations <= limit:
            with np.errstate(all="ignore"):
                operations += inlined_count(self._program) - len(self._program)
        if operations > limit:
            return f"it has {operations} operations, over the limit of {limit}"
        return None

    def rest(self) -> None:
        self._resting = (self._routines + self._resting)[:_MOST_VARIANTS]
        self._routines, self.runs, self._is_hurried = [], 0, False

    def run(self, body: Body, arguments: Sequence[Value]) -> Sequence[Value]:
        """Runs `body` whole or not at all. Results are the caller's. Hold the lock on cells."""
        routine = self.compiled() or self._compile_if_due(body, arguments)
        results = routine(arguments) if routine else None
        if results is None:  # After a failed check too: only the interpreter can name the cause.
            with np.errstate(all="ignore"):
                results = atomically(_copied_results, body, arguments)
        return results

    def compiled(self) -> NativeCall | None:
        for routine in self._routines:
            if routine.assumptions.hold():
                return routine
        return None

    def trace(self, body: Body, arguments: Sequence[Value]) -> NativeCall:
        def on_this_machine(*placeholders: Value) -> Sequence[Value]:
            self._tiers.machine()  # Read while tracing, so that a change of machine is noticed.
            return body(*placeholders)

        return self._tiers.new_routine(
            on_this_machine, [spec_of(argument) for argument in arguments]
        )

    def _is_due(self) -> bool:
        if self._tiers.hurry and not self._is_hurried:
            self._tiers.hurry -= 1
            self._is_hurried = True
        # Twice, since the first step may retype State.
        if (self.urgent or self._is_hurried) and len(self._routines) < 2:
            return True
        if self._tiers.compilations < EAGER_COMPILATIONS and (
            self.urgent or (self.runs >= WARM_UP_RUNS and self.operations <= LARGEST_EAGER)
        ):
            return True
        # Compile once interpreting has cost as much: never worse than twice the best choice.
        return self.runs * self._saving >= _COMPILE_PROGRAM + self.operations * _COMPILE_OPERATION

    def _compile_if_due(self, body: Body, arguments: Sequence[Value]) -> NativeCall | None:
        self.runs += 1
        tiers = self._tiers
        is_due = tiers.machine() != "numpy" and (tiers.compiles_at_once() or self._is_due())
        if not is_due or self.obstacle:
            tiers.note_uncompiled(self)
            return None
        routine = next((each for each in self._resting if each.assumptions.hold()), None)
        if routine is None:
            routine = self.trace(body, arguments)
            routine.compile()
        if tiers.compilations < _MOST_COUNTED:
            tiers.programs.add(hash(routine.program))
        self._routines = [routine, *self._routines[: _MOST_VARIANTS - 1]]
        self.runs = 0
        return routine


def _is_abandoned(cell: object) -> bool:
    return type(cell) is Cell and cell.owner is not None and cell.owner() is None


def _copied_results(body: Body, arguments: Sequence[Value]) -> list[Value]:
    """An interpreted result may be a view of an argument, of a cell or of another result."""
    return [None if result is None else np.array(result, order="C") for result in body(*arguments)]
