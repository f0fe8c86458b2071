"""The plugin that moves a context's work to a GPU."""

from collections.abc import Callable

from dlplugins.core.hyperparameters import Incidental
from dlplugins.plugins.runtime import Runtime
from dlplugins.runtime.executor import Executor, Machine


class Cuda(Runtime):
    """Trains and predicts on an NVIDIA GPU. Weights and `State` live there between steps."""

    tf32: Incidental[bool] = False
    """Whether large float32 products may round their factors to 10 bits, to use tensor cores."""

    def __init__(self) -> None:
        from dlplugins.backends.cuda.gpu import gpu  # LLVM and CuPy are slow to import.

        gpu()

    def _new_tiers(self, machine: Callable[[], Machine]) -> Executor:
        from dlplugins.runtime.cuda_tiers import CudaTiers

        return CudaTiers(machine, self)
