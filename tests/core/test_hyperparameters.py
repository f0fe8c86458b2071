from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
import pytest

import dlplugins
from dlplugins import Builtins, CompositionError, DLPluginsError, Factory
from plugins_contrib import Adam, LearningRate
from tests.helpers import context


class Options:
    count: int = 1
    ratio: float = 0.5
    flag: bool = False
    folder: Path = Path()
    limit: float | None = None
    mode: Literal["fast", "exact"] = "fast"
    sizes: tuple[int, ...] = ()
    shared: ClassVar[int] = 3


def test_a_missing_one_is_named_with_its_plugin():
    with pytest.raises(CompositionError, match="`learning_rate` of LearningRate"):
        Factory(Builtins, LearningRate).new()


def test_a_misspelt_keyword_gets_the_closest_spelling():
    with pytest.raises(CompositionError, match=r"`learning_rat`.*`learning_rate` of Adam"):
        context(Adam, learning_rat=0.1)


def test_a_misspelt_assignment_gets_the_closest_spelling():
    hp = context(Adam)
    with pytest.raises(CompositionError, match=r"`learningrate`.*`learning_rate` of Adam"):
        hp.learningrate = 0.1
    assert not hasattr(hp, "learningrate")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("count", 1.5),
        ("count", True),
        ("ratio", "1e-3"),
        ("ratio", None),
        ("ratio", float("nan")),
        ("ratio", np.ones(2)),
        ("flag", "no"),
        ("folder", 3),
        ("limit", "none"),
        ("mode", "slow"),
        ("sizes", (1, "2")),
    ],
)
def test_a_wrong_type_is_refused_in_new_and_in_assignment(name, value):
    with pytest.raises(CompositionError, match=f"`{name}` of Options"):
        context(Options, **{name: value})
    hp = context(Options)
    with pytest.raises(CompositionError, match=f"`{name}` of Options"):
        setattr(hp, name, value)
    assert getattr(hp, name) == getattr(Options, name)


@pytest.mark.parametrize(
    ("name", "given", "held"),
    [
        ("ratio", 1, 1.0),
        ("ratio", np.float32(0.25), 0.25),
        ("count", np.int64(4), 4),
        ("flag", np.True_, True),
        ("folder", "out", Path("out")),
        ("limit", 2, 2.0),
        ("sizes", [1, 2], (1, 2)),
    ],
)
def test_an_equivalent_value_takes_the_declared_type(name, given, held):
    value = getattr(context(Options, **{name: given}), name)
    assert (value, type(value)) == (held, type(held))


@pytest.mark.parametrize(
    ("name", "value"), [("learning_rate", -1.0), ("beta1", 1.0), ("seed", -1), ("dtype", int)]
)
def test_a_value_out_of_range_is_refused(name, value):
    with pytest.raises(CompositionError, match=f"`{name}`"):
        context(Adam, **{name: value})


def test_a_misspelt_machine_gets_the_closest_spelling():
    with pytest.raises(CompositionError, match="Did you mean `native`"):
        context(machine="nativ")


def test_a_class_variable_is_not_a_hyperparameter():
    with pytest.raises(CompositionError, match="`shared`"):
        context(Options, shared=1)


def test_contexts_of_one_factory_are_independent():
    factory = Factory(Builtins, Adam)
    first, second = factory.new(), factory.new()
    first.learning_rate = 0.5
    first.DoubleWeight(1.0).train()
    assert (second.learning_rate, second.step, second.machine) == (1e-3, 0, "auto")


def test_every_error_derives_from_ours_and_from_a_built_in():
    names = set(dlplugins.__all__) - {"DLPluginsError"}
    errors = [getattr(dlplugins, name) for name in names if name.endswith("Error")]
    assert len(errors) > 8
    for error in errors:
        assert issubclass(error, DLPluginsError)
        built_ins = (TypeError, ValueError, IndexError, ArithmeticError, ImportError, RuntimeError)
        assert issubclass(error, built_ins)


def test_a_plugin_that_is_a_dataclass_keeps_the_values_given():
    @dataclass
    class Scaled:
        scale: float = 1.0

    assert context(Scaled, scale=3.0).scale == 3


def test_a_hyperparameter_of_a_built_in_left_out_names_that_plugin():
    with pytest.raises(CompositionError, match="Models"):
        Factory(dlplugins.DoubleLayers).new(dtype=np.float32)
