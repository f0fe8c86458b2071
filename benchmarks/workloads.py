"""What is trained: the models, their starting weights, their data and their targets."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

LEARNING_RATE = 1e-3
INPUT_BATCHES = 8
LABELLINGS = 8

Batch = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    """A classifier, described without any framework. Each contender builds its own from this."""

    name: str
    batch_size: int
    compiled_target: float
    plain_target: float = 2.0
    loss_tolerance: float = 1e-4

    @abstractmethod
    def draw_inputs(self, random: np.random.Generator) -> np.ndarray: ...

    @abstractmethod
    def draw_labels(self, random: np.random.Generator) -> np.ndarray: ...

    def batches(self) -> list[Batch]:
        """Return the batches that training cycles over, the same in every process.

        Each input comes back with other labels, so no model can memorise its way to a zero loss
        and denormal gradients, and yet the data stays small beside the process's memory.
        """
        random = np.random.default_rng(0)
        inputs = [self.draw_inputs(random) for _ in range(INPUT_BATCHES)]
        return [(x, self.draw_labels(random)) for x in inputs * LABELLINGS]


@dataclass(frozen=True, kw_only=True)
class Perceptron(Workload):
    """Dense layers with ReLU between them."""

    widths: tuple[int, ...]

    def draw_inputs(self, random: np.random.Generator) -> np.ndarray:
        return random.standard_normal((self.batch_size, self.widths[0]), dtype=np.float32)

    def draw_labels(self, random: np.random.Generator) -> np.ndarray:
        return random.integers(self.widths[-1], size=self.batch_size)

    def initial_layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each layer's weight, shaped (inputs, outputs), and its bias."""
        random = np.random.default_rng(1)
        return [
            (
                random.standard_normal((inputs, outputs), dtype=np.float32) * inputs**-0.5,
                random.standard_normal(outputs, dtype=np.float32) * inputs**-0.5,
            )
            for inputs, outputs in pairwise(self.widths)
        ]


WORKLOADS: dict[str, Workload] = {
    workload.name: workload
    for workload in (
        Perceptron(name="linear", widths=(20, 4), batch_size=1, compiled_target=2),
        Perceptron(name="mlp_small", widths=(64, 128, 10), batch_size=32, compiled_target=3),
        Perceptron(name="mlp_mnist", widths=(784, 256, 128, 10), batch_size=64, compiled_target=2),
        Perceptron(
            name="mlp_wide",
            widths=(1024, 2048, 2048, 10),
            batch_size=256,
            compiled_target=1.2,
            # Rounding the inputs' last bit differently moves this model's fourth loss by 1e-4.
            loss_tolerance=2e-3,
        ),
    )
}
