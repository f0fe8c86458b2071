"""The shipped plugins that shape an update, alone and together."""

import itertools

import numpy as np
import pytest

import plugins_contrib as contrib
from dlplugins import CompositionError, NonFiniteError, explain, nn
from tests.helpers import assert_close, batch, classifier, context, everything

SETTINGS = {
    "Momentum": {"nesterov": True},
    "Adagrad": {},
    "RMSProp": {},
    "Adam": {"weight_decay": 0.1},
    "AdamW": {},
    "AdaMax": {},
    "Lion": {"weight_decay": 0.1},
    "BarzilaiBorwein": {},
    "Langevin": {},
    "L1": {"l1": 0.1},
    "L2": {"l2": 0.1},
    "ClipByValue": {"clip_value": 0.05},
    "ClipByGlobalNorm": {"clip_norm": 0.1},
    "GradientAccumulation": {"accumulation_steps": 2},
    "WarmUp": {"warmup_steps": 3},
    "CosineDecay": {"cosine_steps": 3},
    "StepDecay": {"decay_steps": 2},
    "SharpnessAware": {},
    "LoRA": {},
}


def using(*names, **changes):
    settings = {key: value for name in names for key, value in SETTINGS[name].items()}
    plugins = [getattr(contrib, name) for name in names]
    if not any(issubclass(plugin, contrib.LearningRate) for plugin in plugins):
        plugins.append(contrib.LearningRate)
    return context(*plugins, **{"learning_rate": 0.125, **settings, **changes})


def trained(hp):
    model = hp.Dense(4, 3)
    for x, y in map(batch, range(4)):
        nn.cross_entropy(model(x), y).train()
    return everything(hp, model)


@pytest.mark.parametrize("name", SETTINGS)
def test_the_machines_agree_and_float32_state_stays_float32(name):
    numpy, native = (trained(using(name, machine=machine)) for machine in ("numpy", "native"))
    assert_close(native, numpy, 1e-4)
    # A window's tally counts rows and labels, which float32 would round.
    arrays = [x for k, x in (*numpy.items(), *native.items()) if np.ndim(x) and "tally" not in k]
    assert {x.dtype for x in arrays} == {np.dtype(np.float32)}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_update_is_fused(name):
    text = explain(using(name, machine="native").Dense(2, 1)([1, 2]))
    assert "update: fused into the step" in text
    assert "machine: native" in text


@pytest.mark.parametrize("name", [name for name in SETTINGS if name not in ("Langevin", "LoRA")])
def test_scalar_weights_descend(name):
    hp = using(name, machine="numpy")
    weights = hp.FloatWeight(1.0), hp.DoubleWeight(1.0)
    for _ in range(2):
        (weights[0] ** 2 + weights[1] ** 2).train()
    assert weights[0].data == pytest.approx(weights[1].data, abs=1e-5)
    assert weights[0].data < 1


@pytest.mark.parametrize(
    "names",
    [
        ("ClipByValue", "AdamW", "CosineDecay", "Langevin"),
        ("L2", "Momentum", "WarmUp", "ClipByGlobalNorm"),
        ("L1", "Lion", "StepDecay"),
        ("GradientAccumulation", "RMSProp", "SharpnessAware"),
        ("L2", "Adagrad", "Langevin"),
        ("L1", "AdaMax", "WarmUp"),
        ("L2", "BarzilaiBorwein", "StepDecay"),
    ],
    ids="+".join,
)
def test_plugins_of_different_stages_go_in_any_order(names):
    first, *others = (
        trained(using(*order, machine="numpy")) for order in itertools.permutations(names)
    )
    for other in others:
        assert_close(other, first, 0)


@pytest.mark.parametrize(
    ("name", "settings", "step"),
    [
        ("L1", {"l1": 0.5}, [3.5, -4.5]),
        ("L2", {"l2": 0.5}, [3.5, -5]),
        ("ClipByValue", {"clip_value": 3.5}, [3, -3.5]),
        ("ClipByGlobalNorm", {"clip_norm": 2.5}, [1.5, -2]),
        ("ClipByGlobalNorm", {"clip_norm": 6.0}, [3, -4]),
        ("Lion", {"weight_decay": 0.5}, [1.5, -2]),
        ("WarmUp", {"warmup_steps": 4}, [0.75, -1]),
    ],
)
def test_the_first_step_by_hand(machine, name, settings, step):
    hp = using(name, machine=machine, learning_rate=1.0, **settings)
    a, b = hp.DoubleWeight(1.0), hp.DoubleWeight(-2.0)
    (3 * a - 4 * b).train()
    assert [1 - a.data, -2 - b.data] == pytest.approx(step)


