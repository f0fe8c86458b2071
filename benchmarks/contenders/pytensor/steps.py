"""PyTensor with `trust_input`, through Numba, which beats its C linker even with OpenBLAS."""

from collections.abc import Callable
from functools import singledispatch
from itertools import product
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import graph_inputs
from pytensor.tensor import TensorVariable

from benchmarks.harness.training import Contender, Step
from benchmarks.tasks.workloads import (
    BETA1,
    BETA2,
    EPSILON,
    LEARNING_RATE,
    NORM_EPSILON,
    Convolutional,
    Perceptron,
    Recurrent,
    Transformer,
    Workload,
)

pytensor.config.floatX = "float32"

Forward = Callable[[TensorVariable], TensorVariable]


def make_shared(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: make_shared(part) for key, part in tree.items()}
    if isinstance(tree, list | tuple):
        return [make_shared(part) for part in tree]
    # Static shapes let the compiler drop its broadcasting checks.
    return pytensor.shared(tree, shape=tree.shape)


def dense(layer: Any, x: TensorVariable) -> TensorVariable:
    weight, bias = layer
    return x @ weight + bias


def norm(layer: Any, x: TensorVariable) -> TensorVariable:
    gain, bias = layer
    centred = x - x.mean(-1, keepdims=True, acc_dtype="float32")
    variance = (centred**2).mean(-1, keepdims=True, acc_dtype="float32")
    return centred / pt.sqrt(variance + np.float32(NORM_EPSILON)) * gain + bias


@singledispatch
def build_model(workload: Workload) -> Forward:
    """Return a function to logits, with a row for each label."""
    raise NotImplementedError(f"no PyTensor model for {workload.name}")


@build_model.register
def build_perceptron(workload: Perceptron) -> Forward:
    layers = make_shared(workload.initial_layers())

    def forward(x: TensorVariable) -> TensorVariable:
        for layer in layers:
            logits = dense(layer, x)
            x = pt.maximum(logits, 0)
        return logits

    return forward


@build_model.register
def build_convolutional(workload: Convolutional) -> Forward:
    """Convolution is one product over gathered windows, which puts it on BLAS."""
    *convolutions, head = make_shared(workload.channels_last_layers())

    def forward(x: TensorVariable) -> TensorVariable:
        x, batch, side = x.transpose(0, 2, 3, 1), workload.batch_size, workload.side
        for kernel, bias in convolutions:
            *_, inputs, outputs = kernel.type.shape
            padded = pt.zeros((batch, side + 2, side + 2, inputs))[:, 1:-1, 1:-1].set(x)
            shifts = [padded[:, i : i + side, j : j + side] for i, j in product(range(3), repeat=2)]
            windows = pt.concatenate(shifts, axis=-1).reshape((batch * side**2, 9 * inputs))
            x = pt.maximum(windows @ kernel.reshape((9 * inputs, outputs)) + bias, 0)
            side //= 2
            x = x.reshape((batch, side, 2, side, 2, outputs)).max((2, 4))
        return dense(head, x.reshape((batch, -1)))

    return forward


@build_model.register
def build_recurrent(workload: Recurrent) -> Forward:
    weights = make_shared(workload.initial_weights())
    batch, length, size = workload.batch_size, workload.length, workload.hidden

    def step(driven: Any, hidden: Any, cell: Any, recurrent: Any) -> tuple[Any, Any]:
        admit, keep, new, emit = pt.split(driven + hidden @ recurrent, [size] * 4, axis=1)
        cell = pt.sigmoid(keep) * cell + pt.sigmoid(admit) * pt.tanh(new)
        return pt.sigmoid(emit) * pt.tanh(cell), cell

    def forward(tokens: TensorVariable) -> TensorVariable:
        recurrent, bias = weights["hidden"]
        driven = dense(weights["input"], weights["embedding"][tokens.T.ravel()]) + bias
        outputs, _ = pytensor.scan(
            step,
            sequences=[driven.reshape((length, batch, 4 * size))],
            outputs_info=[pt.zeros((batch, size))] * 2,
            non_sequences=[recurrent],
            return_updates=False,
        )
        return dense(weights["head"], outputs.swapaxes(0, 1).reshape((batch * length, size)))

    return forward


@build_model.register
def build_transformer(workload: Transformer) -> Forward:
    weights = make_shared(workload.initial_weights())
    batch, length, heads = workload.batch_size, workload.length, workload.heads
    rows, size = (batch * length, workload.width), workload.width // heads
    mask = np.triu(np.full((length, length), -1e30, np.float32), 1)

    def attend(projected: TensorVariable) -> TensorVariable:
        parts = projected.reshape((batch, length, 3, heads, size)).transpose(2, 0, 3, 1, 4)
        scores = parts[0] @ parts[1].mT * np.float32(size**-0.5) + mask
        return (pt.special.softmax(scores, axis=-1) @ parts[2]).swapaxes(1, 2).reshape(rows)

    def forward(tokens: TensorVariable) -> TensorVariable:
        x = (weights["embedding"][tokens] + weights["positions"]).reshape(rows)
        for block in weights["blocks"]:
            projected = dense(block["projections"], norm(block["attention_norm"], x))
            x += dense(block["output"], attend(projected))
            wide = dense(block["expand"], norm(block["feed_norm"], x))
            x += dense(block["contract"], wide * (1 + pt.erf(wide * np.float32(0.5**0.5))) / 2)
        return dense(weights["head"], norm(weights["norm"], x))

    return forward


def cross_entropy(logits: TensorVariable, labels: TensorVariable) -> TensorVariable:
    log_probabilities = pt.special.log_softmax(logits, axis=-1)
    return -log_probabilities[np.arange(np.prod(labels.type.shape)), labels.ravel()].mean()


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
        self.forward = build_model(workload)
        self.inputs = [
            pt.tensor(dtype=array.dtype, shape=array.shape) for array in workload.batches()[0]
        ]

    def make_step(self) -> Step:
        x, y = self.inputs
        loss = cross_entropy(self.forward(x), y)
        weights = [each for each in graph_inputs([loss]) if isinstance(each, SharedVariable)]
        return pytensor.function(
            [x, y],
            loss,
            updates=adam_updates(loss, weights),
            mode="NUMBA",
            trust_input=True,
        )
