"""dlplugins on whole jobs: the plain loop, with default settings."""

from functools import partial, singledispatch
from typing import Any

import numpy as np

from benchmarks.contenders.dlplugins import steps
from benchmarks.contenders.dlplugins.parts import (
    PLUGINS_FOR,
    Concatenated,
    RecurrentModel,
    Residual,
    Upsampling,
    classes_last,
    convolution,
    dense,
    embedding,
    filled_norm,
    make_context,
    perceptron,
    transformer_block,
)
from benchmarks.tasks import jobs
from benchmarks.tasks.workloads import WEIGHT_DECAY
from dlplugins import nn
from plugins_contrib import AdamW


@singledispatch
def build_model(job: jobs.Job, weights: Any, hp: Any) -> nn.Model:
    raise NotImplementedError(f"no dlplugins model for {job.name}")


class Transformer(nn.Model):
    def __init__(self, job: Any, weights: Any, hp: Any, causal: bool) -> None:
        self.embedding = embedding(hp, weights["embedding"])
        self.positions = hp.NDArrayWeight(weights["positions"])
        self.blocks = [
            transformer_block(hp, job.width, job.heads, each, causal, job.dropout)
            for each in weights["blocks"]
        ]
        self.norm = filled_norm(hp.LayerNorm(job.width), weights["norm"])
        self.head = dense(hp, weights["head"]) if weights["head"] else None

    def encode(self, tokens: np.ndarray, mask: np.ndarray | None = None) -> Any:
        x = self.embedding(tokens) + self.positions[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x, mask)
        return self.norm(x)


@build_model.register(jobs.TextClassifier)
class TextClassifier(Transformer):
    def __init__(self, job: jobs.TextClassifier, weights: Any, hp: Any) -> None:
        super().__init__(job, weights, hp, causal=False)

    def forward(self, inputs: Any) -> Any:
        tokens, mask = inputs
        x, kept = self.encode(tokens, mask[:, None, None, :]), mask[..., None].astype(np.float32)
        return self.head((x * kept).sum(1) / kept.sum(1))


@build_model.register(jobs.LanguageModel)
class LanguageModel(Transformer):
    def __init__(self, job: jobs.LanguageModel, weights: Any, hp: Any) -> None:
        super().__init__(job, weights, hp, causal=True)

    def forward(self, tokens: np.ndarray) -> Any:
        x = self.encode(tokens)
        return x @ self.embedding.weight.T if self.head is None else self.head(x)


@build_model.register
def build_tagger(job: jobs.Tagger, weights: Any, hp: Any) -> nn.Model:
    return RecurrentModel(hp, weights)


@build_model.register
def build_perceptron(job: jobs.Sweep, weights: Any, hp: Any) -> nn.Model:
    return perceptron(hp, weights)


@build_model.register(jobs.GraphClassifier)
class GraphClassifier(nn.Model):
    def __init__(self, job: jobs.GraphClassifier, weights: Any, hp: Any) -> None:
        self.input, self.head = dense(hp, weights["input"]), dense(hp, weights["head"])
        self.rounds = [perceptron(hp, each) for each in weights["rounds"]]

    def forward(self, inputs: Any) -> Any:
        features, sources, targets, graphs, sizes = inputs
        x = self.input(features)
        for update in self.rounds:
            x = nn.relu(update(x.at[targets].add(x[sources])))
        return self.head(np.zeros_like(x[: len(sizes)]).at[graphs].add(x) / sizes)


def normalised_convolution(
    hp: Any, kernel: np.ndarray, stride: int = 1, groups: int = 1
) -> nn.Model:
    return nn.Sequential(convolution(hp, kernel, None, stride, groups), hp.BatchNorm(len(kernel)))


def rectified_convolution(
    hp: Any, kernel: np.ndarray, stride: int = 1, groups: int = 1
) -> nn.Model:
    return nn.Sequential(normalised_convolution(hp, kernel, stride, groups), nn.relu)


class BasicBlock(nn.Model):
    def __init__(self, hp: Any, first: np.ndarray, second: np.ndarray, shortcut: Any) -> None:
        self.first = normalised_convolution(hp, first, 1 if shortcut is None else 2)
        self.second = normalised_convolution(hp, second)
        self.shortcut = None if shortcut is None else normalised_convolution(hp, shortcut, 2)

    def forward(self, x: Any) -> Any:
        skipped = x if self.shortcut is None else self.shortcut(x)
        return nn.relu(self.second(nn.relu(self.first(x))) + skipped)


@build_model.register
def build_resnet(job: jobs.ResNet, weights: Any, hp: Any) -> nn.Model:
    return nn.Sequential(
        rectified_convolution(hp, weights["stem"], 2),
        partial(nn.max_pool2d, kernel_size=3, stride=2, padding=1),
        *(BasicBlock(hp, *kernels) for kernels in weights["blocks"]),
        nn.global_avg_pool,
        dense(hp, weights["head"]),
    )


def inverted_block(
    hp: Any, expand: np.ndarray | None, depthwise: np.ndarray, project: np.ndarray, stride: int
) -> nn.Model:
    block = nn.Sequential(
        *([] if expand is None else [rectified_convolution(hp, expand)]),
        rectified_convolution(hp, depthwise, stride, groups=len(depthwise)),
        normalised_convolution(hp, project),
    )
    keeps_shape = expand is not None and stride == 1 and expand.shape[1] == len(project)
    return Residual(block) if keeps_shape else block


@build_model.register
def build_depthwise(job: jobs.Depthwise, weights: Any, hp: Any) -> nn.Model:
    return nn.Sequential(
        rectified_convolution(hp, weights["stem"], 2),
        *(inverted_block(hp, *block) for block in weights["blocks"]),
        rectified_convolution(hp, weights["last"]),
        nn.global_avg_pool,
        dense(hp, weights["head"]),
    )


def unet_level(hp: Any, weights: Any) -> nn.Model:
    parts = [rectified_convolution(hp, kernel) for kernel in weights["down"]]
    if "lower" in weights:
        pool, lower = partial(nn.max_pool2d, kernel_size=2), unet_level(hp, weights["lower"])
        parts.append(Concatenated(nn.Sequential(pool, lower, Upsampling(hp, weights["up"]))))
        parts += [rectified_convolution(hp, kernel) for kernel in weights["merge"]]
    return nn.Sequential(*parts)


@build_model.register
def build_unet(job: jobs.UNet, weights: Any, hp: Any) -> nn.Model:
    body, head = unet_level(hp, weights["body"]), convolution(hp, *weights["head"])
    return nn.Sequential(body, head, classes_last)


class Plain(steps.Plain):
    machine = "auto"

    def __init__(self, job: jobs.Job, weights: Any) -> None:
        plugins = PLUGINS_FOR[job.precision]
        self.hp = make_context(AdamW, *plugins, weight_decay=WEIGHT_DECAY, machine=self.machine)
        self.model = build_model(job, weights, self.hp)


class Native(Plain):
    machine = "native"


class Interpreted(Plain):
    machine = "numpy"
