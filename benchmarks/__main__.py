"""Measure dlplugins beside its peers. Each sub-command prints a Markdown report."""

import subprocess
import sys
from argparse import ArgumentParser, Namespace
from importlib import import_module

ON_THE_CPU = (
    *("steps", "jobs", "sizes", "wide", "predict", "dynamic", "scaling", "operations", "kernels"),
    *("calls", "modes", "digits", "estimators", "memory", "peaks", "processes", "crowding"),
    *("serving", "pretrained", "research", "precision", "rounding"),
)
ON_A_GPU = ("gpu", "gpu-wide")


def run_all(arguments: Namespace) -> int:
    # Each in a new process, since on Linux a worker's peak memory starts from its parent's.
    statuses = [subprocess.call([sys.executable, "-m", "benchmarks", name]) for name in ON_THE_CPU]
    return 1 if any(statuses) else 0


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(title="sub-commands", metavar="sub-command")
    for name in (*ON_THE_CPU, *ON_A_GPU):
        suite = import_module(f"benchmarks.suites.{name.replace('-', '_')}")
        command = commands.add_parser(name, help=suite.__doc__, description=suite.__doc__)
        suite.add_arguments(command)
        command.set_defaults(run=suite.run)
    summary = "Run all that need no GPU, each with its defaults."
    commands.add_parser("all", help=summary, description=summary).set_defaults(run=run_all)
    return parser


def main() -> int:
    parser = make_parser()
    arguments = parser.parse_args()
    if "run" not in arguments:
        parser.print_help()
        return 0
    return arguments.run(arguments)


if __name__ == "__main__":
    sys.exit(main())
