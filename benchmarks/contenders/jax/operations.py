"""JAX on functions of arrays, through `jax.jit`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.calling import Call
from benchmarks.suites.calls import Trivial
from benchmarks.suites.operations import Operation
from benchmarks.tasks.families import Array, Library

LIBRARY = Library(
    jnp,
    softmax=jax.nn.softmax,
    log_softmax=jax.nn.log_softmax,
    logsumexp=jax.nn.logsumexp,
    softplus=jax.nn.softplus,
    scan=jax.lax.scan,
)


def operation(task: Operation) -> Call:
    value = partial(task.function, LIBRARY)

    def with_gradient(x: Array, y: Array, rows: Array) -> tuple[Array, ...]:
        outputs, pull_back = jax.vjp(lambda x: value(x, y, rows), x)
        return *outputs, *pull_back(outputs)

    jitted = jax.jit(with_gradient if task.gradient else value)
    inputs = jax.device_put(task.inputs())

    def compute() -> tuple[Array, ...]:
        outputs = jitted(*inputs)
        # One execution makes them all, so they are ready together.
        outputs[-1].block_until_ready()
        return outputs

    return compute


def call(task: Trivial) -> Call:
    jitted, x = jax.jit(partial(task.compute, LIBRARY)), task.inputs()
    return lambda: np.asarray(jitted(x))
