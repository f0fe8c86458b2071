"""dlplugins on the networks whose graph Python decides, and with an optimizer left in Python."""

from typing import Any

import numpy as np

from benchmarks.contenders.dlplugins.parts import dense, make_context, perceptron
from benchmarks.contenders.dlplugins.steps import Compiled, Plain
from benchmarks.harness.training import Contender, Step
from benchmarks.suites.dynamic import Gated, Tree
from benchmarks.tasks.workloads import BETA1, BETA2, EPSILON
from dlplugins import State, nn
from plugins_contrib import LearningRate


class Gating(Contender):
    def __init__(self, workload: Gated) -> None:
        hp = make_context()
        trunk, gate, heads = workload.initial_parts()
        self.trunk, self.gate = perceptron(hp, trunk), dense(hp, gate)
        self.heads = [perceptron(hp, head) for head in heads]

    def make_step(self) -> Step:
        def step(inputs: Any, y: np.ndarray) -> Any:
            x, group, groups = inputs
            features = nn.relu(self.trunk(x))
            gate_loss = nn.cross_entropy(self.gate(features), groups)
            return (gate_loss + nn.cross_entropy(self.heads[group](features), y)).train()

        return step


class Recursive(Contender):
    def __init__(self, workload: Tree) -> None:
        hp = make_context()
        self.join, self.head = (dense(hp, layer) for layer in workload.initial_layers())

    def encode(self, node: Any) -> Any:
        if not isinstance(node, tuple):
            return node
        return np.tanh(self.join(np.concatenate([self.encode(node[0]), self.encode(node[1])], 1)))

    def make_step(self) -> Step:
        return lambda tree, y: nn.cross_entropy(self.head(self.encode(tree)), y).train()


class UnmarkedAdam(LearningRate):
    """Adam as a user might write it, without `fusible`, so it runs in Python at every step."""

    class Weight:
        count = State(0)
        average = State()
        square = State()

    class Optimizer:
        def delta(self) -> np.ndarray:
            gradient, weight = super().delta(), self.weight
            weight.count = count = int(weight.count) + 1
            weight.average = average = BETA1 * weight.average + (1 - BETA1) * gradient
            weight.square = square = BETA2 * weight.square + (1 - BETA2) * gradient * gradient
            root = (1 - BETA2**count) ** 0.5
            return average * (root / (1 - BETA1**count)) / (np.sqrt(square) + EPSILON * root)


class UnmarkedPlain(Plain):
    optimizer = UnmarkedAdam


class UnmarkedCompiled(Compiled):
    optimizer = UnmarkedAdam
