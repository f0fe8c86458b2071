"""Time one whole training step in each framework, and print a Markdown report."""

import sys
from pathlib import Path

from benchmarks.command import Command, exit_status
from benchmarks.comparison import Comparison, compare
from benchmarks.contenders import FIT, PLAIN
from benchmarks.markdown import show
from benchmarks.report import excess, report
from benchmarks.sgemm import measure_rate, share_of_rate
from benchmarks.workloads import CONTENDERS, WORKLOADS

FIT_EXCESS_SECONDS = 15e-6


def describe(comparison: Comparison, sgemm_rate: float) -> list[str]:
    return [
        report(comparison),
        *share_of_rate(comparison, sgemm_rate),
        *excess(comparison, FIT, PLAIN, FIT_EXCESS_SECONDS),
    ]


def main() -> int:
    command = Command("benchmarks", __doc__, WORKLOADS)
    command.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    command.add_argument(
        "--chart", type=Path, metavar="FILE.svg", help="draw the compiled step's ratios"
    )
    arguments = command.begin("Training step")
    sgemm_rate, comparisons = measure_rate(arguments.rounds), []
    for name in arguments.cases:
        comparisons.append(compare(WORKLOADS[name], arguments.rounds, arguments.contenders))
        show(*describe(comparisons[-1], sgemm_rate))
    if arguments.chart:
        from benchmarks.chart import draw_chart  # Nothing else here needs matplotlib.

        draw_chart(comparisons, arguments.chart)
    return exit_status(comparisons)


if __name__ == "__main__":
    sys.exit(main())
