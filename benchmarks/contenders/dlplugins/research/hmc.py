"""Hamiltonian Monte Carlo, with a scan over the leaps and SciPy's `gammaln` on layers."""

from typing import Any

import numpy as np
from scipy.special import gammaln

from benchmarks.harness.training import Contender, Step
from benchmarks.tasks.research import Hmc
from dlplugins import (
    Builtins,
    Factory,
    add_update,
    create_shared_variable,
    grad,
    nn,
    scan,
    symbolic,
)


class Compiled(Contender):
    def __init__(self, job: Hmc, arrays: Any) -> None:
        self.job, hp = job, Factory(Builtins).new(seed=0)
        self.position = create_shared_variable(arrays[0])
        self.features, self.counts = map(hp.constant, arrays[1:])

    def energy(self, position: Any) -> Any:
        counts, dispersion = self.counts, np.exp(position[-1])
        logits, totals = self.features @ position[:-1] - position[-1], counts + dispersion
        each = gammaln(totals) + counts * logits - totals * nn.softplus(logits)
        return position @ position / 2 + len(counts) * gammaln(dispersion) - each.sum()

    def leap(self, carry: Any, _: None) -> tuple[Any, None]:
        (position, momentum, slope), size = carry, self.job.leap_size
        halfway = momentum - size / 2 * slope
        position = position + size * halfway
        slope = grad(self.energy(position), position)
        return (position, halfway - size / 2 * slope, slope), None

    def advance(self, drawn: Any, threshold: Any) -> Any:
        start = self.position
        before = self.energy(start)
        carry = start, drawn, grad(before, start)
        (end, momentum, _), _ = scan(self.leap, carry, length=self.job.leaps)
        after = self.energy(end)
        accepted = threshold < before - after + (drawn @ drawn - momentum @ momentum) / 2
        add_update(start, np.where(accepted, end, start))
        return np.where(accepted, after, before)

    def make_step(self) -> Step:
        return symbolic(self.advance).compile()
