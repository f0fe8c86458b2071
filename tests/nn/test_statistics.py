"""Batch normalisation's running statistics: when they are used, and when and how they move."""

import numpy as np
import pytest

from dlplugins import Dataset, NonFiniteError, UnsupportedError, load, nn, save
from plugins_contrib import Adam, WeightAverage
from tests.helpers import context

X, Y = np.array([[9.0], [11.0]]), np.array([[-1.0], [1.0]])


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("is_built_first", [True, False])
def test_a_frozen_one_uses_its_statistics_in_training_too(hp, affine, is_built_first):
    norm, gain = hp.BatchNorm(1, affine=affine), hp.FloatWeight(1.0)
    hp.learning_rate, norm.trainable = 0.0, is_built_first
    loss = nn.mse_loss(norm(X) * gain, Y)
    norm.trainable = False
    assert loss.train() == loss.predict() == pytest.approx(100, abs=0.01)
    assert norm.running_mean == 0
    norm.trainable = True
    assert loss.train() == pytest.approx(0, abs=1e-6)
    assert norm.running_mean == 1


@pytest.mark.parametrize("order", [1, -1])
def test_statistics_move_in_the_order_of_the_calls(hp, order):
    norm = hp.BatchNorm(1, momentum=0.5)
    for first, second in ((X, Y), (Y, X)) * 2:
        before, outputs = norm.running_mean, [norm(first), norm(second)]
        order = -order if first is X else order
        np.subtract(*outputs[::order]).sum().train()
        assert norm.running_mean == before / 4 + first.mean() / 4 + second.mean() / 2


def test_with_no_momentum_they_are_plain_means(hp, tmp_path):
    norm, twin = (hp.BatchNorm(1, momentum=None) for _ in range(2))
    for batch in (X, Y):
        norm(batch).sum().train()
    save(tmp_path / "m", norm)
    load(tmp_path / "m", twin)
    twin(4 * X).sum().train()
    assert (twin.running_mean, twin.running_var) == pytest.approx((50 / 3, 12))


def test_arrays_cannot_be_statistics_in_training(hp):
    x, mean, variance = hp.DoubleWeight(1.0) * X, np.zeros(1), np.ones(1)
    out = nn.batch_norm(x, mean, variance)
    assert out.predict() == pytest.approx(X, abs=1e-3)
    for refused in (out.train, lambda: nn.batch_norm(X, mean, variance, training=True)):
        with pytest.raises(UnsupportedError, match="cannot move arrays"):
            refused()
    assert nn.batch_norm(x, mean, variance, training=False).train() == pytest.approx(X, abs=1e-3)


def test_a_batch_whose_variance_overflows_changes_nothing(hp):
    norm = hp.BatchNorm(1)
    with pytest.raises(NonFiniteError):
        norm(np.array([[1], [2], [1e20]], np.float32)).sum().train()
    assert (norm.running_mean, norm.running_var, norm.bias.data, hp.step) == (0, 1, 0, 0)


def test_averaged_weights_are_used_with_statistics_that_fit_them(machine):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(1200, 8)) + 3).astype(np.float32)
    y = ((x - 3) @ rng.normal(size=8) > 0).astype(int)
    hp = context(Adam, WeightAverage, learning_rate=0.02, machine=machine)
    model = nn.Sequential(hp.Dense(8, 16), hp.BatchNorm(16), nn.relu, hp.Dense(16, 2))
    trainer = hp.Trainer(model, nn.cross_entropy, [nn.accuracy])
    history = trainer.fit(Dataset(x[:1000], y[:1000], shuffle=True), 5, Dataset(x[1000:], y[1000:]))
    assert min(history["val_accuracy"][1:]) > 0.93
    own = model[1].running_mean
    with hp.averaged(model):
        hidden = model[0](x).predict()
        assert model[1].running_mean == pytest.approx(hidden.mean(0), abs=0.05)
        assert model[1].running_var == pytest.approx(hidden.var(0), rel=0.5)
    assert np.array_equal(model[1].running_mean, own)


def test_loading_weights_alone_starts_the_averaged_statistics_again(machine, tmp_path):
    hp = context(Adam, WeightAverage, machine=machine)
    norm = hp.BatchNorm(1)
    norm(X).sum().train()
    save(tmp_path / "m", context().BatchNorm(1))
    load(tmp_path / "m", norm, weights_only=True)
    with hp.averaged(norm):
        assert norm.running_mean == 0
