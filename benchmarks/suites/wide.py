"""Time a training step on seeded random configurations, beside PyTorch and `jax.jit`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Mapping

from benchmarks.contenders import COMPILED
from benchmarks.harness.command import (
    add_rounds,
    add_seed,
    exit_status,
    positive,
    show_heading,
)
from benchmarks.harness.comparison import Arena, Comparison
from benchmarks.harness.markdown import show, table
from benchmarks.harness.report import Row, lead_and_spread, medians, problems, summary
from benchmarks.tasks.configurations import PEERS, Configuration, draw_configuration

NOTES = (
    "`+(...)` is a residual block. PyTorch has no Lion. Where there is dropout, the first losses "
    "were compared with it off, and the step was timed with it on."
)


def measure(arena: Arena, configuration: Configuration, rounds: int) -> Comparison:
    if not configuration.dropout:
        return arena.compare(configuration, rounds)
    check = arena.compare(configuration.without_dropout(), rounds=0)
    return arena.compare(configuration, rounds, check.results).checked_by(check)


def row(number: int, comparison: Comparison, peers: Collection[str]) -> Row:
    against = lead_and_spread(comparison, peers)
    return str(number), str(comparison.task), *medians(comparison, [*peers, COMPILED]), *against


def show_results(
    seed: int, comparisons: Mapping[int, Comparison], peers: Collection[str], notes: str
) -> None:
    header = ["N", "Configuration", *peers, COMPILED, "Times better", "Range"]
    rows = [row(number, comparison, peers) for number, comparison in comparisons.items()]
    everything = list(comparisons.values())
    show(f"## Seed {seed}", table(header, rows), notes, summary(everything, peers))
    show(*problems(*everything))


def add_selection(parser: ArgumentParser) -> None:
    add_rounds(parser, 3)
    add_seed(parser)
    parser.add_argument("--count", type=positive, default=30, help="(default: %(default)s)")
    parser.add_argument("--only", nargs="+", type=positive, metavar="N", help="run these alone")


def selected(arguments: Namespace) -> dict[int, Configuration]:
    numbers = arguments.only or range(1, arguments.count + 1)
    return {number: draw_configuration(arguments.seed, number) for number in numbers}


def add_arguments(parser: ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument(
        "--explain", type=positive, metavar="N", help="profile our kernels on this one, and stop"
    )


def run(arguments: Namespace) -> int:
    show_heading("Random configurations", arguments.rounds)
    if arguments.explain:
        configuration = draw_configuration(arguments.seed, arguments.explain)
        show(str(configuration), f"```\n{configuration.build(COMPILED).explain()}\n```")
        return 0
    with Arena() as arena:
        comparisons = {
            number: measure(arena, each, arguments.rounds)
            for number, each in selected(arguments).items()
        }
    show_results(arguments.seed, comparisons, PEERS, NOTES)
    return exit_status(comparisons.values())
