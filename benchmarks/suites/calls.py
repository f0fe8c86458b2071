"""Time what surrounds the arithmetic: a call, a loop's step, compiling a loop, and the import."""

import os
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.contenders import COMPILED, JAX
from benchmarks.harness.calling import Calling, CallTask
from benchmarks.harness.command import (
    add_cases,
    add_rounds,
    race,
    show_heading,
)
from benchmarks.harness.comparison import Comparison
from benchmarks.harness.markdown import duration, table
from benchmarks.harness.report import excess, problems, report
from benchmarks.harness.trial import Target, Task, Trial
from benchmarks.harness.variants import Variants

IMPORT_EXCESS_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class Trivial(CallTask):
    """A function from a NumPy array to a NumPy array."""

    length: int = 4

    @property
    def contenders(self) -> Mapping[str, str]:
        return {JAX: "jax.operations:call", COMPILED: "dlplugins.operations:call"}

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


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser, TASKS)
    add_rounds(parser)


def run(arguments: Namespace) -> int:
    show_heading("Calls", arguments.rounds)
    return race([TASKS[name] for name in arguments.cases], arguments.rounds, describe=describe)
