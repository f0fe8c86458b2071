"""The `Executor`: a context's lock and clocks, its JIT cache, and its policy of when to compile."""

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from dlplugins.backends.interface import Backend
from dlplugins.core.fusible import unfused_overrides
from dlplugins.graph.locking import Domain
from dlplugins.graph.waiting import holding
from dlplugins.runtime.jit_cache import JitCache
from dlplugins.runtime.job import Job
from dlplugins.runtime.op_by_op import OpByOp
from dlplugins.runtime.policy import Machine, Policy, Usage

if TYPE_CHECKING:
    from dlplugins.runtime.evaluation import Evaluated
    from dlplugins.runtime.planning import Planner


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
        self.cache = JitCache()
        self.compilations = 0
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
        self,
        purpose: Hashable,
        sources: tuple[object, ...],
        usage: Usage,
        may_vary: bool = False,
        is_passing: bool = False,
    ) -> Job:
        """The program, `purpose` and `sources` must fix the arguments' specs and what the body does.

        If it `may_vary`, the body must take every size from its arguments and its running program.
        One that `is_passing` may never come again, and is kept only if it gets code of its own.
        """

        make = partial(Job, self, purpose, sources, usage, may_vary)
        if is_passing:
            return make(is_passing=True)
        key, weight = (usage.program, purpose, sources), usage.operations + 100
        return holding(self.domain.mutex, lambda: self.cache.job(key, make, weight))

    def note_interpreted(self, reason: Callable[[], str]) -> None:
        if self.backend.eager_programs and self._machine() != "numpy":  # Else it is as expected.
            self.backend.note_interpreted(reason())

    def restart(self) -> None:
        """Makes later choices those of a new process, which is what lets a run resume bit for bit."""
        holding(self.domain.mutex, self._forget_counts)

    def _forget_counts(self) -> None:
        self.domain.settings += 1  # Compiled functions then look their code up again.
        self.policy.programs.clear()
        self.op_by_op.restart()
        self.cache.forget_counts()
