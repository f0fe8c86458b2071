"""OpenVINO, in float32 or else in bfloat16, and tuned for latency."""

import openvino

from benchmarks.contenders.torch.pretrained import module_and_inputs
from benchmarks.harness.calling import Call
from benchmarks.harness.host import usable_cores
from benchmarks.tasks.pretrained import Forward


def forward(task: Forward) -> Call:
    module, example = module_and_inputs(task)
    inputs = task.inputs()
    model = openvino.convert_model(module, example_input=example, input=[x.shape for x in inputs])
    settings = {
        "INFERENCE_PRECISION_HINT": "f32" if task.precision == "float32" else "bf16",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": usable_cores(),
        "ENABLE_HYPER_THREADING": True,
    }
    request = openvino.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]
