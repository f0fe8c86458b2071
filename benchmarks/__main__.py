"""Time one whole training step in each framework, and print a Markdown report."""

import sys

from benchmarks.command import Command, race
from benchmarks.comparison import Comparison
from benchmarks.contenders import FIT, PLAIN
from benchmarks.report import excess, report
from benchmarks.workloads import CONTENDERS, WORKLOADS

FIT_EXCESS_SECONDS = 15e-6


def describe(comparison: Comparison) -> list[str]:
    return [report(comparison), *excess(comparison, FIT, PLAIN, FIT_EXCESS_SECONDS)]


def main() -> int:
    command = Command("benchmarks", __doc__, WORKLOADS)
    command.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    arguments = command.begin("Training step")
    workloads = [WORKLOADS[name] for name in arguments.cases]
    return race(workloads, arguments.rounds, arguments.contenders, describe)


if __name__ == "__main__":
    sys.exit(main())
