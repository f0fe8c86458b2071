"""Time `Trainer.fit` on scikit-learn's digits, beside its `MLPClassifier` at the same settings."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.contenders import FIT, SKLEARN
from benchmarks.harness.calling import CallTask
from benchmarks.harness.command import (
    add_rounds,
    race,
    show_heading,
)
from benchmarks.harness.trial import Target
from benchmarks.tasks.workloads import Perceptron

EPOCHS = 10
MODEL = Perceptron(name="digits", widths=(64, 128, 10), batch_size=32)


@dataclass(frozen=True, kw_only=True)
class Digits(CallTask):
    """Each call puts the starting weights back, trains without shuffling, and gives each epoch's loss.

    Several epochs a call keep the checking of arguments from counting as training.
    """

    # scikit-learn's Adam adds epsilon before the bias correction, not after it.
    tolerance: float = 1e-2

    unit = f"{EPOCHS} epochs"

    @property
    def contenders(self) -> Mapping[str, str]:
        return {SKLEARN: "sklearn.digits:fit_digits", FIT: "dlplugins.digits:fit_digits"}

    def targets(self) -> Sequence[Target]:
        return [Target(FIT, (SKLEARN,), 3)]

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        # Here, so that only the processes of this task pay for the import.
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        return (images / 16).astype(np.float32), labels


def add_arguments(parser: ArgumentParser) -> None:
    add_rounds(parser)


def run(arguments: Namespace) -> int:
    show_heading("Digits", arguments.rounds)
    return race([Digits(name="64-128-10, Adam, batch 32")], arguments.rounds)
