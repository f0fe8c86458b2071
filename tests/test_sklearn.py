"""The estimators, by scikit-learn's own checks and as its users would use them."""

import importlib
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.utils import estimator_checks, validation

from dlplugins import (
    ArgumentError,
    CompositionError,
    DataError,
    MissingExtraError,
    ShapeError,
    Training,
    hookimpl,
    nn,
)
from dlplugins.sklearn import Classifier, Regressor
from plugins_contrib import Adam, EarlyStopping, LearningRate, WeightAverage
from tests.helpers import compilations, context

IRIS = load_iris()
X, Y = scale(IRIS.data), IRIS.target
QUICK = {"hidden_layer_sizes": (16,), "epochs": 5, "learning_rate": 0.05, "random_state": 0}


def quick(kind=Classifier, *plugins, **changes):
    return kind(plugins or Adam, **QUICK | changes)


# scikit-learn 1.6 gives pytest a generator of cases, which pytest warns of.
CHECKS = estimator_checks.parametrize_with_checks([quick(Classifier), quick(Regressor)])


@pytest.mark.parametrize(CHECKS.args[0], list(CHECKS.args[1]), **CHECKS.kwargs)
def test_scikit_learns_checks(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # Or one check skips itself.
    check(estimator)


@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_feature_names_are_kept_and_checked(kind):
    estimator_checks.check_dataframe_column_names_consistency(kind.__name__, quick(kind))


def test_the_defaults_learn_text_labels_in_native_code():
    names = pd.Series(IRIS.target_names[Y])
    fitted = Classifier(random_state=0, batch_size=50).fit(X, names)
    assert isinstance(fitted.hp_, Adam)
    assert list(fitted.classes_) == ["setosa", "versicolor", "virginica"]
    assert fitted.score(X, names) > 0.9
    assert fitted.n_iter_ == len(fitted.loss_curve_) == 100
    assert fitted.loss_curve_[-1] < fitted.loss_curve_[0] / 2
    assert compilations(fitted.hp_) == 1
    first = fitted.predict_proba(X)
    assert all(np.array_equal(fitted.predict_proba(X), first) for _ in range(12))
    assert compilations(fitted.hp_) == 1


def test_only_batch_sizes_that_repay_it_are_compiled():
    assert compilations(quick().fit(X, Y).hp_) == 0
    assert compilations(quick(batch_size=4).fit(X, Y).hp_) == 1  # And not the last batch, of 2.
    assert compilations(quick(batch_size=4, machine="numpy").fit(X, Y).hp_) == 0


def test_a_grid_searches_plugins_and_their_hyperparameters_in_two_processes():
    pipeline = make_pipeline(StandardScaler(), quick(epochs=15))
    grid = [
        {"classifier__learning_rate": [0.0, 0.05]},
        {"classifier__plugins": ["Momentum"], "classifier__weight_decay": [0.0, 30.0]},
    ]
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, error_score="raise").fit(IRIS.data, Y)
    frozen, adam, momentum, decayed = search.cv_results_["mean_test_score"]
    assert min(adam, momentum) > 0.75 > max(frozen, decayed)
    assert search.score(IRIS.data, Y) > 0.75


def test_hyperparameters_survive_clone_and_reach_the_plugin():
    original = quick(beta1=0.5)
    changed = clone(original).set_params(beta2=0.9, epochs=1)
    assert "beta2" not in original.get_params()
    assert "beta1=0.5" in repr(changed)
    hp = clone(changed).fit(X, Y).hp_
    assert (hp.beta1, hp.beta2, hp.learning_rate, hp.step) == (0.5, 0.9, 0.05, 3)


def test_a_plugin_that_declares_an_estimators_parameter_is_given_it():
    class Sized(Training):
        batch_size: int

    assert quick(Classifier, Adam, Sized, batch_size=75).fit(X, Y).hp_.batch_size == 75


def test_the_network_takes_the_datas_dtype_unless_told():
    single = X.astype(np.float32)
    fits = [quick().fit(X, Y), quick().fit(single, Y), quick(dtype="float32").fit(X, Y)]
    assert [each.model_[0].weight.dtype for each in fits] == ["float64", "float32", "float32"]


