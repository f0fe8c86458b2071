"""Time a training step on seeded random configurations, beside PyTorch and `jax.jit`."""

import math
import sys
from collections.abc import Collection, Mapping
from dataclasses import replace

from benchmarks.command import Command, exit_status, positive
from benchmarks.comparison import Arena, Comparison
from benchmarks.configurations import PEERS, Configuration, draw_configuration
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


def row(number: int, comparison: Comparison, peers: Collection[str]) -> Row:
    against = ["", ""]
    if (ratio := comparison.lead(COMPILED, peers)) and (peer := comparison.best(peers)):
        against = [f"{ratio:.2f}x", spread(comparison.results[peer], comparison.results[COMPILED])]
    return str(number), str(comparison.task), *medians(comparison, [*peers, COMPILED]), *against


def show_results(
    seed: int, comparisons: Mapping[int, Comparison], peers: Collection[str], notes: str
) -> None:
    header = ["N", "Configuration", *peers, COMPILED, "Times better", "Range"]
    rows = [row(number, comparison, peers) for number, comparison in comparisons.items()]
    everything = list(comparisons.values())
    show(f"## Seed {seed}", table(header, rows), notes, summary(everything, peers))
    show(*(problem for each in everything for problem in problems(each)))


def seeded_command(module: str, description: str | None) -> Command:
    command = Command(module, description, rounds=3)
    command.add_argument("--seed", type=int, default=0, help="(default: %(default)s)")
    command.add_argument("--count", type=positive, default=30, help="(default: %(default)s)")
    command.add_argument("--only", nargs="+", type=positive, metavar="N", help="run these alone")
    return command


def main() -> int:
    command = seeded_command("benchmarks.wide", __doc__)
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
    show_results(arguments.seed, comparisons, PEERS, NOTES)
    return exit_status(comparisons.values())


if __name__ == "__main__":
    sys.exit(main())
