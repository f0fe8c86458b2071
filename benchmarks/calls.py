"""Time what surrounds the arithmetic: a call, a loop's step, compiling a loop, and the import."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.calling import Calling, CallTask
from benchmarks.command import Command, race
from benchmarks.comparison import Comparison
from benchmarks.contenders import COMPILED, JAX
from benchmarks.markdown import duration, table
from benchmarks.report import excess, problems, report
from benchmarks.trial import Target, Task, Trial
from benchmarks.variants import Variants

IMPORT_EXCESS_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class Trivial(CallTask):
    """A function from a NumPy array to a NumPy array."""

    length: int = 4

    @property
    def contenders(self) -> Mapping[str, str]:
        return {JAX: "operations_jax:call", COMPILED: "operations_dlplugins:call"}

    def targets(self) -> Sequence[Target]:
        return [Target(COMPILED, (JAX,), 2)]

    def inputs(self) -> np.ndarray:
        return np.random.default_rng(0).standard_normal(self.length, dtype=np.float32)

    def compute(self, xp: Any, x: Any) -> Any:
        return x + 1


@dataclass(frozen=True, kw_only=True)
class ScalarScan(Trivial):
    """A moving average, whose every step waits for the one before."""

    def compute(self, xp: Any, x: Any) -> Any:
        return xp.scan(lambda carry, item: (0.9 * carry + item,) * 2, np.float32(0), x)[1]


@dataclass(frozen=True, kw_only=True)
class Import(Task):
    """A new interpreter that imports one module, with bytecode cached as it is once installed."""

    unit = "start"

    @property
    def contenders(self) -> Mapping[str, str]:
        return dict.fromkeys(["numpy", "dlplugins"], "")

    def trial(self, contender: str) -> Trial:
        cache, command = TemporaryDirectory(), [sys.executable, "-c", f"import {contender}"]

        def start() -> int:
            # An empty value counts as unset. The directory lasts as long as this function does.
            settings = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache.name}
            return subprocess.check_call(command, env=os.environ | settings)

        start()
        return Calling(start, checked=1, warm_up=0)


SCANS = {f"{10**power:,}": ScalarScan(name="scan", length=10**power) for power in range(1, 7)}
TASKS = {
    "trivial": Trivial(name="A trivial call"),
    "scan": ScalarScan(name="A scalar scan of 10,000 steps", length=10_000),
    "compile": Variants(name="Compiling a scan", contender=COMPILED, tasks=SCANS),
    "import": Import(name="Import"),
}


def describe(comparison: Comparison) -> list[str]:
    if not isinstance(comparison.task, Variants):
        return [
            report(comparison),
            *excess(comparison, "dlplugins", "numpy", IMPORT_EXCESS_SECONDS),
        ]
    rows = [
        (length, duration(each.opening.first_seconds - each.seconds), duration(each.seconds))
        for length, each in comparison.results.items()
    ]
    header = ["Steps", "First call, less a later one", "Median call"]
    return [f"## {comparison.task.name}", table(header, rows), *problems(comparison)]


def main() -> int:
    arguments = Command("benchmarks.calls", __doc__, TASKS).begin("Calls")
    return race([TASKS[name] for name in arguments.cases], arguments.rounds, describe=describe)


if __name__ == "__main__":
    sys.exit(main())
