"""Whole training jobs: their models' starting weights, their batches and their targets."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from benchmarks.contenders import FIRST_RUN, SECOND_RUN, TORCH_EAGER
from benchmarks.harness.training import Batch, WholeJob
from benchmarks.harness.trial import Target, Task, Trial
from benchmarks.tasks.workloads import Initialiser

CONTENDERS = {
    TORCH_EAGER: "torch.jobs:Eager",
    FIRST_RUN: "dlplugins.jobs:Plain",
    SECOND_RUN: "dlplugins.jobs:Plain",
}
MACHINES = {"native": "dlplugins.jobs:Native", "numpy": "dlplugins.jobs:Interpreted"}
"""Further contenders, with no cache, against which to judge the default machine's first run."""
# Each one's width over the stem's, its number of blocks, and the stride of the first of them.
MOBILENET_STAGES = (
    *((0.5, 1, 1), (0.75, 2, 2), (1, 3, 2), (2, 4, 2)),
    *((3, 3, 1), (5, 3, 2), (10, 1, 1)),
)


@dataclass(frozen=True, kw_only=True)
class Job(Task):
    """Making a classifier and training it with AdamW, on a new batch at each step."""

    steps: int
    batch_size: int
    classes: int
    models: int = 1
    """How many are made and trained, one after another, for `steps` each."""
    dropout: float = 0.0
    # Adam turns the rounding of a gradient near zero into a whole step.
    tolerance: float = 1e-3
    checked_steps: int = 3

    unit = "job"
    leads: ClassVar = {FIRST_RUN: 1.4, SECOND_RUN: 2.0}

    @property
    def contenders(self) -> Mapping[str, str]:
        return CONTENDERS | MACHINES

    def targets(self) -> Sequence[Target]:
        return [Target(ours, (TORCH_EAGER,), lead) for ours, lead in self.leads.items()]

    def trial(self, contender: str) -> Trial:
        return WholeJob(self.load(contender), self)

    def scaled(self, factor: float) -> Self:
        return replace(self, steps=max(round(self.steps * factor), Job.checked_steps))

    def draw_runs(self) -> list[tuple[Any, list[Batch]]]:
        """Return each model's starting weights and batches, the same in every process."""
        draw, random = Initialiser(), np.random.default_rng(0)
        return [
            (self.draw_weights(draw), [self.draw_batch(random) for _ in range(self.steps)])
            for _ in range(self.models)
        ]

    def draw_labels(self, random: np.random.Generator, *positions: int) -> np.ndarray:
        return random.integers(self.classes, size=(self.batch_size, *positions))

    @abstractmethod
    def draw_weights(self, draw: Initialiser) -> Any: ...

    @abstractmethod
    def draw_batch(self, random: np.random.Generator) -> Batch: ...


@dataclass(frozen=True, kw_only=True)
class Ragged(Job):
    """Sequences of tokens, whose length is drawn anew for each batch."""

    shortest: int
    longest: int
    tokens: int = 5000

    def draw_tokens(self, random: np.random.Generator) -> np.ndarray:
        length = random.integers(self.shortest, self.longest, endpoint=True)
        return random.integers(self.tokens, size=(self.batch_size, length))


@dataclass(frozen=True, kw_only=True)
class TextClassifier(Ragged):
    """A transformer, and a dense layer on the mean of its outputs.

    The input is `(tokens, mask)`, and the mask is False on the padding at the end of each row.
    """

    blocks: int
    width: int
    heads: int

    def draw_weights(self, draw: Initialiser) -> dict[str, Any]:
        return draw.transformer(self.tokens, self.longest, self.width, self.blocks, self.classes)

    def draw_batch(self, random: np.random.Generator) -> Batch:
        tokens = self.draw_tokens(random)
        length = tokens.shape[1]
        lengths = random.integers(self.shortest, length, size=(self.batch_size, 1), endpoint=True)
        lengths[0] = length  # A batch is padded to its longest row.
        return (tokens, np.arange(length) < lengths), self.draw_labels(random)


@dataclass(frozen=True, kw_only=True)
class Tagger(Ragged):
    """An embedding, an LSTM, and a dense layer that tags every token."""

    width: int
    hidden: int

    def draw_weights(self, draw: Initialiser) -> dict[str, Any]:
        return draw.recurrent(self.tokens, self.width, self.hidden, self.classes)

    def draw_batch(self, random: np.random.Generator) -> Batch:
        tokens = self.draw_tokens(random)
        return tokens, self.draw_labels(random, tokens.shape[1])


