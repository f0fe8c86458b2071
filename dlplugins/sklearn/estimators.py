"""`Classifier` and `Regressor`: how each turns its targets into a network's outputs, and back."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_array, validate_data

from dlplugins import nn
from dlplugins.core.errors import ArgumentError, DataError, ShapeError
from dlplugins.graph.arrays import Array
from dlplugins.graph.spec import Value
from dlplugins.sklearn.base import FEATURES, Column, Network, Table


def _cross_entropy(logits: Value, labels: Array, **options: Any) -> Value:
    """Labels that came beside their weights are a column of floats."""
    return nn.cross_entropy(logits, labels.ravel().astype(np.int64, copy=False), **options)


class Classifier(ClassifierMixin, Network):  # type: ignore[misc]
    """A network that is trained on cross-entropy. By default, a perceptron trained by Adam.

    `plugins` are classes or installed names, and any keyword that is not listed here is one of
    their hyperparameters. `model(hp, inputs, outputs)` builds a network in place of the perceptron;
    it gives a logit for each class.
    """

    def partial_fit(
        self, X: Table, y: ArrayLike, classes: Column = None, sample_weight: Column = None
    ) -> Self:
        """Trains on for one epoch. The first call needs `classes`: every label that may come."""
        self._check_parameters(incremental=True)
        classes = None if classes is None else unique_labels(classes)
        if not self.__sklearn_is_fitted__():
            if classes is None:
                raise ArgumentError("The first call of `partial_fit` needs `classes`.")
        elif classes is not None and not np.array_equal(classes, self.classes_):
            raise ArgumentError(f"`classes` was {self.classes_}, and cannot become {classes}.")
        return self._learn(X, y, sample_weight, 1, classes)

    def _learn(
        self, X: Table, y: ArrayLike, sample_weight: Column, epochs: int, classes: Column = None
    ) -> Self:
        is_new = not self.__sklearn_is_fitted__()
        if is_new:
            self._note_columns(X, y)
        x, labels = validate_data(self, self._matched(X), y, reset=is_new, **FEATURES)
        if classes is None and is_new:
            check_classification_targets(labels)
            classes = np.unique(labels)
        weights = self._checked_weights(sample_weight, x.shape[0])
        if is_new:
            self.classes_: Array = np.asarray(classes)
            self._start(x.dtype, len(self.classes_), _cross_entropy)
        unknown = set(np.unique(labels).tolist()).difference(self.classes_.tolist())
        if unknown:
            raise DataError(f"`y` has {min(unknown)!r}, but the classes are {self.classes_}.")
        return self._train(x, np.searchsorted(self.classes_, labels), weights, epochs)

    def predict(self, X: Table) -> Array:
        """The likeliest of `classes_` for each row."""
        logits = self._predict_outputs(X)
        labels: Array = self.classes_[logits.argmax(axis=1)]
        return labels

    def predict_log_proba(self, X: Table) -> Array:
        """The logarithm of `predict_proba`, which stays finite where that rounds to 0."""
        logits = self._predict_outputs(X)
        logits -= logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        return logits

    def predict_proba(self, X: Table) -> Array:
        """Probabilities, shaped (rows, classes), in the order of `classes_`."""
        probabilities: Array = np.exp(self.predict_log_proba(X))
        return probabilities


class Regressor(RegressorMixin, Network):  # type: ignore[misc]
    """A network that is trained on squared error. By default, a perceptron trained by Adam.

    It takes `Classifier`'s parameters. The network learns each column of `y` standardised, by
    `target_mean_` and `target_scale_`, and `predict` answers in the units of `y`.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def partial_fit(self, X: Table, y: ArrayLike, sample_weight: Column = None) -> Self:
        """Trains on for one epoch. The first call's targets fix their mean and scale."""
        self._check_parameters(incremental=True)
        return self._learn(X, y, sample_weight, 1)

    def _learn(self, X: Table, y: ArrayLike, sample_weight: Column, epochs: int) -> Self:
        is_new = not self.__sklearn_is_fitted__()
        if is_new:
            self._note_columns(X, y)
        tables = self._matched(X), self._matched(y, "target")
        x, y = validate_data(self, *tables, reset=is_new, multi_output=True, **FEATURES)
        target = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y", estimator=self)
        columns = target.reshape(len(target), -1)
        weights = self._checked_weights(sample_weight, x.shape[0])
        if is_new:
            scaler = StandardScaler().fit(columns, sample_weight=weights)
            self.target_mean_, self.target_scale_ = scaler.mean_, scaler.scale_
            self._target_shape = target.shape[1:]
            self._start(x.dtype, columns.shape[1], nn.mse_loss)
        elif columns.shape[1] != self._outputs:
            raise ShapeError(f"`y` had {self._outputs} columns, and now has {columns.shape[1]}.")
        return self._train(x, (columns - self.target_mean_) / self.target_scale_, weights, epochs)

    def score(self, X: Table, y: ArrayLike, sample_weight: Column = None) -> float:
        """The coefficient of determination. The columns of a table `y` are matched by name."""
        return float(super().score(X, self._matched(y, "target"), sample_weight))

    def predict(self, X: Table) -> Array:
        """A prediction for each row, shaped as `y` was."""
        columns: Array = self._predict_outputs(X) * self.target_scale_ + self.target_mean_
        return columns.reshape(-1, *self._target_shape)
