"""A job: a body that is interpreted until the policy has it compiled."""

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dlplugins.core.collecting import without_collecting
from dlplugins.graph.cell import Cell, atomically
from dlplugins.graph.locking import Domains, in_order
from dlplugins.graph.op_types import calls_users_code
from dlplugins.graph.program import Program
from dlplugins.graph.sizes import ShapeEnv
from dlplugins.graph.skeleton import Split, split
from dlplugins.graph.spec import Spec, Value, spec_of
from dlplugins.graph.variants import MOST_VARIANTS
from dlplugins.runtime.families import Family, SizedCall
from dlplugins.runtime.native_call import Body, NativeCall
from dlplugins.runtime.policy import Tally, Usage

if TYPE_CHECKING:
    from dlplugins.runtime.executor import Executor


class Job:
    """An entry of the JIT cache: a body that is interpreted until the policy has it compiled.

    Its code is its own, or else shared with the jobs that differ from it only in their sizes.
    """

    def __init__(
        self,
        executor: "Executor",
        purpose: Hashable,
        sources: tuple[object, ...],
        usage: Usage,
        may_vary: bool,
        is_passing: bool = False,
    ) -> None:
        self._executor, self._purpose, self.sources, self.usage = executor, purpose, sources, usage
        self.may_vary = may_vary and executor.backend.varies_sizes
        self.is_passing, self.tally = is_passing, Tally()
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
        is_new = self._executor.cache.is_new(program)
        job = self._executor.job(self._purpose, sources, usage, self.may_vary, is_passing=is_new)
        job.tally.runs = job.tally.runs or int(not is_new)
        return job

    def family(self) -> Family | None:
        """None until a program like its own has come with other sizes, or other parameters."""
        program, cache = self.usage.program, self._executor.cache
        if program is None or not self._executor.backend.varies_sizes:
            return None
        if not cache.has_varied(program, self.is_passing):
            return None
        return cache.family(self._split.skeleton, self._purpose, self.sources)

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
        family = self.family() if self.may_vary else None
        return family.call_for(self._split, self.usage) if family else None

    def trace(self, body: Body, arguments: Sequence[Value]) -> NativeCall:
        return self.trace_with(body, list(map(spec_of, arguments)), None)

    def trace_with(self, body: Body, specs: Sequence[Spec], env: ShapeEnv | None) -> NativeCall:
        def on_this_machine(placeholders: Sequence[Value]) -> Sequence[Value | None]:
            self._executor.policy.machine()  # Read while tracing, so that a change is noticed.
            return body(placeholders)

        return without_collecting(
            partial(
                NativeCall, on_this_machine, specs, self._executor.backend, env, self.usage.trains
            )
        )

    def compile_if_due(
        self, body: Body, arguments: Sequence[Value]
    ) -> NativeCall | SizedCall | None:
        policy = self._executor.policy
        family = None if policy.machine() == "numpy" else self.family()
        if family and (sized := self._shared(family, body, arguments)):
            return sized if sized.budget.left > 0 else self._compile(body, arguments)
        has_many = family is not None and len(family.variants.samples) > 1 and not self._is_alone
        if family and has_many and self.may_vary and family.variants.can_grow:
            self.interpreted_runs = family.tally.runs + 1
            if not policy.should_compile(self.usage, family.tally):
                return None
            if sized := self._generalised(family, body, arguments, is_for_its_class=False):
                return sized
        self.interpreted_runs = self.tally.runs + 1
        is_one_of_many = not self._is_alone and (has_many or policy.expects_new_sizes)
        # Such a step's stages are jobs of their own, which can share their code.
        can_wait = has_many and not self.may_vary
        if policy.should_compile(self.usage, self.tally, is_one_of_many, can_wait):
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
        self._sized = sized = family.call_for(self._split, self.usage) if self.may_vary else None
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
        if self.is_passing:
            key, self.is_passing = (self.usage.program, self._purpose, self.sources), False
            self._executor.cache.job(key, lambda: self, self.usage.operations + 100)
            self._executor.cache.jobs.replace(key, self)
        return call

    def _note_compiled(self, tally: Tally, call: NativeCall) -> None:
        self._executor.policy.note_compiled(tally, call.traced.program)
        self._executor.compilations += 1


def domains_of(executors: Iterable["Executor"], sources: Iterable[object]) -> Domains:
    cells = (each for each in sources if type(each) is Cell)
    return in_order([*(each.domain for each in executors), *(cell.domain for cell in cells)])


def interpret(body: Body, given: Sequence[Value]) -> list[Any]:
    """Runs `body` on arrays, whole or not at all. Its results are copied, since they may be views."""
    with np.errstate(all="ignore"):
        return atomically(lambda: [x if x is None else np.array(x, order="C") for x in body(given)])
