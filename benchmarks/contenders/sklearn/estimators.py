"""scikit-learn's `MLPClassifier`, with the layers, batches and epochs of ours."""

from sklearn.neural_network import MLPClassifier

from benchmarks.suites.estimators import Fitting


def estimator(task: Fitting) -> MLPClassifier:
    return MLPClassifier(max_iter=task.epochs, alpha=0, **task.settings())