@dataclass(frozen=True, kw_only=True)
class GraphClassifier(Job):
    """Message passing, then a dense layer on the mean of each graph's nodes.

    In a round, a node adds its neighbours to itself, and passes through two dense layers with ReLU.
    The input is `(features, edges' sources, edges' targets, each node's graph, graphs' sizes)`.
    """

    rounds: int
    width: int
    fewest_nodes: int
    most_nodes: int
    features: int = 16

    def draw_weights(self, draw: Initialiser) -> dict[str, Any]:
        return {
            "input": draw.dense(self.features, self.width),
            "rounds": [draw.perceptron(*[self.width] * 3) for _ in range(self.rounds)],
            "head": draw.dense(self.width, self.classes),
        }

    def draw_batch(self, random: np.random.Generator) -> Batch:
        sizes = random.integers(self.fewest_nodes, self.most_nodes, self.batch_size, endpoint=True)
        graphs = np.repeat(np.arange(self.batch_size), sizes)
        nodes = len(graphs)
        sources = np.repeat(np.arange(nodes), random.integers(2, 4, nodes, endpoint=True))
        ends = np.cumsum(sizes)
        targets = random.integers((ends - sizes)[graphs[sources]], ends[graphs[sources]])
        features = random.standard_normal((nodes, self.features), dtype=np.float32)
        inputs = features, sources, targets, graphs, sizes[:, None].astype(np.float32)
        return inputs, self.draw_labels(random)


@dataclass(frozen=True, kw_only=True)
class Sweep(Job):
    """Perceptrons of two hidden layers, each model with one of `widths`."""

    features: int
    widths: tuple[int, ...]

    def draw_weights(self, draw: Initialiser) -> Any:
        width = int(draw.random.choice(self.widths))
        return draw.perceptron(self.features, width, width, self.classes)

    def draw_batch(self, random: np.random.Generator) -> Batch:
        x = random.standard_normal((self.batch_size, self.features), dtype=np.float32)
        return x, self.draw_labels(random)


@dataclass(frozen=True, kw_only=True)
class LanguageModel(Job):
    """A causal transformer that predicts the next token. Its classes are its tokens."""

    blocks: int
    width: int
    heads: int
    length: int
    tied: bool = False
    """Whether the embedding serves as the head."""

    def draw_weights(self, draw: Initialiser) -> dict[str, Any]:
        head = None if self.tied else self.classes
        return draw.transformer(self.classes, self.length, self.width, self.blocks, head)

    def draw_batch(self, random: np.random.Generator) -> Batch:
        text = self.draw_labels(random, self.length + 1)
        return text[:, :-1].copy(), text[:, 1:].copy()


@dataclass(frozen=True, kw_only=True)
class Vision(Job):
    """Convolutions with batch norm and ReLU, on square colour images."""

    side: int
    # Rounding alone moves the third loss by 2e-4 at ResNet-18's depth, and some are deeper.
    tolerance: float = 5e-3

    leads: ClassVar = {FIRST_RUN: 1.2, SECOND_RUN: 1.5}

    def draw_images(self, random: np.random.Generator) -> np.ndarray:
        return random.standard_normal((self.batch_size, 3, self.side, self.side), dtype=np.float32)

    def draw_batch(self, random: np.random.Generator) -> Batch:
        return self.draw_images(random), self.draw_labels(random)


@dataclass(frozen=True, kw_only=True)
class ResNet(Vision):
    """Basic blocks. Each stage after the first has half the side, and twice the width."""

    width: int = 64
    stages: int = 4
    blocks_per_stage: int = 2

    def draw_weights(self, draw: Initialiser) -> dict[str, Any]:
        """A block is two kernels, and a third for the shortcut if it halves the side."""
        stem, blocks, inputs = draw.kernel(3, self.width, 7), [], self.width
        for stage in range(self.stages):
            outputs = self.width << stage
            for _ in range(self.blocks_per_stage):
                shortcut = draw.kernel(inputs, outputs, 1) if inputs != outputs else None
                blocks.append(
                    (draw.kernel(inputs, outputs), draw.kernel(outputs, outputs), shortcut)
                )
                inputs = outputs
        return {"stem": stem, "blocks": blocks, "head": draw.dense(inputs, self.classes)}


