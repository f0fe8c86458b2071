"""Time each workload's compiled forward pass, on one example and on 256."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.contenders import COMPILED, JAX, TORCH_COMPILE, TORCH_EAGER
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


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser, WORKLOADS)
    add_rounds(parser)
    add_contenders(parser, CONTENDERS)
    parser.add_argument("--batches", nargs="+", type=positive, default=[1, 256], metavar="SIZE")


def run(arguments: Namespace) -> int:
    show_heading("Prediction", arguments.rounds)
    tasks = [
        Prediction(name=f"{name}, batch {size}", workload=replace(WORKLOADS[name], batch_size=size))
        for name in arguments.cases
        for size in arguments.batches
    ]
    return race(tasks, arguments.rounds, arguments.contenders)
