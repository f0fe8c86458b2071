"""ONNX Runtime, with all of its optimisations."""

import io

import onnxruntime
import torch

from benchmarks.contenders.torch.pretrained import module_and_inputs
from benchmarks.harness.calling import Call
from benchmarks.harness.host import usable_cores
from benchmarks.tasks.pretrained import Forward


def forward(task: Forward) -> Call:
    torch.onnx.export(*module_and_inputs(task), file := io.BytesIO(), dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    feed = {x.name: array for x, array in zip(session.get_inputs(), task.inputs(), strict=True)}
    return lambda: session.run(None, feed)[0]
