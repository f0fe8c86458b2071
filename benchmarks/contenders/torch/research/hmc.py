"""Hamiltonian Monte Carlo, by a Python loop."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.harness.training import Contender, Step
from benchmarks.tasks.research import Hmc


class Eager(Contender):
    convert = staticmethod(torch.from_numpy)

    def __init__(self, job: Hmc, arrays: Any) -> None:
        self.job = job
        self.position, self.features, self.counts = map(torch.from_numpy, arrays)

    def energy_and_slope(self, position: Tensor) -> tuple[Tensor, Tensor]:
        position, counts = position.detach().requires_grad_(), self.counts
        dispersion = position[-1].exp()
        logits, totals = self.features @ position[:-1] - position[-1], counts + dispersion
        each = totals.lgamma() + counts * logits - totals * functional.softplus(logits)
        energy = position @ position / 2 + len(counts) * dispersion.lgamma() - each.sum()
        return energy.detach(), *torch.autograd.grad(energy, position)

    def make_step(self) -> Step:
        size = self.job.leap_size

        def step(drawn: Tensor, threshold: Tensor) -> float:
            position, momentum = self.position, drawn.clone()
            before, slope = self.energy_and_slope(position)
            for leap in range(self.job.leaps):
                momentum.sub_(slope, alpha=size if leap else size / 2)
                position = position.add(momentum, alpha=size)
                after, slope = self.energy_and_slope(position)
            momentum.sub_(slope, alpha=size / 2)
            if threshold < before - after + (drawn @ drawn - momentum @ momentum) / 2:
                self.position = position
                return after.item()
            return before.item()

        return step
