"""A trainer's metrics, and their means over batches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dlplugins.core.errors import ArgumentError, DataError
from dlplugins.graph.cell import is_tracing
from dlplugins.nn.classification import is_mean_over_labels, labels_counted

Metric = Callable[[Any, Any], Any]


def by_name(metrics: Sequence[Metric] | Mapping[str, Metric]) -> dict[str, Metric]:
    if callable(metrics) or isinstance(metrics, str):
        raise ArgumentError(f"`metrics` is a list or a dict of functions, not {metrics!r}.")
    if isinstance(metrics, Mapping):
        named = dict(metrics)
    else:
        named = {
            getattr(getattr(each, "func", each), "__name__", type(each).__name__): each
            for each in metrics
        }
    if len(named) < len(metrics) or "loss" in named or not all(map(callable, named.values())):
        raise ArgumentError(
            'Metrics are functions with distinct names, none "loss". Pass a dict to name them.'
        )
    return named


class Mean(float):
    """A metric that knows how much it is a mean over, which need not be its batch's rows."""

    __slots__ = ("count",)
    count: float


def counted(metrics: dict[str, Any], loss: Any) -> dict[str, Any]:
    """If `loss` is a mean over labels, padding and class weights decide what a batch counts for."""
    means = _means_over_labels(loss)
    if len(means) != 1 or is_tracing():
        return metrics
    labels, mass = labels_counted(means[0], loss.hp.predict)
    return {n: _mean(n, value, mass if n == "loss" else labels) for n, value in metrics.items()}


def _means_over_labels(loss: Any) -> list[Any]:
    """Those that reach the loss through arithmetic on scalars."""
    if is_mean_over_labels(loss):
        return [loss]
    scalars, seen = [loss], {id(loss)}
    for layer in scalars:
        for operand in layer.operands:
            if not operand.shape and id(operand) not in seen:
                seen.add(id(operand))
                scalars.append(operand)
    return list(filter(is_mean_over_labels, scalars))


def _mean(name: str, value: Any, count: float) -> Mean:
    try:
        mean = Mean(value)
    except (TypeError, ValueError):
        raise ArgumentError(
            f"The metric `{name}` must give one number for a batch, not {value!r}."
        ) from None
    mean.count = count
    return mean


def weighted_means(reports: Iterable[tuple[int, Mapping[str, Any] | None]]) -> dict[str, float]:
    """Each metric's mean over batches, from each batch's count of rows and its metrics."""
    sums: dict[str, list[float]] = {}
    rows = None
    for rows, metrics in reports:
        for name, value in (metrics or {}).items():
            mean = value if type(value) is Mean else _mean(name, value, rows)
            entry = sums.get(name) or sums.setdefault(name, [0.0, 0])
            if mean.count:
                entry[0] += mean * mean.count
                entry[1] += mean.count
    if rows is None:
        raise DataError("The data is empty: it gave no batch.")
    return {name: _mean(name, total / (count or 1), count) for name, (total, count) in sums.items()}
