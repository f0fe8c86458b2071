"""dlplugins with each block recomputed, and saving and loading a large model."""

from collections.abc import Callable
from typing import Any

import numpy as np

import dlplugins
from benchmarks.contenders.dlplugins import steps
from benchmarks.contenders.dlplugins.parts import make_context
from benchmarks.harness.calling import Call
from benchmarks.suites.peaks import Checkpoint
from benchmarks.tasks.workloads import Transformer
from dlplugins import load, nn, save


class Recomputed(nn.Model):
    def __init__(self, block: nn.Model) -> None:
        self.block = block

    def forward(self, x: Any) -> Any:
        return dlplugins.recompute(self.block)(x)


class Recomputing(steps.Compiled):
    def __init__(self, workload: Transformer) -> None:
        super().__init__(workload)
        *blocks, norm, head = self.model.layers
        self.model.layers = nn.Sequential(*map(Recomputed, blocks), norm, head)


def dense_layers(task: Checkpoint) -> nn.Sequential:
    hp = make_context()
    return nn.Sequential(*(hp.Dense(task.width, task.width) for _ in range(task.layers)))


def transfer(function: Callable[..., Any], model: nn.Sequential, task: Checkpoint) -> Call:
    def call() -> np.ndarray:
        function(task.folder / "dlplugins.safetensors", model)
        return model[-1].bias.data

    return call


def save_model(task: Checkpoint) -> Call:
    model = dense_layers(task)
    model[-1].bias.data = task.last_bias()
    return transfer(save, model, task)


def load_model(task: Checkpoint) -> Call:
    return transfer(load, dense_layers(task), task)
