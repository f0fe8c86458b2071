"""Second-order MAML, by `grad` within `vmap`."""

from typing import Any

import numpy as np

from benchmarks.contenders.dlplugins.research.training import Stepping, apply_perceptron
from benchmarks.tasks.research import Maml
from dlplugins import grad, vmap


def error(layers: Any, x: Any, y: Any) -> Any:
    return np.mean((apply_perceptron(layers, x) - y) ** 2)


class Compiled(Stepping):
    def __init__(self, job: Maml, layers: Any) -> None:
        super().__init__(job)
        self.layers = self.as_weights(layers)

    def adapted_error(self, support: Any, query: Any) -> Any:
        layers, rate = self.layers, self.job.inner_rate
        for _ in range(self.job.inner_steps):
            slopes = grad(error(layers, *support), layers)
            layers = [
                (weight - rate * of_weight, bias - rate * of_bias)
                for (weight, bias), (of_weight, of_bias) in zip(layers, slopes, strict=True)
            ]
        return error(layers, *query)

    def advance(self, support: Any, query: Any) -> Any:
        return vmap(self.adapted_error)(support, query).mean().train()
