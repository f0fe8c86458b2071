"""PyTorch on the networks whose graph Python decides."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.contenders.torch.parts import dense, perceptron
from benchmarks.contenders.torch.steps import Eager
from benchmarks.suites.dynamic import Gated, Tree


class Gating(Eager):
    def make_model(self, workload: Gated) -> nn.Module:
        trunk, gate, heads = workload.initial_parts()
        return nn.ModuleList([perceptron(trunk), dense(gate), *map(perceptron, heads)])

    def make_loss(self) -> Callable[[Any, Tensor], Tensor]:
        trunk, gate, *heads = self.model

        def compute_loss(inputs: Any, y: Tensor) -> Tensor:
            x, group, groups = inputs
            features = trunk(x).relu()
            return cross_entropy(gate(features), groups) + cross_entropy(heads[group](features), y)

        return compute_loss


class Recursive(Eager):
    def make_model(self, workload: Tree) -> nn.Module:
        return nn.ModuleList(map(dense, workload.initial_layers()))

    def make_loss(self) -> Callable[[Any, Tensor], Tensor]:
        join, head = self.model

        def encode(node: Any) -> Tensor:
            if not isinstance(node, tuple):
                return node
            return join(torch.cat([encode(node[0]), encode(node[1])], 1)).tanh()

        return lambda tree, y: cross_entropy(head(encode(tree)), y)
