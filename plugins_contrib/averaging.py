"""Evaluating with a moving average of the weights."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from dlplugins import Fraction, Models, State, Trainers, Value, Weights, fusible, nn


def _count_batch(owner: Any, decay: float) -> None:
    """All the batches of one update are of one age."""
    now = owner.hp.update_step
    kept = decay + (1 - decay) * (now == owner.averaged_at)
    owner.averaged_batches, owner.averaged_at = kept * owner.averaged_batches + 1, now


def _move_average(owner: Any, name: str, observed: Value) -> None:
    average = getattr(owner, name)
    change = ((observed - average) / owner.averaged_batches).astype(average.dtype)
    setattr(owner, name, average + change)


class WeightAverage(Trainers):
    """`average += (1 - average_decay) * (weight - average)` after each update, with Adam's correction
    for its start. A trainer evaluates and predicts with the averages. Loading with `weights_only`
    starts them again; after assigning a weight yourself, call its `restart()`. Batch-norm
    statistics, in a `BatchNorm` or a model's shared variables, are averaged over the same updates,
    so that they fit the averaged weights.
    """

    average_decay: Fraction = 0.999

    class Weight(Weights.Weight):
        hp: "WeightAverage"
        average = State(lambda weight: weight.data)
        averaged_share = State(0.0)

        @fusible
        def backward(self, delta: Value) -> None:
            super().backward(delta)
            fresh = 1 - self.hp.average_decay
            self.averaged_share = share = self.averaged_share + fresh * (1 - self.averaged_share)
            self.average = self.average + (fresh / share) * (self.data - self.average)

        def restart(self) -> None:
            super().restart()
            self.averaged_share = 0.0

    class BatchNorm(Models.BatchNorm):
        average_running_mean = State(lambda model: model.running_mean, of_training=True)
        average_running_var = State(lambda model: model.running_var, of_training=True)
        averaged_batches = State(0.0, of_training=True)
        """The sum of their weights in the averages."""
        averaged_at = State(0, of_training=True)

        @fusible
        def update_statistic(self, name: str, observed: Value, momentum: float | None) -> None:
            super().update_statistic(name, observed, momentum)
            if name == "running_mean":
                own = getattr(self.gain, "group_settings", {})
                _count_batch(self, own.get("average_decay", self.hp.average_decay))
            _move_average(self, f"average_{name}", observed)

    class Statistic(Trainers.Statistic):
        hp: "WeightAverage"
        average = State(lambda statistic: statistic.value, of_training=True)
        averaged_batches = State(0.0, of_training=True)
        averaged_at = State(0, of_training=True)

        @fusible
        def update_statistic(self, name: str, observed: Value, momentum: float | None) -> None:
            super().update_statistic(name, observed, momentum)
            _count_batch(self, self.hp.average_decay)
            _move_average(self, "average", observed)

    def apply(self, op: Any, *operands: Any, **params: Any) -> Any:
        return self.Statistic.following(super().apply(op, *operands, **params))

    class Trainer(Trainers.Trainer):
        hp: "WeightAverage"

        def evaluate(self, data: Any) -> dict[str, float]:
            with self.hp.averaged(self.model):
                return super().evaluate(data)

        def predict(self, *inputs: Any, **options: Any) -> Any:
            with self.hp.averaged(self.model):
                return super().predict(*inputs, **options)

    def averaged(self, model: nn.Model) -> AbstractContextManager[None]:
        """Within the block, and in this thread alone, the model's weights are their averages."""
        return self.replaced(self._averages(model))

    def _averages(self, model: nn.Model) -> Iterator[tuple[object, Value]]:
        for weight in model.weights().values():
            if (
                isinstance(weight, self.Weight)
                and not weight.is_without(WeightAverage)
                and weight.averaged_share
            ):
                yield weight, weight.average
        for part in (model, *model.models().values()):
            if isinstance(part, self.BatchNorm) and part.averaged_batches:
                yield (part, "running_mean"), part.average_running_mean
                yield (part, "running_var"), part.average_running_var
        for statistic in self.Statistic.within(model):
            if statistic.averaged_batches:
                yield (statistic, "value"), statistic.average
