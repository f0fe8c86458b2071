"""An adaptive neural ODE, by a Python loop. Rejected steps take no part in the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.contenders.torch.research.training import Training, fused_adam, trainable
from benchmarks.tasks.research import Ode


def advanced(start: Tensor, slopes: list[Tensor], shares: Sequence[float], size: float) -> Tensor:
    for share, slope in zip(shares, slopes, strict=True):
        if share:
            start = start.add(slope, alpha=size * share)
    return start


class Eager(Training):
    def __init__(self, job: Ode, layers: Any) -> None:
        self.job, self.weights = job, [trainable(each) for layer in layers for each in layer]
        self.optimizers = [fused_adam(job, self.weights)]

    def field(self, state: Tensor) -> Tensor:
        inner, inner_bias, outer, outer_bias = self.weights
        return torch.addmm(outer_bias, torch.addmm(inner_bias, state, inner).tanh_(), outer)

    def compute_loss(self, state: Tensor, goal: Tensor) -> Tensor:
        job, slope = self.job, self.field(state)
        left = size = job.end
        while left > 0:
            size, slopes = min(size, left), [slope]
            for shares in job.stages:
                moved = advanced(state, slopes, shares, size)
                slopes.append(self.field(moved))
            with torch.no_grad():
                errors = advanced(torch.zeros_like(state), slopes, job.errors, size)
                error = (errors / (1 + state.abs())).square().mean().item() ** 0.5 / job.accuracy
            if error <= 1:
                state, slope, left = moved, slopes[-1], left - size
            size *= min(max(0.9 * (error + 1e-10) ** -0.2, 0.2), 5)
        return functional.mse_loss(state, goal)
