"""Time `MixedPrecision` and `Quantized` beside peers in bfloat16 and int8."""

from argparse import ArgumentParser, Namespace

from benchmarks.harness.command import add_cases, add_rounds, exit_status, show_heading
from benchmarks.harness.comparison import compare
from benchmarks.harness.markdown import show, table
from benchmarks.harness.report import problems, report
from benchmarks.suites import jobs
from benchmarks.tasks.jobs import CONTENDERS
from benchmarks.tasks.precision import CALLS, MIXED_JOBS


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser, [*MIXED_JOBS, *CALLS])
    add_rounds(parser, 5)


def run(arguments: Namespace) -> int:
    show_heading("Lower precision", arguments.rounds)
    comparisons = []
    for case in arguments.cases:
        if case in MIXED_JOBS:
            found = jobs.measure(MIXED_JOBS[case], min(arguments.rounds, 3), CONTENDERS)
            comparisons.append(found)
            show(f"## {case}, bfloat16", table(jobs.header(), jobs.rows(found)), *problems(found))
        for task in CALLS.get(case, ()):
            comparisons.append(compare(task, arguments.rounds, task.contenders))
            show(report(comparisons[-1]))
    return exit_status(comparisons)
