import itertools

import numpy as np
import pytest

import dlplugins
from dlplugins import (
    Builtins,
    CompositionError,
    DLPluginsWarning,
    DoubleLayers,
    Factory,
    NDArrayLayers,
    NDArrayWeights,
    State,
)
from plugins_contrib import Adam, LearningRate
from tests.helpers import context

BUILT_IN = ["Layers", "Weights", "Operators", "Training", "Names", "Logging", "Models"] + [
    kind + part
    for kind in ("Float", "Double", "NDArray")
    for part in ("Literals", "Weights", "Layers", "Training")
]


class AddOne:
    class Optimizer:
        def delta(self):
            return super().delta() + 1


class Triple:
    class Optimizer:
        def delta(self):
            return super().delta() * 3


@pytest.mark.parametrize("name", BUILT_IN)
def test_builtins_includes(name):
    assert isinstance(Factory(Builtins).new(), getattr(dlplugins, name))


def test_every_pair_of_built_in_plugins_composes_in_either_order():
    for names in itertools.permutations(BUILT_IN, 2):
        first, second = (getattr(dlplugins, name) for name in names)
        hp = Factory(first, second).new()
        assert isinstance(hp, first)
        assert isinstance(hp, second)


@pytest.mark.parametrize(
    "subset", list(itertools.permutations([DoubleLayers, NDArrayLayers, NDArrayWeights]))
)
def test_a_subset_trains(subset):
    w = Factory(*subset, LearningRate).new(learning_rate=0.25).NDArrayWeight([1.0, -2.0])
    assert np.sum(w * w).train() == 5
    assert w.data.tolist() == [0.5, -1]


@pytest.mark.parametrize(
    ("reach", "plugin"),
    [
        (lambda hp: hp.Dense(1, 1), "Models"),
        (lambda hp: hp.DoubleWeight(1.0), "DoubleWeights"),
        (lambda hp: hp.NDArrayWeight(np.ones(2, np.float32)).sum(), "FloatLayers"),
        (lambda hp: hp.predict(np.float32(1)), "FloatLiterals"),
    ],
)
def test_reaching_for_a_plugin_left_out_names_it(reach, plugin):
    with pytest.raises(CompositionError, match=plugin):
        reach(Factory(DoubleLayers, NDArrayLayers, NDArrayWeights).new())


@pytest.mark.parametrize(
    ("plugins", "delta"),
    [((Builtins, AddOne, Triple), 6), ((Builtins, Triple, AddOne), 4), ((Triple, Builtins), 3)],
)
def test_later_plugins_wrap_earlier_ones_and_built_ins_are_innermost(plugins, delta):
    w = Factory(*plugins).new().DoubleWeight(0.0)
    w.train()
    assert w.data == -delta


def test_extending_optimizer_reaches_every_kind_and_ndarray_optimizer_arrays_alone():
    class HalveArrays:
        class NDArrayOptimizer:
            def delta(self):
                return super().delta() / 2

    hp = context(Triple, HalveArrays)
    weights = [hp.FloatWeight(0), hp.DoubleWeight(0), hp.NDArrayWeight([0.0])]
    hp.train(weights)
    assert [w.data.item() for w in weights] == [-3, -3, -1.5]


def test_new_nested_classes_merge_and_have_hp():
    class Base:
        greeting: str = "hello"

        class Greeter:
            def greet(self):
                return self.hp.greeting

    class Loud:
        class Greeter:
            def greet(self):
                return super().greet().upper()

    assert context(Base, Loud).Greeter().greet() == "HELLO"


def test_a_near_miss_of_a_nested_name_is_refused():
    class British:
        class Optimiser:
            pass

    with pytest.raises(CompositionError, match=r"British\.Optimiser.*`Optimizer`"):
        Factory(Builtins, British)


def test_unrelated_plugins_cannot_declare_one_hyperparameter():
    class Rival:
        beta1: float = 0.5

    with pytest.raises(CompositionError, match=r"Adam.*`beta1`.*Rival"):
        Factory(Builtins, Adam, Rival)


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        ((Adam, LearningRate), "LearningRate cannot wrap Adam"),
        ((Adam, Adam), "Adam is listed twice"),
        ((AddOne(),), "a class or an installed name"),
    ],
)
def test_an_impossible_list_is_refused(plugins, message):
    with pytest.raises(CompositionError, match=message):
        Factory(Builtins, *plugins)


def test_with_no_optimizer_the_delta_is_the_gradient_and_training_warns_once():
    w = context().DoubleWeight(3.0)
    with pytest.warns(DLPluginsWarning, match="LearningRate") as caught:
        values = [(2 * w).train() for _ in range(3)]
    assert values == [6, 2, -2]
    assert [warning.filename for warning in caught] == [__file__]


def test_unrelated_plugins_cannot_declare_one_state():
    class Rival:
        class Weight:
            first_moment = State(1.0)

    with pytest.raises(CompositionError, match="`first_moment`"):
        Factory(Builtins, Adam, Rival)


def test_a_merged_class_can_be_subclassed():
    hp = Factory(Builtins).new()

    class Doubled(hp.Dense):
        def forward(self, x):
            return 2 * super().forward(x)

    model = Doubled(1, 1, bias=False)
    assert model([[1.0]]).predict() == 2 * model.weight.data
