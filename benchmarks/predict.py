"""Time each workload's compiled forward pass, on one example and on 256."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.calling import CallTask
from benchmarks.command import Command, positive, race
from benchmarks.contenders import COMPILED, JAX, TORCH_COMPILE, TORCH_EAGER
from benchmarks.trial import Target
from benchmarks.workloads import WORKLOADS, Workload

CONTENDERS = {
    TORCH_EAGER: "with_torch:predict",
    TORCH_COMPILE: "with_torch:predict_compiled",
    JAX: "with_jax:predict",
    COMPILED: "with_dlplugins:predict",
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


def main() -> int:
    command = Command("benchmarks.predict", __doc__, WORKLOADS)
    command.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    command.add_argument("--batches", nargs="+", type=positive, default=[1, 256], metavar="SIZE")
    arguments = command.begin("Prediction")
    tasks = [
        Prediction(name=f"{name}, batch {size}", workload=replace(WORKLOADS[name], batch_size=size))
        for name in arguments.cases
        for size in arguments.batches
    ]
    return race(tasks, arguments.rounds, arguments.contenders)


if __name__ == "__main__":
    sys.exit(main())
