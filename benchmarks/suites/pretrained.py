"""Time models from the hub: forward passes, generation, and whole jobs with their memory."""

from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Iterator
from dataclasses import replace

from benchmarks.contenders import COMPILED, FIRST_RUN, SECOND_RUN, TORCH_EAGER
from benchmarks.harness.command import (
    add_cases,
    add_contenders,
    add_rounds,
    exit_status,
    show_heading,
)
from benchmarks.harness.comparison import Comparison, compare
from benchmarks.harness.markdown import duration, show, table, yes_or_no
from benchmarks.harness.report import problems, report
from benchmarks.suites import jobs
from benchmarks.tasks.pretrained import ENGINES, FORWARDS, GENERATIONS, HUB_JOBS, HubJob

CONTENDERS = (TORCH_EAGER, *ENGINES, COMPILED, FIRST_RUN, SECOND_RUN)


def time_job(job: HubJob, rounds: int, names: Collection[str]) -> Comparison:
    # The check also downloads the model, which is not to be timed.
    check = jobs.run_rounds(replace(job.scaled(0), dropout=0.0), 1, names)
    comparison = jobs.run_rounds(job, rounds, check.results).checked_by(check)
    show(f"## {job.name}", table(jobs.header(0), jobs.rows(comparison, 0)), *problems(comparison))
    return comparison


def late_tokens(prompt: Comparison, whole: Comparison) -> Iterator[str]:
    """The time of a token alone, with the long prompt in the cache."""
    if all(each.agrees(name) for each in (prompt, whole) for name in (TORCH_EAGER, COMPILED)):
        peer, ours = (
            (whole.results[name].seconds - prompt.results[name].seconds)
            / (whole.task.new - prompt.task.new)
            for name in (TORCH_EAGER, COMPILED)
        )
        yield (
            f"After {whole.task.prompt:,} tokens, each takes {duration(ours)} against "
            f"{duration(peer)}: {peer / ours:.2f}x. Target: 4x. Met: {yes_or_no(peer >= 4 * ours)}."
        )


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser, [*FORWARDS, "generate", *HUB_JOBS])
    add_rounds(parser, 5)
    add_contenders(parser, CONTENDERS)


def run(arguments: Namespace) -> int:
    show_heading("Pretrained models", arguments.rounds)
    names, comparisons = arguments.contenders or CONTENDERS, []
    for case in arguments.cases:
        if case in HUB_JOBS:
            comparisons.append(time_job(HUB_JOBS[case], 1, names))
            continue
        for task in FORWARDS.get(case, GENERATIONS):
            comparisons.append(compare(task, arguments.rounds, names))
            show(report(comparisons[-1]))
        if case == "generate":
            show(*late_tokens(*comparisons[-2:]))
    return exit_status(comparisons)
