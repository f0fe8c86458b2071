"""A Gaussian process's marginal likelihood, by Cholesky and one triangular solve."""

from typing import Any

import numpy as np

from benchmarks.contenders.dlplugins.research.training import Stepping
from benchmarks.tasks.research import GaussianProcess
from dlplugins.linalg import solve_triangular


class Compiled(Stepping):
    def __init__(self, job: GaussianProcess, arrays: Any) -> None:
        super().__init__(job)
        self.logs = self.hp.NDArrayWeight(arrays[0])
        self.distances, self.values = map(self.hp.constant, arrays[1:])

    def advance(self, x: Any, y: Any) -> Any:
        length, variance, noise = np.exp(self.logs)
        kernel = variance * np.exp(self.distances * (-0.5 / length**2))
        lower = np.linalg.cholesky(kernel + noise * np.eye(len(kernel), dtype=np.float32))
        whitened = solve_triangular(lower, self.values, lower=True)
        return (np.sum(whitened**2) / 2 + np.log(np.diagonal(lower)).sum()).train()
