"""dlplugins on functions of arrays, through `symbolic(f).compile()`."""

from functools import partial

import numpy as np

from benchmarks.harness.calling import Call
from benchmarks.suites.calls import Trivial
from benchmarks.suites.operations import Operation
from benchmarks.tasks.families import Array, Library
from benchmarks.tasks.kernels import Kernel
from dlplugins import grad, nn, scan, symbolic

LIBRARY = Library(
    np,
    softmax=nn.softmax,
    log_softmax=nn.log_softmax,
    logsumexp=nn.logsumexp,
    softplus=nn.softplus,
    scan=scan,
    conv_transpose2d=nn.conv_transpose2d,
    take_rows=lambda table, rows: table[rows],
    set_row=lambda x, row, values: x.at[row].set(values),
    add_rows=lambda x, rows, values: x.at[rows].add(values),
)


def operation(task: Operation | Kernel) -> Call:
    function, differentiated = task.function, task.differentiated

    def compute(*inputs: Array) -> tuple[Array, ...]:
        outputs = function(LIBRARY, *inputs)
        if not differentiated:
            return outputs
        loss = sum(np.sum(np.square(each)) for each in outputs) / 2
        return *outputs, *grad(loss, inputs[:differentiated])

    return partial(symbolic(compute).compile(), *task.inputs())


def call(task: Trivial) -> Call:
    return partial(symbolic(lambda x: task.compute(LIBRARY, x)).compile(), task.inputs())
