"""PyTensor with `trust_input`, through Numba, which beats its C linker even with OpenBLAS."""

from collections.abc import Callable
from functools import singledispatch

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from benchmarks.contenders import Contender, Step
from benchmarks.workloads import LEARNING_RATE, Perceptron, Workload

pytensor.config.floatX = "float32"

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8

Forward = Callable[[TensorVariable], TensorVariable]


def make_shared(array: np.ndarray) -> TensorVariable:
    # Static shapes let the compiler drop its broadcasting checks.
    return pytensor.shared(array, shape=array.shape)


@singledispatch
def build_model(workload: Workload) -> tuple[list[TensorVariable], Forward]:
    raise NotImplementedError(f"no PyTensor model for {workload.name}")


@build_model.register
def build_perceptron(workload: Perceptron) -> tuple[list[TensorVariable], Forward]:
    layers = [tuple(map(make_shared, layer)) for layer in workload.initial_layers()]

    def forward(x: TensorVariable) -> TensorVariable:
        for weight, bias in layers:
            logits = x @ weight + bias
            x = pt.maximum(logits, 0)
        return logits

    return [weight for layer in layers for weight in layer], forward


def cross_entropy(logits: TensorVariable, labels: TensorVariable) -> TensorVariable:
    log_probabilities = pt.special.log_softmax(logits, axis=-1)
    return -log_probabilities[np.arange(labels.type.shape[0]), labels].mean()


def adam_updates(
    loss: TensorVariable, weights: list[TensorVariable]
) -> dict[TensorVariable, TensorVariable]:
    count = make_shared(np.ones((), np.float32))
    # Both bias corrections are folded into scalars, which saves two divisions for each element.
    correction = pt.sqrt(1 - BETA2**count)
    rate = LEARNING_RATE * correction / (1 - BETA1**count)
    updates = {count: count + 1}
    for weight, gradient in zip(weights, pytensor.grad(loss, weights), strict=True):
        mean, square = (make_shared(np.zeros(weight.type.shape, np.float32)) for _ in range(2))
        updates[mean] = BETA1 * mean + (1 - BETA1) * gradient
        updates[square] = BETA2 * square + (1 - BETA2) * gradient**2
        scale = pt.sqrt(updates[square]) + EPSILON * correction
        updates[weight] = weight - rate * updates[mean] / scale
    return updates


class Compiled(Contender):
    def __init__(self, workload: Workload) -> None:
        self.weights, self.forward = build_model(workload)
        self.inputs = [
            pt.tensor(dtype=array.dtype, shape=array.shape) for array in workload.batches()[0]
        ]

    def make_step(self) -> Step:
        x, y = self.inputs
        loss = cross_entropy(self.forward(x), y)
        return pytensor.function(
            [x, y],
            loss,
            updates=adam_updates(loss, self.weights),
            mode="NUMBA",
            trust_input=True,
        )
