"""dlplugins on functions of arrays, through `symbolic(f).compile()`."""

from functools import partial

import numpy as np

from benchmarks.harness.calling import Call
from benchmarks.suites.calls import Trivial
from benchmarks.suites.operations import Operation
from benchmarks.tasks.families import FAMILIES, Array, Library
from dlplugins import grad, nn, scan, symbolic

LIBRARY = Library(
    np,
    softmax=nn.softmax,
    log_softmax=nn.log_softmax,
    logsumexp=nn.logsumexp,
    softplus=nn.softplus,
    scan=scan,
)


def operation(task: Operation) -> Call:
    family, gradient = FAMILIES[task.family], task.gradient

    def compute(x: Array, y: Array, rows: Array) -> tuple[Array, ...]:
        outputs = family(LIBRARY, x, y, rows)
        if not gradient:
            return outputs
        return *outputs, grad(sum(np.sum(np.square(each)) for each in outputs) / 2, x)

    return partial(symbolic(compute).compile(), *task.inputs())


def call(task: Trivial) -> Call:
    return partial(symbolic(lambda x: task.compute(LIBRARY, x)).compile(), task.inputs())
