"""When to compile. It goes by counts and estimates, never by the clock, so a seeded run repeats."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, Literal

from dlplugins.backends.interface import Backend
from dlplugins.graph.program import Program, operation_count
from dlplugins.graph.spec import Spec

Machine = Literal["auto", "numpy", "native"]

LARGEST_AT_ONCE = 20_000
"""In operations. A larger job takes a minute to compile, so even "native" waits until that repays."""
LARGEST_EAGER = 1000
"""A larger job takes seconds to compile, so that running a few times is not reason enough."""
FEWEST_OP_BY_OP = 24
WARM_UP_RUNS = 8
EAGER_COMPILATIONS = 8
_MOST_COUNTED = 1024
_COSTLY_STEP = 8_000_000
"""In elements computed. Interpreting it once would take as long as many native steps."""
_COSTLY_PREDICTION = 24_000_000
"""Interpreting it once would take about as long as compiling, and several times the memory."""
_STEPS_TO_COME = 48
"""For each step so far, once a step has repeated."""
_OPERATIONS_PER_KERNEL = 500
"""For each operation that is compiled alone, this many are interpreted first."""
_FITS_SHARING_CODE = 4
"""Whoever knows how many runs are to come is usually one fit of a search."""
_OPERATIONS_PER_UPDATE, _ELEMENTS_PER_UPDATE = 10, 5
"""About what an optimizer adds to a step for each weight, and for each of its elements."""

# Rough costs in seconds. Only their ratios matter.
_INTERPRET_OPERATION, _INTERPRET_ELEMENT = 8e-6, 2e-9
_PASSES_OF_A_STEP = 3
_COMPILE_PROGRAM, _COMPILE_OPERATION = 150e-3, 0.7e-3
_NATIVE_MULTIPLY_ADD = 1e-11
# The shares of a run's time that are lost to sizes that vary, and to a schedule for another class.
_LOST_TO_VARYING, _LOST_TO_CLASS = 0.05, 0.25


@dataclass
class Tally:
    """How long some code has been wanted."""

    runs: int = 0
    """Since it was last compiled."""
    compilations: int = 0
    is_hurried: bool = False


@dataclass
class Usage:
    """What the policy knows of a job."""

    program: Program | None
    updated: Collection[Spec] = ()
    """The weights that it updates."""
    trains: bool = False
    is_hot: bool = False
    """A hint that it will run often."""

    @property
    def operations(self) -> int:
        return len(self.program or ()) + _OPERATIONS_PER_UPDATE * len(self.updated)

    @cached_property
    def _extent(self) -> tuple[int, int]:
        return _extent_of(self.program) if self.program else (0, 0)

    @cached_property
    def elements(self) -> int:
        return self._extent[0] + _ELEMENTS_PER_UPDATE * sum(spec.size for spec in self.updated)

    @cached_property
    def interpreting_seconds(self) -> float:
        operations = (self.operations + self._extent[1]) * _INTERPRET_OPERATION
        forward = operations + self.elements * _INTERPRET_ELEMENT
        return forward * (_PASSES_OF_A_STEP if self.trains else 1)

    @property
    def compiling_seconds(self) -> float:
        return _COMPILE_PROGRAM + self.operations * _COMPILE_OPERATION

    def repays(self, runs: int) -> bool:
        return runs * self.interpreting_seconds >= self.compiling_seconds


def _extent_of(program: Program) -> tuple[int, int]:
    """How many elements it computes, and how many operations its loops add."""
    ops, _, _, specs = zip(*program.instructions, strict=True)
    elements = sum([prod(spec[0]) for spec in specs if type(spec) is Spec])
    has_loops = any(op.loops for op in set(ops))
    return elements, operation_count(program) - len(program) if has_loops else 0


def seconds_lost(work: int, is_in_class: bool) -> float:
    """By one run of code whose sizes vary, against the better code that it could earn."""
    return work * _NATIVE_MULTIPLY_ADD * (_LOST_TO_VARYING if is_in_class else _LOST_TO_CLASS)


class Policy:
    """A context's choices. Trainers, compiled functions, estimators and backends only give it hints."""

    def __init__(self, machine: Callable[[], Machine], backend: Backend[Any]) -> None:
        self.machine, self._backend = machine, backend
        self.programs: set[int] = set()
        """Hashes of the first few programs compiled. What other contexts did must not count."""
        self.hurry = 0
        """A hint: how many more jobs to compile at their first run."""
        self.expects_new_sizes = False
        """A hint that a job's first sizes will not be its next, so that code for them is wasted."""
        self.expected_runs: int | None = None
        """A hint that outweighs the others: how often the next job will run in all."""

    def compiles_at_once(self, usage: Usage) -> bool:
        is_asked = self.machine() == "native" or len(self.programs) < self._backend.eager_programs
        return is_asked and usage.operations <= LARGEST_AT_ONCE

    def should_compile(
        self, usage: Usage, tally: Tally, is_one_of_many: bool = False, can_wait: bool = False
    ) -> bool:
        """Asked before each run that has no code. `is_one_of_many` sizes, which cannot share any."""
        tally.runs += 1
        if self.machine() == "numpy":
            return False
        return (self.compiles_at_once(usage) and not can_wait) or self._is_due(
            usage, tally, is_one_of_many
        )

    def _is_due(self, usage: Usage, tally: Tally, is_one_of_many: bool) -> bool:
        if self.expected_runs is not None:
            return usage.repays(self.expected_runs * _FITS_SHARING_CODE)
        if is_one_of_many and tally.runs == 1:
            return usage.repays(1)
        if self.hurry and not tally.is_hurried:
            self.hurry, tally.is_hurried = self.hurry - 1, True
        is_small = usage.operations <= LARGEST_AT_ONCE
        # Twice, since the first step may retype State.
        if (usage.is_hot or tally.is_hurried) and tally.compilations < 2 and is_small:
            return True
        if len(self.programs) < EAGER_COMPILATIONS and is_small:
            is_warm = tally.runs >= WARM_UP_RUNS and usage.operations <= LARGEST_EAGER
            is_costly = usage.elements >= _COSTLY_STEP
            will_repay = tally.runs > 1 and usage.repays(tally.runs * _STEPS_TO_COME)
            is_training = usage.trains and not is_one_of_many
            if usage.is_hot or is_warm or (is_training and (is_costly or will_repay)):
                return True
            if usage.elements >= _COSTLY_PREDICTION and not is_one_of_many:
                return True
        # Compile once interpreting has cost as much: never worse than twice the best choice.
        return usage.repays(tally.runs)

    def note_compiled(self, tally: Tally, program: Program) -> None:
        if len(self.programs) < _MOST_COUNTED:
            self.programs.add(hash(program))
        tally.runs, tally.compilations = 0, tally.compilations + 1

    def why_interpreted(self, usage: Usage) -> str:
        if self.machine() == "numpy":
            return "a plugin inspects each value"
        if usage.operations > LARGEST_AT_ONCE:
            return f"it has {usage.operations} operations, and is compiled once that would repay"
        return (
            f"it is new, and this context has compiled {self._backend.eager_programs} others. It "
            "is compiled once it has repeated. Pad batches to a few shapes, or set `machine='native'`"
        )

    def should_run_op_by_op(self, usage: Usage, runs: int) -> bool:
        """For a long graph that is new or slow to compile, whose operations may recur all the same."""
        is_unlikely = runs <= 1 or usage.operations > LARGEST_EAGER
        is_allowed = self.expected_runs is None and self.machine() != "numpy"
        return usage.operations >= FEWEST_OP_BY_OP and is_unlikely and is_allowed

    def should_compile_operations(self, runs: Collection[int], interpreted: int) -> bool:
        """`runs` has a count for each that has no code. `interpreted` were run for want of it."""
        return min(runs) >= WARM_UP_RUNS and interpreted >= _OPERATIONS_PER_KERNEL * len(runs)
