"""Time each family of operations, and its gradient, beside `jax.jit` and PyTorch."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from benchmarks.calling import CallTask
from benchmarks.command import Command, exit_status
from benchmarks.comparison import Arena, Comparison
from benchmarks.contenders import COMPILED, JAX, TORCH_EAGER
from benchmarks.families import FAMILIES
from benchmarks.markdown import show, table, yes_or_no
from benchmarks.report import Row, medians, problems, spread, summary
from benchmarks.trial import Pace

PEERS = {TORCH_EAGER: "operations_torch:operation", JAX: "operations_jax:operation"}
CONTENDERS = PEERS | {COMPILED: "operations_dlplugins:operation"}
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
        ratio, peer = comparison.lead(COMPILED, PEERS), comparison.best(PEERS)
        against, cost = ["", "", ""], ""
        if ratio and peer:
            by_round = spread(results[peer], results[COMPILED])
            against = [f"{ratio:.2f}x", by_round, yes_or_no(ratio >= LEAST_RATIO)]
        if comparison is gradient and value.agrees(COMPILED) and gradient.agrees(COMPILED):
            factor = results[COMPILED].seconds / value.results[COMPILED].seconds
            cost = f"{factor:.1f}x" if factor <= MOST_GRADIENT_COST else f"**{factor:.1f}x**"
        yield label, *times, *against, cost


def main() -> int:
    command = Command("benchmarks.operations", __doc__, FAMILIES, rounds=3)
    command.add_argument("--sides", nargs="+", type=int, choices=PACES, default=list(PACES))
    arguments = command.begin("Operations")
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
            show(*(problem for each in comparisons for problem in problems(each)))
            everything += comparisons
    show("## All sizes", summary(everything, PEERS))
    return exit_status(everything)


if __name__ == "__main__":
    sys.exit(main())
