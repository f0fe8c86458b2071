"""The `Executor`: a context's lock and clocks, its JIT cache, and its policy of when to compile."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dlplugins.backends.interface import Backend
from dlplugins.core.caches import RecentlyUsed
from dlplugins.core.collecting import without_collecting
from dlplugins.core.fusible import unfused_overrides
from dlplugins.graph.cell import Cell, atomically
from dlplugins.graph.locking import Domain, Domains, in_order
from dlplugins.graph.op_types import calls_users_code
from dlplugins.graph.program import Program
from dlplugins.graph.sizes import ShapeEnv
from dlplugins.graph.skeleton import Split, split
from dlplugins.graph.spec import Spec, Value, spec_of
from dlplugins.graph.variants import MOST_VARIANTS, Samples
from dlplugins.graph.waiting import holding
from dlplugins.runtime.families import Family, SizedCall
from dlplugins.runtime.native_call import Body, NativeCall
from dlplugins.runtime.op_by_op import OpByOp
from dlplugins.runtime.policy import Machine, Policy, Tally, Usage

if TYPE_CHECKING:
    from dlplugins.runtime.evaluation import Evaluated
    from dlplugins.runtime.planning import Planner
    from dlplugins.runtime.step import Prepared

_JIT_CAPACITY = 50_000
"""In operations."""
_MOST_FAMILIES = 256


class Executor:
    """Runs a context's steps and predictions."""

    def __init__(
        self,
        domain: Domain,
        backend: Backend[Any],
        machine: Callable[[], Machine],
        inspects: Callable[[], bool],
    ) -> None:
        self.domain, self.backend, self._machine = domain, backend, machine
        self.policy = Policy(lambda: "numpy" if inspects() else machine(), backend)
        self.op_by_op = OpByOp(self.policy)
        self.jobs: RecentlyUsed[Job] = RecentlyUsed(_JIT_CAPACITY)
        self.families: RecentlyUsed[Family] = RecentlyUsed(_MOST_FAMILIES)
        self.samples: RecentlyUsed[Samples] = RecentlyUsed(_MOST_FAMILIES)
        """By skeleton, so that a step's stages learn of its sizes together."""
        self._first_programs: RecentlyUsed[list[Program]] = RecentlyUsed(_JIT_CAPACITY)
        """By a hash of its operations and their operands, which is much quicker than a skeleton."""
        self.compilations = 0
        self.collected: deque[object] = deque(maxlen=1)
        """Not empty if the owner of a cell has gone since the jobs were last looked through."""
        self.recent_steps: dict[Hashable, Prepared] = {}
        self.evaluated: Evaluated | None = None
        self.checked: set[object] = set()
        """What has been warned of, or found to need no warning."""
        self.growth: list[int] = []
        """For the last few steps, how many of their nodes the one before had trained."""
        self.trained: set[int] = set()
        """The births of the last step's nodes."""
        self.unfused_overrides: Callable[[type, str], list[str]] = cache(unfused_overrides)
        self.planner: Planner | None = None
        """Set by a plugin that spreads an update over several steps."""
        self.leads_steps = False
        """Whether its context's `deltas` must see every step on its weights, whichever has the loss."""

    def job(
        self, purpose: Hashable, sources: tuple[object, ...], usage: Usage, may_vary: bool = False
    ) -> "Job":
        """The program, `purpose` and `sources` must fix the arguments' specs and what the body does.

        If it `may_vary`, the body must take every size from its arguments and its running program.
        """

        def find() -> Job:
            if self.collected:
                self.collected.clear()
                self.recent_steps.clear()
                for known in (self.jobs, self.families):
                    known.discard(lambda key: any(map(_is_abandoned, key[-1])))
            make = partial(Job, self, purpose, sources, usage, may_vary)
            return self.jobs.get((usage.program, purpose, sources), make, usage.operations + 100)

        return holding(self.domain.mutex, find)

    def has_varied(self, program: Program) -> bool:
        """Whether programs with its operations have differed. Until then none need be split."""
        first = self._first_programs.get(program.wiring, lambda: [program], len(program) + 100)
        if first and first[0] != program:
            run = split(first.pop())
            self.samples.get(run.skeleton, Samples).note(run)
        return not first

    def family(self, skeleton: Hashable, purpose: Hashable, sources: tuple[object, ...]) -> Family:
        def make() -> Family:
            return Family(self.samples.get(skeleton, Samples))

        return self.families.get((skeleton, purpose, sources), make)

    def note_interpreted(self, reason: Callable[[], str]) -> None:
        if self.backend.eager_programs and self._machine() != "numpy":  # Else it is as expected.
            self.backend.note_interpreted(reason())

    def restart(self) -> None:
        """Makes later choices those of a new process, which is what lets a run resume bit for bit."""
        holding(self.domain.mutex, self._forget_counts)

    def _forget_counts(self) -> None:
        self.policy.programs.clear()
        self.recent_steps.clear()
        self.op_by_op.restart()
        for known in (self.families, self.samples, self._first_programs):
            known.discard(lambda _: True)
        for job in self.jobs.values():
            job.restart()


