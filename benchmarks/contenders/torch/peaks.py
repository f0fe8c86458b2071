"""PyTorch with each block checkpointed, and saving and loading a large model."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from benchmarks.contenders.torch import steps
from benchmarks.harness.calling import Call
from benchmarks.suites.peaks import Checkpoint
from benchmarks.tasks.workloads import Workload

FILE_NAME = "torch.pt"


class Recomputed(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(super().forward, x, use_reentrant=False)


class Recomputing(steps.Eager):
    def make_model(self, workload: Workload) -> nn.Module:
        model = super().make_model(workload)
        *blocks, norm, head = model.layers
        model.layers = nn.Sequential(*map(Recomputed, blocks), norm, head)
        return model


def dense_layers(task: Checkpoint) -> nn.Sequential:
    return nn.Sequential(*(nn.Linear(task.width, task.width) for _ in range(task.layers)))


def save_model(task: Checkpoint) -> Call:
    model = dense_layers(task)
    model[-1].bias.data = torch.from_numpy(task.last_bias())

    def save() -> Tensor:
        torch.save(model.state_dict(), task.folder / FILE_NAME)
        return model[-1].bias.data

    return save


def load_model(task: Checkpoint) -> Call:
    model = dense_layers(task)

    def load() -> Tensor:
        model.load_state_dict(torch.load(task.folder / FILE_NAME))
        return model[-1].bias.data

    return load
