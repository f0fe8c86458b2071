"""Time transposed convolution and indexing at real sizes, beside PyTorch."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence

from benchmarks.contenders import COMPILED, TORCH_EAGER
from benchmarks.harness.command import (
    add_cases,
    add_contenders,
    add_rounds,
    exit_status,
    show_heading,
)
from benchmarks.harness.comparison import Comparison, compare
from benchmarks.harness.markdown import mebibytes, show, table, yes_or_no
from benchmarks.harness.report import Row, lead_and_spread, medians, problems
from benchmarks.tasks import kernels

CONTENDERS = (TORCH_EAGER, COMPILED)
CASES = {
    "transposed_32": [kernels.upsampling(channels=21, side=8, stride=32)],
    "transposed_8": [kernels.upsampling(channels=21, side=32, stride=8)],
    "lookup": [kernels.lookup(kernels.before_the_loop), kernels.lookup(kernels.inside_the_loop)],
    "carry": [kernels.filling(100), kernels.filling(1000)],
    "cache": [
        kernels.CacheWrite(name=f"{count:,} positions", positions=count) for count in (2048, 32_768)
    ],
    "graph": [*kernels.graph_kernels(800, 2400), *kernels.graph_kernels(20_000, 200_000)],
}
# Of our time on a case's second task over its first: only the rows that are touched may cost.
MOST_GROWTH = {"lookup": 1.5, "carry": 12, "cache": 1.5}
HEADER = (
    *("Task", *CONTENDERS, "Times better", "Range"),
    *(f"Peak RSS added, {name}" for name in CONTENDERS),
)


def row(comparison: Comparison) -> Row:
    results = comparison.results
    added = [mebibytes(results[name].added_bytes) if name in results else "" for name in CONTENDERS]
    against = lead_and_spread(comparison, [TORCH_EAGER])
    return comparison.task.name, *medians(comparison, CONTENDERS), *against, *added


def growth(case: str, comparisons: Sequence[Comparison]) -> Iterator[str]:
    if case in MOST_GROWTH and all(each.agrees(COMPILED) for each in comparisons):
        first, second = (each.results[COMPILED].seconds for each in comparisons)
        yield (
            f"Ours takes {second / first:.2f} times as long on the second. Target: at most "
            f"{MOST_GROWTH[case]}. Met: {yes_or_no(second <= MOST_GROWTH[case] * first)}."
        )


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser, CASES)
    add_rounds(parser, 3)
    add_contenders(parser, CONTENDERS)


def run(arguments: Namespace) -> int:
    show_heading("Kernels", arguments.rounds)
    everything = []
    for case in arguments.cases:
        comparisons = [
            compare(task, arguments.rounds, arguments.contenders) for task in CASES[case]
        ]
        show(f"## {case}", table(HEADER, map(row, comparisons)))
        show(*growth(case, comparisons), *problems(*comparisons))
        everything += comparisons
    return exit_status(everything)
