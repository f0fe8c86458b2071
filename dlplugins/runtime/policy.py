"""When to compile. It goes by counts and estimates, never by the clock, so a seeded run repeats."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from dlplugins.backends.interface import Backend
from dlplugins.graph.program import Program, inlined_count

Machine = Literal["auto", "numpy", "native"]

LARGEST_COMPILED = 5000
"""In operations. LLVM would take longer on more than it is likely to save."""
LARGEST_EAGER = 1000
"""A larger job takes seconds to compile, and so must first run often enough to repay them."""
FEWEST_OP_BY_OP = 24
WARM_UP_RUNS = 8
EAGER_COMPILATIONS = 8
_MOST_COUNTED = 1024
_OPERATIONS_PER_KERNEL = 500
"""For each operation that is compiled alone, this many are interpreted first."""
_FITS_SHARING_CODE = 4
"""Whoever knows how many runs are to come is usually one fit of a search."""

OPERATIONS_PER_UPDATE, ELEMENTS_PER_UPDATE = 10, 40
"""About what an optimizer adds to a step for each weight, and for each of its elements."""

# Rough costs in seconds. Only their ratios matter.
_INTERPRET_OPERATION, _INTERPRET_ELEMENT = 12e-6, 1e-9
_COMPILE_PROGRAM, _COMPILE_OPERATION = 30e-3, 5e-3


@dataclass
class Usage:
    """What the policy knows of a job."""

    operations: int
    interpreted: int
    """The operations that the interpreter runs, with loops unrolled."""
    elements: int
    program: Program | None = None
    runs: int = 0
    """Since it was last compiled."""
    compilations: int = 0
    is_hot: bool = False
    """A hint that it will run often."""
    is_hurried: bool = False

    @cached_property
    def inlined(self) -> int:
        """Its operations, as the compiler counts. Finding out traces composites, so it is asked late."""
        if self.program is None:
            return self.operations
        with np.errstate(all="ignore"):
            return self.operations + inlined_count(self.program) - len(self.program)

    def repays(self, runs: int) -> bool:
        saving = self.interpreted * _INTERPRET_OPERATION + self.elements * _INTERPRET_ELEMENT
        return runs * saving >= _COMPILE_PROGRAM + self.operations * _COMPILE_OPERATION


class Policy:
    """A context's choices. Trainers, compiled functions, estimators and backends only give it hints."""

    def __init__(self, machine: Callable[[], Machine], backend: Backend[Any]) -> None:
        self.machine, self._backend = machine, backend
        self.programs: set[int] = set()
        """Hashes of the first few programs compiled. What other contexts did must not count."""
        self.hurry = 0
        """A hint: how many more jobs to compile at their first run."""
        self.expected_runs: int | None = None
        """A hint that outweighs the others: how often the next job will run in all."""

    def compiles_at_once(self) -> bool:
        return self.machine() == "native" or len(self.programs) < self._backend.eager_programs

    def obstacle(self, usage: Usage) -> str | None:
        """Why a job is never compiled."""
        limit = LARGEST_COMPILED * self._backend.size_factor
        operations = usage.operations if usage.operations > limit else usage.inlined
        reason = f"it has {operations} operations, over the limit of {limit}"
        return reason if operations > limit else None

    def should_compile(self, usage: Usage) -> bool:
        """Asked before each run of a job that has no code."""
        usage.runs += 1
        is_wanted = self.machine() != "numpy" and (self.compiles_at_once() or self._is_due(usage))
        return is_wanted and not self.obstacle(usage)

    def _is_due(self, usage: Usage) -> bool:
        if self.expected_runs is not None:
            return usage.repays(self.expected_runs * _FITS_SHARING_CODE)
        if self.hurry and not usage.is_hurried:
            self.hurry, usage.is_hurried = self.hurry - 1, True
        # Twice, since the first step may retype State.
        if (usage.is_hot or usage.is_hurried) and usage.compilations < 2:
            return True
        is_warm = usage.runs >= WARM_UP_RUNS and usage.operations <= LARGEST_EAGER
        if len(self.programs) < EAGER_COMPILATIONS and (usage.is_hot or is_warm):
            return True
        # Compile once interpreting has cost as much: never worse than twice the best choice.
        return usage.repays(usage.runs)

    def note_compiled(self, usage: Usage, program: Program) -> None:
        if len(self.programs) < _MOST_COUNTED:
            self.programs.add(hash(program))
        usage.runs, usage.compilations = 0, usage.compilations + 1

    def why_interpreted(self, usage: Usage) -> str:
        if self.machine() == "numpy":
            return "a plugin inspects each value"
        return self.obstacle(usage) or (
            f"it is new, and this context has compiled {self._backend.eager_programs} others. It "
            "is compiled once it has repeated. Pad batches to a few shapes, or set `machine='native'`"
        )

    def should_run_op_by_op(self, usage: Usage) -> bool:
        """For a long graph that is new or slow to compile, whose operations may recur all the same."""
        is_unlikely = usage.runs == 1 or usage.operations > LARGEST_EAGER
        is_allowed = self.expected_runs is None and self.machine() != "numpy"
        return usage.operations >= FEWEST_OP_BY_OP and is_unlikely and is_allowed

    def should_compile_operations(self, runs: Collection[int], interpreted: int) -> bool:
        """`runs` has a count for each that has no code. `interpreted` were run for want of it."""
        return min(runs) >= WARM_UP_RUNS and interpreted >= _OPERATIONS_PER_KERNEL * len(runs)
