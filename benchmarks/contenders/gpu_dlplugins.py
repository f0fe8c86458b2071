"""dlplugins with the `Cuda` plugin, given CuPy's arrays."""

from typing import Any

import cupy
import numpy as np

from benchmarks.contenders import wide_dlplugins, with_dlplugins
from benchmarks.gpu import OnGpu
from dlplugins import Cuda


class Plain(with_dlplugins.Plain):
    plugins = (Cuda,)

    def __init__(self, task: OnGpu) -> None:
        super().__init__(task.workload)

    def convert(self, array: np.ndarray) -> Any:
        return cupy.asarray(array)


class Compiled(Plain, with_dlplugins.Compiled):
    pass


class Fit(Plain, with_dlplugins.Fit):
    pass


class FromHost(Plain):
    def convert(self, array: np.ndarray) -> Any:
        return array


class Wide(Plain, wide_dlplugins.Compiled):
    pass
