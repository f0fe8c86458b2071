"""`add_update` on weights."""

import copy

import numpy as np
import pytest

from dlplugins import ArgumentError, NonFiniteError, ShapeError, add_update, only_if, symbolic
from plugins_contrib import LearningRate
from tests.helpers import context


@pytest.mark.parametrize("width", [2, 300])
def test_polyak_averaging_sees_the_step_and_predictions_see_it(machine, width):
    hp = context(LearningRate, learning_rate=0.01, machine=machine)
    online = hp.Dense(width, width, bias=False)
    target, x = copy.deepcopy(online), np.ones((2, width), np.float32)
    expected = target.weight.data

    @symbolic
    def step(x, share):
        loss = np.mean((online(x) - target(x) - 1) ** 2).train(only=online)
        add_update(target.weight, target.weight + share * (online.weight - target.weight))
        return loss

    compiled = step.compile()
    for _ in range(4):
        compiled(x, 0.25)
        expected = expected + 0.25 * (online.weight.data - expected)
        np.testing.assert_allclose(target(x).predict(), x @ expected, atol=1e-5)
    before = target.weight.data
    for arguments in ((x * np.nan, 0.25), (x, np.inf)):
        with pytest.raises(NonFiniteError):
            compiled(*arguments)
        assert np.array_equal(target.weight.data, before)


def test_a_periodic_copy(machine):
    hp = context(LearningRate, learning_rate=1.0, machine=machine)
    online, target = hp.DoubleWeight(0.0), hp.DoubleWeight(0.0, trainable=False)

    @symbolic
    def step():
        value = (target - online).train()
        only_if(hp.step % 3 == 0, lambda: add_update(target, online))
        return value

    compiled = step.compile()
    assert [compiled() for _ in range(7)] == [0, -1, -2, 0, -1, -2, 0]
    assert "has run 1 time" in compiled.explain()


def test_only_a_weight_takes_only_its_shape():
    w = context().NDArrayWeight([1.0, 2.0])
    with pytest.raises(ShapeError):
        symbolic(lambda: add_update(w, w[0]) or w).compile()()
    with pytest.raises(ArgumentError, match="or a weight"):
        symbolic(lambda: add_update(2 * w, w) or w).compile()()
