"""Time a compiled forward pass: of each workload, of ResNet-18 and of a text encoder."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchmarks.contenders import COMPILED, JAX, SECOND_RUN, TORCH_COMPILE, TORCH_EAGER
from benchmarks.harness.calling import CallTask
from benchmarks.harness.command import (
    add_cases,
    add_contenders,
    add_rounds,
    positive,
    race,
    show_heading,
)
from benchmarks.harness.trial import Target
from benchmarks.tasks.jobs import JOBS, Job
from benchmarks.tasks.workloads import WORKLOADS, Workload

CONTENDERS = {
    TORCH_EAGER: "torch.predict:predict",
    TORCH_COMPILE: "torch.predict:predict_compiled",
    JAX: "jax.predict:predict",
    COMPILED: "dlplugins.predict:predict",
}


@dataclass(frozen=True, kw_only=True)
class Prediction(CallTask):
    workload: Workload

    @property
    def contenders(self) -> Mapping[str, str]:
        return CONTENDERS

    def targets(self) -> Sequence[Target]:
        ratio = 1 if self.workload.name == "mlp_wide" else 2
        return [Target(COMPILED, (TORCH_EAGER, TORCH_COMPILE, JAX), ratio)]

    def inputs(self) -> np.ndarray:
        return self.workload.draw_inputs(np.random.default_rng(0))


@dataclass(frozen=True, kw_only=True)
class JobPrediction(CallTask):
    """A whole job's model, as it starts, on the job's first batch."""

    job: Job

    @property
    def contenders(self) -> Mapping[str, str]:
        return {TORCH_EAGER: "torch.predict:predict_job", COMPILED: "dlplugins.predict:predict_job"}

    def targets(self) -> Sequence[Target]:
        return [Target(COMPILED, (TORCH_EAGER,), self.job.leads[SECOND_RUN])]

    def weights_and_inputs(self) -> tuple[Any, Any]:
        ((weights, ((inputs, _),)),) = replace(self.job, steps=1).draw_runs()
        return weights, inputs


def resnet18(images: int) -> JobPrediction:
    job = replace(JOBS["resnet"], batch_size=images)
    return JobPrediction(name=f"resnet18, batch {images}", job=job)


def encoder(rows: int, length: int) -> JobPrediction:
    sizes = {"blocks": 6, "width": 384, "heads": 12, "tokens": 30_522}
    job = replace(JOBS["text"], batch_size=rows, shortest=length, longest=length, **sizes)
    return JobPrediction(name=f"encoder, {rows} by {length} tokens", job=job)


LARGE_MODELS = {
    "resnet18": [resnet18(1), resnet18(16)],
    "encoder": [encoder(1, 32), encoder(32, 128)],
}


def tasks_of(name: str, batch_sizes: Sequence[int]) -> Sequence[CallTask]:
    return LARGE_MODELS.get(name) or [
        Prediction(name=f"{name}, batch {size}", workload=replace(WORKLOADS[name], batch_size=size))
        for size in batch_sizes
    ]


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser, [*WORKLOADS, *LARGE_MODELS])
    add_rounds(parser)
    add_contenders(parser, CONTENDERS)
    parser.add_argument(
        "--batches",
        nargs="+",
        type=positive,
        default=[1, 256],
        metavar="SIZE",
        help="of the workloads",
    )


def run(arguments: Namespace) -> int:
    show_heading("Prediction", arguments.rounds)
    tasks = [task for name in arguments.cases for task in tasks_of(name, arguments.batches)]
    return race(tasks, arguments.rounds, arguments.contenders)
