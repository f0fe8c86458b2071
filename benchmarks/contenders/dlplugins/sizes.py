"""dlplugins with code for one shape and for many, and on models of many blocks."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.contenders.dlplugins.jobs import Native
from benchmarks.harness.training import Batch, Step
from benchmarks.tasks.jobs import Job
from dlplugins import Builtins, Factory, explain, nn
from dlplugins.runtime.native_call import executables
from plugins_contrib import AdamW, LoRA

Trained = tuple[nn.Model, np.ndarray, np.ndarray]


def exact_and_varying(job: Job, weights: Any, earlier: Sequence[Batch], batch: Batch) -> list[Step]:
    """The second has met other sizes first."""
    contenders = [Native(job, weights), Native(job, weights)]
    steps = [each.make_step() for each in contenders]
    for step, batches in zip(steps, ([batch], [*earlier, batch]), strict=True):
        for each in batches:
            step(*each)
    if "sizes: variable" not in explain(nn.cross_entropy(contenders[1].model(batch[0]), batch[1])):
        raise RuntimeError(f"The sizes of {job.name} do not vary in its code.")
    return steps


def adapted_language_model() -> Trained:
    hp = Factory(Builtins, AdamW, LoRA).new(seed=0, machine="native")
    blocks = [hp.TransformerBlock(192, 3, dropout=0.1, causal=True) for _ in range(30)]
    model = nn.Sequential(hp.Embedding(2000, 192), *blocks, hp.LayerNorm(192), hp.Dense(192, 2000))
    tokens = np.random.default_rng(0).integers(2000, size=(2, 65))
    return model, tokens[:, :-1], tokens[:, 1:]


def _convolution(hp: Any, inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Model:
    convolution = hp.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, hp.BatchNorm(outputs))


class Bottleneck(nn.Model):
    def __init__(self, hp: Any, inputs: int, width: int, stride: int) -> None:
        self.narrow = _convolution(hp, inputs, width, 1)
        self.mix = _convolution(hp, width, width, 3, stride)
        self.widen = _convolution(hp, width, 4 * width, 1)
        self.shortcut = (
            None if inputs == 4 * width else _convolution(hp, inputs, 4 * width, 1, stride)
        )

    def forward(self, x: Any) -> Any:
        changed = self.widen(nn.relu(self.mix(nn.relu(self.narrow(x)))))
        return nn.relu(changed + (x if self.shortcut is None else self.shortcut(x)))


def resnet50() -> Trained:
    hp, blocks, inputs = Factory(Builtins, AdamW).new(seed=0, machine="native"), [], 64
    for stage, count in enumerate((3, 4, 6, 3)):
        for at in range(count):
            blocks.append(Bottleneck(hp, inputs, 64 << stage, 2 if stage and not at else 1))
            inputs = 256 << stage
    pool = partial(nn.max_pool2d, kernel_size=3, stride=2, padding=1)
    stem, head = _convolution(hp, 3, 64, 7, 2), hp.Dense(inputs, 1000)
    images = np.random.default_rng(0).standard_normal((2, 3, 224, 224), dtype=np.float32)
    return (
        nn.Sequential(stem, nn.relu, pool, *blocks, nn.global_avg_pool, head),
        images,
        np.arange(2),
    )


LARGE_MODELS = {"30 blocks with LoRA": adapted_language_model, "ResNet-50": resnet50}


def compiling_seconds(make: Callable[[], Trained]) -> float:
    executables.discard(lambda _: True)
    (model, x, y), seconds = make(), []
    for _ in range(3):
        start = perf_counter()
        nn.cross_entropy(model(x), y).train()
        seconds.append(perf_counter() - start)
    return seconds[0] - seconds[-1]
