"""Muon, Shampoo, SOAP, K-FAC, Sophia and schedule-free AdamW, against their papers in plain NumPy."""

from unittest import mock

import numpy as np
import pytest

import plugins_contrib as contrib
from dlplugins import NonFiniteError, UnsupportedError, explain, load, nn, save
from dlplugins.testing import check_plugin
from tests.helpers import batch, classifier, context, everything

NAMES = ["Muon", "Shampoo", "SOAP", "KFAC", "Sophia", "ScheduleFree"]
RNG = np.random.default_rng(0)
START, INPUTS, TARGETS = (RNG.normal(size=shape) for shape in [(4, 4), (8, 6, 4), (8, 6, 4)])
RATE, DECAY, EVERY = 0.05, 0.1, 3


def power(x, exponent, shift=0.0):
    values, vectors = np.linalg.eigh(x)
    return vectors * (values + shift) ** exponent @ vectors.T


def adam():
    m = v = t = 0

    def direction(g, beta1=0.9, beta2=0.999):
        nonlocal m, v, t
        m, v, t = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g, t + 1
        return m / (1 - beta1**t) / (np.sqrt(v / (1 - beta2**t)) + 1e-8)

    return direction


def grafted(x, onto):
    return x * np.linalg.norm(onto) / np.linalg.norm(x)


def orthogonalised(x):
    """By the polynomial on the singular values."""
    u, s, vh = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return u * s @ vh


def muon(passes):
    m = 0
    for _, _, g in passes:
        m = 0.95 * m + 0.05 * g
        yield orthogonalised(0.95 * m + 0.05 * g)


def shampoo(passes):
    m, left, right, graft = 0, 0, 0, adam()
    for t, (_, _, g) in enumerate(passes):
        m = 0.9 * m + 0.1 * g
        left, right = 0.99 * left + 0.01 * g @ g.T, 0.99 * right + 0.01 * g.T @ g
        if t % EVERY == 0:
            p, q = (power(x / np.trace(x), -0.25, 1e-6) for x in (left, right))
        yield grafted(p @ m @ q, graft(g))


def soap(passes):
    m = v = left = right = p = q = 0
    for t, (_, _, g) in enumerate(passes):
        direction = 0
        if t:
            m, v = 0.95 * m + 0.05 * g, 0.95 * v + 0.05 * (p.T @ g @ q) ** 2
            turned = p.T @ m @ q / (1 - 0.95**t) / (np.sqrt(v / (1 - 0.95**t)) + 1e-8)
            direction = p @ turned @ q.T
        left, right = 0.95 * left + 0.05 * g @ g.T, 0.95 * right + 0.05 * g.T @ g
        if t % EVERY == 0:
            p, q = (np.linalg.eigh(x)[1] for x in (left, right))
        yield direction


def kfac(passes, grafting=True):
    m, a, s, graft = 0, 0, 0, adam()
    for t, (x, d, g) in enumerate(passes):
        m = 0.9 * m + 0.1 * g
        a, s = 0.95 * a + 0.05 * x.T @ x / len(x), 0.95 * s + 0.05 * d.T @ d * len(x)
        if t % EVERY == 0:
            pi, share = np.sqrt(np.trace(a) / np.trace(s)), 1 - 0.95 ** (t + 1)
            p, q = power(a / share, -1, pi * 1e-3**0.5), power(s / share, -1, 1e-3**0.5 / pi)
        yield grafted(p @ m @ q, graft(g)) if grafting else p @ m @ q


def ours(name, machine, **options):
    options |= {"learning_rate": RATE, "weight_decay": DECAY, "machine": machine}
    w = context(getattr(contrib, name), **options).NDArrayWeight(START)
    for x, y in zip(INPUTS, TARGETS, strict=True):
        loss = np.sum((x @ w - y) ** 2) / 12
        loss.train()
    assert "update: fused into the step" in explain(loss)
    return w.data


