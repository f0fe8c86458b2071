"""The `Executor`: a context's lock and clocks, its JIT cache, and its policy of when to compile."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from dlplugins.backends.interface import Backend
from dlplugins.core.caches import RecentlyUsed
from dlplugins.core.fusible import unfused_overrides
from dlplugins.graph.cell import Cell, atomically
from dlplugins.graph.locking import Domain, Domains, in_order
from dlplugins.graph.op_types import calls_users_code
from dlplugins.graph.spec import Value, spec_of
from dlplugins.graph.waiting import holding
from dlplugins.runtime.native_call import Body, NativeCall
from dlplugins.runtime.op_by_op import OpByOp
from dlplugins.runtime.policy import Machine, Policy, Usage

if TYPE_CHECKING:
    from dlplugins.runtime.evaluation import Evaluated
    from dlplugins.runtime.planning import Planner
    from dlplugins.runtime.step import Prepared

_MOST_VARIANTS = 8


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
        self.jobs: RecentlyUsed[Job] = RecentlyUsed(capacity=50_000)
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
        self, key: Hashable, sources: tuple[object, ...], size: int, usage: Callable[[], Usage]
    ) -> "Job":
        """`key` and `sources` together must fix the arguments' specs and what the body does."""

        def find() -> Job:
            if self.collected:
                self.collected.clear()
                self.recent_steps.clear()
                self.jobs.discard(lambda known: any(map(_is_abandoned, known[1])))
            return self.jobs.get((key, sources), lambda: Job(self, sources, usage()), size + 100)

        return holding(self.domain.mutex, find)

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
        for job in self.jobs.values():
            job.restart()


class Job:
    """An entry of the JIT cache: a body that is interpreted until the policy has it compiled."""

    def __init__(self, executor: Executor, sources: Sequence[object], usage: Usage) -> None:
        self._executor, self.usage = executor, usage
        self.domains = domains_of([executor], sources)
        self._calls: list[NativeCall] = []
        self._resting: list[NativeCall] = []

    @cached_property
    def calls_users_code(self) -> bool:
        return self.usage.program is not None and calls_users_code(self.usage.program)

    def restart(self) -> None:
        """It keeps its code, but must earn its use again."""
        self._calls, self._resting = [], (self._calls + self._resting)[:_MOST_VARIANTS]
        self.usage.runs, self.usage.compilations, self.usage.is_hurried = 0, 0, False

    def run(self, body: Body, arguments: Sequence[Value]) -> Sequence[Value]:
        """Runs `body` whole or not at all. Hold its domains exclusively."""
        call = self.compiled() or self.compile_if_due(body, arguments)
        results = call(arguments) if call else None
        # After a failed check too: only the interpreter can name the cause.
        return interpret(body, arguments) if results is None else results

    def compiled(self) -> NativeCall | None:
        for call in self._calls:
            if call.assumptions.hold():
                return call
        return None

    def trace(self, body: Body, arguments: Sequence[Value]) -> NativeCall:
        def on_this_machine(placeholders: Sequence[Value]) -> Sequence[Value | None]:
            self._executor.policy.machine()  # Read while tracing, so that a change is noticed.
            return body(placeholders)

        return NativeCall(on_this_machine, list(map(spec_of, arguments)), self._executor.backend)

    def compile_if_due(self, body: Body, arguments: Sequence[Value]) -> NativeCall | None:
        policy = self._executor.policy
        if not policy.should_compile(self.usage):
            self._executor.note_interpreted(lambda: policy.why_interpreted(self.usage))
            return None
        call = next((each for each in self._resting if each.assumptions.hold()), None)
        if call is None:
            call = self.trace(body, arguments)
            call.compile()
        policy.note_compiled(self.usage, call.traced.program)
        self._calls = [call, *self._calls[: _MOST_VARIANTS - 1]]
        return call


def domains_of(executors: Iterable[Executor], sources: Iterable[object]) -> Domains:
    cells = (each for each in sources if type(each) is Cell)
    return in_order([*(each.domain for each in executors), *(cell.domain for cell in cells)])


def interpret(body: Body, given: Sequence[Value]) -> list[Any]:
    """Runs `body` on arrays, whole or not at all. Its results are copied, since they may be views."""
    with np.errstate(all="ignore"):
        return atomically(lambda: [x if x is None else np.array(x, order="C") for x in body(given)])


def _is_abandoned(cell: object) -> bool:
    return type(cell) is Cell and cell.owner is not None and cell.owner() is None
