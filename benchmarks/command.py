"""The command line that the benchmarks share."""

import argparse
from collections.abc import Callable, Collection, Iterable, Sequence

from benchmarks.comparison import Comparison, compare
from benchmarks.host import describe_host
from benchmarks.markdown import show
from benchmarks.report import report
from benchmarks.trial import Task


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


class Command(argparse.ArgumentParser):
    """Takes `--rounds`, and any of `cases` by name."""

    def __init__(
        self, module: str, description: str | None, cases: Collection[str] = (), rounds: int = 7
    ) -> None:
        super().__init__(prog=f"python -m {module}", description=description)
        self.cases, self.known = cases, ", ".join(cases)
        if cases:
            # Checked below: before Python 3.12, `choices` rejects an empty list of positionals.
            self.add_argument(
                "cases", nargs="*", metavar="case", help=f"{self.known} (default: all)"
            )
        self.add_argument(
            "--rounds", type=positive, default=rounds, help="turns each (default: %(default)s)"
        )

    def begin(self, title: str) -> argparse.Namespace:
        """Parse the command line, and print the head of the report."""
        arguments = self.parse_args()
        arguments.cases = getattr(arguments, "cases", None) or list(self.cases)
        for name in arguments.cases:
            if name not in self.cases:
                self.error(f"unknown case {name!r} (choose from {self.known})")
        show(f"# {title}", f"{describe_host()}\n- Rounds: {arguments.rounds}")
        return arguments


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
