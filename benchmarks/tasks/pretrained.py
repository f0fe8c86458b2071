"""Work on models from the hub: forward passes, generation and whole jobs. Tokens are random."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from benchmarks.contenders import COMPILED, FIRST_RUN, SECOND_RUN, TORCH_EAGER
from benchmarks.harness.calling import CallTask
from benchmarks.harness.trial import Pace, Target

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M"
ENGINES = {
    "onnxruntime": "engines.onnx_runtime:forward",
    "openvino": "engines.open_vino:forward",
}
LORA_RANK, LORA_ALPHA = 8, 16
_TOKENS = 1000, 20_000


@dataclass(frozen=True, kw_only=True)
class Forward(CallTask):
    model: str
    shape: tuple[int, ...]

    @property
    def contenders(self) -> Mapping[str, str]:
        ours = {COMPILED: "dlplugins.pretrained:forward"}
        return {TORCH_EAGER: "torch.pretrained:forward", **ENGINES, **ours}

    def targets(self) -> Sequence[Target]:
        return [Target(COMPILED, (TORCH_EAGER, *ENGINES), 1)]

    def inputs(self) -> tuple[np.ndarray, ...]:
        """Images, or tokens and their mask."""
        random = np.random.default_rng(0)
        if len(self.shape) == 4:
            return (random.standard_normal(self.shape, np.float32),)
        return random.integers(*_TOKENS, self.shape), np.ones(self.shape, np.int64)


@dataclass(frozen=True, kw_only=True)
class Generation(CallTask):
    """Greedy, with no stop token. A call reads the prompt too."""

    model: str
    prompt: int
    new: int = 64
    warm_up_calls: int = 0
    pace: Pace = Pace(wake=1e-9)  # noqa: RUF009

    @property
    def contenders(self) -> Mapping[str, str]:
        return {TORCH_EAGER: "torch.pretrained:generate", COMPILED: "dlplugins.pretrained:generate"}

    def targets(self) -> Sequence[Target]:
        return [Target(COMPILED, (TORCH_EAGER,), 4)] * (self.new > self.prompt)

    def tokens(self) -> np.ndarray:
        return np.random.default_rng(0).integers(*_TOKENS, (1, self.prompt))


@dataclass(frozen=True, kw_only=True)
class HubJob(CallTask):
    """From loading a model that has been downloaded to the last result, on ragged batches."""

    model: str
    rows: int
    batch_size: int
    shortest: int
    longest: int
    dropout: float | None = None
    """None is the model's own, whose masks differ between frameworks."""
    classes: int = 3
    tolerance: float = 1e-3
    warm_up_calls: int = 0

    unit = "job"
    leads: ClassVar = {SECOND_RUN: 2.0}

    @property
    def contenders(self) -> Mapping[str, str]:
        ours = dict.fromkeys((FIRST_RUN, SECOND_RUN), f"dlplugins.pretrained:{self.name}")
        return {TORCH_EAGER: f"torch.pretrained:{self.name}", **ours}

    def targets(self) -> Sequence[Target]:
        return [Target(ours, (TORCH_EAGER,), lead) for ours, lead in self.leads.items()]

    def scaled(self, factor: float) -> Self:
        return replace(self, rows=max(round(self.rows * factor), 3 * self.batch_size))

    def batches(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Tokens padded to the batch's longest row, their mask, and labels."""
        random, found = np.random.default_rng(0), []
        for start in range(0, self.rows, self.batch_size):
            size = min(self.batch_size, self.rows - start)
            longest = random.integers((self.shortest + self.longest) // 2, self.longest + 1)
            lengths = random.integers(self.shortest, longest + 1, (size, 1))
            mask = np.arange(lengths.max()) < lengths
            tokens = random.integers(*_TOKENS, mask.shape) * mask
            found.append((tokens, mask, random.integers(self.classes, size=size)))
        return found

    def new_weight(self, inputs: int, outputs: int) -> np.ndarray:
        """The start of a head or of an adapter, the same for every contender."""
        return np.random.default_rng(1).normal(0, 0.02, (inputs, outputs)).astype(np.float32)


FORWARDS = {
    "minilm": [
        Forward(name=f"MiniLM, {rows} by {length} tokens", model=MINILM, shape=(rows, length))
        for rows, length in ((1, 32), (32, 128))
    ],
    "resnet50": [
        Forward(name="ResNet-50, one image", model="microsoft/resnet-50", shape=(1, 3, 224, 224))
    ],
}
GENERATIONS = [
    Generation(name=f"SmolLM2, {prompt} tokens and {new} new", model=SMOLLM, prompt=prompt, new=new)
    for prompt, new in ((16, 64), (1000, 1), (1000, 65))
]
HUB_JOBS = {
    job.name: job
    for job in (
        HubJob(
            name="embed", model=MINILM, rows=500, batch_size=32, shortest=5, longest=128, dropout=0
        ),
        HubJob(name="fine_tune", model=MINILM, rows=800, batch_size=16, shortest=5, longest=96),
        HubJob(
            name="lora", model=SMOLLM, rows=80, batch_size=4, shortest=32, longest=160, dropout=0
        ),
    )
}
