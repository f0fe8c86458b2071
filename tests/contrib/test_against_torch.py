"""Optimizers and schedules against `torch.optim`, over fifty steps."""

import numpy as np
import pytest

import plugins_contrib as contrib
from tests.helpers import context

torch = pytest.importorskip("torch")

START = np.array([1.0, -2.0, 0.5])
TARGETS = np.random.default_rng(0).normal(size=(50, 3))
RATE = {"learning_rate": 0.05}
TUNED = {"beta1": 0.5, "beta2": 0.9, "epsilon": 0.01, "weight_decay": 0.1, **RATE}
THEIR_TUNED = {"betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.1, "lr": 0.05}


def ours(machine, name, options):
    hp = context(getattr(contrib, name), machine=machine, **options)
    w = hp.NDArrayWeight(START)
    for target in TARGETS:
        np.sum((w - target) ** 2).train()
    return w.data


def theirs(name, options, schedule=None, clip=lambda w: None):
    w = torch.tensor(START, requires_grad=True)
    optimizer = getattr(torch.optim, name)([w], **options)
    scheduler = schedule and schedule(optimizer)
    for target in TARGETS:
        optimizer.zero_grad()
        ((w - torch.tensor(target)) ** 2).sum().backward()
        clip(w)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return w.detach().numpy()


@pytest.mark.parametrize(
    ("name", "options", "their_name", "their_options"),
    [
        ("Adam", {}, "Adam", {}),
        ("AdamW", {}, "AdamW", {}),
        ("AdaMax", {}, "Adamax", {}),
        ("Adagrad", {}, "Adagrad", {}),
        ("RMSProp", {}, "RMSprop", {}),
        ("Adam", TUNED, "Adam", THEIR_TUNED),
        ("AdamW", TUNED, "AdamW", THEIR_TUNED),
        ("AdaMax", TUNED, "Adamax", THEIR_TUNED),
        (
            "Adagrad",
            {"epsilon": 0.1, "weight_decay": 1},
            "Adagrad",
            {"eps": 0.1, "weight_decay": 1},
        ),
        (
            "RMSProp",
            {"beta2": 0.8, "momentum": 0.5, "weight_decay": 0.1},
            "RMSprop",
            {"alpha": 0.8, "momentum": 0.5, "weight_decay": 0.1},
        ),
        ("Momentum", RATE, "SGD", {"lr": 0.05, "momentum": 0.9}),
        (
            "Momentum",
            {"nesterov": True, "momentum": 0.5, "weight_decay": 0.1, **RATE},
            "SGD",
            {"nesterov": True, "momentum": 0.5, "weight_decay": 0.1, "lr": 0.05},
        ),
    ],
)
def test_optimizers_match(machine, name, options, their_name, their_options):
    expected = theirs(their_name, their_options)
    np.testing.assert_allclose(ours(machine, name, options), expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    ("name", "options", "their_name", "arguments"),
    [
        ("WarmUp", {"warmup_steps": 10}, "LinearLR", (0.1, 1, 9)),
        (
            "CosineDecay",
            {"cosine_steps": 50, "cosine_floor": 0.1},
            "CosineAnnealingLR",
            (50, 0.005),
        ),
        ("StepDecay", {"decay_steps": 15}, "StepLR", (15,)),
    ],
)
def test_schedules_match(machine, name, options, their_name, arguments):
    scheduler = getattr(torch.optim.lr_scheduler, their_name)
    expected = theirs("SGD", {"lr": 0.05}, lambda optimizer: scheduler(optimizer, *arguments))
    np.testing.assert_allclose(ours(machine, name, options | RATE), expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    ("plugin", "limit", "their_name"),
    [
        (contrib.ClipByValue, "clip_value", "clip_grad_value_"),
        (contrib.ClipByGlobalNorm, "clip_norm", "clip_grad_norm_"),
    ],
)
def test_clipping_matches_and_comes_before_weight_decay(machine, plugin, limit, their_name):
    hp = context(contrib.Adam, plugin, machine=machine, **TUNED, **{limit: 2.5})
    w, clip = hp.NDArrayWeight(START), getattr(torch.nn.utils, their_name)
    for target in TARGETS:
        np.sum((w - target) ** 2).train()
    expected = theirs("Adam", THEIR_TUNED, clip=lambda w: clip(w, 2.5))
    np.testing.assert_allclose(w.data, expected, rtol=0, atol=1e-11)
