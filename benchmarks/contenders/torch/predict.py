"""PyTorch's forward pass, eager and through `torch.compile`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.contenders.torch.steps import build_model, compiled
from benchmarks.harness.calling import Call
from benchmarks.suites.predict import Prediction


def inference(model: Callable[[Tensor], Tensor], task: Prediction) -> Call:
    return partial(model, torch.from_numpy(task.inputs()))


def inference_model(task: Prediction) -> nn.Module:
    # For the whole process, which spares each call the entering of a context.
    torch.set_grad_enabled(False)
    return build_model(task.workload).eval().requires_grad_(False)


def predict(task: Prediction) -> Call:
    return inference(inference_model(task), task)


def predict_compiled(task: Prediction) -> Call:
    return inference(compiled(inference_model(task), task.workload), task)
