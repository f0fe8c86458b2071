"""What to do when a metric stops improving."""

import math
from typing import Annotated, Literal

from dlplugins import (
    ArgumentError,
    Count,
    Fraction,
    NonNegative,
    Satisfies,
    State,
    Trainers,
    hookimpl,
)
from plugins_contrib.learning_rate import LearningRate

Goal = Literal["auto", "min", "max"]
Patience = Annotated[int, Satisfies("at least 0", lambda epochs: epochs >= 0)]


def _monitored(metrics: dict[str, float], monitor: str | None) -> str:
    return monitor or ("val_loss" if "val_loss" in metrics else "loss")


def _badness(metrics: dict[str, float], monitor: str | None, goal: Goal) -> float:
    """By default the validation loss, or else the training loss. "auto" maximises an accuracy."""
    name = _monitored(metrics, monitor)
    if name not in metrics:
        raise ArgumentError(f"There is no metric `{name}` to monitor, only {', '.join(metrics)}.")
    if goal == "auto" and not any(word in name for word in ("loss", "error", "accuracy")):
        raise ArgumentError(
            f'Say whether `{name}` should fall or rise: set its goal to "min" or "max".'
        )
    should_rise = goal == "max" or (goal == "auto" and "accuracy" in name)
    return -metrics[name] if should_rise else metrics[name]


class ReduceOnPlateau(LearningRate, Trainers):
    """Multiplies `learning_rate` by `plateau_factor` after more than `plateau_patience` epochs in
    which the metric has not beaten its best by the share `plateau_threshold`. Every group's own rate
    falls with it.

    The best lasts from one `fit` to the next, so that two equal one of their joint length. Before
    fitting other data, write `hp.plateau_best = math.inf`.
    """

    plateau_monitor: str | None = None
    plateau_goal: Goal = "auto"
    plateau_factor: Fraction = 0.1
    plateau_patience: Patience = 10
    plateau_threshold: NonNegative = 1e-4
    min_learning_rate: NonNegative = 0.0

    plateau_best = State(math.inf)
    plateau_wait = State(0)

    @hookimpl
    def after_epoch(self, metrics: dict[str, float]) -> None:
        badness = _badness(metrics, self.plateau_monitor, self.plateau_goal)
        best = self.plateau_best
        if badness < (best if math.isinf(best) else best - abs(best) * self.plateau_threshold):
            self.plateau_best, self.plateau_wait = badness, 0
        elif self.plateau_wait < self.plateau_patience:
            self.plateau_wait += 1
        else:
            self.learning_rate, self.plateau_wait = self._lowered(self.learning_rate), 0
            for weight in self.grouped_weights():
                if (rate := weight.group_settings.get("learning_rate")) is not None:
                    self.group(weight, learning_rate=self._lowered(rate))

    def _lowered(self, rate: float) -> float:
        return min(max(rate * self.plateau_factor, self.min_learning_rate), rate)


class EarlyStopping(Trainers):
    """Stops a fit after `stopping_patience` epochs that do not beat the best by `stopping_margin`.

    Whether or not it stops early, the fit ends on the weights of its best epoch.
    """

    stopping_monitor: str | None = None
    stopping_goal: Goal = "auto"
    stopping_patience: Count = 5
    stopping_margin: NonNegative = 0.0

    stopping_best = State(math.inf)
    stopping_wait = State(0)

    @hookimpl
    def before_fit(self, trainer: Trainers.Trainer) -> None:
        """The checkpoint that a fit has resumed from may hold its last weights alone."""
        last = {name: values[-1] for name, values in trainer.history.items()}
        if _monitored(last, self.stopping_monitor) in last:
            self._offer_epoch(trainer, last)

    @hookimpl
    def after_epoch(self, trainer: Trainers.Trainer, epoch: int, metrics: dict[str, float]) -> None:
        badness = self._offer_epoch(trainer, metrics)
        if epoch == 0:
            self.stopping_best, self.stopping_wait = math.inf, 0
        if badness < self.stopping_best - self.stopping_margin:
            self.stopping_best, self.stopping_wait = badness, 0
        else:
            self.stopping_wait += 1
        if self.stopping_wait >= self.stopping_patience:
            trainer.stop()

    def _offer_epoch(self, trainer: Trainers.Trainer, metrics: dict[str, float]) -> float:
        name = _monitored(metrics, self.stopping_monitor)
        badness = _badness(metrics, name, self.stopping_goal)
        trainer.keep_best(badness, f"{name} {self.stopping_goal}")
        return badness
