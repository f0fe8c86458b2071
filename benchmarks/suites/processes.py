"""Time `Trainer.fit` on one thread and on two, beside a second job, and as two MPI ranks."""

import os
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.harness.command import (
    add_cases,
    add_rounds,
    show_heading,
)
from benchmarks.harness.markdown import duration, show, table
from benchmarks.tasks.workloads import WORKLOADS

SERVER = "benchmarks.contenders.dlplugins.processes"
TURN_SECONDS = 3.0  # A turn is one `fit`, which starts by sending every rank the model.


class Setup(NamedTuple):
    threads: int
    jobs: int = 1
    ranks: int = 1


SETUPS = {
    "one thread": Setup(threads=1),
    "two threads": Setup(threads=2),
    "two jobs at once, of two threads each": Setup(threads=2, jobs=2),
    "two ranks of one thread": Setup(threads=1, ranks=2),
}


def turns(name: str, setup: Setup, steps: int) -> Iterator[tuple[float, float]]:
    """The first loss after compiling, beside a step's seconds. Waiting ranks spin, so none lives on."""
    launcher = [Path(sys.executable).with_name("mpiexec"), "-bind-to", "core", "-n", "2"] * (
        setup.ranks > 1
    )
    script = f"from {SERVER} import serve; serve({name!r}, {setup.ranks})"
    environment = os.environ | {"OMP_NUM_THREADS": str(setup.threads), "OPENBLAS_NUM_THREADS": "1"}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with ExitStack() as stack:
        command = [*launcher, sys.executable, "-c", script]
        jobs = [
            stack.enter_context(subprocess.Popen(command, env=environment, **options))
            for _ in range(setup.jobs)
        ]

        def take(count: int) -> list[list[float]]:
            for job in jobs:
                print(count, file=job.stdin)
            return [list(map(float, job.stdout.readline().split())) for job in jobs]

        loss = take(5)[0][1]
        for _ in range(2):
            yield loss, max(seconds for seconds, _ in take(steps))
        for job in jobs:
            print(file=job.stdin)


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser, WORKLOADS)
    add_rounds(parser, 3)


def run(arguments: Namespace) -> int:
    show_heading("Threads and processes", arguments.rounds)
    agree = True
    for name in arguments.cases:
        quickest = min(seconds for _, seconds in turns(name, Setup(threads=2), steps=5))
        steps = max(round(TURN_SECONDS / quickest), 5)
        found: dict[str, list[tuple[float, float]]] = {title: [] for title in SETUPS}
        for _ in range(arguments.rounds):
            for title, setup in SETUPS.items():
                found[title] += turns(name, setup, steps)
        times = {title: [seconds for _, seconds in each] for title, each in found.items()}
        losses = [loss for each in found.values() for loss, _ in each]
        agree &= max(losses) - min(losses) <= WORKLOADS[name].tolerance * max(losses)
        alone = median(times["one thread"])
        rows = [
            [
                title,
                duration(median(each)),
                f"{duration(min(each))} to {duration(max(each))}",
                f"{alone / median(each):.2f}x",
            ]
            for title, each in times.items()
        ]
        headings = ["Setup", "Median step", "Range", "Times as fast as one thread"]
        show(f"## {name}", table(headings, rows), f"Losses: {min(losses):.6f} to {max(losses):.6f}")
    return 0 if agree else 1
