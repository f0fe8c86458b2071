"""A compiled step on a pool of any size, which takes its orders on standard input."""

import sys
from time import perf_counter

from benchmarks.contenders.dlplugins.steps import Compiled
from benchmarks.tasks.workloads import WORKLOADS
from dlplugins.backends.cpu import target


def serve(name: str, threads: int) -> None:
    """For each number of seconds that it reads, trains that long and prints the mean of a step."""
    target.thread_count = lambda: threads  # No setting gives more threads than processors.
    step, batches = Compiled(WORKLOADS[name]).make_step(), WORKLOADS[name].stream(lambda x: x)
    for _ in range(3):
        step(*next(batches))
    for line in sys.stdin:
        steps, started = 0, perf_counter()
        while (spent := perf_counter() - started) < float(line):
            step(*next(batches))
            steps += 1
        print(spent / steps, flush=True)
