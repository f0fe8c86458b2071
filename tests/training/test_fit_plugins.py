import copy
import math
import pickle

import numpy as np
import pytest

from dlplugins import ArgumentError, create_shared_variable, load, nn, save
from plugins_contrib import EarlyStopping, LearningRate, LoRA, ReduceOnPlateau, WeightAverage
from tests.helpers import context
from tests.training.runs import rows

X, Y = rows()


def replay(hp, values, name="loss"):
    """Fits with a step that only reports the next of `values`."""
    trainer, remaining = hp.Trainer(hp.Dense(1, 1), nn.mse_loss), iter(values)
    trainer.step = lambda *batch: {name: next(remaining)}
    return trainer.fit([(X, Y)], len(values), progress=False)


@pytest.mark.parametrize(("name", "mode"), [("loss", "min"), ("accuracy", "max")])
@pytest.mark.parametrize("patience", [0, 2])
def test_plateaus_match_torch(name, mode, patience):
    torch = pytest.importorskip("torch")
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, mode, 0.5, patience, 0.05, min_lr=0.001
    )
    hp = context(
        ReduceOnPlateau,
        learning_rate=1.0,
        plateau_monitor=name,
        plateau_factor=0.5,
        plateau_patience=patience,
        plateau_threshold=0.05,
        min_learning_rate=0.001,
    )
    for value in np.random.default_rng(0).uniform(1, 2, 50).tolist():
        theirs.step(value)
        hp.hooks.hook.after_epoch(trainer=None, epoch=0, metrics={name: value})
        assert hp.learning_rate == optimizer.param_groups[0]["lr"]


def test_a_plateau_lowers_the_rate_after_its_patience():
    hp = context(ReduceOnPlateau, learning_rate=1.0, plateau_patience=1)
    replay(hp, [3, 2, 2, 2, 2])
    assert hp.learning_rate == 0.1


@pytest.mark.parametrize(
    ("values", "options", "epochs"),
    [
        ([3, 2, 2, 2, 1], {}, 4),
        ([3, 3, 2, 2, 1, 1], {}, 6),
        ([3, 2.9, 2.8, 2.7], {"stopping_margin": 0.5}, 3),
        ([3, 2, 1, 0], {"stopping_goal": "max"}, 3),
        ([math.nan, 3, 2, 1, 0], {}, 5),
    ],
)
def test_early_stopping_counts_epochs_without_gain_anew_in_each_fit(values, options, epochs):
    hp = context(EarlyStopping, stopping_patience=2, **options)
    assert [replay(hp, values).epochs for _ in range(2)] == [epochs, epochs]


@pytest.mark.parametrize(("monitor", "message"), [("f2", "no metric `f2`"), ("f1", "fall or rise")])
def test_an_unknown_metric_or_goal_is_named(monitor, message):
    with pytest.raises(ArgumentError, match=message):
        replay(context(EarlyStopping, stopping_monitor=monitor), [1], "f1")


def test_a_trainer_evaluates_with_averages_and_trains_without(machine):
    hp = context(LearningRate, WeightAverage, learning_rate=0.5, average_decay=0.5, machine=machine)
    model = hp.Dense(4, 3, bias=False)
    trainer, seen = hp.Trainer(model, nn.cross_entropy), []
    for _ in range(3):
        trainer.step(X, Y)
        seen.append(model.weight.data)
    expected = X @ np.average(seen, 0, weights=[1, 2, 4])
    np.testing.assert_allclose(trainer.predict(X), expected, atol=1e-5)
    loss = trainer.evaluate([(X, Y)])["loss"]
    assert loss == pytest.approx(float(nn.cross_entropy(expected, Y)), 1e-5)
    with pytest.raises(KeyError), hp.averaged(model):
        raise KeyError
    assert np.array_equal(model.weight.data, seen[-1])


def test_averages_start_again_when_weights_are_merged_or_loaded_alone():
    hp = context(LearningRate, LoRA, WeightAverage, learning_rate=0.5, machine="numpy")
    model = hp.Dense(4, 3)
    trainer = hp.Trainer(model, nn.cross_entropy)
    trainer.fit([(X, Y)], 3, progress=False)
    trained = model(X).predict()
    model.merge()
    np.testing.assert_allclose(trainer.predict(X), trained, atol=1e-5)
    trainer.fit([(X, Y)], 3, progress=False)
    load({name: np.zeros(w.shape) for name, w in model.weights().items()}, model)
    assert not trainer.predict(X).any()


def test_a_plateau_can_be_judged_afresh():
    hp = context(ReduceOnPlateau, learning_rate=1.0, plateau_patience=0)
    replay(hp, [2, 1])
    hp.plateau_best = math.inf
    replay(hp, [9, 8, 7])
    assert hp.learning_rate == 1


def test_a_plateau_lowers_every_group_of_its_context(machine):
    hp = context(ReduceOnPlateau, learning_rate=1.0, plateau_patience=0, machine=machine)
    outside = hp.DoubleWeight(0.0)
    hp.group(outside, learning_rate=0.5)
    copied = copy.deepcopy(outside)
    other, apart = pickle.loads(pickle.dumps((hp, outside)))
    replay(hp, [1, 1])
    replay(other, [1, 1, 1])
    for weight in (outside, copied, apart):
        (1 * weight).train()
    assert [outside.data, copied.data, apart.data] == pytest.approx([-0.05, -0.05, -0.005])


class SharingStatistics(nn.Model):
    def __init__(self, hp):
        self.dense = hp.Dense(4, 3)
        self.mean, self.variance = (create_shared_variable(np.full(3, x, "f")) for x in (0, 1))

    def forward(self, x):
        return nn.batch_norm(self.dense(x), self.mean, self.variance)


@pytest.mark.parametrize("how", ["as it is", "copied", "pickled", "resumed"])
def test_statistics_in_shared_variables_are_averaged_with_the_weights(machine, how, tmp_path):
    def new():
        options = {"learning_rate": 0.5, "average_decay": 0.5, "machine": machine}
        return SharingStatistics(context(LearningRate, WeightAverage, **options))

    model, seen, moving = new(), [], 0
    for step in range(4):
        if step == 2 and how == "resumed":
            save(tmp_path / "m", model)
            load(tmp_path / "m", model := new())
        elif step == 2 and how != "as it is":
            model = copy.deepcopy(model) if how == "copied" else pickle.loads(pickle.dumps(model))
        hidden = (X + 3) @ model.dense.weight.data + model.dense.bias.data
        nn.cross_entropy(model(X + 3), Y).train()
        now = model.dense.weight.data, model.dense.bias.data, hidden.mean(0), hidden.var(0, ddof=1)
        seen.append(now)
        moving = 0.9 * moving + 0.1 * hidden.mean(0)
    weight, bias, mean, variance = (np.average(x, 0, [1, 2, 4, 8]) for x in zip(*seen, strict=True))
    trainer = model.dense.hp.Trainer(model, nn.cross_entropy)
    expected = ((X + 3) @ weight + bias - mean) / np.sqrt(variance + 1e-5)
    np.testing.assert_allclose(trainer.predict(X + 3), expected, atol=1e-4)
    np.testing.assert_allclose(model.mean.get_value(), moving, atol=1e-5)
    save(tmp_path / "m", model)
    load(tmp_path / "m", model, weights_only=True)
    np.testing.assert_array_equal(trainer.predict(X), model(X).predict())
