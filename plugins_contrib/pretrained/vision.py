"""The vision transformer (Dosovitskiy et al., 2021), and ResNet (He et al., 2016)."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dlplugins import Models, Value, nn
from plugins_contrib.pretrained.heads import Classifier
from plugins_contrib.pretrained.inputs import as_images
from plugins_contrib.pretrained.model import PretrainedModel, blank
from plugins_contrib.pretrained.settings import ACTIVATIONS
from plugins_contrib.pretrained.transformer import Block, Design, dropped

Pair = tuple[int, int]


class ImageModel(PretrainedModel):
    head: Classifier | None
    always_pools: bool
    """Whether it gives one vector for each image even without a head, as timm's models do."""

    def forward(self, images: object) -> Value:
        """`images` is (batch, channels, height, width), normalised as in the model's training."""
        x = self.encode(images)
        if self.head is None:
            return self.pooled(x) if self.always_pools else x
        return self.head(self.pooled(x))

    def encode(self, images: object) -> Value:
        """The last hidden states, whatever the head."""
        raise NotImplementedError

    def pooled(self, x: Value) -> Value:
        raise NotImplementedError


class VisionTransformer(ImageModel):
    def __init__(
        self,
        hp: Models,
        design: Design,
        channels: int,
        size: Pair,
        patch: Pair,
        classes: int,
        always_pools: bool = False,
    ) -> None:
        self.design, self.channels, self.size, width = design, channels, size, design.width
        self.patches = hp.Conv2d(channels, width, patch, stride=patch, init=blank)
        self.class_token = hp.weight((1, 1, width), blank)
        count = math.prod(whole // part for whole, part in zip(size, patch, strict=True))
        self.positions = hp.weight((1, 1 + count, width), blank)
        self.blocks = [Block(hp, design) for _ in range(design.depth)]
        self.norm = design.norm(hp)
        self.head = Classifier(hp, width, classes) if classes else None
        self.always_pools = always_pools

    def encode(self, images: object) -> Value:
        x = self.patches(as_images(images, self.channels, self.size))
        batch, width, rows, columns = x.shape
        patches = x.transpose(0, 2, 3, 1).reshape(batch, rows * columns, width)
        x = np.concatenate([np.broadcast_to(self.class_token, (batch, 1, width)), patches], axis=1)
        x = dropped(x + self.positions, self.design.embedding_dropout)
        for block in self.blocks:
            x = block(x)
        return self.norm(x)

    def pooled(self, x: Value) -> Value:
        return x[:, 0]


@dataclass(frozen=True, kw_only=True)
class ResNetDesign:
    channels: int
    stem: tuple[int, ...]
    """The outputs of one 7 by 7 convolution, or of several 3 by 3 ones."""
    depths: tuple[int, ...]
    widths: tuple[int, ...]
    inner: tuple[int, ...] | None = None
    """The widths of the bottlenecks, if it has any."""
    groups: int = 1
    activation: str = "relu"
    first_stride: int = 1
    strides_early: bool = False
    """Whether a bottleneck strides in its first convolution, and not in its second."""
    pools_shortcuts: bool = False
    head_dropout: float = 0.0


class Unit(nn.Model):
    """A convolution and its batch norm."""

    def __init__(
        self, hp: Models, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
    ) -> None:
        padding = size // 2
        self.conv = hp.Conv2d(inputs, outputs, size, stride, padding, 1, groups, False, init=blank)
        self.norm = hp.BatchNorm(outputs)

    def forward(self, x: Value) -> Value:
        return self.norm(self.conv(x))


class Residual(nn.Model):
    def __init__(
        self, hp: Models, design: ResNetDesign, stage: int, inputs: int, stride: int
    ) -> None:
        self.activation, outputs = design.activation, design.widths[stage]
        if design.inner is None:
            self.units = [Unit(hp, inputs, outputs, 3, stride), Unit(hp, outputs, outputs, 3)]
        else:
            inner = design.inner[stage]
            first, second = (stride, 1) if design.strides_early else (1, stride)
            self.units = [
                Unit(hp, inputs, inner, 1, first),
                Unit(hp, inner, inner, 3, second, design.groups),
                Unit(hp, inner, outputs, 1),
            ]
        self.pools = design.pools_shortcuts and stride > 1
        is_alike = inputs == outputs and stride == 1
        self.shortcut = (
            None if is_alike else Unit(hp, inputs, outputs, 1, 1 if self.pools else stride)
        )

    def forward(self, x: Value) -> Value:
        activate, y = ACTIVATIONS[self.activation], self.units[0](x)
        for unit in self.units[1:]:
            y = unit(activate(y))
        if self.pools:
            x = nn.avg_pool2d(x, 2, ceil_mode=True, count_include_pad=False)
        return activate(y + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(ImageModel):
    def __init__(
        self, hp: Models, design: ResNetDesign, classes: int, always_pools: bool = False
    ) -> None:
        self.design, self.always_pools = design, always_pools
        sizes, kernel = (design.channels, *design.stem), 7 if len(design.stem) == 1 else 3
        self.stem = [
            Unit(hp, inputs, outputs, kernel, 1 if at else 2)
            for at, (inputs, outputs) in enumerate(pairwise(sizes))
        ]
        inputs = design.stem[-1], *design.widths
        self.stages = [
            [
                Residual(hp, design, stage, inputs[stage], 2 if stage else design.first_stride),
                *(Residual(hp, design, stage, inputs[stage + 1], 1) for _ in range(depth - 1)),
            ]
            for stage, depth in enumerate(design.depths)
        ]
        width, p = design.widths[-1], design.head_dropout
        self.head = Classifier(hp, width, classes, dropout=p) if classes else None

    def encode(self, images: object) -> Value:
        x: Value = as_images(images, self.design.channels)
        for unit in self.stem:
            x = ACTIVATIONS[self.design.activation](unit(x))
        x = nn.max_pool2d(x, 3, 2, 1)
        for stage in self.stages:
            for block in stage:
                x = block(x)
        return x

    def pooled(self, x: Value) -> Value:
        return x.mean(axis=(2, 3))
