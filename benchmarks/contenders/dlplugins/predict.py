"""dlplugins' compiled forward pass."""

from functools import partial

from benchmarks.contenders.dlplugins.parts import (
    make_context,
)
from benchmarks.contenders.dlplugins.steps import build_model
from benchmarks.harness.calling import Call
from benchmarks.suites.predict import Prediction
from dlplugins import symbolic


def predict(task: Prediction) -> Call:
    model = build_model(task.workload, make_context())
    return partial(symbolic(lambda x: model(x)).compile(), task.inputs())
