"""dlplugins' compiled forward pass."""

from functools import partial
from typing import Any

from benchmarks.contenders.dlplugins import jobs
from benchmarks.contenders.dlplugins.parts import (
    make_context,
)
from benchmarks.contenders.dlplugins.steps import build_model
from benchmarks.harness.calling import Call
from benchmarks.suites.predict import JobPrediction, Prediction
from dlplugins import nn, symbolic


def inference(model: nn.Model, inputs: Any) -> Call:
    return partial(symbolic(lambda x: model(x)).compile(), inputs)


def predict(task: Prediction) -> Call:
    return inference(build_model(task.workload, make_context()), task.inputs())


def predict_job(task: JobPrediction) -> Call:
    weights, inputs = task.weights_and_inputs()
    return inference(jobs.build_model(task.job, weights, make_context()), inputs)
