"""Race contenders on one workload, in turns, so that the machine's noise falls on all alike."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from benchmarks.training import Opening, Training
from benchmarks.worker import ContenderError, Worker
from benchmarks.workloads import Workload

# Thread pools spin before they sleep: OpenBLAS's for about a tenth of a second.
PAUSE_SECONDS = 0.15


@dataclass
class Result:
    opening: Opening
    round_seconds: list[float] = field(default_factory=list)
    peak_resident_bytes: int = 0

    @property
    def step_seconds(self) -> float:
        return median(self.round_seconds)


@dataclass
class Comparison:
    workload: Workload
    results: dict[str, Result] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def dropping_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except ContenderError as error:
            self.results.pop(name, None)
            self.errors[name] = str(error)

    def loss_difference(self, name: str) -> float:
        """Return how far, relatively, a contender's first losses are from the first contender's."""
        reference = np.array(next(iter(self.results.values())).opening.losses)
        return float(np.abs(self.results[name].opening.losses / reference - 1).max())

    def agrees(self, name: str) -> bool:
        return self.loss_difference(name) <= self.workload.loss_tolerance

    @property
    def is_sound(self) -> bool:
        return not self.errors and all(map(self.agrees, self.results))


def compare(workload: Workload, names: Sequence[str], rounds: int) -> Comparison:
    comparison = Comparison(workload)
    results = comparison.results
    with ExitStack() as stack:
        workers = {}
        # One at a time, because the first step is timed too.
        for name in names:
            print(f"{workload.name}: starting {name}", file=sys.stderr)
            workers[name] = stack.enter_context(closing(Worker(name, workload)))
            with comparison.dropping_on_failure(name):
                results[name] = Result(workers[name].call(Training.start))
        for _ in range(rounds):
            for name, result in list(results.items()):
                time.sleep(PAUSE_SECONDS)
                with comparison.dropping_on_failure(name):
                    result.round_seconds.append(workers[name].call(Training.time_turn))
                    result.peak_resident_bytes = workers[name].call(Training.peak_resident_bytes)
    return comparison
