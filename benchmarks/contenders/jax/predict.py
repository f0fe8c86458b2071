"""JAX's forward pass, under `jax.jit`."""

from functools import partial

import jax

from benchmarks.contenders.jax.steps import build_model
from benchmarks.harness.calling import Call
from benchmarks.suites.predict import Prediction


def predict(task: Prediction) -> Call:
    weights, forward = build_model(task.workload)
    # Weights stay arguments, as ours stay live: as constants they could never be trained again.
    call = partial(jax.jit(forward), *jax.device_put((weights, task.inputs())))
    return lambda: call().block_until_ready()
