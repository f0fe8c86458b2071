"""Time each family of operations, and its gradient, beside `jax.jit` and PyTorch."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from benchmarks.contenders import COMPILED, JAX, TORCH_EAGER
from benchmarks.harness.calling import CallTask
from benchmarks.harness.command import (
    add_cases,
    add_rounds,
    exit_status,
    show_heading,
)
from benchmarks.harness.comparison import Arena, Comparison
from benchmarks.harness.markdown import show, table, yes_or_no
from benchmarks.harness.report import Row, lead_and_spread, medians, problems, summary
from benchmarks.harness.trial import Pace
from benchmarks.tasks.families import FAMILIES, Family

PEERS = {TORCH_EAGER: "torch.operations:operation", JAX: "jax.operations:operation"}
CONTENDERS = PEERS | {COMPILED: "dlplugins.operations:operation"}
# By the side of the square inputs. Small ones wake no threads, so their turns need little pause.
PACES = {10: Pace(pause=0.01, wake=0.005, turn=0.03), 1000: Pace(wake=0.01, turn=0.04)}
LEAST_RATIO = 1 / 1.5
MOST_GRADIENT_COST = 4


@dataclass(frozen=True, kw_only=True)
class Operation(CallTask):
    """A family's outputs and, with `gradient`, that of half their sum of squares by `x`."""

    family: str
    side: int
    gradient: bool

    @property
    def differentiated(self) -> int:
        """How many of the inputs, from the first on, get a gradient."""
        return int(self.gradient)

    @property
    def function(self) -> Family:
        return FAMILIES[self.family]

    @property
    def contenders(self) -> Mapping[str, str]:
        return CONTENDERS

    def inputs(self) -> tuple[np.ndarray, ...]:
        random = np.random.default_rng(0)
        x, y = random.standard_normal((2, self.side, self.side), dtype=np.float32)
        return x, y, random.integers(self.side, size=self.side)


def make_task(family: str, side: int, gradient: bool) -> Operation:
    name = f"{family}, {side**2:,} elements{', with gradient' * gradient}"
    return Operation(name=name, family=family, side=side, gradient=gradient, pace=PACES[side])


def rows(family: str, value: Comparison, gradient: Comparison) -> Iterator[Row]:
    for label, comparison in ((family, value), (f"{family} and gradient", gradient)):
        results, times = comparison.results, medians(comparison, CONTENDERS)
        lead, cost = comparison.lead(COMPILED, PEERS), ""
        within = yes_or_no(lead >= LEAST_RATIO) if lead else ""
        if comparison is gradient and value.agrees(COMPILED) and gradient.agrees(COMPILED):
            factor = results[COMPILED].seconds / value.results[COMPILED].seconds
            cost = f"{factor:.1f}x" if factor <= MOST_GRADIENT_COST else f"**{factor:.1f}x**"
        yield label, *times, *lead_and_spread(comparison, PEERS), within, cost


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser, FAMILIES)
    add_rounds(parser, 3)
    parser.add_argument("--sides", nargs="+", type=int, choices=PACES, default=list(PACES))


def run(arguments: Namespace) -> int:
    show_heading("Operations", arguments.rounds)
    header = ["Family", *CONTENDERS, "Times better", "Range", "Within 1.5x", "Gradient / value"]
    everything: list[Comparison] = []
    with Arena() as arena:
        for side in arguments.sides:
            comparisons, lines = [], []
            for family in arguments.cases:
                tasks = [make_task(family, side, gradient) for gradient in (False, True)]
                pair = [arena.compare(task, arguments.rounds) for task in tasks]
                comparisons += pair
                lines += rows(family, *pair)
            show(f"## {side**2:,} elements", table(header, lines), summary(comparisons, PEERS))
            show(*problems(*comparisons))
            everything += comparisons
    show("## All sizes", summary(everything, PEERS))
    return exit_status(everything)
