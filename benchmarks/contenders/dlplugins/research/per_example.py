"""Clipped per-example gradients, by `grad` within `vmap`."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.contenders.dlplugins.parts import convolution, flatten, perceptron
from benchmarks.contenders.dlplugins.research.training import Stepping
from benchmarks.tasks.research import PerExample
from dlplugins import grad, nn, stop_gradient, vmap


class Compiled(Stepping):
    def __init__(self, job: PerExample, layers: Any) -> None:
        super().__init__(job)
        parts = []
        for layer in layers[:2]:
            parts += [convolution(self.hp, *layer), nn.relu, partial(nn.max_pool2d, kernel_size=2)]
        self.model = nn.Sequential(*parts, flatten, perceptron(self.hp, layers[2:]))
        self.weights = list(self.model.weights().values())

    def differentiate(self, image: Any, label: Any) -> tuple[Any, list[Any]]:
        loss = nn.cross_entropy(self.model(image[None]), label[None])
        return loss, grad(loss, self.weights)

    def advance(self, x: Any, y: Any) -> Any:
        losses, gradients = vmap(self.differentiate)(x, y)
        squares = [(each**2).reshape(len(x), -1).sum(1) for each in gradients]
        shares = self.job.clip / len(x) / np.maximum(np.sqrt(sum(squares)), self.job.clip)
        means = [stop_gradient(np.tensordot(shares, each, 1)) for each in gradients]
        # Its gradient by each weight is that weight's clipped mean, which the optimizer then gets.
        surrogate = sum((w * mean).sum() for w, mean in zip(self.weights, means, strict=True))
        return surrogate.train(aux=losses.mean())[1]