def test_a_regressor_learns_columns_of_any_scale():
    targets = np.column_stack([1e9 + 1e4 * X[:, 0], 1e-6 * X[:, 2], np.full(len(X), 7.0)])
    predicted = quick(Regressor, epochs=20).fit(X.astype(np.float32), targets).predict(X)
    errors = np.sqrt(np.mean((predicted - targets) ** 2, axis=0))
    assert np.all(errors < [2e3, 2e-7, 0.2])


@pytest.mark.parametrize("shape", [(150,), (150, 1)])
def test_a_regressor_answers_in_the_shape_of_its_target(shape):
    assert quick(Regressor).fit(X, Y.reshape(shape)).predict(X).shape == shape


def test_sparse_rows_give_what_dense_ones_do():
    many = np.tile(X, (8, 1))  # More rows than are predicted at once.
    expected = quick().fit(X, Y).predict_proba(many)
    found = quick().fit(sparse.coo_array(X), Y).predict_proba(sparse.csc_matrix(many))
    np.testing.assert_allclose(found, expected)
    np.testing.assert_allclose(found[-150:], found[:150])


def normalised(hp, inputs, outputs):
    return nn.Sequential(
        hp.Dense(inputs, 8), hp.BatchNorm(8), hp.Dropout(0.1), hp.Dense(8, outputs)
    )


def test_a_model_of_ones_own_is_trained_and_pickled():
    fitted = quick(model=normalised, machine="numpy").fit(X, Y)
    twin = pickle.loads(pickle.dumps(fitted))
    assert twin.score(X, Y) > 0.8
    assert len(twin.model_) == 4
    fitted.partial_fit(X, Y), twin.partial_fit(X, Y)
    np.testing.assert_array_equal(twin.predict_proba(X), fitted.predict_proba(X))


def test_plugins_that_extend_the_trainer_take_part():
    plain, averaged = quick().fit(X, Y), quick(Classifier, Adam, WeightAverage).fit(X, Y)
    assert plain.loss_curve_ == averaged.loss_curve_
    assert not np.allclose(plain.predict_proba(X), averaged.predict_proba(X))
    stopped = quick(Classifier, Adam, EarlyStopping, stopping_patience=1, stopping_margin=9.0)
    assert stopped.fit(X, Y).n_iter_ == 2


@pytest.mark.parametrize(
    ("kind", "options"), [(Classifier, {"classes": [2, 0, 1]}), (Regressor, {})]
)
def test_each_partial_fit_is_an_epoch_of_fit(kind, options):
    whole, pieces = quick(kind).fit(X, Y), quick(kind)
    for _ in range(5):
        pieces.partial_fit(X, Y, **options)
    assert pieces.loss_curve_ == whole.loss_curve_
    np.testing.assert_array_equal(pieces.predict(X), whole.predict(X))


def test_partial_fit_takes_new_hyperparameters_and_keeps_a_plugins_changes():
    fitted = quick().fit(X, Y)
    fitted.hp_.learning_rate = 0.01
    assert fitted.set_params(beta1=0.5).partial_fit(X, Y).hp_.learning_rate == 0.01
    before = fitted.predict_proba(X)
    fitted.set_params(learning_rate=0.0).partial_fit(X, Y)
    np.testing.assert_array_equal(fitted.predict_proba(X), before)
    assert fitted.hp_.beta1 == 0.5


def test_sample_weights_count_across_batches_and_across_calls():
    x, y, weights = np.zeros((2, 1)), np.array([0.0, 1.0]), np.array([100.0, 300.0])
    settings = {"hidden_layer_sizes": (), "batch_size": 1, "machine": "numpy", "epochs": 60}
    whole = quick(Regressor, LearningRate, **settings, learning_rate=0.02)
    pieces = clone(whole)
    assert whole.fit(x, y, weights).predict(x) == pytest.approx(0.75, abs=0.04)
    for row in [[0], [1]] * 60:
        pieces.partial_fit(x[row], y[row], weights[row])
    assert pieces.predict(x) == pytest.approx(0.75, abs=0.04)


def test_partial_fit_refuses_other_classes_or_columns():
    with pytest.raises(ArgumentError, match=r"first call.*`classes`"):
        quick().partial_fit(X, Y)
    fitted = quick().partial_fit(X[:10], Y[:10], classes=[0, 1])
    with pytest.raises(DataError, match=r"`y` has 2, but the classes are \[0 1\]"):
        fitted.partial_fit(X, Y)
    with pytest.raises(ArgumentError, match="cannot become"):
        fitted.partial_fit(X, Y, classes=[0, 1, 2])
    with pytest.raises(ShapeError, match="had 1 columns, and now has 4"):
        quick(Regressor).fit(X, Y).partial_fit(X, X)
    with pytest.raises(ArgumentError, match="`early_stopping` must be False"):
        quick(Regressor, early_stopping=True).partial_fit(X, Y)


