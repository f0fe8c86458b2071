"""What the classifier and the regressor share: parameters, the network, and its training."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import ExitStack
from functools import cache
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, is_classifier
from sklearn.model_selection import train_test_split
from sklearn.utils import Tags, check_random_state, check_scalar, gen_batches
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from dlplugins import nn
from dlplugins.builtins import Builtins
from dlplugins.core.discovery import load_plugin
from dlplugins.core.errors import ArgumentError, CompositionError, DataError, ShapeError, closest
from dlplugins.core.factory import Factory
from dlplugins.graph.arrays import Array
from dlplugins.graph.columns import Columns, matched, names_of
from dlplugins.graph.spec import DType, Value
from dlplugins.sklearn.fitting import BestEpoch, Features, Loss, Rows, Sparse, dense, rows_at_once
from dlplugins.training.history import History

T = TypeVar("T")
Plugin = type | str
Table = ArrayLike | Sparse
Column = ArrayLike | None

FEATURES = {"accept_sparse": "csr", "dtype": (np.float64, np.float32)}
"""What `validate_data` is to make of `X`."""

_ACTIVATIONS = {"relu": nn.relu, "gelu": nn.gelu, "tanh": nn.tanh, "logistic": nn.sigmoid}

# Reading the installed packages' entry points takes longer than a small fit.
_installed = cache(load_plugin)


class Network(BaseEstimator):  # type: ignore[misc]
    _columns: Columns

    def __init__(
        self,
        plugins: Plugin | Sequence[Plugin] = ("Adam",),
        *,
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: str | Callable[..., Value] = "relu",
        model: Callable[[Builtins, int, int], nn.Model] | None = None,
        learning_rate: float | None = None,
        epochs: int = 100,
        batch_size: int = 64,
        shuffle: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-4,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
        **hyperparameters: object,
    ) -> None:
        self.plugins = plugins
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.model = model
        self.learning_rate = learning_rate
        self.epochs = epochs
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.tol = tol
        self.random_state = random_state
        self.verbose = verbose
        self._hyperparameters = hyperparameters

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The estimator's own parameters, and the plugins' hyperparameters that were given."""
        return {**super().get_params(deep), **self._hyperparameters}

    def set_params(self, **params: object) -> Self:
        """Any other name is a plugin's. `fit` checks it, since a search may yet change `plugins`."""
        own = self._get_param_names()
        others = {name: params.pop(name) for name in [*params] if name.split("__")[0] not in own}
        super().set_params(**params)
        self._hyperparameters = self._hyperparameters | others
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "history_")

    def fit(self, X: Table, y: ArrayLike, sample_weight: Column = None) -> Self:
        """Trains a new network for `epochs`. A regressor's `y` is (rows,) or (rows, outputs)."""
        # So that a fit which fails leaves no old network beside the new data's classes.
        for name in ("hp_", "model_", "history_", "loss_curve_", "n_iter_", "_trainer"):
            self.__dict__.pop(name, None)
        self._check_parameters(incremental=False)
        return self._learn(X, y, sample_weight, self.epochs)

    def _learn(self, X: Table, y: ArrayLike, sample_weight: Column, epochs: int) -> Self:
        raise NotImplementedError

    def _note_columns(self, features: Table, y: ArrayLike) -> None:
        named = {"input": names_of(features), "target": names_of(y)}
        self._columns = {place: names for place, names in named.items() if names}

    def _matched(self, table: Table, place: str = "input") -> object:
        """scikit-learn itself refuses other features, but only if their names are text."""
        if not names_of(table) or (place == "input" and hasattr(self, "feature_names_in_")):
            return table
        return matched(table, place, dict(vars(self).get("_columns", ())))

    def _check_parameters(self, incremental: bool) -> None:
        for name in ("epochs", "batch_size", "n_iter_no_change"):
            check_scalar(getattr(self, name), name, Integral, min_val=1)
        for name in ("shuffle", "early_stopping"):
            check_scalar(getattr(self, name), name, (bool, np.bool_))
        check_scalar(self.tol, "tol", Real, min_val=0)
        between = {"min_val": 0, "max_val": 1, "include_boundaries": "neither"}
        check_scalar(self.validation_fraction, "validation_fraction", Real, **between)
        if incremental and self.early_stopping:
            raise ArgumentError("`partial_fit` runs one epoch, so `early_stopping` must be False.")
        if "seed" in self._hyperparameters:
            raise ArgumentError("An estimator takes its `seed` from `random_state`. Set that.")

    def _given_hyperparameters(self, declared: Container[str]) -> dict[str, object]:
        """A plugin that declares one of the estimator's own parameters is given its value."""
        shared = [name for name in self._get_param_names() if name in declared]
        values = {name: getattr(self, name) for name in ("learning_rate", *shared)}
        given = {name: value for name, value in values.items() if value is not None}
        return given | self._hyperparameters

    def _new_context(self, dtype: DType) -> Builtins:
        listed: list[Plugin] = _several(self.plugins)
        plugins = [_installed(each) if isinstance(each, str) else each for each in listed]
        factory = Factory(Builtins, *plugins)
        # The Factory would suggest only the plugins' names for a misspelling of the estimator's.
        own, declared = self._get_param_names(), factory.context_class.hyperparameters
        for name in self._hyperparameters:
            if (match := closest(name, [*own, *declared])) in own:
                raise CompositionError(f"`{name}` is not a parameter. Did you mean `{match}`?")
        seed = check_random_state(self.random_state).randint(np.iinfo(np.int32).max)
        values = {"dtype": dtype, "seed": seed, **self._given_hyperparameters(declared)}
        return factory.new(**values)

    def _new_model(self, hp: Builtins, outputs: int) -> nn.Model:
        if self.model is None:
            return self._new_perceptron(hp, outputs)
        is_builder = callable(self.model) and not isinstance(self.model, nn.Model)
        built = self.model(hp, self.n_features_in_, outputs) if is_builder else self.model
        if not (is_builder and isinstance(built, nn.Model)):
            raise ArgumentError(
                "`model` must be a function of `(hp, inputs, outputs)` that returns a new "
                f"`nn.Model`, but it {'returned' if is_builder else 'is'} a {type(built).__name__}."
            )
        if any(weight.hp is not hp for weight in built.weights().values()):
            raise ArgumentError(
                "`model` must make its weights with the `hp` that it is given. Others would miss "
                "the estimator's plugins, and carry training over from one fit to the next."
            )
        return built

    def _new_perceptron(self, hp: Builtins, outputs: int) -> nn.Model:
        sizes = _several(self.hidden_layer_sizes)
        for size in sizes:
            check_scalar(size, "hidden_layer_sizes", Integral, min_val=1)
        given = self.activation
        activation = _ACTIVATIONS.get(given) if isinstance(given, str) else given
        if not callable(activation):
            names = ", ".join(map(repr, _ACTIVATIONS))
            raise ArgumentError(f"`activation` must be {names} or a function, not {given!r}.")
        parts = []
        for widths in pairwise([self.n_features_in_, *sizes, outputs]):
            parts += [hp.Dense(*widths), activation]
        return nn.Sequential(*parts[:-1])

    def _start(self, dtype: DType, outputs: int, loss: Callable[..., Value]) -> None:
        self.hp_ = hp = self._new_context(dtype)
        self.model_ = self._new_model(hp, outputs)
        self._trainer = hp.Trainer(self.model_, loss)
        self._loss, self._outputs = loss, outputs
        self._applied = self._given_hyperparameters(hp.hyperparameters)
        self._rows_seen, self._weight_seen = 0, 0.0
        self._batches: Counter[int] = Counter()
        """By size, how many batches all calls of `partial_fit` have had."""

    def _announce(self, size: int) -> None:
        """Tells the policy how often a perceptron's step will run. NumPy predicts with it as quickly."""
        if self.model is None:  # What a user's own model costs cannot be told from its size.
            self.hp_.executor.policy.expected_runs = self._batches[size] if size else 0

    def _apply_changes(self) -> None:
        """Only what `set_params` changed, so that a rate which a plugin has lowered stays so."""
        given = self._given_hyperparameters(self.hp_.hyperparameters)
        for name, value in given.items():
            if name not in self._applied or not _is_same(value, self._applied[name]):
                setattr(self.hp_, name, value)
        self._applied = given

    def _checked_weights(self, given: Column, rows: int) -> Array | None:
        if given is None:
            return None
        each = np.full(rows, given) if isinstance(given, Real) else given
        checks = {"dtype": np.float64, "ensure_2d": False, "ensure_non_negative": True}
        weights: Array = check_array(each, input_name="sample_weight", **checks)
        if weights.shape != (rows,):
            raise ShapeError(f"sample_weight.shape == {weights.shape}, expected {(rows,)}!")
        if not weights.any():
            raise DataError("Every `sample_weight` is zero, so there is nothing to learn from.")
        return weights

    def _train(self, x: Features, target: Array, weights: Array | None, epochs: int) -> Self:
        self._apply_changes()
        rows = np.arange(len(target)) if weights is None else np.flatnonzero(weights)
        self._rows_seen += len(rows)
        self._weight_seen += len(rows) if weights is None else weights.sum()
        held_out = None
        if self.early_stopping:
            classes = target[rows] if is_classifier(self) else None
            split = {"test_size": self.validation_fraction, "random_state": self.hp_.seed}
            rows, held_out = train_test_split(rows, stratify=classes, **split)
        # Weights are relative to the mean of all seen, and not to that of a batch or of one call.
        mean_weight = self._weight_seen / self._rows_seen
        is_weighted = weights is not None or mean_weight != 1
        if is_weighted:
            given = np.ones(len(target)) if weights is None else weights
            target = np.column_stack([target, given / mean_weight])
        self._trainer.loss = Loss(self._loss, self._outputs, is_weighted)
        data = Rows(x, target, rows, self.batch_size, self.shuffle)
        data.announce = self._announce
        whole, rest = divmod(data.rows, data.batch_size)
        self._batches.update({data.batch_size: whole * epochs, rest: epochs})
        val_data = None if held_out is None else Rows(x, target, held_out, rows_at_once(x), False)
        with ExitStack() as afterwards:
            if val_data is not None:
                self.hp_.hooks.register(stopper := BestEpoch(self.n_iter_no_change, self.tol))
                afterwards.callback(self.hp_.hooks.unregister, stopper)
            self._record(self._trainer.fit(data, epochs, val_data, progress=self.verbose))
        return self

    def _record(self, latest: History) -> None:
        history: History = self.__dict__.setdefault("history_", History())
        for epoch in range(latest.epochs):
            history.add({name: values[epoch] for name, values in latest.items()})
        self.loss_curve_, self.n_iter_ = history["loss"], history.epochs

    def _predict_outputs(self, features: Table) -> Array:
        check_is_fitted(self)
        self._announce(0)
        x = validate_data(self, self._matched(features), reset=False, **FEATURES)
        size = rows_at_once(x)
        pieces = (dense(x[rows]) for rows in gen_batches(x.shape[0], size))
        # Through the trainer, which a plugin such as `WeightAverage` extends.
        outputs = [self._trainer.predict(piece, batch_size=size) for piece in pieces]
        return np.concatenate(outputs, dtype=np.float64)


def _several(given: T | Sequence[T]) -> list[T]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _is_same(left: Any, right: Any) -> bool:
    if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
        return np.array_equal(left, right)
    return left is right or bool(left == right)
