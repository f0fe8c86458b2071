"""A Fourier neural operator. Fused Adam takes no complex weight, so each is kept as pairs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.contenders.torch.research.training import Training, fused_adam, trainable
from benchmarks.tasks.research import Fourier


def pointwise(layer: list[Tensor], x: Tensor) -> Tensor:
    """`x` is (channels, batch, points): one plain product, and transforms along the last axis."""
    weight, bias = layer
    return torch.addmm(bias[:, None], weight.T, x.flatten(1)).unflatten(1, x.shape[1:])


class Eager(Training):
    def __init__(self, job: Fourier, weights: Any) -> None:
        self.job = job
        self.spectral = [trainable(np.stack([w.real, w.imag], -1)) for w in weights["spectral"]]
        layers = weights["lift"], *weights["pointwise"], weights["head"]
        self.layers = [list(map(trainable, layer)) for layer in layers]
        real = [each for layer in self.layers for each in layer]
        self.optimizers = [fused_adam(job, self.spectral + real)]

    def compute_loss(self, x: Tensor, y: Tensor) -> Tensor:
        lift, *layers, head = self.layers
        x = pointwise(lift, x.permute(2, 0, 1))
        for pairs, layer in zip(self.spectral, layers, strict=True):
            low = torch.fft.rfft(x)[..., : self.job.modes].permute(2, 1, 0).contiguous()
            mixed = torch.bmm(low, torch.view_as_complex(pairs)).permute(2, 1, 0)
            x = functional.gelu(pointwise(layer, x) + torch.fft.irfft(mixed, self.job.points))
        return functional.mse_loss(pointwise(head, x).permute(1, 2, 0), y)
