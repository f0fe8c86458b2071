"""Random stacks of the shipped plugins, in random order, on models with groups and frozen parts."""

import copy
import itertools
import os
import random

import numpy as np
import pytest

import plugins_contrib as contrib
from dlplugins import load, nn, save
from tests.helpers import context

SEEDS = range(int(os.environ.get("DLPLUGINS_STACKS", 4)))
OPTIMIZERS = ["LearningRate", "Momentum", "Adam", "AdamW", "AdaMax", "RMSProp", "Adagrad", "Lion"]
BY_WINDOW = ["Muon", "Shampoo", "SOAP", "ScheduleFree"]
BY_BATCH = ["Sophia", "KFAC", "LBFGS"]
"""They refuse windows of several batches."""
OTHERS = {
    "ClipByGlobalNorm": {"clip_norm": 0.3},
    "ClipByValue": {"clip_value": 0.05},
    "L1": {"l1": 0.01},
    "L2": {"l2": 0.1},
    "WarmUp": {"warmup_steps": 3},
    "CosineDecay": {"cosine_steps": 5},
    "StepDecay": {"decay_steps": 2, "decay_factor": 0.5},
    "WeightAverage": {"average_decay": 0.6},
    "Langevin": {"temperature": 1e-3},
    "LoRA": {},
}
LOSSES = [
    nn.cross_entropy,
    lambda out, y: nn.cross_entropy(out, y, [1.0, 3.0, 0.5], reduction="sum") / 10,
    lambda out, y: nn.cross_entropy(out, y) + np.mean(out**2) / 5,
]


class Tagger(nn.Model):
    def __init__(self, hp):
        self.first, self.norm = hp.Dense(4, 5, bias=False), hp.BatchNorm(5)
        self.head = hp.Dense(5, 3)

    def forward(self, x):
        hidden = self.norm(self.first(x).swapaxes(1, 2)).swapaxes(1, 2)
        return self.head(np.tanh(hidden))


class Case:
    """`by_batch` allows what looks at a batch as a whole, and so differs for a larger one."""

    def __init__(self, seed, by_batch, optimizer=None):
        self.rng = rng = random.Random(seed)
        others = rng.sample([*OTHERS, *["SharpnessAware"] * by_batch], rng.randint(2, 6))
        self.names = [optimizer or rng.choice(OPTIMIZERS), "GradientAccumulation", *others]
        rng.shuffle(self.names)
        self.names.sort(key=lambda name: name != "LearningRate")  # Others extend it.
        if optimizer == "LBFGS":
            self.names = [name for name in self.names if name not in ("L1", "L2")]
        overrides_deltas = "SharpnessAware" in others or optimizer == "ScheduleFree"
        self.loss = rng.choice(LOSSES[: 2 if overrides_deltas else 3])
        self.optimizer = optimizer
        self.grouped, self.frozen = (rng.choice(["first", "head", None]) for _ in range(2))
        self.is_norm_frozen = not by_batch or rng.random() < 0.3
        self.window = rng.randint(2, 3)
        self.batches = [self._batch(rng.choice([1, 4])) for _ in range(3 * self.window)]

    def _batch(self, rows):
        rng = np.random.default_rng(self.rng.getrandbits(32))
        is_padding = np.arange(3) >= rng.integers(0, 4, (rows, 1))
        return rng.normal(size=(rows, 3, 4)) + 1, np.where(
            is_padding, -100, rng.integers(0, 3, (rows, 3))
        )

    def model(self, machine, window=None, seed=0):
        options = {"learning_rate": 0.05, "accumulation_steps": window or self.window, "seed": seed}
        if self.optimizer in BY_BATCH:
            options["accumulation_steps"] = 1
        for name in self.names:
            options |= OTHERS.get(name, {})
        plugins = [getattr(contrib, name) for name in self.names]
        hp = context(*plugins, **options, machine=machine, dtype=np.float64)
        model = Tagger(hp)
        model.norm.trainable = not self.is_norm_frozen
        if self.grouped:
            hp.group(getattr(model, self.grouped), learning_rate=0.02)
        if self.optimizer:
            hp.group(model.head.bias, without=[self.optimizer])
        if self.frozen:
            getattr(model, self.frozen).trainable = False
        return model

    def trained(self, model, batches):
        """Its outputs then, as they are and as a trainer gives them."""
        for x, y in batches:
            self.loss(model(x), y).train()
        x, trainer = self.batches[0][0], model.head.hp.Trainer(model, self.loss)
        return np.stack([model(x).predict(), trainer.predict(x)])


def cases(named):
    """Each named optimizer gets a quarter as many stacks as the others share."""
    own = [(f"{name} {seed}", name) for name in named for seed in SEEDS[::4]]
    return [(seed, None) for seed in SEEDS] + own


@pytest.mark.parametrize(("seed", "optimizer"), cases(BY_WINDOW))
def test_accumulating_equals_the_large_batch(machine, seed, optimizer):
    case = Case(seed, by_batch=False, optimizer=optimizer)
    cuts = itertools.pairwise(range(0, len(case.batches) + 1, case.window))
    large = [map(np.concatenate, zip(*case.batches[a:b], strict=True)) for a, b in cuts]
    expected = case.trained(case.model("numpy", window=1), large)
    found = case.trained(case.model(machine), case.batches)
    np.testing.assert_allclose(found, expected, atol=1e-6, err_msg=str(case.names))
    assert not np.allclose(found, case.trained(case.model("numpy"), []))


@pytest.mark.parametrize(("seed", "optimizer"), cases(BY_WINDOW + BY_BATCH))
def test_resuming_and_copying_equal_going_on(machine, seed, optimizer, tmp_path):
    case = Case(f"resumed {seed}", by_batch=True, optimizer=optimizer)
    model, cut = case.model(machine), case.rng.randint(1, len(case.batches) - 1)
    case.trained(model, case.batches[:cut])
    save(tmp_path / "m", model)
    load(tmp_path / "m", resumed := case.model(machine, seed=1))
    with_context, _ = copy.deepcopy((model, model.head.hp))
    expected = case.trained(model, case.batches[cut:])
    for other in (resumed, with_context):
        assert np.array_equal(case.trained(other, case.batches[cut:]), expected), case.names

    # A copy in the same context takes its original's place there.
    load(tmp_path / "m", resumed)
    assert np.array_equal(case.trained(copy.deepcopy(resumed), case.batches[cut:]), expected)