@pytest.mark.parametrize(
    ("name", "reference", "options", "tolerance"),
    [
        ("Muon", muon, {}, 1e-12),
        ("Shampoo", shampoo, {"precondition_every": EVERY}, 1e-12),
        ("SOAP", soap, {"precondition_every": EVERY}, 1e-4),  # It breaks ties among eigenvalues.
        ("KFAC", kfac, {"precondition_every": EVERY}, 1e-12),
        (
            "KFAC",
            lambda passes: kfac(passes, grafting=False),
            {"precondition_every": EVERY, "kfac_grafting": False},
            1e-12,
        ),
    ],
)
def test_a_matrix_matches_numpy(machine, name, reference, options, tolerance):
    w = START.copy()
    deltas = ((x, (x @ w - y) / 6) for x, y in zip(INPUTS, TARGETS, strict=True))
    for direction in reference((x, d, x.T @ d) for x, d in deltas):
        w -= RATE * (direction + DECAY * w)
    np.testing.assert_allclose(ours(name, machine, **options), w, rtol=0, atol=tolerance)


def test_schedule_free_matches_numpy(machine):
    x, z, direction = START, START, adam()
    for t, (inputs, targets) in enumerate(zip(INPUTS, TARGETS, strict=True)):
        y = 0.9 * x + 0.1 * z
        z = z - RATE * (direction(inputs.T @ (inputs @ y - targets) / 6, beta1=0) + DECAY * y)
        x = x + (z - x) / (t + 1)
    np.testing.assert_allclose(ours("ScheduleFree", machine), x, rtol=0, atol=1e-12)


def test_schedule_free_keeps_statistics_of_the_average_and_restarts_on_loading(machine, tmp_path):
    hp = context(contrib.ScheduleFree, learning_rate=0.5, machine=machine)
    model, (x, y) = (
        nn.Sequential(dense := hp.Dense(4, 3), norm := hp.BatchNorm(3, momentum=1.0)),
        batch(),
    )
    for _ in range(4):
        expected = dense(x).predict().mean(0)
        nn.cross_entropy(model(x), y).train()
    np.testing.assert_allclose(norm.running_mean, expected, atol=1e-6)
    save(tmp_path / "m", model)
    load(tmp_path / "m", model, weights_only=True)
    assert np.array_equal(dense.weight.gradient_point(), dense.weight.data)


def test_sophia_matches_numpy_where_the_hessian_is_diagonal(machine):
    options = {"learning_rate": RATE, "weight_decay": DECAY, "hessian_every": EVERY}
    weight = context(contrib.Sophia, sophia_gamma=5.0, machine=machine, **options).NDArrayWeight(
        START
    )
    w, m, h = START, 0, 0
    for t, y in enumerate(TARGETS[:, :4]):
        np.sum((weight - y) ** 4).train()
        h = h if t % EVERY else 0.99 * h + 0.01 * 12 * (w - y) ** 2
        m = 0.96 * m + 0.04 * 4 * (w - y) ** 3
        w = w - RATE * (np.clip(m / np.maximum(5 * h, 1e-12), -1, 1) + DECAY * w)
    np.testing.assert_allclose(weight.data, w, rtol=0, atol=1e-12)


def test_sophias_estimates_average_to_the_diagonal():
    options = {"learning_rate": 0.0, "hessian_every": 1, "sophia_beta2": 0.0, "machine": "numpy"}
    w = context(contrib.Sophia, **options).NDArrayWeight(np.ones((4000, 2)))
    np.sum(w[:, 0] ** 2 + 3 * w[:, 0] * w[:, 1]).train()
    np.testing.assert_allclose(w.hessian_diagonal.mean(0), [2, 0], atol=0.2)


@pytest.mark.parametrize("machine", ["numpy", "native"])
def test_muon_in_bfloat16(machine):
    start = np.random.default_rng(0).normal(size=(128, 136)).astype(np.float32)
    options = {"learning_rate": 1.0, "weight_decay": 0.0, "muon_bfloat16": True}
    w = context(contrib.Muon, machine=machine, **options).NDArrayWeight(start)
    np.sin(w).sum().train()
    expected = (136 / 128) ** 0.5 * orthogonalised(np.cos(start.astype(float)))
    assert 1e-4 < np.linalg.norm(start - w.data - expected) / np.linalg.norm(expected) < 0.1