@dataclass(frozen=True, kw_only=True)
class Depthwise(Vision):
    """MobileNetV2's inverted residual blocks. Every width is in proportion to the stem's."""

    width: int = 32
    expansion: int = 6
    stages: int = len(MOBILENET_STAGES)
    # By the third loss, rounding alone can part PyTorch's float32 from its float64 by over 5e-3.
    checked_steps: int = 2

    def draw_weights(self, draw: Initialiser) -> dict[str, Any]:
        """A block is its kernels (1x1, depthwise and 1x1) and a stride. The first does not expand."""
        stem, blocks, inputs = draw.kernel(3, self.width), [], self.width
        for share, count, first_stride in MOBILENET_STAGES[: self.stages]:
            outputs = round(share * self.width)
            for stride in [first_stride] + [1] * (count - 1):
                hidden = inputs * self.expansion if blocks else inputs
                expand = draw.kernel(inputs, hidden, 1) if blocks else None
                blocks.append(
                    (expand, draw.kernel(1, hidden), draw.kernel(hidden, outputs, 1), stride)
                )
                inputs = outputs
        last, head = draw.kernel(inputs, 4 * inputs, 1), draw.dense(4 * inputs, self.classes)
        return {"stem": stem, "blocks": blocks, "last": last, "head": head}


@dataclass(frozen=True, kw_only=True)
class UNet(Vision):
    """It labels every pixel. Each of `poolings` halves the side, and doubles the width."""

    width: int = 32
    poolings: int = 3

    def draw_weights(self, draw: Initialiser) -> dict[str, Any]:
        body = self.draw_level(draw, 3, self.width, self.poolings)
        return {"body": body, "head": draw.convolution(self.width, self.classes, 1)}

    def draw_level(self, draw: Initialiser, inputs: int, width: int, below: int) -> dict[str, Any]:
        """The lowest has `down` alone. The others hold the next, and the way `up` from it."""
        down = draw.kernel(inputs, width), draw.kernel(width, width)
        if not below:
            return {"down": down}
        return {
            "down": down,
            "lower": self.draw_level(draw, width, 2 * width, below - 1),
            "up": draw.upsampling(2 * width, width),
            "merge": (draw.kernel(2 * width, width), draw.kernel(width, width)),
        }

    def draw_batch(self, random: np.random.Generator) -> Batch:
        return self.draw_images(random), self.draw_labels(random, self.side, self.side)


JOBS: dict[str, Job] = {
    job.name: job
    for job in (
        TextClassifier(
            name="text",
            blocks=2,
            width=128,
            heads=4,
            shortest=8,
            longest=128,
            classes=4,
            batch_size=16,
            steps=400,
        ),
        Tagger(
            name="tagger",
            width=64,
            hidden=128,
            shortest=5,
            longest=80,
            classes=17,
            batch_size=16,
            steps=1000,
        ),
        GraphClassifier(
            name="graphs",
            rounds=3,
            width=64,
            fewest_nodes=10,
            most_nodes=39,
            classes=4,
            batch_size=32,
            steps=2000,
        ),
        Sweep(
            name="sweep",
            models=30,
            features=30,
            widths=(32, 64, 128),
            classes=3,
            batch_size=32,
            steps=300,
        ),
        LanguageModel(
            name="deep",
            blocks=12,
            width=128,
            heads=4,
            length=64,
            dropout=0.1,
            classes=500,
            batch_size=8,
            steps=100,
        ),
        LanguageModel(
            name="long",
            blocks=2,
            width=128,
            heads=4,
            length=2048,
            classes=256,
            batch_size=2,
            steps=20,
        ),
        LanguageModel(
            name="gpt2",
            blocks=6,
            width=768,
            heads=12,
            length=128,
            tied=True,
            classes=50_257,
            batch_size=4,
            steps=12,
        ),
        ResNet(name="resnet", side=224, classes=1000, batch_size=16, steps=20),
        Depthwise(name="depthwise", side=128, classes=1000, batch_size=16, steps=40),
        UNet(name="unet", side=128, classes=21, batch_size=8, steps=16),
    )
}
