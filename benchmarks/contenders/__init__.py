"""Who competes. Classes are named here as text, so that a process imports one framework only."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, SupportsFloat

import numpy as np

from benchmarks.workloads import Workload

Step = Callable[[Any, Any], SupportsFloat]

COMPILED = "compiled"
PLAIN = "plain"
TORCH_EAGER = "torch-eager"
JAX = "jax"

PEERS = {
    TORCH_EAGER: "with_torch:Eager",
    "torch-compile": "with_torch:Compiled",
    JAX: "with_jax:Jitted",
    "pytensor": "with_pytensor:Compiled",
}
OURS = {
    COMPILED: "with_dlplugins:Compiled",
    PLAIN: "with_dlplugins:Plain",
}
CONTENDERS = PEERS | OURS


class Contender(ABC):
    """One way to train a workload."""

    @abstractmethod
    def __init__(self, workload: Workload) -> None:
        """Make the model and its optimizer. This is not timed, so it must not compile the step."""

    @abstractmethod
    def make_step(self) -> Step:
        """Return a function that trains on one batch, and returns the loss before the update."""

    def convert(self, array: np.ndarray) -> Any:
        """Turn part of a batch into the framework's own array, ahead of the timing."""
        return array


def load_contender(name: str) -> type[Contender]:
    contender: type[Contender] = resolve_name(f"{__name__}.{CONTENDERS[name]}")
    return contender