def test_gradients_too_large_to_square_are_still_clipped(machine):
    hp = using("ClipByGlobalNorm", machine=machine, learning_rate=1.0, clip_norm=5.0)
    w = hp.NDArrayWeight(np.zeros(2, np.float32))
    np.sum(w * np.float32([3e30, 4e30])).train()
    np.testing.assert_allclose(w.data, [-3, -4], 1e-6)


def test_accumulating_equals_a_large_batch(machine):
    large = using("ClipByGlobalNorm", "AdamW", machine="numpy")
    small = using("ClipByGlobalNorm", "AdamW", "GradientAccumulation", machine=machine)
    whole, parts = classifier(large), classifier(small)
    for x, y in map(batch, range(3)):
        nn.cross_entropy(whole(x), y).train()
        for half in (np.s_[:3], np.s_[3:]):
            nn.cross_entropy(parts(x[half]), y[half]).train()
    expected, found = everything(large, whole) | {"step": 6}, everything(small, parts)
    assert_close({key: found[key] for key in expected}, expected)


def test_heads_used_on_alternate_steps_share_the_window_of_their_trunk(machine):
    hp = using("GradientAccumulation", machine=machine, learning_rate=1.0)
    trunk, *heads = (hp.DoubleWeight(0.0) for _ in range(3))
    seen = []
    for step in range(4):
        ((trunk + heads[step % 2]) * np.float64(step + 1)).train()
        seen.append([weight.data for weight in (trunk, *heads)])
    assert seen == [[0, 0, 0], [-1.5, -0.5, -1], [-1.5, -0.5, -1], [-5, -2, -3]]


def test_sharpness_aware_descends_from_uphill(machine):
    hp = using("SharpnessAware", machine=machine, sharpness_radius=5.0)
    w = hp.NDArrayWeight(np.array([3.0, 4.0]))
    assert np.sum(w * w).train() == 25
    np.testing.assert_allclose(w.data, [1.5, 2])


def test_sharpness_aware_moves_statistics_once_and_undoes_a_failed_step(machine):
    hp = using("SharpnessAware", machine=machine, sharpness_radius=5.0)
    norm, w = hp.BatchNorm(1), hp.DoubleWeight(1.0)
    norm([[1.0], [3.0]]).sum().train()
    with pytest.raises(NonFiniteError):
        (-np.sqrt(w)).train()
    assert (norm.running_mean[0], w.data) == pytest.approx((0.2, 1))


def test_lora_trains_adapters_alone_and_merges_them(machine):
    (x, y), model = batch(), using("LoRA", machine=machine, lora_rank=2).Dense(4, 3)
    weight, bias = model.weight.data, model.bias.data
    np.testing.assert_allclose(model(x).predict(), x @ weight + bias, atol=1e-6)
    losses = [nn.cross_entropy(model(x), y).train() for _ in range(5)]
    assert losses[-1] < losses[0]
    assert (model.weight.data == weight).all()
    expected = x @ (weight + 2 * model.lora_down.data @ model.lora_up.data) + bias
    np.testing.assert_allclose(model(x).predict(), expected, atol=1e-5)
    model.merge()
    np.testing.assert_allclose(model(x).predict(), expected, atol=1e-5)
    assert not model.lora_up.data.any()


def test_barzilai_borwein_solves_a_quadratic_and_stays_solved(machine):
    hp = using("BarzilaiBorwein", machine=machine, learning_rate=1e-3)
    w = hp.NDArrayWeight(np.zeros(3))
    for _ in range(80):
        np.sum(np.array([1, 10, 100]) * (w - 1) ** 2).train()
    np.testing.assert_allclose(w.data, 1, atol=1e-8)


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        ((), {"learning_rate": 0.05}),
        ((), {"learning_rate": 0.5, "learning_rate_scale": 0.1}),
        (("StepDecay",), {"learning_rate": 0.2, "decay_steps": 50, "decay_factor": 0.25}),
    ],
    ids=["constant", "scaled", "scheduled"],
)
def test_langevin_samples_the_right_variance(machine, names, settings):
    hp = using("Langevin", *names, machine=machine, temperature=3.0, **settings)
    w = hp.NDArrayWeight(np.zeros(5000))
    loss = np.sum(w * w) / 2
    for _ in range(100):
        loss.train()
    assert w.data.var() == pytest.approx(3 / (1 - 0.05 / 2), rel=0.06)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("Adam", "beta1", 1.0),
        ("Adam", "beta2", -0.1),
        ("Momentum", "learning_rate", -1.0),
        ("ClipByValue", "clip_value", 0.0),
        ("GradientAccumulation", "accumulation_steps", 0),
        ("WarmUp", "warmup_steps", 2.5),
        ("LoRA", "lora_rank", 0),
    ],
)
def test_a_bad_hyperparameter_is_named(name, field, value):
    with pytest.raises(CompositionError, match=field):
        using(name, **{field: value})
