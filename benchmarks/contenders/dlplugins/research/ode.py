"""An adaptive neural ODE, by `while_loop`."""

from typing import Any

import numpy as np

from benchmarks.contenders.dlplugins.parts import dense
from benchmarks.contenders.dlplugins.research.training import Stepping
from benchmarks.tasks.research import Ode
from dlplugins import nn, stop_gradient, while_loop


class Compiled(Stepping):
    def __init__(self, job: Ode, layers: Any) -> None:
        super().__init__(job)
        self.field = nn.Sequential(dense(self.hp, layers[0]), np.tanh, dense(self.hp, layers[1]))

    def attempt(self, carry: Any) -> Any:
        state, slope, left, size = carry
        size = stop_gradient(np.minimum(size, left))
        moved, new_slope, errors = self.job.try_step(self.field, state, slope, size)
        error = stop_gradient(
            np.sqrt(np.mean((errors / (1 + abs(state))) ** 2)) / self.job.accuracy
        )
        return (
            np.where(error <= 1, moved, state),
            np.where(error <= 1, new_slope, slope),
            np.where(error <= 1, left - size, left),
            size * np.clip(0.9 * (error + 1e-10) ** -0.2, 0.2, 5),
        )

    def advance(self, x: Any, y: Any) -> Any:
        end = np.float32(self.job.end)
        start = x, self.field(x), end, end
        state, *_ = while_loop(
            lambda carry: carry[2] > 0, self.attempt, start, max_steps=self.job.most_tries
        )
        return np.mean((state - y) ** 2).train()
