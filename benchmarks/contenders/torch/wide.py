"""Eager PyTorch on a random configuration, with stock layers and fused optimizers."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn, optim

from benchmarks.contenders.torch import steps
from benchmarks.contenders.torch.parts import (
    Block,
    ClassesLast,
    Concatenated,
    Residual,
    channels_last,
    convolution,
    dense,
    filled,
    filled_recurrence,
    global_pool,
    norm,
    upsampling,
)
from benchmarks.tasks import layers
from benchmarks.tasks.configurations import LARGE_TABLE, MOMENTUM, Configuration
from benchmarks.tasks.workloads import LEARNING_RATE, WEIGHT_DECAY, Initialiser

OPTIMIZERS = {
    "SGD": partial(optim.SGD, fused=True),
    "Momentum": partial(optim.SGD, momentum=MOMENTUM, fused=True),
    "Adam": partial(optim.Adam, fused=True),
    "AdamW": partial(optim.AdamW, weight_decay=WEIGHT_DECAY, fused=True),
    "AdaMax": partial(optim.Adamax, foreach=True),
    "Adagrad": partial(optim.Adagrad, fused=True),
    "RMSProp": partial(optim.RMSprop, foreach=True),
}
# These leave a row with no gradient alone, so a sparse gradient gives the same step.
SPARSE_OPTIMIZERS = ("SGD", "Adagrad")
ACTIVATIONS = {
    "relu": partial(nn.ReLU, inplace=True),
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "leaky_relu": partial(nn.LeakyReLU, inplace=True),
}


class Outputs(nn.Sequential):
    """A recurrent layer, without its last state."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]


class Eager(steps.Eager):
    workload: Configuration

    def make_model(self, workload: Configuration) -> nn.Module:
        torch.set_default_dtype(getattr(torch, workload.dtype))
        self.draw = Initialiser(workload.dtype)
        return self.chain(workload.layers).to(memory_format=torch.channels_last)

    def make_optimizer(self) -> optim.Optimizer:
        weights = list(self.model.parameters())
        groups = [{"params": weights}]
        if getattr(self.model[0], "sparse", False):
            groups = [{"params": weights[:1], "fused": False}, {"params": weights[1:]}]
        return OPTIMIZERS[self.workload.optimizer](groups, LEARNING_RATE)

    def convert(self, array: np.ndarray) -> Tensor:
        return channels_last(super().convert(array))

    def labels_every_position(self) -> bool:
        return len(self.workload.output_shape) > 1

    def chain(self, parts: Iterable[layers.Layer]) -> nn.Module:
        return nn.Sequential(*map(self.build, parts))

    def build(self, layer: layers.Layer) -> nn.Module:
        weights = layer.weights(self.draw)
        match layer:
            case layers.FlatDense():
                return nn.Sequential(nn.Flatten(), dense(weights))
            case layers.Dense():
                return dense(weights)
            case layers.Activation(name):
                return ACTIVATIONS[name]()
            case layers.Dropout():
                return nn.Dropout(self.workload.dropout)
            case layers.Norm("layer"):
                return norm(weights)
            case layers.Norm("batch", width, on_images):
                # These start with the same gain and bias as the others'.
                return nn.BatchNorm2d(width) if on_images else nn.BatchNorm1d(width)
            case layers.Residual(inner, shortcut):
                return Residual(self.chain(inner), self.chain(shortcut) if shortcut else None)
            case layers.Concatenated(inner):
                return Concatenated(*map(self.build, inner))
            case layers.Convolution(stride=stride, groups=groups):
                return convolution(*weights, stride, groups)
            case layers.Upsampling():
                return upsampling(weights)
            case layers.GlobalPool():
                return global_pool()
            case layers.ClassesLast():
                return ClassesLast()
            case layers.Pool(kind):
                return nn.MaxPool2d(2) if kind == "max" else nn.AvgPool2d(2)
            case layers.Embedding(count):
                sparse = count == LARGE_TABLE and self.workload.optimizer in SPARSE_OPTIMIZERS
                table = nn.EmbeddingBag if isinstance(layer, layers.Bag) else nn.Embedding
                return filled(table(*weights.shape, sparse=sparse), weights)
            case layers.Recurrence(kind, inputs, hidden):
                module = getattr(nn, kind)(inputs, hidden, batch_first=True)
                return Outputs(filled_recurrence(module, *weights))
            case layers.TransformerBlock(_, heads):
                return Block(weights, heads)
        raise NotImplementedError(f"no PyTorch layer for {layer!r}")
