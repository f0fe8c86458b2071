"""Time one whole training step in each framework, and print a Markdown report."""

import argparse
import sys

from benchmarks.comparison import compare
from benchmarks.contenders import CONTENDERS
from benchmarks.host import describe_host
from benchmarks.report import report
from benchmarks.workloads import WORKLOADS


def parse_arguments() -> argparse.Namespace:
    known = ", ".join(WORKLOADS)
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    # Checked below, because before Python 3.12 `choices` rejects an empty list of positionals.
    parser.add_argument("workloads", nargs="*", metavar="workload", help=f"{known} (default: all)")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=7, help="turns each (default: %(default)s)")
    arguments = parser.parse_args()
    for name in arguments.workloads:
        if name not in WORKLOADS:
            parser.error(f"unknown workload {name!r} (choose from {known})")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    # In the registry's order, so that a peer's losses are the reference for ours.
    names = [name for name in CONTENDERS if name in arguments.contenders]
    print(f"# Training step\n\n{describe_host()}\n- Rounds: {arguments.rounds}", flush=True)
    all_sound = True
    for workload in arguments.workloads or WORKLOADS:
        comparison = compare(WORKLOADS[workload], names, arguments.rounds)
        print(f"\n{report(comparison)}", flush=True)
        all_sound &= comparison.is_sound
    return 0 if all_sound else 1


if __name__ == "__main__":
    sys.exit(main())
