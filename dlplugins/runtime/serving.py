"""Finds the code that serves a layer, and leaves no trace in its context."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, NamedTuple, TypeVar

from dlplugins.core.trees import flatten_tree
from dlplugins.graph.differentiation import chosen_inputs
from dlplugins.graph.locking import exclusively
from dlplugins.graph.skeleton import split
from dlplugins.graph.spec import Value
from dlplugins.runtime.computation import Computation
from dlplugins.runtime.evaluation import Prediction
from dlplugins.runtime.executor import Executor
from dlplugins.runtime.families import SizedCall
from dlplugins.runtime.gradients import Gradient
from dlplugins.runtime.job import Job, domains_of
from dlplugins.runtime.native_call import Body, NativeCall
from dlplugins.runtime.protocols import Evaluator
from dlplugins.runtime.step import Step

T = TypeVar("T")


def unnoticed(executor: Executor, computation: Computation, look: Callable[[], T]) -> T:
    """Looking a job up would add it, or evict another, so `look` is given a copy of the cache."""

    def on_copies() -> T:
        kept = executor.cache
        try:
            executor.cache = copy(kept)
            return look()
        finally:
            executor.cache = kept

    return exclusively(domains_of([executor], computation.live), on_copies)


class Stage(NamedTuple):
    """A job, and what it runs."""

    executor: Executor
    job: Job
    body: Body
    computation: Computation
    keys: Sequence[Value] = ()
    """The random keys that follow its arguments."""

    def code(self) -> NativeCall | SizedCall | None:
        return self.job.compiled() or self.job.shared_call()

    def is_due(self) -> bool:
        """Whether its next run would compile it."""
        return copy(self.executor.policy).should_compile(self.job.usage, copy(self.job.tally))


def prediction_stage(prediction: Prediction) -> Stage:
    computation = prediction.computation
    keys = [stream.cell(stepping=False).read() for stream in computation.streams]
    return Stage(prediction.hp.executor, prediction.job, prediction.body, computation, keys)


def gradient_stage(step: Step) -> Stage:
    """Where a plan takes the loss in parts, that of the first."""
    loss = next(filter(None, (plan.losses() for plan in step.plans.values())), [step.loss])[0]
    roots: list[Any] = step.roots if loss is step.loss else flatten_tree(loss)[0]
    hp, computation = step.leader(), Computation([*roots, *step.aux])
    gradient = Gradient(hp, computation, len(roots), step.weights)
    return Stage(hp.executor, gradient.job(), gradient.body, computation)


def step_stage(step: Step) -> Stage:
    """The whole step; or its gradients, if they run apart from the update."""
    gradient = gradient_stage(step)
    if step.job is None or has_hook_between_stages(step):
        return gradient
    whole = Stage(step.hp.executor, step.job, step.body, step.computation)
    return gradient if gradient.code() and not whole.code() else whole


def has_hook_between_stages(step: Step) -> bool:
    return any("after_deltas" in hp.hooks.implemented for hp in step.contexts)


def runs_op_by_op(step: Step) -> bool:
    executor, job, _, computation, _ = gradient_stage(step)
    wanted = list(map(set(step.weights).__contains__, computation.inputs))
    sources = chosen_inputs(computation.program, wanted)
    is_allowed = executor.policy.should_run_op_by_op(job.usage, job.interpreted_runs)
    return is_allowed and executor.op_by_op.serves(computation.program, sources)


def jobs_like(executor: Executor, computation: Computation) -> list[Job]:
    """Those that have run it, at any sizes."""
    skeleton = split(computation.program).skeleton
    alike = (job for job in executor.cache.jobs.values() if job.sources == computation.live)
    return [x for x in alike if x.usage.program and split(x.usage.program).skeleton == skeleton]


def prediction_like(hp: Evaluator, computation: Computation, jobs: Sequence[Job]) -> Prediction:
    """In inference mode, unless those jobs have predicted it only in the other."""
    known = {job.family() or job for job in jobs}
    modes = [Prediction(hp, computation, training) for training in (False, True)]
    return next((each for each in modes if (each.job.family() or each.job) in known), modes[0])
