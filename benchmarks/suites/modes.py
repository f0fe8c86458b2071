"""Time a `dlplugins.tf1` descent step in forward and reverse mode, by the number of parameters."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness.calling import CallTask
from benchmarks.harness.command import (
    add_rounds,
    exit_status,
    positive,
    show_heading,
)
from benchmarks.harness.comparison import Arena, Comparison
from benchmarks.harness.markdown import duration, show, table
from benchmarks.harness.report import Row, problems, spread

MODES = {"reverse": "dlplugins.modes:reverse", "forward": "dlplugins.modes:forward"}
PARAMETERS = (1, 3, 10, 30, 100, 300, 1000)
EXAMPLES = 256


@dataclass(frozen=True, kw_only=True)
class Regression(CallTask):
    """A sigmoid of a linear function, fitted by least squares."""

    parameters: int
    checked_calls: int = 5
    # Enough for the step to be compiled.
    warm_up_calls: int = 45

    @property
    def contenders(self) -> Mapping[str, str]:
        return MODES

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(0)
        x = random.standard_normal((EXAMPLES, self.parameters)) / self.parameters**0.5
        return x, random.uniform(size=(EXAMPLES, 1))


def row(parameters: int, comparison: Comparison) -> Row:
    reverse, forward = (comparison.results[mode] for mode in MODES)
    times = duration(reverse.seconds), duration(forward.seconds)
    ratio = f"{forward.seconds / reverse.seconds:.2f}x"
    return f"{parameters:,}", *times, ratio, spread(forward, reverse)


def plot(comparisons: Mapping[int, Comparison], path: Path) -> None:
    # Only a plot needs matplotlib.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Parameters", ylabel="Seconds a step")
    for mode in MODES:
        seconds = [comparison.results[mode].seconds for comparison in comparisons.values()]
        axes.loglog(list(comparisons), seconds, marker="o", label=f"{mode} mode")
    axes.legend()
    figure.savefig(path, dpi=150)


def add_arguments(parser: ArgumentParser) -> None:
    add_rounds(parser, 5)
    parser.add_argument("--parameters", nargs="+", type=positive, default=PARAMETERS, metavar="N")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the table")


def run(arguments: Namespace) -> int:
    show_heading("Forward and reverse mode", arguments.rounds)
    comparisons = {}
    with Arena() as arena:
        for count in sorted(arguments.parameters):
            task = Regression(name=f"{count} parameters", parameters=count)
            comparisons[count] = arena.compare(task, arguments.rounds)
    sound = {count: each for count, each in comparisons.items() if each.is_sound}
    header = ["Parameters", *MODES, "Forward / reverse", "Range over rounds"]
    show(table(header, [row(*each) for each in sound.items()]))
    show(*problems(*comparisons.values()))
    if arguments.plot and sound:
        plot(sound, arguments.plot)
    return exit_status(comparisons.values())
