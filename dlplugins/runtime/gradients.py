"""The first half of a step: forward and backward through a computation."""

from collections.abc import Iterable
from itertools import compress
from typing import Any

from dlplugins.core.errors import BoundsError
from dlplugins.graph.cell import is_tracing
from dlplugins.graph.differentiation import Sweep, chosen_inputs
from dlplugins.graph.spec import Value, filled
from dlplugins.runtime.computation import Computation
from dlplugins.runtime.diagnosis import locate
from dlplugins.runtime.executor import LARGEST_EAGER, Job
from dlplugins.runtime.op_by_op import FEWEST_OPERATIONS


class Gradient:
    """The first `losses` roots of the computation are seeded with ones. The rest are only computed."""

    def __init__(
        self, hp: Any, computation: Computation, losses: int, weights: Iterable[Any]
    ) -> None:
        self._hp, self._formula, self._losses = hp, computation, losses
        self._job: Job | None = None
        chosen = set(weights)
        self._wanted = tuple([leaf in chosen for leaf in computation.inputs])
        self.weights = list(compress(computation.inputs, self._wanted))

    def job(self) -> Job:
        self._job = self._formula.job(self._hp.executor, ("deltas", self._losses, self._wanted))
        return self._job

    def body(self, *arguments: Value) -> list[Value]:
        """The value of each root, each statistic observed, and each weight's delta or None."""
        computation, program = self._formula, self._formula.program
        inputs = computation.input_values(arguments, training=True, stepping=True)
        sources = chosen_inputs(program, self._wanted)
        shown = [*program.outputs, *(slot for _, slot in computation.observations)]
        if self._is_unlikely_to_compile():
            stitched: list[Value] | None = self._hp.executor.stitcher.gradient(
                program, inputs, sources, self._losses, shown
            )
            if stitched is not None:
                return stitched
        try:
            with computation.inspected_by(self._hp):
                sweep = Sweep(program, inputs, sources)
        except BoundsError as error:
            locate(error, computation, inputs)
            raise
        seeds = [filled(root.spec, 1) for root in computation.roots[: self._losses]]
        deltas = sweep.backward(seeds + [None] * (len(sweep.outputs) - self._losses))
        return [*map(sweep.values.__getitem__, shown), *map(deltas.get, sources)]

    def _is_unlikely_to_compile(self) -> bool:
        """A long graph that is new or slow to compile, where its operations may run natively."""
        job = self._job
        if job is None or is_tracing() or len(self._formula.program) < FEWEST_OPERATIONS:
            return False
        is_new_or_huge = job.runs == 1 or job.operations > LARGEST_EAGER
        return is_new_or_huge and self._hp.executor.machine() != "numpy"
