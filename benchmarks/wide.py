"""Time a training step on seeded random configurations, beside PyTorch and `jax.jit`."""

import math
import sys
from dataclasses import replace

from benchmarks.command import Command, exit_status, positive
from benchmarks.comparison import Arena, Comparison
from benchmarks.configurations import CONTENDERS, PEERS, Configuration, draw_configuration
from benchmarks.contenders import COMPILED
from benchmarks.markdown import show, table
from benchmarks.report import Row, medians, problems, spread, summary

NOTES = (
    "`+(...)` is a residual block. PyTorch has no Lion. Where there is dropout, the first losses "
    "were compared with it off, and the step was timed with it on."
)


def measure(arena: Arena, configuration: Configuration, rounds: int) -> Comparison:
    if not configuration.dropout:
        return arena.compare(configuration, rounds)
    # Each framework draws masks of its own, so the losses can agree only without them.
    check = arena.compare(configuration.without_dropout(), rounds=0)
    timed = arena.compare(replace(configuration, tolerance=math.inf), rounds, check.results)
    return Comparison(configuration, timed.results, check.differences, check.errors | timed.errors)


def row(number: int, comparison: Comparison) -> Row:
    against = ["", ""]
    if (ratio := comparison.lead(COMPILED, PEERS)) and (peer := comparison.best(PEERS)):
        against = [f"{ratio:.2f}x", spread(comparison.results[peer], comparison.results[COMPILED])]
    return str(number), str(comparison.task), *medians(comparison, CONTENDERS), *against


def main() -> int:
    command = Command("benchmarks.wide", __doc__, rounds=3)
    command.add_argument("--seed", type=int, default=0, help="(default: %(default)s)")
    command.add_argument("--count", type=positive, default=30, help="(default: %(default)s)")
    command.add_argument("--only", nargs="+", type=positive, metavar="N", help="run these alone")
    command.add_argument(
        "--explain", type=positive, metavar="N", help="profile our kernels on this one, and stop"
    )
    arguments = command.begin("Random configurations")
    if arguments.explain:
        configuration = draw_configuration(arguments.seed, arguments.explain)
        show(str(configuration), f"```\n{configuration.build(COMPILED).explain()}\n```")
        return 0
    with Arena() as arena:
        comparisons = {
            number: measure(arena, draw_configuration(arguments.seed, number), arguments.rounds)
            for number in arguments.only or range(1, arguments.count + 1)
        }
    header = ["N", "Configuration", *CONTENDERS, "Times better", "Range"]
    rows = [row(number, comparison) for number, comparison in comparisons.items()]
    everything = list(comparisons.values())
    show(f"## Seed {arguments.seed}", table(header, rows), NOTES, summary(everything, PEERS))
    show(*(problem for each in everything for problem in problems(each)))
    return exit_status(everything)


if __name__ == "__main__":
    sys.exit(main())
