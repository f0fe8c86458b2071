"""The first stage of a step: forward and backward through the loss."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import compress
from typing import Any

from dlplugins.core.errors import BoundsError
from dlplugins.graph.cell import is_tracing
from dlplugins.graph.differentiation import Sweep, chosen_inputs
from dlplugins.graph.guards.observing import unobserved
from dlplugins.graph.locking import exclusively
from dlplugins.graph.op import filled
from dlplugins.graph.spec import Value
from dlplugins.runtime.computation import Computation, Run
from dlplugins.runtime.diagnosis import locate
from dlplugins.runtime.job import Job
from dlplugins.runtime.policy import Usage
from dlplugins.runtime.protocols import Evaluator, Trainable
from dlplugins.runtime.shipped import traces_users_code
from dlplugins.runtime.tapping import Tapped, tapped


class Gradient:
    """The first `losses` roots of the computation are seeded with ones. The rest are only computed."""

    def __init__(
        self,
        hp: Evaluator,
        computation: Computation,
        losses: int,
        weights: Iterable[Trainable],
        finds_maps: bool = False,
    ) -> None:
        self._hp, self._computation, self._losses = hp, computation, losses
        self._job: Job | None = None
        chosen = set(weights)
        self._wanted = tuple([leaf in chosen for leaf in computation.inputs])
        self._weights: list[Trainable] = list(compress(computation.inputs, self._wanted))  # type: ignore[arg-type]
        self._taps: Tapped | None = None
        if finds_maps:
            shown = (*computation.program.outputs, *(slot for _, slot in computation.observations))
            self._taps = tapped(computation.program, self._wanted, shown)

    def job(self, is_passing: bool = False) -> Job:
        purpose = ("deltas", self._losses, self._wanted, *["maps"] * bool(self._taps))
        computation = self._computation
        usage = Usage(computation.program, trains=True)
        may_vary = not self._taps  # They were made for the sizes of its own program.
        self._job = computation.job(self._hp, purpose, usage, (), may_vary, is_passing)
        return self._job

    def find(
        self, run: Run, is_hot: bool, is_passing: bool = False
    ) -> tuple[Sequence[Value], dict[Trainable, Value]]:
        """The value of each root, and the deltas. Within a trace it is part of that, and else a job."""
        computation = self._computation
        arguments = computation.argument_values(run.bound)
        run.streams.update(computation.streams)
        if is_tracing():
            # Watching for what users' code reads would slow every call of ours.
            body = partial(self.body, arguments)
            results = body() if traces_users_code(computation.running_program) else unobserved(body)
        else:
            job = self.job(is_passing)
            job.usage.is_hot |= is_hot
            found = exclusively(job.domains, job.run, self.body, arguments)
            results = [x if x is None or x.ndim else x[()] for x in found]
        rest = iter(results[len(computation.roots) :])
        for node, _ in computation.observations:
            run.observed.setdefault(node, next(rest))
        if taps := self._taps:
            leaves = computation.inputs
            shown = [(next(rest), next(rest)) for _ in taps.layouts]
            uses = [
                (layout, *pair, next(rest))
                for layout, pair in zip(taps.layouts, shown, strict=True)
            ]
            for maps in run.linear_maps:
                maps.restart({leaves[at]: reason for at, reason in taps.missed.items()})
                for layout, x, ran, delta in uses:
                    if delta is not None:
                        maps.add(leaves[layout.weight], layout, x, ran, delta)
        deltas = zip(self._weights, rest, strict=True)
        return results[: len(computation.roots)], {w: d for w, d in deltas if d is not None}

    def body(self, arguments: Sequence[Value]) -> list[Any]:
        """The values of the roots, of the statistics, and of what any taps show. Then the delta, or
        None, of each tap and of each weight.
        """
        computation, executor, taps = self._computation, self._hp.executor, self._taps
        program = taps.program if taps else computation.running_program
        inputs = computation.input_values(arguments, training=True, stepping=True)
        probes = [filled(spec, 0) for spec in program.input_specs[len(inputs) :]]
        wanted = chosen_inputs(program, [*self._wanted, *[False] * len(probes)])
        sources, shown = [*(taps.probes if taps else ()), *wanted], list(program.outputs)
        shown += [] if taps else [slot for _, slot in computation.observations]
        if (
            self._job
            and not taps
            and not is_tracing()
            and executor.policy.should_run_op_by_op(self._job.usage, self._job.interpreted_runs)
        ):
            run = executor.op_by_op.gradient(program, sources)
            if run and (results := run(inputs, self._losses, shown)) is not None:
                return results
        try:
            with computation.inspected_by(self._hp, taps):
                sweep = Sweep(program, inputs + probes, set(sources))
        except BoundsError as error:
            locate(error, computation, inputs)
            raise
        seeds = [filled(spec, 1) for spec in program.output_specs[: self._losses]]
        deltas = sweep.backward(seeds + [None] * (len(sweep.outputs) - self._losses))
        return [*map(sweep.values.__getitem__, shown), *map(deltas.get, sources)]
