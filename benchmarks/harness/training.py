"""One contender training one workload."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any, SupportsFloat

import numpy as np

from benchmarks.harness.trial import Trial

Batch = tuple[Any, Any]
Step = Callable[[Any, Any], SupportsFloat]


class Contender(ABC):
    """One way to train a workload. Making one is not timed, so that must not compile the step."""

    @abstractmethod
    def make_step(self) -> Step:
        """Return a function that trains on one batch, and returns the loss before the update."""

    def convert(self, array: np.ndarray) -> Any:
        """Turn part of a batch into the framework's own array, ahead of the timing."""
        return array

    @cached_property
    def step(self) -> Step:
        return self.make_step()

    def train(self, batches: Iterable[Batch]) -> float:
        """Take a step on each batch, and return a loss: that batch's, if there is only one."""
        step, loss = self.step, math.nan
        for x, y in batches:
            loss = float(step(x, y))
        return loss


class Training(Trial):
    checked_repetitions = 5

    def __init__(self, contender: Contender, batches: Iterator[Batch], warm_up: int) -> None:
        self.contender, self.batches, self.warm_up_repetitions = contender, batches, warm_up

    def repeat(self, count: int) -> float:
        loss = self.contender.train(islice(self.batches, count))
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss is {loss}")
        return loss
