"""dlplugins with the `Cuda` plugin, given CuPy's arrays."""

from typing import Any

import cupy
import numpy as np

from benchmarks.contenders.dlplugins import steps, wide
from benchmarks.suites.gpu import OnGpu
from dlplugins import Cuda


class Plain(steps.Plain):
    plugins = (Cuda,)

    def __init__(self, task: OnGpu) -> None:
        super().__init__(task.workload)

    def convert(self, array: np.ndarray) -> Any:
        return cupy.asarray(array)


class Compiled(Plain, steps.Compiled):
    pass


class Fit(Plain, steps.Fit):
    pass


class FromHost(Plain):
    def convert(self, array: np.ndarray) -> Any:
        return array


class Wide(Plain, wide.Compiled):
    pass
