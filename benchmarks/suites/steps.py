"""Time one training step of the seven workloads, beside PyTorch, JAX and PyTensor."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from benchmarks.contenders import COMPILED, FIT, PLAIN
from benchmarks.harness.command import (
    add_cases,
    add_contenders,
    add_rounds,
    exit_status,
    show_heading,
)
from benchmarks.harness.comparison import Comparison, compare
from benchmarks.harness.markdown import show
from benchmarks.harness.report import excess, report
from benchmarks.tasks.sgemm import measure_rate, share_of_rate
from benchmarks.tasks.workloads import CONTENDERS, PEERS, WORKLOADS

FIT_EXCESS_SECONDS = 15e-6


def describe(comparison: Comparison, sgemm_rate: float) -> list[str]:
    return [
        report(comparison),
        *share_of_rate(comparison, sgemm_rate),
        *excess(comparison, FIT, PLAIN, FIT_EXCESS_SECONDS),
    ]


def chart(comparisons: list[Comparison], path: Path) -> None:
    """A workload with no sound ratio has no bar."""
    from benchmarks.harness.chart import draw_chart  # Nothing else here needs matplotlib.

    leads = {each.task.name: lead for each in comparisons if (lead := each.lead(COMPILED, PEERS))}
    draw_chart(leads, [WORKLOADS[name].compiled_target for name in leads], path)


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser, WORKLOADS)
    add_rounds(parser)
    add_contenders(parser, CONTENDERS)
    parser.add_argument(
        "--chart", type=Path, metavar="FILE.svg", help="draw the compiled step's ratios"
    )


def run(arguments: Namespace) -> int:
    show_heading("Training step", arguments.rounds)
    sgemm_rate, comparisons = measure_rate(arguments.rounds), []
    for name in arguments.cases:
        comparisons.append(compare(WORKLOADS[name], arguments.rounds, arguments.contenders))
        show(*describe(comparisons[-1], sgemm_rate))
    if arguments.chart:
        chart(comparisons, arguments.chart)
    return exit_status(comparisons)