class Snapshots(Training):
    def __init__(self):
        self.snapshots = []

    @hookimpl
    def after_epoch(self, trainer):
        self.snapshots.append(trainer.model[0].weight.data)


@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_early_stopping_goes_back_to_the_best_epoch(kind):
    noise = np.random.default_rng(0).permutation(Y)
    options = {"early_stopping": True, "n_iter_no_change": 3, "tol": 0, "validation_fraction": 0.2}
    fitted = quick(kind, Adam, Snapshots, epochs=40, **options).fit(X, noise, 1.0 + Y)
    best = np.argmin(fitted.history_["val_loss"])
    assert fitted.n_iter_ == best + 4 < 40
    np.testing.assert_array_equal(fitted.model_[0].weight.data, fitted.hp_.snapshots[best])
    assert fitted.hp_.step == 2 * (best + 1)  # 120 rows are two batches.


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"plugins": "adam"}, CompositionError, "Did you mean `Adam`"),
        ({"plugins": None}, CompositionError, "A plugin is a class or an installed name"),
        ({"betta1": 0.5}, CompositionError, "Did you mean `beta1` of Adam"),
        ({"epoch": 3}, CompositionError, "Did you mean `epochs`"),
        ({"learning_rate": -1}, CompositionError, "`learning_rate` of Adam.*at least 0"),
        ({"seed": 1}, ArgumentError, "`random_state`"),
        ({"epochs": 0}, ValueError, "epochs == 0"),
        ({"batch_size": "auto"}, TypeError, "batch_size must be"),
        ({"validation_fraction": 1}, ValueError, "validation_fraction == 1"),
        ({"hidden_layer_sizes": (4, 0)}, ValueError, "hidden_layer_sizes == 0"),
        ({"activation": "rleu"}, ArgumentError, "`activation` must be 'relu'"),
        ({"model": nn.Sequential()}, ArgumentError, "it is a Sequential"),
        ({"model": lambda hp, i, o: None}, ArgumentError, "it returned a NoneType"),
        ({"model": lambda hp, i, o: context().Dense(i, o)}, ArgumentError, "`hp` that it is given"),
        ({"model": lambda hp, i, o: hp.Dense(i, 9)}, ShapeError, r"\(64, 3\), not \(64, 9\)"),
    ],
)
def test_a_bad_parameter_is_named_and_leaves_no_old_network(changes, error, message):
    estimator = quick(epochs=1).fit(X, Y).set_params(**changes)
    with pytest.raises(error, match=message):
        estimator.fit(X, Y)
    with pytest.raises(NotFittedError):
        estimator.predict(X)


def test_negative_sample_weights_are_refused():
    with pytest.raises(ValueError, match=r"Negative values.*sample_weight"):
        quick().fit(X, Y, sample_weight=Y - 1.0)


def test_an_old_or_missing_scikit_learn_names_the_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "dlplugins.sklearn")
    monkeypatch.delattr(validation, "validate_data")
    with pytest.raises(MissingExtraError, match=r"1\.6 or newer"):
        importlib.import_module("dlplugins.sklearn")
    monkeypatch.setitem(sys.modules, "sklearn.utils.validation", None)
    with pytest.raises(MissingExtraError, match="`pip install scikit-learn`"):
        importlib.import_module("dlplugins.sklearn")


def test_importing_the_packages_imports_no_optional_library():
    code = "import sys, plugins_contrib; print({'sklearn', 'tensorboardX'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_wide_sparse_rows_take_the_memory_of_a_small_batch(machine):
    x, y = sparse.eye_array(1200, 65_536, format="csr"), np.arange(1200) % 2
    options = {"early_stopping": True, "validation_fraction": 0.9, "batch_size": 16}
    estimator = Classifier(hidden_layer_sizes=2, epochs=1, machine=machine, **options)
    tracemalloc.start()
    try:
        assert estimator.fit(x, y).predict(x).shape == (1200,)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100 * 2**20
