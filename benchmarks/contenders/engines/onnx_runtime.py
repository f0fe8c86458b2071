"""ONNX Runtime, with all of its optimisations."""

import io
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic

from benchmarks.contenders.torch.pretrained import module_and_inputs
from benchmarks.harness.calling import Call
from benchmarks.harness.host import usable_cores
from benchmarks.tasks.pretrained import Forward


def quantized(model: bytes) -> bytes:
    """With int8 weights, and activations that are quantized as it runs."""
    with TemporaryDirectory() as folder:
        quantize_dynamic(onnx.load_from_string(model), path := Path(folder) / "model.onnx")
        return path.read_bytes()


def forward(task: Forward) -> Call:
    torch.onnx.export(*module_and_inputs(task), file := io.BytesIO(), dynamo=False)
    model = file.getvalue() if task.precision == "float32" else quantized(file.getvalue())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(model, options)
    feed = {x.name: array for x, array in zip(session.get_inputs(), task.inputs(), strict=True)}
    return lambda: session.run(None, feed)[0]
