"""The tasks of other suites, in bfloat16 and int8."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from benchmarks.contenders import COMPILED, TORCH_EAGER
from benchmarks.harness.trial import Target
from benchmarks.tasks.jobs import JOBS
from benchmarks.tasks.pretrained import FORWARDS, GENERATIONS, Forward, Generation
from benchmarks.tasks.workloads import PEERS, WORKLOADS, Perceptron


@dataclass(frozen=True, kw_only=True)
class MixedPerceptron(Perceptron):
    """The peers stay in float32."""

    @property
    def contenders(self) -> Mapping[str, str]:
        return PEERS | {COMPILED: super().contenders[COMPILED]}

    def targets(self) -> Sequence[Target]:
        return [Target(COMPILED, tuple(PEERS), 2.5)]


@dataclass(frozen=True, kw_only=True)
class NarrowForward(Forward):
    """PyTorch, in float32, is only the reference. OpenVINO is in bfloat16, and ONNX Runtime in int8."""

    @property
    def engines(self) -> tuple[str, ...]:
        return ("openvino", "onnxruntime") if self.precision == "int8" else ("openvino",)

    @property
    def contenders(self) -> Mapping[str, str]:
        every = super().contenders
        return {name: every[name] for name in (TORCH_EAGER, *self.engines, COMPILED)}

    def targets(self) -> Sequence[Target]:
        return [Target(COMPILED, self.engines, 1.5 if self.precision == "int8" else 1)]


@dataclass(frozen=True, kw_only=True)
class QuantizedGeneration(Generation):
    """Transformers is in bfloat16."""

    def targets(self) -> Sequence[Target]:
        return [Target(COMPILED, (TORCH_EAGER,), 6)]


def narrowed(task: Any, kind: type, precision: str, tolerance: float) -> Any:
    own = {field.name: getattr(task, field.name) for field in fields(task)}
    changed = {"name": f"{task.name}, {precision}", "precision": precision, "tolerance": tolerance}
    return kind(**own | changed)


MIXED_JOBS = {
    name: replace(JOBS[name], precision="bfloat16", tolerance=0.02)
    for name in ("deep", "gpt2", "resnet")
}
# The tolerances are for the worst single output, and let the peers' own rounding pass. Greedy texts
# part ways at the first near tie, so only their length is compared.
CALLS = {
    "mlp_wide": [narrowed(WORKLOADS["mlp_wide"], MixedPerceptron, "bfloat16", 0.05)],
    "minilm": [narrowed(each, NarrowForward, "bfloat16", 0.1) for each in FORWARDS["minilm"]],
    "resnet50": [narrowed(each, NarrowForward, "bfloat16", 0.1) for each in FORWARDS["resnet50"]],
    "minilm_int8": [narrowed(each, NarrowForward, "int8", 1) for each in FORWARDS["minilm"]],
    "generate": [narrowed(GENERATIONS[0], QuantizedGeneration, "int8", 10)],
}
