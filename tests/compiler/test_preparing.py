"""A prediction keeps what it has made of the weights alone, and yet sees every change of them."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dlplugins import load, nn, save, symbolic
from dlplugins.backends.cpu.plan import Plan
from dlplugins.graph.cell import atomically
from plugins_contrib import LearningRate, WeightAverage
from tests.compiler.kernels import calls_of
from tests.helpers import context
from tests.robustness.test_whole_steps import Fault
from tests.sizes.support import has_shared_code, never_interpreted

IMAGES = np.random.default_rng(0).normal(size=(7, 3, 4, 4))


class Run:
    def __init__(self, seed=0):
        settings = {"learning_rate": 0.1, "machine": "native", "dtype": "float64"}
        self.hp = hp = context(LearningRate, WeightAverage, seed=seed, **settings)
        self.conv, self.norm, self.head = hp.Conv2d(3, 9, 3), hp.BatchNorm(9), hp.Dense(36, 130)
        flat = lambda x: np.tanh(x).reshape(len(x), -1)  # noqa: E731
        self.model = nn.Sequential(self.conv, self.norm, flat, self.head)
        self.compiled = symbolic(lambda x: self.model(x)).compile()
        self.predicted()

    def train(self):
        nn.cross_entropy(self.model(IMAGES), np.arange(7)).train()

    def by_formula(self, x):
        conv, norm, head = self.conv, self.norm, self.head
        h = np.moveaxis(nn.conv2d(x, conv.weight.data, conv.bias.data), 1, -1)
        h = (h - norm.running_mean) / np.sqrt(norm.running_var + 1e-5)
        h = np.moveaxis(np.tanh(h * norm.gain.data + norm.bias.data), -1, 1)
        return h.reshape(len(x), -1) @ head.weight.data + head.bias.data

    def predicted(self, x=IMAGES):
        """Twice in each way, since the first call prepares and the second does not."""
        expected = self.by_formula(x)
        for _ in range(2):
            np.testing.assert_allclose(self.model(x).predict(), expected, atol=1e-12)
            np.testing.assert_allclose(self.compiled(x), expected, atol=1e-12)
        return expected

    def sees(self, change):
        before = self.predicted()
        change()
        with never_interpreted():
            return not np.allclose(self.predicted(), before)


@pytest.fixture
def run():
    return Run()


def test_work_on_the_weights_is_skipped_while_they_stay(run):
    traced = calls_of(run.hp)[0].traced
    statements = Plan(traced.program, cells=traced.cells).statements
    (guarded,) = (each for each in statements if getattr(each, "guard", None))
    assert guarded.body


def test_training(run):
    assert all(run.sees(run.train) for _ in range(3))


def test_assigning_any_weight_or_statistic(run):
    for weight in run.model.weights().values():
        assert run.sees(lambda weight=weight: setattr(weight, "data", weight.data + 0.5))
    assert run.sees(lambda: setattr(run.norm, "running_var", run.norm.running_var * 3))


def test_loading(run, tmp_path):
    save(tmp_path / "other", Run(seed=1).model)
    assert run.sees(lambda: load(tmp_path / "other", run.model, weights_only=True))
    run.train()
    assert run.sees(lambda: load(tmp_path / "other", run.model))


def test_weights_that_stand_in(run):
    for _ in range(3):
        run.train()
    own, weight = run.predicted(), run.conv.weight
    for block in (run.hp.averaged(run.model), run.hp.replaced({weight: -weight.data})):
        with block:
            assert not np.allclose(run.predicted(), own)
        assert np.array_equal(run.predicted(), own)


def test_a_change_that_is_rolled_back(run):
    def change_and_fail():
        run.conv.weight.data = -run.conv.weight.data
        assert not np.allclose(run.predicted(), own)
        raise Fault

    own = run.predicted()
    with pytest.raises(Fault):
        atomically(change_and_fail)
    assert np.array_equal(run.predicted(), own)


def test_another_context_that_shares_the_executable(run):
    other = Run(seed=1)
    assert calls_of(run.hp)[0].executable is calls_of(other.hp)[0].executable
    for _ in range(2):
        assert not np.allclose(run.predicted(), other.predicted())


def test_a_copy_in_the_same_context(run):
    twin = copy.deepcopy(run.model)
    twin[0].weight.data = -twin[0].weight.data
    for _ in range(2):
        assert not np.allclose(twin(IMAGES).predict(), run.predicted())


def test_threads_each_see_one_whole_set_of_weights(run):
    weight, start = run.conv.weight, run.conv.weight.data
    positive = run.predicted()
    weight.data = -start
    negative = run.predicted()

    def is_either(_):
        found = run.compiled(IMAGES)
        return np.allclose(found, positive) or np.allclose(found, negative)

    with ThreadPoolExecutor(3) as pool:
        for sign, expected in [(1, positive), (-1, negative)] * 10:
            meanwhile = pool.map(is_either, range(6))
            weight.data = sign * start
            for found in pool.map(run.compiled, [IMAGES] * 6):
                np.testing.assert_allclose(found, expected, atol=1e-12)
            assert all(meanwhile)


def test_sizes_that_vary(run):
    images = np.random.default_rng(1).normal(size=(300, 3, 4, 4))
    for rows in (5, 6, 4, 300, 5, 290):  # A larger batch needs a new arena.
        run.predicted(images[:rows])
        if rows % 2 == 0:
            run.conv.weight.data = run.conv.weight.data[::-1]
    assert has_shared_code(run.hp)
    assert all(call.traced.cells.steady for call in calls_of(run.hp))
