"""Eager PyTorch on whole jobs, with fused AdamW, stock layers and channels-last images."""

from functools import singledispatch
from typing import Any

import numpy as np
import torch
import torch._dynamo  # The first optimizer would import it, and imports are not to be timed.
from torch import Tensor, nn

from benchmarks.contenders.torch import steps
from benchmarks.contenders.torch.parts import (
    Block,
    ClassesLast,
    Concatenated,
    RecurrentModel,
    Residual,
    channels_last,
    convolution,
    dense,
    embedding,
    global_pool,
    norm,
    perceptron,
    upsampling,
)
from benchmarks.tasks import jobs
from benchmarks.tasks.workloads import LEARNING_RATE, WEIGHT_DECAY


@singledispatch
def build_model(job: jobs.Job, weights: Any) -> nn.Module:
    raise NotImplementedError(f"no PyTorch model for {job.name}")


class Transformer(nn.Module):
    def __init__(self, job: Any, weights: Any) -> None:
        super().__init__()
        self.embedding = embedding(weights["embedding"])
        self.positions = nn.Parameter(torch.tensor(weights["positions"]))
        self.blocks = nn.ModuleList(
            Block(each, job.heads, job.dropout) for each in weights["blocks"]
        )
        self.norm = norm(weights["norm"])
        self.head = dense(weights["head"]) if weights["head"] else None

    def encode(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        x = self.embedding(tokens) + self.positions[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x, mask)
        return self.norm(x)


@build_model.register(jobs.TextClassifier)
class TextClassifier(Transformer):
    def forward(self, inputs: Any) -> Tensor:
        tokens, mask = inputs
        x, kept = self.encode(tokens, mask[:, None, None, :]), mask[..., None].float()
        return self.head((x * kept).sum(1) / kept.sum(1))


@build_model.register(jobs.LanguageModel)
class LanguageModel(Transformer):
    def forward(self, tokens: Tensor) -> Tensor:
        x = self.encode(tokens)
        return nn.functional.linear(x, self.embedding.weight) if self.head is None else self.head(x)


@build_model.register
def build_tagger(job: jobs.Tagger, weights: Any) -> nn.Module:
    return RecurrentModel(weights)


@build_model.register
def build_perceptron(job: jobs.Sweep, weights: Any) -> nn.Module:
    return perceptron(weights)


@build_model.register(jobs.GraphClassifier)
class GraphClassifier(nn.Module):
    def __init__(self, job: jobs.GraphClassifier, weights: Any) -> None:
        super().__init__()
        self.input, self.head = dense(weights["input"]), dense(weights["head"])
        self.rounds = nn.ModuleList(map(perceptron, weights["rounds"]))

    def forward(self, inputs: Any) -> Tensor:
        features, sources, targets, graphs, sizes = inputs
        x = self.input(features)
        for update in self.rounds:
            # The gradient of `index_select` is quicker than that of `x[sources]`.
            x = update(x.index_add(0, targets, x.index_select(0, sources))).relu_()
        return self.head(x.new_zeros(len(sizes), x.shape[1]).index_add_(0, graphs, x) / sizes)


def normalised_convolution(kernel: np.ndarray, stride: int = 1, groups: int = 1) -> nn.Sequential:
    return nn.Sequential(convolution(kernel, None, stride, groups), nn.BatchNorm2d(len(kernel)))


def rectified_convolution(kernel: np.ndarray, stride: int = 1, groups: int = 1) -> nn.Module:
    return normalised_convolution(kernel, stride, groups).append(nn.ReLU(inplace=True))


class BasicBlock(nn.Module):
    def __init__(self, first: np.ndarray, second: np.ndarray, shortcut: Any) -> None:
        super().__init__()
        self.first = normalised_convolution(first, 1 if shortcut is None else 2)
        self.second = normalised_convolution(second)
        self.shortcut = nn.Identity() if shortcut is None else normalised_convolution(shortcut, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


@build_model.register
def build_resnet(job: jobs.ResNet, weights: Any) -> nn.Module:
    return nn.Sequential(
        rectified_convolution(weights["stem"], 2),
        nn.MaxPool2d(3, stride=2, padding=1),
        *(BasicBlock(*kernels) for kernels in weights["blocks"]),
        global_pool(),
        dense(weights["head"]),
    ).to(memory_format=torch.channels_last)


def inverted_block(
    expand: np.ndarray | None, depthwise: np.ndarray, project: np.ndarray, stride: int
) -> nn.Module:
    block = nn.Sequential(
        *([] if expand is None else [rectified_convolution(expand)]),
        rectified_convolution(depthwise, stride, groups=len(depthwise)),
        normalised_convolution(project),
    )
    keeps_shape = expand is not None and stride == 1 and expand.shape[1] == len(project)
    return Residual(block) if keeps_shape else block


@build_model.register
def build_depthwise(job: jobs.Depthwise, weights: Any) -> nn.Module:
    return nn.Sequential(
        rectified_convolution(weights["stem"], 2),
        *(inverted_block(*block) for block in weights["blocks"]),
        rectified_convolution(weights["last"]),
        global_pool(),
        dense(weights["head"]),
    ).to(memory_format=torch.channels_last)


def unet_level(weights: Any) -> nn.Module:
    parts = [rectified_convolution(kernel) for kernel in weights["down"]]
    if "lower" in weights:
        lower = unet_level(weights["lower"])
        parts.append(Concatenated(nn.MaxPool2d(2), lower, upsampling(weights["up"])))
        parts += [rectified_convolution(kernel) for kernel in weights["merge"]]
    return nn.Sequential(*parts)


@build_model.register
def build_unet(job: jobs.UNet, weights: Any) -> nn.Module:
    model = nn.Sequential(unet_level(weights["body"]), convolution(*weights["head"]), ClassesLast())
    return model.to(memory_format=torch.channels_last)


class Eager(steps.Eager):
    def __init__(self, job: jobs.Job, weights: Any) -> None:
        self.job, self.model = job, build_model(job, weights)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
        )

    @staticmethod
    def convert(array: np.ndarray) -> Tensor:
        return channels_last(torch.from_numpy(array))

    def make_loss(self) -> Any:
        is_mixed = self.job.precision == "bfloat16"
        return torch.autocast("cpu", torch.bfloat16, enabled=is_mixed)(super().make_loss())

    def labels_every_position(self) -> bool:
        return isinstance(self.job, jobs.Tagger | jobs.LanguageModel | jobs.UNet)
