"""The first half of a step: forward and backward through a formula."""

from collections.abc import Iterable
from itertools import compress
from typing import Any

from dlplugins.core.errors import BoundsError
from dlplugins.graph.differentiation import Sweep, chosen_inputs
from dlplugins.graph.spec import Value, filled
from dlplugins.machines.tiers import Job
from dlplugins.plugins.diagnosis import locate
from dlplugins.plugins.formulas import Formula


class Gradient:
    """The first `losses` roots of the formula are seeded with ones. The rest are only computed."""

    def __init__(self, hp: Any, formula: Formula, losses: int, weights: Iterable[Any]) -> None:
        self._hp, self._formula, self._losses = hp, formula, losses
        chosen = set(weights)
        self._wanted = tuple([leaf in chosen for leaf in formula.inputs])
        self.weights = list(compress(formula.inputs, self._wanted))

    def job(self) -> Job:
        return self._formula.job(self._hp._tiers_cache, ("deltas", self._losses, self._wanted))

    def body(self, *arguments: Value) -> list[Value]:
        """The value of each root, each statistic observed, and each weight's delta or None."""
        formula, program = self._formula, self._formula.program
        inputs = formula.input_values(arguments, training=True, stepping=True)
        sources = chosen_inputs(program, self._wanted)
        try:
            with formula.inspected_by(self._hp):
                sweep = Sweep(program, inputs, sources)
        except BoundsError as error:
            locate(error, formula, inputs)
            raise
        seeds = [filled(root.spec, 1) for root in formula.roots[: self._losses]]
        deltas = sweep.backward(seeds + [None] * (len(sweep.outputs) - self._losses))
        observed = [sweep.values[slot] for _, slot in formula.observations]
        return [*sweep.outputs, *observed, *map(deltas.get, sources)]
