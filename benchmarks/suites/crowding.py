"""Time a step on more threads than there are cores, alone and beside a busy process."""

import os
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import mean

import psutil

from benchmarks.harness.command import add_cases, add_rounds, show_heading
from benchmarks.harness.markdown import duration, show, table
from benchmarks.tasks.workloads import WORKLOADS

SERVER = "benchmarks.contenders.dlplugins.crowding"
CORES, THREADS = 2, (1, 2, 16)
TURN_SECONDS = 0.5
MOST_SLOWDOWN = 2


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: 0"]))
            stack.callback(busy.kill)
        yield


def measure(name: str, rounds: int) -> Iterator[tuple[int, list[float]]]:
    """For each number of busy processes, a step's mean on each pool. A median would hide stalls."""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}

    def turn(job: subprocess.Popen) -> float:
        print(TURN_SECONDS, file=job.stdin)
        return float(job.stdout.readline())

    with ExitStack() as stack:
        jobs = []
        for threads in THREADS:
            command = [sys.executable, "-c", f"import {SERVER} as s; s.serve({name!r}, {threads})"]
            jobs.append(stack.enter_context(subprocess.Popen(command, env=environment, **options)))
            turn(jobs[-1])
        for busy in range(CORES + 1):
            with busy_processes(busy):
                turns = [list(map(turn, jobs)) for _ in range(rounds)]
            yield busy, [mean(each) for each in zip(*turns, strict=True)]


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser, WORKLOADS)
    add_rounds(parser, 3)


def run(arguments: Namespace) -> int:
    process = psutil.Process()
    if hasattr(process, "cpu_affinity"):
        process.cpu_affinity(process.cpu_affinity()[:CORES])
    show_heading("Crowded cores", arguments.rounds)
    rows = []
    for name in arguments.cases:
        for busy, (one, *more) in measure(name, arguments.rounds):
            slowdowns = (f"{each / one:.2f}" for each in more)
            rows.append([name, str(busy), duration(one), *slowdowns, str(MOST_SLOWDOWN)])
    pools = (f"Times as long on {threads}" for threads in THREADS[1:])
    show(table(["Workload", "Busy processes", "One thread", *pools, "At most"], rows))
    return 0
