"""Nothing that computes is shipped without an independent reference."""

import inspect
from unittest import mock

import numpy as np

import plugins_contrib as contrib
from dlplugins import nn
from tests.contrib import test_preconditioners
from tests.helpers import context
from tests.nn.cases import FAMILIES
from tests.nn.table import NN_ROWS
from tests.ops.test_table import operands
from tests.references import papers
from tests.references.recordings import RECORDINGS

COMPARISONS = papers.COMPARISONS + [each for kept in RECORDINGS for each in kept.comparisons]
SUBJECTS = {subject for each in COMPARISONS for subject in each.subjects}

# These say where a step runs, watch it or end a fit. None has a formula for an update.
WITHOUT_A_FORMULA = {"Cuda", "DataParallel", "EarlyStopping"}
WITHOUT_A_FORMULA |= {"Dumping", "LivePlot", "NanWatch", "TensorBoard"}
# tests/contrib compares these with recorded models, or with their papers written out in NumPy.
COMPARED_APART = {"Pretrained", "LBFGS", "MixedPrecision", "Quantized", *test_preconditioners.NAMES}


def test_every_function_has_a_reference():
    """Only what a case calls itself counts, and not what the package calls on the way."""
    public = {name: each for name in nn.__all__ if inspect.isfunction(each := getattr(nn, name))}
    calls = [(case.ours, case.arrays) for cases in FAMILIES.values() for case in cases]
    calls += [(row.function, operands(row, np.float64)) for row in NN_ROWS]
    spies = {name: mock.Mock(wraps=function) for name, function in public.items()}
    with mock.patch.multiple(nn, **spies):
        for function, arrays in calls:
            function(*arrays)
    called = {function for function, _ in calls}
    called |= {public[name] for name, spy in spies.items() if spy.called}
    assert "attention" in public
    assert [name for name, function in public.items() if function not in called] == []


def test_every_initialiser_has_a_reference():
    defined = {
        f"init.{name}"
        for name, each in inspect.getmembers(nn.init, callable)
        if each.__module__ == nn.init.__name__ and not name.startswith("_")
    }
    assert defined - {"init.fans_of"} == {name for name in SUBJECTS if name.startswith("init.")}


def test_every_model_has_a_reference():
    shipped = {
        name
        for owner in (nn, context())
        for name, each in inspect.getmembers(owner, inspect.isclass)
        if issubclass(each, nn.Model) and each is not nn.Model
    }
    assert {"Sequential", "Dense"} <= shipped
    # It only holds plugins' State, and has no forward pass.
    assert context().Statistic.forward is nn.Model.forward
    assert shipped - SUBJECTS == {"Statistic"}


def test_every_plugin_that_shapes_an_update_has_a_reference():
    assert set(contrib.__all__) - SUBJECTS == WITHOUT_A_FORMULA | COMPARED_APART