class Job:
    """An entry of the JIT cache: a body that is interpreted until the policy has it compiled.

    Its code is its own, or else shared with the jobs that differ from it only in their sizes.
    """

    def __init__(
        self,
        executor: Executor,
        purpose: Hashable,
        sources: tuple[object, ...],
        usage: Usage,
        may_vary: bool,
    ) -> None:
        self._executor, self._purpose, self.sources, self.usage = executor, purpose, sources, usage
        self._may_vary = may_vary and executor.backend.varies_sizes
        self.tally = Tally()
        self.interpreted_runs = 0
        """In its family, since that last had code made."""
        self._calls: list[NativeCall] = []
        self._resting: list[NativeCall] = []
        self._sized: SizedCall | None = None
        self._is_alone = False
        """Whether its sizes were found to be none that could vary."""

    @cached_property
    def domains(self) -> Domains:
        return domains_of([self._executor], self.sources)

    @cached_property
    def calls_users_code(self) -> bool:
        return self.usage.program is not None and calls_users_code(self.usage.program)

    @cached_property
    def _split(self) -> Split:
        assert self.usage.program is not None
        return split(self.usage.program)

    def for_program(self, program: Program, sources: tuple[object, ...]) -> "Job":
        """The job that does the same for another program, on the same cells."""
        usage = Usage(program, self.usage.updated, self.usage.trains)
        return self._executor.job(self._purpose, sources, usage, self._may_vary)

    def family(self) -> Family | None:
        """None until a program like its own has come with other sizes, or other parameters."""
        program, executor = self.usage.program, self._executor
        if program is None or not executor.backend.varies_sizes or not executor.has_varied(program):
            return None
        return executor.family(self._split.skeleton, self._purpose, self.sources)

    def restart(self) -> None:
        """It keeps its own code, but must earn its use again."""
        self._calls, self._resting = [], (self._calls + self._resting)[:MOST_VARIANTS]
        self.tally, self._sized, self._is_alone = Tally(), None, False

    def run(self, body: Body, arguments: Sequence[Value]) -> Sequence[Value]:
        """Runs `body` whole or not at all. Hold its domains exclusively."""
        call = self.compiled() or self.compile_if_due(body, arguments)
        results = call(arguments) if call else None
        # After a failed check too: only the interpreter can name the cause.
        return interpret(body, arguments) if results is None else results

    def compiled(self) -> NativeCall | SizedCall | None:
        for call in self._calls:
            if call.assumptions.hold():
                return call
        sized = self._sized
        return sized if sized and sized.budget.left > 0 and sized.assumptions.hold() else None

    def shared_call(self) -> SizedCall | None:
        """Of its family's code, if any serves it."""
        family = self.family() if self._may_vary else None
        return family.call_for(self._split, self.usage) if family else None

    def trace(self, body: Body, arguments: Sequence[Value]) -> NativeCall:
        return self.trace_with(body, list(map(spec_of, arguments)), None)

    def trace_with(self, body: Body, specs: Sequence[Spec], env: ShapeEnv | None) -> NativeCall:
        def on_this_machine(placeholders: Sequence[Value]) -> Sequence[Value | None]:
            self._executor.policy.machine()  # Read while tracing, so that a change is noticed.
            return body(placeholders)

        return without_collecting(
            partial(NativeCall, on_this_machine, specs, self._executor.backend, env)
        )

    def compile_if_due(
        self, body: Body, arguments: Sequence[Value]
    ) -> NativeCall | SizedCall | None:
        policy = self._executor.policy
        family = None if policy.machine() == "numpy" else self.family()
        has_many = False
        if family:
            if sized := self._shared(family, body, arguments):
                return sized if sized.budget.left > 0 else self._compile(body, arguments)
            has_many = len(family.variants.samples) > 1
            if self._may_vary and family.variants.can_grow and not self._is_alone:
                self.interpreted_runs = family.tally.runs + 1
                if not policy.should_compile(self.usage, family.tally):
                    return None
                if sized := self._generalised(family, body, arguments, is_for_its_class=False):
                    return sized
        self.interpreted_runs = self.tally.runs + 1
        is_one_of_many = (has_many and not self._is_alone) or (
            policy.expects_new_sizes and not family
        )
        if policy.should_compile(self.usage, self.tally, is_one_of_many):
            return self._compile(body, arguments)
        self._executor.note_interpreted(lambda: policy.why_interpreted(self.usage))
        return None

    def _shared(self, family: Family, body: Body, arguments: Sequence[Value]) -> SizedCall | None:
        """The family's code. Its budget is spent only if this job has earned code of its own."""
        last = self._sized
        if last and last.is_in_class and last.budget.left <= 0 and last.assumptions.hold():
            if family.exact < MOST_VARIANTS:
                family.exact += 1
                return last
            last.budget.left = math.inf
            return last
        self._sized = sized = family.call_for(self._split, self.usage) if self._may_vary else None
        if sized is None or sized.budget.left <= 0:
            family.variants.samples.note(self._split)
        if sized and sized.budget.left <= 0:
            sized.budget.left = math.inf  # If no code can be made for its class.
            self._sized = self._generalised(family, body, arguments, is_for_its_class=True) or sized
        return self._sized

    def _generalised(
        self, family: Family, body: Body, arguments: Sequence[Value], is_for_its_class: bool
    ) -> SizedCall | None:
        failures = len(family.variants.failures)
        if call := family.compile(self, body, arguments, is_for_its_class):
            self._note_compiled(family.tally, call)
        self._is_alone = call is None and len(family.variants.failures) == failures
        self._sized = family.call_for(self._split, self.usage) if call else None
        return self._sized

    def _compile(self, body: Body, arguments: Sequence[Value]) -> NativeCall:
        call = next((each for each in self._resting if each.assumptions.hold()), None)
        if call is None:
            call = self.trace(body, arguments)
            call.compile()
        self._note_compiled(self.tally, call)
        self._calls, self._sized = [call, *self._calls[: MOST_VARIANTS - 1]], None
        return call

    def _note_compiled(self, tally: Tally, call: NativeCall) -> None:
        self._executor.policy.note_compiled(tally, call.traced.program)
        self._executor.compilations += 1

    @property
    def may_vary(self) -> bool:
        return self._may_vary


def domains_of(executors: Iterable[Executor], sources: Iterable[object]) -> Domains:
    cells = (each for each in sources if type(each) is Cell)
    return in_order([*(each.domain for each in executors), *(cell.domain for cell in cells)])


def interpret(body: Body, given: Sequence[Value]) -> list[Any]:
    """Runs `body` on arrays, whole or not at all. Its results are copied, since they may be views."""
    with np.errstate(all="ignore"):
        return atomically(lambda: [x if x is None else np.array(x, order="C") for x in body(given)])


def _is_abandoned(cell: object) -> bool:
    return type(cell) is Cell and cell.owner is not None and cell.owner() is None
