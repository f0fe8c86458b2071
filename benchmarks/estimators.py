"""`Classifier` beside scikit-learn's `MLPClassifier`, in milliseconds of process CPU time."""

import time
import warnings
from collections.abc import Callable
from typing import Any

from sklearn.datasets import load_digits, load_iris, make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import scale

from dlplugins.sklearn import Classifier


def milliseconds(action: Callable[..., Any], *arguments: Any, repeats: int = 1) -> float:
    start = time.process_time()
    for _ in range(repeats):
        action(*arguments)
    return (time.process_time() - start) / repeats * 1e3


def timings(estimator: Any, x: Any, y: Any) -> list[str]:
    fits = [f"{milliseconds(estimator.fit, x, y):,.0f}" for _ in range(2)]
    return [*fits, f"{milliseconds(estimator.predict, x, repeats=30):.1f}"]


def main() -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    iris = load_iris(return_X_y=True)
    large = make_classification(20_000, 100, n_informative=30, n_classes=5, random_state=0)
    Classifier(epochs=1).fit(*iris)  # Imports the optimizer.
    print("| Rows, features | Epochs | First `fit` | Next `fit` | `predict` |\n" + "|---" * 5 + "|")
    for (x, y), epochs in [
        (iris, 10),
        (iris, 100),
        (load_digits(return_X_y=True), 100),
        (large, 20),
    ]:
        shared = {"batch_size": 64, "n_iter_no_change": epochs, "random_state": 0}
        pair = (
            Classifier(epochs=epochs, **shared),
            MLPClassifier(max_iter=epochs, alpha=0, **shared),
        )
        cells = map(" / ".join, zip(*(timings(each, scale(x), y) for each in pair), strict=True))
        print(f"| {len(x):,}, {x.shape[1]} | {epochs} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
