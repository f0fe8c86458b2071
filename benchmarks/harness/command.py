"""What the sub-commands share: options, the head of a report, and the exit status."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Collection, Iterable, Sequence

from benchmarks.harness.comparison import Comparison, compare
from benchmarks.harness.host import describe_host
from benchmarks.harness.markdown import show
from benchmarks.harness.report import report
from benchmarks.harness.trial import Task


def positive(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError("must be at least 1")
    return int(text)


def add_rounds(parser: ArgumentParser, default: int = 7) -> None:
    parser.add_argument(
        "--rounds", type=positive, default=default, help="turns each (default: %(default)s)"
    )


def add_cases(parser: ArgumentParser, cases: Collection[str]) -> None:
    known = ", ".join(cases)

    # Before Python 3.12, `choices` rejects an empty list of positionals.
    def case(name: str) -> str:
        if name not in cases:
            raise ArgumentTypeError(f"unknown case {name!r} (choose from {known})")
        return name

    parser.add_argument(
        "cases",
        nargs="*",
        type=case,
        default=list(cases),
        metavar="case",
        help=f"{known} (default: all)",
    )


def add_contenders(parser: ArgumentParser, contenders: Collection[str]) -> None:
    parser.add_argument("--contenders", nargs="+", choices=contenders, help="run these alone")


def add_seed(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--seed", type=int, default=0, help="of the random cases (default: %(default)s)"
    )


def show_heading(title: str, rounds: int | None = None) -> None:
    show(f"# {title}", describe_host() + (f"\n- Rounds: {rounds}" if rounds else ""))


def race(
    tasks: Iterable[Task],
    rounds: int,
    only: Collection[str] | None = None,
    describe: Callable[[Comparison], Sequence[str]] = lambda comparison: [report(comparison)],
) -> int:
    """Compare and report each task in turn, and return the exit status."""
    comparisons = []
    for task in tasks:
        comparisons.append(compare(task, rounds, only))
        show(*describe(comparisons[-1]))
    return exit_status(comparisons)


def exit_status(comparisons: Iterable[Comparison]) -> int:
    return 0 if all(comparison.is_sound for comparison in comparisons) else 1
