"""Measure how our time, compile time and memory grow when the work grows tenfold."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from benchmarks.contenders import COMPILED, PLAIN
from benchmarks.harness.command import (
    add_cases,
    add_rounds,
    race,
    show_heading,
)
from benchmarks.harness.comparison import Comparison, Result
from benchmarks.harness.markdown import duration, mebibytes, table, yes_or_no
from benchmarks.harness.report import Row, problems
from benchmarks.harness.variants import Variants
from benchmarks.suites import dynamic
from benchmarks.tasks.workloads import WORKLOADS, Perceptron, Workload

MOST_GROWTH = 12
SMALL, LARGE = "1x", "10x"

MEASURES: dict[str, tuple[Callable[[Result], float], Callable[[Any], str]]] = {
    "Median step": (lambda result: result.seconds, duration),
    "First step": (lambda result: result.opening.first_seconds, duration),
    "Peak RSS that training adds": (lambda result: result.added_bytes, mebibytes),
}


def tenfold(name: str, small: Workload, contender: str = COMPILED, **larger: Any) -> Variants:
    tasks = {SMALL: small, LARGE: replace(small, **larger)}
    return Variants(name=f"{name}, {contender}", contender=contender, tasks=tasks)


DEEP = Perceptron(name="deep", widths=(32,) * 6, batch_size=32)
TASKS = {
    "batch": tenfold("mlp_mnist, batch 64 to 640", WORKLOADS["mlp_mnist"], batch_size=640),
    "length": tenfold("lstm, 32 to 320 steps", WORKLOADS["lstm"], length=320),
    "depth": tenfold("5 to 50 dense layers", DEEP, widths=(32,) * 51),
    "nodes": tenfold("tree, 32 to 320 leaves", dynamic.TASKS["tree"], PLAIN, leaves=320),
}


def rows(small: Result, large: Result) -> Iterator[Row]:
    for label, (measure, text) in MEASURES.items():
        before, after = measure(small), measure(large)
        growth = (
            [f"{after / before:.1f}x", yes_or_no(after <= MOST_GROWTH * before)]
            if before
            else ["", ""]
        )
        yield label, text(before), text(after), *growth


def describe(comparison: Comparison) -> list[str]:
    blocks = [f"## {comparison.task.name}", *problems(comparison)]
    if comparison.is_sound:
        header = ["Measure", SMALL, LARGE, "Growth", f"Within {MOST_GROWTH}x"]
        blocks.append(table(header, rows(comparison.results[SMALL], comparison.results[LARGE])))
    return blocks


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser, TASKS)
    add_rounds(parser)


def run(arguments: Namespace) -> int:
    show_heading("Tenfold work", arguments.rounds)
    return race([TASKS[name] for name in arguments.cases], arguments.rounds, describe=describe)
