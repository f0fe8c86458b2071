"""The plugin that moves a context's work to a GPU."""

from typing import Any

from dlplugins.backends.interface import Backend
from dlplugins.core.hyperparameters import Incidental
from dlplugins.plugins.runtime import Runtime


class Cuda(Runtime):
    """Trains and predicts on an NVIDIA GPU. Weights and `State` live there between steps."""

    tf32: Incidental[bool] = False
    """Whether large float32 products may round their factors to 10 bits, to use tensor cores."""

    def __init__(self) -> None:
        from dlplugins.backends.cuda.gpu import gpu  # LLVM and CuPy are slow to import.

        gpu()

    def _new_backend(self) -> Backend[Any]:
        from dlplugins.backends.cuda.backend import CudaBackend

        return CudaBackend(lambda: self.tf32)
