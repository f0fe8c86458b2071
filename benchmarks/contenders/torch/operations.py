"""Eager PyTorch on functions of arrays."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness.calling import Call
from benchmarks.suites.operations import Operation
from benchmarks.tasks.families import FAMILIES, Library

Pair = tuple[Tensor, Tensor]


def scan(step: Callable[[Tensor, Tensor], Pair], carry: Tensor, rows: Tensor) -> Pair:
    outputs = []
    for row in rows.unbind():
        carry, output = step(carry, row)
        outputs.append(output)
    return carry, torch.stack(outputs)


LIBRARY = Library(
    torch,
    var=partial(torch.var, correction=0),
    sort=lambda x: torch.sort(x).values,
    softplus=torch.nn.functional.softplus,
    scan=scan,
)


def operation(task: Operation) -> Call:
    x, y, rows = map(torch.from_numpy, task.inputs())
    value = partial(FAMILIES[task.family], LIBRARY, x.requires_grad_(task.gradient), y, rows)

    def with_gradient() -> tuple[Tensor, ...]:
        outputs = value()
        detached = [each.detach() for each in outputs]
        return *detached, *torch.autograd.grad(outputs, x, detached)

    return with_gradient if task.gradient else value
