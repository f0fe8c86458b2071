"""Autograd, with Adam written in NumPy."""

from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd import value_and_grad

from benchmarks.harness.training import Contender, Step
from benchmarks.suites.dynamic import Tree
from benchmarks.tasks.workloads import BETA1, BETA2, EPSILON, LEARNING_RATE


def compute_loss(weights: list[Any], tree: Any, label: np.ndarray) -> Any:
    join, join_bias, head, head_bias = weights

    def encode(node: Any) -> Any:
        if not isinstance(node, tuple):
            return node
        children = anp.concatenate([encode(node[0]), encode(node[1])], axis=1)
        return anp.tanh(anp.dot(children, join) + join_bias)

    logits = (anp.dot(encode(tree), head) + head_bias)[0]
    return anp.log(anp.sum(anp.exp(logits))) - logits[label[0]]


class Recursive(Contender):
    def __init__(self, workload: Tree) -> None:
        self.weights = [array for layer in workload.initial_layers() for array in layer]
        self.moments = [(np.zeros_like(each), np.zeros_like(each)) for each in self.weights]
        self.count = 0

    def make_step(self) -> Step:
        differentiate = value_and_grad(compute_loss)

        def step(tree: Any, label: np.ndarray) -> float:
            loss, gradients = differentiate(self.weights, tree, label)
            self.update(gradients)
            return float(loss)

        return step

    def update(self, gradients: list[np.ndarray]) -> None:
        self.count += 1
        correction = (1 - BETA2**self.count) ** 0.5
        rate = LEARNING_RATE * correction / (1 - BETA1**self.count)
        for weight, gradient, (mean, square) in zip(
            self.weights, gradients, self.moments, strict=True
        ):
            mean += (1 - BETA1) * (gradient - mean)
            square += (1 - BETA2) * (gradient * gradient - square)
            weight -= rate * mean / (np.sqrt(square) + EPSILON * correction)
