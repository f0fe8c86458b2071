"""What is raced, and what can be measured of one contender's attempt from inside its process."""

import resource
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from time import perf_counter
from typing import Any, ClassVar, Literal

import numpy as np

Measure = Literal["time", "first", "memory"]
Precision = Literal["float32", "bfloat16", "int8"]


@dataclass(frozen=True)
class Pace:
    """The seconds of a turn: idle, then running untimed, then timed."""

    # Thread pools spin before they sleep: OpenBLAS's for about a tenth of a second.
    pause: float = 0.15
    wake: float = 0.03
    turn: float = 0.2


@dataclass(frozen=True)
class Target:
    """How many times better `ours` should be than the best of `peers`."""

    ours: str
    peers: tuple[str, ...]
    ratio: float
    measure: Measure = "time"


@dataclass(frozen=True)
class Opening:
    first_seconds: float
    checked: list[np.ndarray]
    """What all contenders must agree on."""
    earlier_peak_bytes: int


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """Work described without any framework, so that it can be sent to each contender's process."""

    name: str
    tolerance: float = 1e-4
    precision: Precision = "float32"
    """Of products' factors, for the contenders that have a choice."""
    pace: Pace = field(default_factory=Pace)

    unit: ClassVar[str]
    """What one repetition is called."""

    @property
    @abstractmethod
    def contenders(self) -> Mapping[str, str]:
        """Each one's `framework.module:name` in `contenders/`. Peers come first, to be the reference."""

    @abstractmethod
    def trial(self, contender: str) -> "Trial": ...

    def targets(self) -> Sequence[Target]:
        return ()

    def load(self, contender: str) -> Any:
        """Import a contender, and with it one framework alone."""
        return resolve_name(f"benchmarks.contenders.{self.contenders[contender]}")

    def build(self, contender: str) -> Any:
        return self.load(contender)(self)


class Trial(ABC):
    checked_repetitions = 1
    warm_up_repetitions = 0

    @abstractmethod
    def repeat(self, count: int) -> Any:
        """Do the work `count` times, and return the last result: a value, or a tuple of them."""

    def start(self) -> Opening:
        """Compile, collect the results that are compared, and warm up."""
        earlier_peak_bytes = self.peak_resident_bytes()
        started = perf_counter()
        results = [self.repeat(1)]
        first_seconds = perf_counter() - started
        results += [self.repeat(1) for _ in range(self.checked_repetitions - 1)]
        if self.warm_up_repetitions:
            self.repeat(self.warm_up_repetitions)
        checked = [
            np.asarray(part)
            for result in results
            for part in (result if isinstance(result, tuple) else [result])
        ]
        return Opening(first_seconds, checked, earlier_peak_bytes)

    def time_turn(self, pace: Pace) -> float:
        """Return a repetition's mean seconds, once threads and caches have recovered from idling."""
        self.time_for(pace.wake)
        return self.time_for(pace.turn)

    def time_for(self, seconds: float) -> float:
        started, count, elapsed = perf_counter(), 0, 0.0
        while elapsed < seconds:
            # Growing strides keep the clock's own cost out of work that takes a microsecond.
            stride = 1 + count // 4
            self.repeat(stride)
            count += stride
            elapsed = perf_counter() - started
        return elapsed / count

    def peak_resident_bytes(self) -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    def resident_bytes(self) -> int:
        """Return the resident memory now. Linux only."""
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