@pytest.mark.parametrize("before", [contrib.AdamW, contrib.Adam, contrib.Momentum])
@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.3}])
def test_muon_scales_as_pytorch_does_and_leaves_the_rest_alone(before, options):
    def stepped(*plugins):
        hp = context(*plugins, learning_rate=1.0, dtype=np.float64, machine="numpy", **options)
        models = (
            hp.Dense(2, 8),
            hp.Dense(8, 2),
            hp.Embedding(8, 2),
            hp.Conv1d(2, 2, 2),
            hp.Dense(2, 2),
        )
        weights = [*(model.weight for model in models), models[0].bias]
        hp.group(models[-1], without=plugins[1:])
        starts = [weight.data for weight in weights]
        sum(np.sum(np.sin(weight)) for weight in weights).train()
        return [(start, start - weight.data) for start, weight in zip(starts, weights, strict=True)]

    found = stepped(before, contrib.Muon)
    for (start, step), scale in zip(found, (2, 1, 2), strict=False):
        expected = scale * orthogonalised(np.cos(start)) + options.get("weight_decay", 0.1) * start
        np.testing.assert_allclose(step, expected, atol=1e-10)
    for (_, step), (_, alone) in zip(found[3:], stepped(before)[3:], strict=True):
        assert np.array_equal(step, alone)


@pytest.mark.parametrize("name", ["Shampoo", "SOAP", "KFAC"])
def test_factors_are_decomposed_only_when_due(machine, name):
    model = context(getattr(contrib, name), precondition_every=3, machine=machine).Dense(4, 3)
    state = {"Shampoo": "shampoo_left_root", "SOAP": "soap_left_basis", "KFAC": "kfac_left_inverse"}
    changes = []
    for x, y in map(batch, range(5)):
        before = getattr(model.weight, state[name])
        nn.cross_entropy(model(x), y).train()
        changes.append(not np.array_equal(before, getattr(model.weight, state[name])))
    assert changes == [True, False, False, True, False]


@pytest.mark.parametrize("name", [*NAMES, "LBFGS"])
def test_every_kind_of_weight_trains_and_state_stays_finite(name):
    hp = context(getattr(contrib, name), machine="numpy")
    table, conv, head, gain = (
        hp.Embedding(1100, 4),
        hp.Conv1d(4, 3, 2),
        hp.Dense(3, 3),
        hp.FloatWeight(1),
    )
    model, tokens = nn.Sequential(table, conv, head), np.arange(24).reshape(6, 4)
    loss = nn.cross_entropy(head(conv(table(tokens).mT).mean(-1)) * gain, batch()[1])
    (0 * loss).train()
    first = loss.predict()
    for _ in range(12):
        loss.train()
    assert loss.predict() < first
    with pytest.raises(NonFiniteError):
        (loss * np.nan).train()
    arrays = [np.asarray(x) for x in everything(hp, model).values()]
    assert all(np.isfinite(x).all() and x.size < 1100**2 for x in arrays)
    assert {x.dtype for x in arrays if x.ndim} == {np.dtype(np.float32)}


@pytest.mark.parametrize("name", ["Sophia", "KFAC", "LBFGS"])
def test_accumulation_is_refused_by_name(name):
    hp = context(getattr(contrib, name), contrib.GradientAccumulation, accumulation_steps=2)
    with pytest.raises(UnsupportedError, match=f"{name} .* GradientAccumulation"):
        nn.cross_entropy(classifier(hp)(batch()[0]), batch()[1]).train()


@pytest.mark.parametrize("name", [*NAMES, "LBFGS"])
def test_they_pass_check_plugin(name):
    # A period that a short run meets needs no skipping ahead, which takes most of the check's time.
    periods = {"precondition_every": 2, "hessian_every": 2}
    plugin = getattr(contrib, name)
    with mock.patch("dlplugins.testing.skipping.Skipper.worthwhile_skips", return_value=[]):
        check_plugin(plugin, **{key: n for key, n in periods.items() if hasattr(plugin, key)})
