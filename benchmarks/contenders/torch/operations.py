"""Eager PyTorch on functions of arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.contenders.torch.parts import channels_last
from benchmarks.harness.calling import Call
from benchmarks.suites.operations import Operation
from benchmarks.tasks.families import Library
from benchmarks.tasks.kernels import Kernel

Pair = tuple[Any, Tensor | None]


def scan(step: Callable[[Any, Any], Pair], carry: Any, rows: Tensor | tuple[Tensor, ...]) -> Pair:
    outputs = []
    for row in zip(*rows, strict=True) if isinstance(rows, tuple) else rows.unbind():
        carry, output = step(carry, row)
        outputs.append(output)
    return carry, None if outputs[0] is None else torch.stack(outputs)


def set_row(x: Tensor, row: Tensor, values: Tensor) -> Tensor:
    x[row] = values
    return x


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    # The gradient of `index_select` is quicker than that of `table[rows]`.
    return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)


LIBRARY = Library(
    torch,
    var=partial(torch.var, correction=0),
    sort=lambda x: torch.sort(x).values,
    softplus=torch.nn.functional.softplus,
    scan=scan,
    conv_transpose2d=torch.nn.functional.conv_transpose2d,
    take_rows=take_rows,
    # Both in place, as a PyTorch program would have them.
    set_row=set_row,
    add_rows=lambda x, rows, values: x.index_add_(0, rows, values),
)


def operation(task: Operation | Kernel) -> Call:
    inputs = [channels_last(torch.from_numpy(each)) for each in task.inputs()]
    variables = [each.requires_grad_() for each in inputs[: task.differentiated]]
    value = partial(task.function, LIBRARY, *inputs)

    def with_gradient() -> tuple[Tensor, ...]:
        outputs = value()
        detached = [each.detach() for each in outputs]
        return *detached, *torch.autograd.grad(outputs, variables, detached)

    return with_gradient if variables else value
