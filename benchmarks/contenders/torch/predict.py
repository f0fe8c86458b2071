"""PyTorch's forward pass, eager and through `torch.compile`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.contenders.torch import jobs
from benchmarks.contenders.torch.steps import build_model, compiled
from benchmarks.harness.calling import Call
from benchmarks.harness.training import map_arrays
from benchmarks.suites.predict import JobPrediction, Prediction


def inference(model: Callable[[Tensor], Tensor], task: Prediction) -> Call:
    return partial(model, torch.from_numpy(task.inputs()))


def for_inference(model: nn.Module) -> nn.Module:
    # For the whole process, which spares each call the entering of a context.
    torch.set_grad_enabled(False)
    return model.eval().requires_grad_(False)


def predict(task: Prediction) -> Call:
    return inference(for_inference(build_model(task.workload)), task)


def predict_compiled(task: Prediction) -> Call:
    return inference(compiled(for_inference(build_model(task.workload)), task.workload), task)


def predict_job(task: JobPrediction) -> Call:
    weights, inputs = task.weights_and_inputs()
    model = for_inference(jobs.build_model(task.job, weights))
    return partial(model, map_arrays(jobs.Eager.convert, inputs))
