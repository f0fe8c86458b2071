import json

import numpy as np
import pandas as pd
import pytest

from dlplugins import DataError, Dataset, ShapeError, nn, symbolic
from dlplugins.graph.columns import matched_inputs
from dlplugins.sklearn import Regressor
from plugins_contrib import LearningRate
from tests.helpers import assert_close, context, everything

VALUES = np.random.default_rng(0).normal(size=(8, 5))
X, Y = pd.DataFrame(VALUES[:, :3], columns=[*"abc"]), pd.DataFrame(VALUES[:, 3:], columns=[*"uv"])
OTHER_X, OTHER_Y = X[[*"cab"]], Y[[*"vu"]]


class Loader:
    def __init__(self, x, y):
        self.batches = [(x, y)]

    def __iter__(self):
        return iter(self.batches)


class Table:
    """With no more than polars' has."""

    def __init__(self, frame):
        self.frame, self.columns, self.shape = frame, list(frame.columns), frame.shape

    def __array__(self, dtype=None, copy=None):
        return self.frame.to_numpy()

    def select(self, names):
        return Table(self.frame[names])


HOLDERS = [Dataset, lambda x, y: [(x, y)], Loader, lambda x, y: [(Table(x), Table(y))]]


def new_trainer(machine):
    hp = context(LearningRate, learning_rate=0.1, machine=machine)
    return hp.Trainer(hp.Dense(3, 2), nn.mse_loss)


@pytest.mark.parametrize("held", HOLDERS)
def test_columns_are_matched_by_name(machine, held):
    found = []
    for x, y in ((X, Y), (OTHER_X, OTHER_Y)):
        trainer = new_trainer(machine)
        first = trainer.fit(held(X, Y), validation=held(x, y))
        second = trainer.fit(held(x, y))
        trainer.step(x, y)
        results = {"first": first["val_loss"], "second": second["loss"], "out": trainer.predict(x)}
        found.append(everything(trainer.hp, trainer.model) | results | trainer.evaluate(held(x, y)))
    assert_close(*found, 0)
    columns = vars(trainer.model)["_model_columns"]
    assert json.loads(json.dumps(columns)) == {"input 0": [*"abc"], "target": [*"uv"]}
    assert list(matched_inputs(trainer.model, [OTHER_X])[0]) == [*"abc"]


def test_the_batches_of_one_list_are_matched_within_trees(machine):
    found = []
    for x in (X, OTHER_X):
        trainer = new_trainer(machine)
        trainer.model = nn.Sequential(lambda given: given["table"], trainer.model)
        found.append(trainer.fit([({"table": X}, Y), ({"table": x}, Y)]))
    assert found[0] == found[1]


@pytest.mark.parametrize("held", HOLDERS[:2])
def test_other_columns_are_named_before_any_training(machine, held):
    trainer, odd = new_trainer(machine), X.rename(columns={"b": "z"})
    with pytest.raises(DataError, match="lacks 'b' and also has 'z'"):
        trainer.fit(held(X, Y), validation=held(odd, Y))
    with pytest.raises(ShapeError):
        trainer.fit(held(X.assign(id=1.0), Y))
    assert trainer.hp.step == 0
    trainer.fit(held(odd, Y))
    with pytest.raises(DataError, match="lacks 'z' and also has 'b'"):
        trainer.predict(X)
    with pytest.raises(DataError, match=r"target.*lacks 'v'"):
        trainer.evaluate(held(odd, Y[["u"]]))


def test_repeated_names_must_keep_their_order(machine):
    trainer, twice = new_trainer(machine), X.set_axis([*"aab"], axis=1)
    trainer.fit(Dataset(twice, Y))
    assert np.array_equal(trainer.predict(twice), trainer.predict(X.to_numpy()))
    with pytest.raises(DataError, match="'a' names several"):
        trainer.predict(twice.iloc[:, ::-1])


def test_numbered_columns_go_by_number_or_else_by_position(machine):
    trainer, numbered = new_trainer(machine), pd.DataFrame(X.to_numpy())
    trainer.fit(Dataset(numbered, Y))
    for given in (numbered[[2, 0, 1]], X):
        assert np.array_equal(trainer.predict(given), trainer.predict(numbered))


def test_estimators_match_what_scikit_learn_does_not_check(machine):
    numbered = pd.DataFrame(X.to_numpy())
    one, other = (Regressor(epochs=1, random_state=0, machine=machine) for _ in range(2))
    one.fit(numbered, Y).partial_fit(numbered, Y)
    other.fit(numbered, Y).partial_fit(numbered[[2, 0, 1]], OTHER_Y)
    assert other.score(numbered[[2, 0, 1]], OTHER_Y) == pytest.approx(one.score(numbered, Y))
    with pytest.raises(ValueError, match="same order"):
        one.fit(X, Y).predict(OTHER_X)


def test_a_plain_call_refuses_the_same_columns_in_another_order(hp):
    table = pd.DataFrame({"a": [1.0], "b": [2.0], "c": [3.0], "d": [4.0]})
    model = hp.Dense(2, 1)
    for call in (model, symbolic(lambda x: model(x)).compile()):
        call(table[["a", "b"]]), call(table[["c", "d"]]), call(table[["b", "a"]].to_numpy())
        with pytest.raises(DataError, match="order 'b', 'a', but an earlier call gave 'a', 'b'"):
            call(table[["b", "a"]])
