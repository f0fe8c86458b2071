"""Time a training step on seeded random configurations, beside PyTorch and `jax.jit`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Collection, Mapping

from benchmarks.contenders import COMPILED
from benchmarks.harness.command import (
    add_contenders,
    add_rounds,
    add_seed,
    exit_status,
    positive,
    show_heading,
)
from benchmarks.harness.comparison import Arena, Comparison
from benchmarks.harness.markdown import show, table, yes_or_no
from benchmarks.harness.report import Row, lead_and_spread, medians, problems, summary
from benchmarks.tasks.configurations import CONTENDERS, PEERS, Configuration, draw_configuration
from benchmarks.tasks.large_configurations import draw_large_configuration

NOTES = (
    "`+(...)` is a residual block. PyTorch has no Lion. Where there is dropout, the first losses "
    "were compared with it off, and the step was timed with it on."
)
LEAST_LARGE_LEAD = 1.2
SMALL_COUNT, LARGE_COUNT = 30, 12


def measure(
    arena: Arena, configuration: Configuration, rounds: int, only: Collection[str] | None
) -> Comparison:
    if not configuration.dropout:
        return arena.compare(configuration, rounds, only)
    check = arena.compare(configuration.without_dropout(), 0, only)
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


def verdict(comparisons: Mapping[int, Comparison]) -> str:
    short = [
        str(number)
        for number, each in comparisons.items()
        if (each.lead(COMPILED, PEERS) or 0) < LEAST_LARGE_LEAD
    ]
    met = yes_or_no(not short) + (f", not on {', '.join(short)}" if short else "")
    return f"Target: {LEAST_LARGE_LEAD}x the faster peer on each. Met: {met}."


def add_selection(parser: ArgumentParser) -> None:
    add_rounds(parser, 3)
    add_seed(parser)
    parser.add_argument("--count", type=positive, help=f"(default: {SMALL_COUNT})")
    parser.add_argument("--only", nargs="+", type=positive, metavar="N", help="run these alone")


def selected(
    arguments: Namespace,
    draw: Callable[[int, int], Configuration] = draw_configuration,
    default_count: int = SMALL_COUNT,
) -> dict[int, Configuration]:
    numbers = arguments.only or range(1, (arguments.count or default_count) + 1)
    return {number: draw(arguments.seed, number) for number in numbers}


def add_arguments(parser: ArgumentParser) -> None:
    add_selection(parser)
    add_contenders(parser, CONTENDERS)
    parser.add_argument(
        "--large", action="store_true", help=f"draw models of real size, by default {LARGE_COUNT}"
    )
    parser.add_argument(
        "--explain", type=positive, metavar="N", help="profile our kernels on this one, and stop"
    )


def run(arguments: Namespace) -> int:
    show_heading("Random configurations", arguments.rounds)
    draw = draw_large_configuration if arguments.large else draw_configuration
    if arguments.explain:
        configuration = draw(arguments.seed, arguments.explain)
        show(str(configuration), f"```\n{configuration.build(COMPILED).explain()}\n```")
        return 0
    configurations = selected(arguments, draw, LARGE_COUNT if arguments.large else SMALL_COUNT)
    with Arena() as arena:
        comparisons = {
            number: measure(arena, each, arguments.rounds, arguments.contenders)
            for number, each in configurations.items()
        }
    show_results(
        arguments.seed, comparisons, PEERS, verdict(comparisons) if arguments.large else NOTES
    )
    return exit_status(comparisons.values())
