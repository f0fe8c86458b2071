"""Time one whole training step on an NVIDIA GPU, with TF32 off and the inputs on the device."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from benchmarks.contenders import COMPILED, FIT, JAX, PLAIN, TORCH_EAGER, TORCH_GRAPH
from benchmarks.harness.command import (
    add_cases,
    add_contenders,
    add_rounds,
    exit_status,
    show_heading,
)
from benchmarks.harness.comparison import Arena, Comparison
from benchmarks.harness.host import describe_gpu
from benchmarks.harness.markdown import show
from benchmarks.harness.report import report
from benchmarks.harness.training import Training
from benchmarks.harness.trial import Pace, Target, Task, Trial
from benchmarks.tasks.workloads import (
    WORKLOADS,
    Convolutional,
    Perceptron,
    Recurrent,
    Transformer,
    Workload,
)

PEERS = {
    TORCH_EAGER: "torch.gpu:Eager",
    TORCH_GRAPH: "torch.gpu:Graphed",
    JAX: "jax.gpu:Jitted",
}
CONTENDERS = PEERS | {
    COMPILED: "dlplugins.gpu:Compiled",
    PLAIN: "dlplugins.gpu:Plain",
    FIT: "dlplugins.gpu:Fit",
    "plain-from-numpy": "dlplugins.gpu:FromHost",
}
PACE = Pace(pause=0.005, wake=0.01, turn=0.05)  # No threads spin on, and steps are short.
BOUND_BY_LAUNCHES = ("linear", "mlp_small", "mlp_mnist")
LARGE = (
    Perceptron(name="large_mlp", widths=(512, 1024, 1024, 100), batch_size=8192),
    Convolutional(name="large_cnn", channels=(3, 64, 128, 256), side=32, batch_size=128),
    Recurrent(name="large_lstm", tokens=5000, width=256, hidden=512, length=64, batch_size=128),
    Transformer(
        name="large_transformer", tokens=5000, width=512, heads=8, length=256, batch_size=32
    ),
)
CASES = WORKLOADS | {each.name: replace(each, tolerance=2e-3, warm_up_steps=5) for each in LARGE}


@dataclass(frozen=True, kw_only=True)
class OnGpu(Task):
    workload: Workload

    unit = "step"

    @classmethod
    def of(cls, workload: Workload) -> "OnGpu":
        return cls(name=workload.name, tolerance=workload.tolerance, pace=PACE, workload=workload)

    def __str__(self) -> str:
        return str(self.workload)

    @property
    def contenders(self) -> Mapping[str, str]:
        return CONTENDERS

    def targets(self) -> Sequence[Target]:
        """Unless launches bound the workload, either of the first two is enough."""
        if self.name not in WORKLOADS:
            return [Target(COMPILED, tuple(PEERS), 1)]
        lead = 2 if self.name in BOUND_BY_LAUNCHES else 1
        return (
            Target(COMPILED, tuple(PEERS), lead),
            *(Target(ours, (TORCH_EAGER,), 2) for ours in (COMPILED, PLAIN, FIT)),
        )

    def trial(self, contender: str) -> Trial:
        trainee = self.build(contender)
        return Training(trainee, self.workload.stream(trainee.convert), self.workload.warm_up_steps)


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser, CASES)
    add_rounds(parser)
    add_contenders(parser, CONTENDERS)


def run(arguments: Namespace) -> int:
    show_heading("Training step on a GPU", arguments.rounds)
    show(describe_gpu())
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The others need memory too.
    comparisons: list[Comparison] = []
    with Arena() as arena:
        for name in arguments.cases:
            task = OnGpu.of(CASES[name])
            comparisons.append(arena.compare(task, arguments.rounds, arguments.contenders))
            show(report(comparisons[-1]))
    return exit_status(comparisons)
