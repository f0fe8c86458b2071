"""Time whole jobs that need transforms, special functions or matrix optimizers, beside both peers."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from benchmarks.contenders import FIRST_RUN, JAX, JAX_COLD, SECOND_RUN
from benchmarks.harness.command import (
    add_cases,
    add_contenders,
    add_rounds,
    exit_status,
    show_heading,
)
from benchmarks.harness.comparison import Comparison
from benchmarks.harness.markdown import duration, mebibytes, show, table, yes_or_no
from benchmarks.harness.report import Row, agreement, mean_and_minimum, problems
from benchmarks.suites import jobs
from benchmarks.tasks.research import CONTENDERS, PEERS, RESEARCH_JOBS

HEADER = ("Contender", "Time", "Times better", "Target", "Met", "Peak RSS added", "First results")
WARMED_BY = {JAX: JAX_COLD, SECOND_RUN: FIRST_RUN}


def rows(comparison: Comparison) -> Iterator[Row]:
    targets = {target.ours: target.ratio for target in comparison.task.targets()}
    for name, result in comparison.results.items():
        ratio, verdict = "", ("", "")
        if name in (FIRST_RUN, SECOND_RUN) and (lead := comparison.lead(name, PEERS)):
            ratio = f"{lead:.2f}x"
            if name in targets:
                verdict = f"{targets[name]:.2g}x", yes_or_no(lead >= targets[name])
        memory = mebibytes(result.added_bytes)
        yield name, duration(result.seconds), ratio, *verdict, memory, agreement(comparison, name)


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser, RESEARCH_JOBS)
    add_rounds(parser, 1)
    add_contenders(parser, CONTENDERS)
    jobs.add_scale(parser)


def run(arguments: Namespace) -> int:
    show_heading("Research jobs", arguments.rounds)
    names = set(arguments.contenders or CONTENDERS)
    names |= {cold for warm, cold in WARMED_BY.items() if warm in names}
    comparisons = []
    for case in arguments.cases:
        job = RESEARCH_JOBS[case].scaled(arguments.scale)
        comparisons.append(comparison := jobs.run_rounds(job, arguments.rounds, names))
        show(f"## {case}", f"{job.steps:,} steps.", table(HEADER, rows(comparison)))
        show(*problems(comparison))
    if leads := [lead for each in comparisons if (lead := each.lead(SECOND_RUN, PEERS))]:
        show(
            f"The second run, against the faster peer: {mean_and_minimum(leads, len(comparisons))}"
        )
    return exit_status(comparisons)
