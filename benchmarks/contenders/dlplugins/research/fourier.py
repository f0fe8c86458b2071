"""A Fourier neural operator, by `np.fft` and complex weights."""

from typing import Any

import numpy as np

from benchmarks.contenders.dlplugins.parts import dense
from benchmarks.contenders.dlplugins.research.training import Stepping
from benchmarks.tasks.research import Fourier
from dlplugins import nn


class Compiled(Stepping):
    def __init__(self, job: Fourier, weights: Any) -> None:
        super().__init__(job)
        self.lift, self.head = dense(self.hp, weights["lift"]), dense(self.hp, weights["head"])
        self.spectral = list(map(self.hp.NDArrayWeight, weights["spectral"]))
        self.pointwise = [dense(self.hp, layer) for layer in weights["pointwise"]]

    def advance(self, x: Any, y: Any) -> Any:
        x = self.lift(x)
        for spectral, pointwise in zip(self.spectral, self.pointwise, strict=True):
            low = np.fft.rfft(x, axis=1)[:, : self.job.modes]
            mixed = np.einsum("bmi,mio->bmo", low, spectral)
            x = nn.gelu(pointwise(x) + np.fft.irfft(mixed, self.job.points, axis=1))
        return np.mean((self.head(x) - y) ** 2).train()
