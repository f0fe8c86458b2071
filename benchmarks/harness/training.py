"""One contender training: step after step of a workload, or the whole of a job."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, SupportsFloat

import numpy as np

from benchmarks.harness.trial import Opening, Trial

Batch = tuple[Any, Any]
Step = Callable[[Any, Any], SupportsFloat]


class Contender(ABC):
    """One way to train a workload. Making one is not timed, so that must not compile the step."""

    @abstractmethod
    def make_step(self) -> Step:
        """Return a function that trains on one batch, and returns the loss before the update."""

    @staticmethod
    def convert(array: np.ndarray) -> Any:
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
        return finite(self.contender.train(islice(self.batches, count)))


class WholeJob(Trial):
    """It can be done once. A job's contender is made from the job and one model's weights."""

    def __init__(self, contender: type[Contender], job: Any) -> None:
        self.imported_bytes = self.peak_resident_bytes()
        self.make, self.checked_steps = partial(contender, job), job.checked_steps
        self.runs = job.draw_runs()
        for _, batches in self.runs:
            # In place, so that a framework that copies never holds all the data twice.
            for index, batch in enumerate(batches):
                batches[index] = map_arrays(contender.convert, batch)

    def start(self) -> Opening:
        return replace(super().start(), earlier_peak_bytes=self.imported_bytes)

    def repeat(self, count: int) -> tuple[float, ...]:
        """Return the first losses of each model."""
        first_losses: list[float] = []
        while self.runs:
            weights, batches = self.runs.pop(0)
            trainee = self.make(weights)
            del weights  # The model has its own.
            losses = [finite(float(trainee.step(x, y))) for x, y in batches]
            first_losses += losses[: self.checked_steps]
        return tuple(first_losses)


def map_arrays(function: Callable[[np.ndarray], Any], tree: Any) -> Any:
    if isinstance(tree, tuple):
        return tuple(map_arrays(function, part) for part in tree)
    return function(tree)


def finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise FloatingPointError(f"the loss is {loss}")
    return loss
