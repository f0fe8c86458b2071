"""Time whole training jobs, from making the model to the last loss, beside PyTorch."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from tempfile import TemporaryDirectory

from benchmarks.contenders import FIRST_RUN, TORCH_EAGER
from benchmarks.harness.command import (
    add_cases,
    add_contenders,
    add_rounds,
    add_seed,
    exit_status,
    positive,
    show_heading,
)
from benchmarks.harness.comparison import Comparison, Result
from benchmarks.harness.markdown import duration, mebibytes, show, table, yes_or_no
from benchmarks.harness.report import Row, agreement, mean_and_minimum, problems
from benchmarks.harness.trial import Task, Trial
from benchmarks.harness.worker import Worker
from benchmarks.tasks.generated_jobs import describe_sizes, draw_job
from benchmarks.tasks.jobs import CONTENDERS, JOBS, MACHINES, Job

MOST_EXTRA_BYTES = 150 * 2**20
MOST_OVER_MACHINES = 1.3


def header(most_extra: int = MOST_EXTRA_BYTES) -> Row:
    return (
        *("Contender", "Time", "Times better", "Target", "Met"),
        *("Peak RSS added", f"Within PyTorch's + {most_extra >> 20} MiB", "First results"),
    )


def run_rounds(job: Task, rounds: int, names: Collection[str]) -> Comparison:
    """Each run has a new process, which ends before the next begins. Each round has a new cache."""
    comparison = Comparison(job)
    for _ in range(rounds):
        with TemporaryDirectory() as ours, TemporaryDirectory() as jaxs:
            caches = {"DLPLUGINS_CACHE_DIR": ours, "JAX_COMPILATION_CACHE_DIR": jaxs}
            for name in job.contenders:
                if name not in names or name in comparison.errors:
                    continue
                print(f"{job.name}: starting {name}", file=sys.stderr)
                worker = Worker({} if name in MACHINES else caches)
                with closing(worker), comparison.dropping_on_failure(name):
                    opening = worker.start(job, name)
                    result = comparison.results.setdefault(name, Result(opening))
                    result.round_seconds.append(opening.first_seconds)
                    peak = worker.call(Trial.peak_resident_bytes)
                    result.peak_resident_bytes = max(result.peak_resident_bytes, peak)
    comparison.check_results()
    return comparison


def measure(job: Job, rounds: int, names: Collection[str]) -> Comparison:
    if not job.dropout:
        return run_rounds(job, rounds, names)
    check = run_rounds(replace(job.scaled(0), dropout=0.0), 1, names)
    return run_rounds(job, rounds, check.results).checked_by(check)


def rows(comparison: Comparison, most_extra: int = MOST_EXTRA_BYTES) -> Iterator[Row]:
    leads = {target.ours: target.ratio for target in comparison.task.targets()}
    for name, result in comparison.results.items():
        speed, lean = ("", "", ""), ""
        if name in leads and (lead := comparison.lead(name, [TORCH_EAGER])):
            speed = f"{lead:.2f}x", f"{leads[name]:.2g}x", yes_or_no(lead >= leads[name])
            extra = result.added_bytes - comparison.results[TORCH_EAGER].added_bytes
            lean = yes_or_no(extra <= most_extra)
        memory = mebibytes(result.added_bytes)
        yield name, duration(result.seconds), *speed, memory, lean, agreement(comparison, name)


def against_machines(comparison: Comparison) -> Iterator[str]:
    others = [name for name in MACHINES if name in comparison.results]
    if others and (lead := comparison.lead(FIRST_RUN, others)):
        yield f"The default over the quicker machine: {1 / lead:.2f} (target: {MOST_OVER_MACHINES})."


def race_jobs(title: str, jobs: Sequence[Job], arguments: Namespace) -> list[Comparison]:
    comparisons = []
    for job in (each.scaled(arguments.scale) for each in jobs):
        comparisons.append(
            comparison := measure(job, arguments.rounds, arguments.contenders or CONTENDERS)
        )
        show(f"## {job.name}", f"{job.steps:,} steps; {describe_sizes(job)}.")
        show(
            table(header(), rows(comparison)), *against_machines(comparison), *problems(comparison)
        )
    if lines := list(summaries(comparisons)):
        show(f"## {title}", "\n".join(lines))
    return comparisons


def summaries(comparisons: Sequence[Comparison]) -> Iterator[str]:
    for name in Job.leads:
        if leads := [lead for each in comparisons if (lead := each.lead(name, [TORCH_EAGER]))]:
            yield f"- {name}, against PyTorch: {mean_and_minimum(leads, len(comparisons))}"


def fraction(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise ArgumentTypeError("must be above 0, and at most 1")
    return float(text)


def add_scale(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--scale", type=fraction, default=1, help="take this share of the steps, for a smoke test"
    )


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser, JOBS)
    add_rounds(parser, 1)
    add_contenders(parser, CONTENDERS | MACHINES)
    add_scale(parser)
    parser.add_argument(
        "--generated", type=positive, default=0, metavar="N", help="add N jobs of random sizes"
    )
    add_seed(parser)
    parser.add_argument("--skip-fixed", action="store_true", help="run the generated jobs alone")


def run(arguments: Namespace) -> int:
    show_heading("Whole jobs", arguments.rounds)
    fixed = [] if arguments.skip_fixed else [JOBS[name] for name in arguments.cases]
    generated = [draw_job(arguments.seed, number + 1) for number in range(arguments.generated)]
    comparisons = race_jobs("The fixed jobs", fixed, arguments)
    comparisons += race_jobs(f"The jobs of seed {arguments.seed}", generated, arguments)
    return exit_status(comparisons)
