"""dlplugins, as a plain loop that rebuilds the graph and as a compiled symbolic function."""

from functools import singledispatch
from typing import Any

import numpy as np

from benchmarks.contenders import Contender, Step
from benchmarks.workloads import LEARNING_RATE, Perceptron, Workload
from dlplugins import Builtins, Factory, nn, symbolic
from plugins_contrib import Adam


@singledispatch
def build_model(workload: Workload, hp: Any) -> nn.Model:
    raise NotImplementedError(f"no dlplugins model for {workload.name}")


@build_model.register
def build_perceptron(workload: Perceptron, hp: Any) -> nn.Model:
    parts = []
    for weight, bias in workload.initial_layers():
        dense = hp.Dense(*weight.shape)
        dense.weight.data = weight
        dense.bias.data = bias
        parts += [dense, nn.relu]
    return nn.Sequential(*parts[:-1])


class Plain(Contender):
    def __init__(self, workload: Workload) -> None:
        hp = Factory(Builtins, Adam).new(learning_rate=LEARNING_RATE, seed=0)
        self.model = build_model(workload, hp)

    def make_step(self) -> Step:
        model = self.model

        def step(x: np.ndarray, y: np.ndarray) -> Any:
            return nn.cross_entropy(model(x), y).train()

        return step


class Compiled(Plain):
    def make_step(self) -> Step:
        return symbolic(super().make_step()).compile()
