"""Clipped per-example gradients, by `torch.func`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.contenders.torch.parts import channels_last
from benchmarks.contenders.torch.research.training import fused_adam
from benchmarks.harness.training import Contender, Step
from benchmarks.tasks.research import PerExample


def example_loss(weights: list[Tensor], image: Tensor, label: Tensor) -> Tensor:
    x = image[None]
    for kernel, bias in (weights[0:2], weights[2:4]):
        x = functional.max_pool2d(functional.conv2d(x, kernel, bias, padding=1), 2).relu()
    hidden = functional.linear(x.flatten(1), *weights[4:6]).relu()
    return functional.cross_entropy(functional.linear(hidden, *weights[6:]), label[None])


class Eager(Contender):
    convert = staticmethod(torch.from_numpy)

    def __init__(self, job: PerExample, layers: Any) -> None:
        arrays = [each.T.copy() if each.ndim == 2 else each for layer in layers for each in layer]
        self.job, self.weights = job, [channels_last(torch.tensor(each)) for each in arrays]

    def make_step(self) -> Step:
        weights, clip, optimizer = self.weights, self.job.clip, fused_adam(self.job, self.weights)
        differentiate = torch.vmap(torch.func.grad_and_value(example_loss), (None, 0, 0))
        for weight in weights:
            weight.grad = torch.empty_like(weight)

        def step(x: Tensor, y: Tensor) -> float:
            gradients, losses = differentiate(weights, x, y)
            rows = [each.flatten(1) for each in gradients]
            norms = torch.stack([each.norm(dim=1) for each in rows]).norm(dim=0)
            shares = clip / len(x) / norms.clamp_min(clip)
            for weight, each in zip(weights, rows, strict=True):
                weight.grad.copy_((shares @ each).view(weight.shape))
            optimizer.step()
            return losses.mean().item()

        return step
