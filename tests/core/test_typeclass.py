from dataclasses import dataclass

import numpy as np
import pytest

from dlplugins import Builtins, DeepLearning, Factory, Tape, UnsupportedError, instance, symbolic
from plugins_contrib import Adam, LearningRate


class Doubled:
    def __init__(self, inner):
        self.inner = inner


class Doubles(Builtins):
    @instance(Doubled)
    class DoubledDeepLearning(DeepLearning):
        Data = float
        Delta = float

        def forward(self, doubled):
            tape = self.hp.forward(doubled.inner)
            return Tape(2 * tape.data, lambda delta: tape.backward(2 * delta))


@dataclass
class Pair:
    left: object
    right: object


@pytest.fixture
def hp(machine):
    return Factory(Doubles, LearningRate).new(learning_rate=0.5, machine=machine)


def test_a_plugins_instance_trains_and_mixes_with_built_in_layers(hp):
    w = hp.DoubleWeight(3.0)
    assert (hp.train(Doubled(w)), w.data) == (6, 2)
    assert ((hp.DoubleLayer(Doubled(w)) + w).train(), w.data) == (6, 0.5)
    assert (hp.predict(Doubled(Doubled(w))), w.data) == (2, 0.5)


def test_an_instance_runs_at_every_call_of_a_compiled_function(hp):
    w = hp.DoubleWeight(3.0)
    step = symbolic(lambda x: hp.DoubleLayer(Doubled(w * x)).train()).compile()
    assert [step(np.float64(1)), step(np.float64(2)), w.data] == [6, 8, 0]


@pytest.mark.parametrize("literal", [2.0, 2, np.float32(2), np.array([2.0])])
def test_literals_are_their_own_data(hp, literal):
    assert hp.forward(literal).data == hp.predict(literal) == hp.train(literal) == literal


def test_containers_keep_their_structure(hp):
    w = hp.DoubleWeight(3.0)
    tree = {"a": (w, [2 * w]), "b": Pair(Doubled(w), 1.0)}
    assert hp.predict(tree) == hp.train(tree) == {"a": (3, [6]), "b": Pair(6, 1)}
    assert w.data == 3 - 0.5 * 5


def test_tapes_add_up_and_each_weight_is_updated_once(machine):
    hp = Factory(Doubles, Adam).new(learning_rate=0.5, machine=machine)
    w = hp.DoubleWeight(3.0)
    (hp.DoubleLayer(Doubled(w)) + hp.DoubleLayer(Doubled(w)) + w).train()
    assert (w.adam_updates, hp.step) == (1, 1)
    assert (w.first_moment, w.data) == pytest.approx((0.5, 2.5))


def test_a_backward_outside_a_run_is_one_step(hp):
    w = hp.DoubleWeight(3.0)
    tape = hp.forward((w * w, w))
    assert (tape.data, w.data, hp.step) == ((9, 3), 3, 0)
    tape.backward((0.5, 1.0))
    assert (w.data, hp.step) == (1, 1)
    w.backward(2.0)
    assert (w.data, hp.step) == (0, 2)


def test_a_type_with_no_instance_says_how_to_add_one():
    with pytest.raises(UnsupportedError, match=r"@instance\(Doubled\)"):
        Factory(Builtins).new().train(Doubled(1.0))


def test_a_derivative_that_cannot_pass_raises():
    class Blocks(Builtins):
        @instance(Doubled)
        class Blocked(DeepLearning):
            def forward(self, doubled):
                return Tape(self.hp.forward(doubled.inner).data, None)

    hp = Factory(Blocks, LearningRate).new(learning_rate=0.5)
    w = hp.DoubleWeight(3.0)
    with pytest.raises(UnsupportedError, match="Doubled"):
        (hp.DoubleLayer(Doubled(w)) + w).train()
    assert w.data == 3
