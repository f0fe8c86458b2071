"""Sample our resident memory over a long training run, and print its growth after warm-up."""

from argparse import ArgumentParser, Namespace
from contextlib import closing

from benchmarks.contenders import COMPILED, PLAIN
from benchmarks.harness.command import (
    show_heading,
)
from benchmarks.harness.markdown import mebibytes, show, table
from benchmarks.harness.trial import Trial
from benchmarks.harness.worker import ContenderError, Worker
from benchmarks.tasks.workloads import WORKLOADS

OURS = (COMPILED, PLAIN)
WORKLOAD = WORKLOADS["mlp_small"]
STEPS = 100_000
STEPS_BETWEEN_SAMPLES = 10_000
SAMPLED_STEPS = range(0, STEPS + 1, STEPS_BETWEEN_SAMPLES)


def sample_resident_bytes(contender_name: str) -> list[int]:
    with closing(Worker()) as worker:
        worker.start(WORKLOAD, contender_name)
        samples = [worker.call(Trial.resident_bytes)]
        for _ in SAMPLED_STEPS[1:]:
            worker.call(Trial.repeat, STEPS_BETWEEN_SAMPLES)
            samples.append(worker.call(Trial.resident_bytes))
    return samples


def report(samples: dict[str, list[int]]) -> str:
    rows = [
        [f"{steps:,}", *map(mebibytes, sizes)]
        for steps, *sizes in zip(SAMPLED_STEPS, *samples.values(), strict=True)
    ]
    growth = [f"{(sizes[-1] - sizes[0]) // 1024:+,} KiB" for sizes in samples.values()]
    return table(["Steps after warm-up", *samples], [*rows, ["**Growth**", *growth]])


def add_arguments(parser: ArgumentParser) -> None:
    """It has no options."""


def run(arguments: Namespace) -> int:
    show_heading(f"Resident memory, {WORKLOAD.name}")
    samples = {}
    for name in OURS:
        try:
            samples[name] = sample_resident_bytes(name)
        except ContenderError as error:
            show(f"**{name} failed:** {error}")
    if samples:
        show(report(samples))
    return 0 if len(samples) == len(OURS) else 1
