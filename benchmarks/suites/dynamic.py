"""Time training steps in which Python decides the graph, or makes the update."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, cycle
from random import Random
from typing import Any

import numpy as np

from benchmarks.contenders import AUTOGRAD, COMPILED, PLAIN, TORCH_EAGER
from benchmarks.harness.command import (
    add_cases,
    add_rounds,
    race,
    show_heading,
)
from benchmarks.harness.training import Batch
from benchmarks.harness.trial import Target
from benchmarks.tasks.workloads import PEERS, Affine, Convert, Initialiser, Perceptron

GROUPS, WORDS = 20, 100


@dataclass(frozen=True, kw_only=True)
class Gated(Perceptron):
    """A trunk, a layer that classifies the group, and for each group a head that classifies within it.

    `widths` is the trunk's, then a head's. A batch is of one group, whose head Python picks, and its
    input is `(x, the group, the group as labels)`.
    """

    @property
    def contenders(self) -> Mapping[str, str]:
        return {TORCH_EAGER: "torch.dynamic:Gating", PLAIN: "dlplugins.dynamic:Gating"}

    def initial_parts(self) -> tuple[list[Affine], Affine, list[list[Affine]]]:
        """Return the trunk, the gate and the heads."""
        draw, trunk, head = Initialiser(), self.widths[:3], self.widths[2:]
        heads = [draw.perceptron(*head) for _ in range(GROUPS)]
        return draw.perceptron(*trunk), draw.dense(trunk[-1], GROUPS), heads

    def stream(self, convert: Convert) -> Iterator[Batch]:
        labels = [convert(np.full(self.batch_size, group)) for group in range(GROUPS)]
        # An odd period, so that each input meets every group.
        groups = cycle([*range(GROUPS), 0])
        pairs = zip(super().stream(convert), groups, strict=False)
        return (((x, group, labels[group]), y) for (x, y), group in pairs)


@dataclass(frozen=True, kw_only=True)
class Tree(Perceptron):
    """A new random binary tree at each step, whose leaves are fixed word vectors.

    A node is `tanh` of a dense layer over its two children, and another classifies the root.
    """

    leaves: int

    @property
    def contenders(self) -> Mapping[str, str]:
        return {
            TORCH_EAGER: "torch.dynamic:Recursive",
            AUTOGRAD: "autograd.dynamic:Recursive",
            PLAIN: "dlplugins.dynamic:Recursive",
        }

    def targets(self) -> Sequence[Target]:
        return Target(PLAIN, (AUTOGRAD,), 3), Target(PLAIN, (TORCH_EAGER,), 1.5)

    def stream(self, convert: Convert) -> Iterator[Batch]:
        _, width, classes = self.widths
        words = list(map(convert, Initialiser().normal(WORDS, 1, width)))
        labels = [convert(np.array([label])) for label in range(classes)]
        random = Random(0)

        def grow(leaves: int) -> Any:
            if leaves == 1:
                return random.choice(words)
            left = random.randrange(1, leaves)
            return grow(left), grow(leaves - left)

        return ((grow(self.leaves), random.choice(labels)) for _ in count())


@dataclass(frozen=True, kw_only=True)
class PythonOptimizer(Perceptron):
    """Our Adam is a plugin that is not marked `fusible`. PyTorch's is still its fused one."""

    @property
    def contenders(self) -> Mapping[str, str]:
        return {
            TORCH_EAGER: PEERS[TORCH_EAGER],
            COMPILED: "dlplugins.dynamic:UnmarkedCompiled",
            PLAIN: "dlplugins.dynamic:UnmarkedPlain",
        }

    def targets(self) -> Sequence[Target]:
        return [Target(ours, (TORCH_EAGER,), 1) for ours in (COMPILED, PLAIN)]


TASKS = {
    task.name: task
    for task in (
        # Each head makes a graph of its own, and each must repeat before it is compiled.
        Gated(name="gated", widths=(3072, 64, 64, 64, 5), batch_size=16, warm_up_steps=1500),
        Tree(name="tree", widths=(64, 32, 5), batch_size=1, leaves=32),
        PythonOptimizer(name="python_optimizer", widths=(64, 128, 10), batch_size=32),
    )
}


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser, TASKS)
    add_rounds(parser)


def run(arguments: Namespace) -> int:
    show_heading("Dynamic training", arguments.rounds)
    return race([TASKS[name] for name in arguments.cases], arguments.rounds)
