"""Time `Classifier` beside scikit-learn's `MLPClassifier`, in milliseconds of processor time."""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.contenders import FIT, SKLEARN
from benchmarks.harness.calling import Calling
from benchmarks.harness.command import show_heading
from benchmarks.harness.markdown import show, table
from benchmarks.harness.trial import Task, Trial
from benchmarks.harness.worker import Worker

CONTENDERS = {FIT: "dlplugins.estimators:estimator", SKLEARN: "sklearn.estimators:estimator"}
FORMATS = {"First `fit`": "{:,.0f}", "Next `fit`": "{:,.0f}", "`predict`": "{:.1f}"}


def milliseconds(action: Callable[..., Any], *arguments: Any, repeats: int = 1) -> float:
    start = time.process_time()
    for _ in range(repeats):
        action(*arguments)
    return (time.process_time() - start) / repeats * 1e3


@dataclass(frozen=True, kw_only=True)
class Fitting(Task):
    """Its one call gives the shape of the data set that it is named for, then the three times."""

    epochs: int

    unit = "call"

    @property
    def contenders(self) -> Mapping[str, str]:
        return CONTENDERS

    def settings(self) -> dict[str, int]:
        return {"batch_size": 64, "n_iter_no_change": self.epochs, "random_state": 0}

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        # Here, so that only the worker pays for the import.
        from sklearn import datasets, preprocessing

        if self.name == "synthetic":
            x, y = datasets.make_classification(
                20_000, 100, n_informative=30, n_classes=5, random_state=0
            )
        else:
            x, y = getattr(datasets, f"load_{self.name}")(return_X_y=True)
        return preprocessing.scale(x), y

    def trial(self, contender: str) -> Trial:
        estimator, (x, y) = self.build(contender), self.data()

        def measure() -> tuple[Any, ...]:
            fits = [milliseconds(estimator.fit, x, y) for _ in range(2)]
            return x.shape, *fits, milliseconds(estimator.predict, x, repeats=30)

        return Calling(measure, checked=1, warm_up=0)


TASKS = (
    Fitting(name="iris", epochs=10),
    Fitting(name="iris", epochs=100),
    Fitting(name="digits", epochs=100),
    Fitting(name="synthetic", epochs=20),
)


def row(worker: Worker, task: Fitting) -> list[str]:
    shapes, *times = zip(*(worker.start(task, name).checked for name in CONTENDERS), strict=True)
    cells = [
        " / ".join(map(form.format, pair))
        for form, pair in zip(FORMATS.values(), times, strict=True)
    ]
    return ["{:,}, {}".format(*shapes[0]), str(task.epochs), *cells]


def add_arguments(parser: ArgumentParser) -> None:
    """It has no options."""


def run(arguments: Namespace) -> int:
    show_heading("Estimators")
    with closing(Worker()) as worker:
        show(table(["Rows, features", "Epochs", *FORMATS], [row(worker, task) for task in TASKS]))
    return 0
