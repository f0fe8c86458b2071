"""Time a step whose sizes vary against its exact form, and the compiling of large models."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from statistics import median
from time import perf_counter

from benchmarks.harness.command import add_cases, add_rounds, show_heading
from benchmarks.harness.markdown import duration, show, table, yes_or_no
from benchmarks.harness.report import Row
from benchmarks.harness.training import Batch, Step
from benchmarks.tasks.jobs import JOBS

RAGGED = ("text", "tagger", "graphs")
MOST_OVER_EXACT = 1.15
MOST_COMPILING_SECONDS = 3
_BATCHES_TIMED, _STEPS_IN_A_TURN = 4, 5


def varying(rounds: int) -> Iterator[Row]:
    from benchmarks.contenders.dlplugins.sizes import exact_and_varying

    for name in RAGGED:
        ((weights, batches),) = JOBS[name].scaled(0.05).draw_runs()
        for batch in batches[3 : 3 + _BATCHES_TIMED]:
            steps = exact_and_varying(JOBS[name], weights, batches[:3], batch)
            turns = [[_turn(step, batch) for step in steps] for _ in range(rounds)]
            ratio = median(shared / exact for exact, shared in turns)
            x = batch[0][0] if isinstance(batch[0], tuple) else batch[0]
            times = (duration(median(each)) for each in zip(*turns, strict=True))
            yield name, str(x.shape), *times, f"{ratio:.2f}", yes_or_no(ratio <= MOST_OVER_EXACT)


def _turn(step: Step, batch: Batch) -> float:
    step(*batch)
    start = perf_counter()
    for _ in range(_STEPS_IN_A_TURN):
        step(*batch)
    return (perf_counter() - start) / _STEPS_IN_A_TURN


def compiling(rounds: int) -> Iterator[Row]:
    from benchmarks.contenders.dlplugins.sizes import LARGE_MODELS, compiling_seconds

    for name, make in LARGE_MODELS.items():
        seconds = median(compiling_seconds(make) for _ in range(min(rounds, 3)))
        yield name, duration(seconds), yes_or_no(seconds < MOST_COMPILING_SECONDS)


CASES = {
    "varying": (
        varying,
        ["Job", "Input", "Exact", "Varying", "Ratio", f"At most {MOST_OVER_EXACT}"],
    ),
    "compiling": (
        compiling,
        ["Model", "First step, less a later one", f"Under {MOST_COMPILING_SECONDS} s"],
    ),
}


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser, CASES)
    add_rounds(parser, 15)


def run(arguments: Namespace) -> int:
    os.environ["DLPLUGINS_CACHE_DIR"] = ""
    show_heading("Sizes", arguments.rounds)
    for name in arguments.cases:
        rows, header = CASES[name]
        show(f"## {name}", table(header, list(rows(arguments.rounds))))
    return 0
