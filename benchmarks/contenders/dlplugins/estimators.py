"""Our scikit-learn estimator."""

from sklearn.datasets import load_iris

from benchmarks.suites.estimators import Fitting
from dlplugins.sklearn import Classifier

Classifier(epochs=1).fit(*load_iris(return_X_y=True))  # Imports the optimizer.


def estimator(task: Fitting) -> Classifier:
    return Classifier(epochs=task.epochs, **task.settings())
