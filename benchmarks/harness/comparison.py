"""Race contenders on a task, in turns, so that the machine's noise falls on all alike."""

import math
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from benchmarks.harness.trial import Measure, Opening, Task, Trial
from benchmarks.harness.worker import ContenderError, Worker


@dataclass
class Result:
    opening: Opening
    round_seconds: list[float] = field(default_factory=list)
    peak_resident_bytes: int = 0

    @property
    def seconds(self) -> float:
        return median(self.round_seconds)

    @property
    def added_bytes(self) -> int:
        """How far the work raised the peak of resident memory."""
        return self.peak_resident_bytes - self.opening.earlier_peak_bytes

    def figure(self, measure: Measure) -> float:
        return {
            "time": self.seconds,
            "first": self.opening.first_seconds,
            "memory": self.peak_resident_bytes,
        }[measure]


def relative_difference(reference: np.ndarray, other: np.ndarray) -> float:
    if reference.shape != other.shape:
        return math.inf
    return float(np.abs(other - reference).max() / (np.abs(reference).max() or 1))


@dataclass
class Comparison:
    task: Task
    results: dict[str, Result] = field(default_factory=dict)
    differences: dict[str, float] = field(default_factory=dict)
    """How far, relatively, each contender's first results are from the first contender's."""
    errors: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def dropping_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except ContenderError as error:
            self.results.pop(name, None)
            self.errors[name] = str(error)

    def check_results(self) -> None:
        """Fill in `differences`, and let go of the arrays, which may be large."""
        checked = {name: result.opening.checked for name, result in self.results.items()}
        reference = next(iter(checked.values()), [])
        for name, arrays in checked.items():
            parts = list(map(relative_difference, reference, arrays))
            complete = len(arrays) == len(reference)
            self.differences[name] = float(np.max(parts, initial=0)) if complete else math.inf
        for arrays in checked.values():
            arrays.clear()

    def checked_by(self, check: "Comparison") -> "Comparison":
        """These times, with the verdict of a run without dropout, whose masks would differ."""
        return Comparison(self.task, self.results, check.differences, check.errors | self.errors)

    def agrees(self, name: str) -> bool:
        """A contender that failed, or that computes something else, has no speed to compare."""
        return name in self.results and self.differences[name] <= self.task.tolerance

    def best(self, names: Iterable[str], measure: Measure = "time") -> str | None:
        sound = filter(self.agrees, names)
        return min(sound, key=lambda name: self.results[name].figure(measure), default=None)

    def lead(self, ours: str, peers: Iterable[str]) -> float | None:
        """Return how many times faster `ours` is than the fastest of `peers`."""
        peer = self.best(peers)
        if peer is None or not self.agrees(ours):
            return None
        return self.results[peer].seconds / self.results[ours].seconds

    @property
    def is_sound(self) -> bool:
        return not self.errors and all(map(self.agrees, self.results))


class Arena(ExitStack):
    """A process for each contender, kept from one task to the next."""

    def __init__(self) -> None:
        super().__init__()
        self.workers: dict[str, Worker] = {}

    def worker(self, name: str) -> Worker:
        if name not in self.workers or not self.workers[name].process.is_alive():
            self.workers[name] = self.enter_context(closing(Worker()))
        return self.workers[name]

    def compare(self, task: Task, rounds: int, only: Collection[str] | None = None) -> Comparison:
        comparison = Comparison(task)
        results = comparison.results
        # One at a time, because the first repetition is timed too.
        for name in task.contenders:
            if only is None or name in only:
                print(f"{task.name}: starting {name}", file=sys.stderr)
                with comparison.dropping_on_failure(name):
                    results[name] = Result(self.worker(name).start(task, name))
        comparison.check_results()
        for _ in range(rounds):
            for name, result in list(results.items()):
                time.sleep(task.pace.pause)
                worker = self.workers[name]
                with comparison.dropping_on_failure(name):
                    result.round_seconds.append(worker.call(Trial.time_turn, task.pace))
                    result.peak_resident_bytes = worker.call(Trial.peak_resident_bytes)
        return comparison


def compare(task: Task, rounds: int, only: Collection[str] | None = None) -> Comparison:
    """Race in fresh processes, so that first times and memory owe nothing to an earlier task."""
    with Arena() as arena:
        return arena.compare(task, rounds, only)
