"""One contender training one workload, and what can be measured of it from inside its process."""

import math
import resource
import sys
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter

from benchmarks.contenders import load_contender
from benchmarks.workloads import Workload

CHECKED_STEPS = 5
# Enough for the plain loop, which compiles a graph only once it has repeated.
WARM_UP_STEPS = 50
WAKE_SECONDS = 0.03
TURN_SECONDS = 0.2


@dataclass(frozen=True)
class Opening:
    first_step_seconds: float
    losses: list[float]


class Training:
    def __init__(self, contender_name: str, workload: Workload) -> None:
        self.contender = load_contender(contender_name)(workload)
        batches = workload.batches()
        # Batches share their inputs, and must go on sharing them in a framework that copies.
        arrays = {id(array): array for batch in batches for array in batch}
        converted = {key: self.contender.convert(array) for key, array in arrays.items()}
        self.batches = cycle([(converted[id(x)], converted[id(y)]) for x, y in batches])

    def start(self) -> Opening:
        """Compile, take the steps whose losses are compared, and warm up."""
        started = perf_counter()
        self.step = self.contender.make_step()
        losses = [self.train(1)]
        first_step_seconds = perf_counter() - started
        losses += [self.train(1) for _ in range(CHECKED_STEPS - 1)]
        self.train(WARM_UP_STEPS - CHECKED_STEPS)
        return Opening(first_step_seconds, losses)

    def train(self, steps: int) -> float:
        """Take some steps and return the last loss."""
        step, loss = self.step, math.nan
        for x, y in islice(self.batches, steps):
            loss = float(step(x, y))
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss is {loss}")
        return loss

    def time_turn(self) -> float:
        """Return the mean seconds a step, once threads and caches have recovered from idling."""
        self.time_steps_for(WAKE_SECONDS)
        return self.time_steps_for(TURN_SECONDS)

    def time_steps_for(self, seconds: float) -> float:
        started, steps, elapsed = perf_counter(), 0, 0.0
        while elapsed < seconds:
            # Growing strides keep the clock's own cost out of steps that take a microsecond.
            stride = 1 + steps // 4
            self.train(stride)
            steps += stride
            elapsed = perf_counter() - started
        return elapsed / steps

    def peak_resident_bytes(self) -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    def resident_bytes(self) -> int:
        """Return the resident memory now. Linux only."""
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
