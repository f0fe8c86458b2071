"""A trainer's metrics: what each batch reports, and what the reports come to."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from copy import deepcopy
from functools import partial, update_wrapper
from typing import Any

import numpy as np

from dlplugins import nn
from dlplugins.core.errors import ArgumentError, DataError
from dlplugins.core.trees import flatten_tree, map_tree
from dlplugins.graph.arrays import snapshot
from dlplugins.graph.cell import is_tracing
from dlplugins.graph.node import Node
from dlplugins.graph.spec import Shape, Spec
from dlplugins.nn.classification import is_mean_over_labels, labels_counted
from dlplugins.training.batches import Batch, Metrics, Report, rows_of
from dlplugins.training.dataset import require_batch
from dlplugins.training.whole_set import Metric, Pending, as_number, of_whole_set

# During a pass over the data: what the current batch has put by for metrics of the whole set.
put_by: ContextVar[list[Pending] | None] = ContextVar("put_by", default=None)

_OVER_LABELS = (nn.accuracy, nn.cross_entropy, nn.nll_loss)
_OVER_PROBABILITIES = (nn.binary_cross_entropy, nn.binary_cross_entropy_with_logits, nn.kl_div)
_OVER_ELEMENTS = (*_OVER_PROBABILITIES, nn.huber_loss, nn.l1_loss, nn.mse_loss)


class mean_over_rows:
    """Says that a metric is a mean over rows, so that a trainer need keep no outputs for it."""

    def __init__(self, metric: Metric) -> None:
        if not callable(metric):
            raise ArgumentError(f"`mean_over_rows` takes a function, not {metric!r}.")
        update_wrapper(self, metric, updated=())
        self._metric, self.__name__ = metric, _name_of(metric)

    def __call__(self, output: object, target: object) -> Any:
        return self._metric(output, target)


class Mean(float):
    """A batch's metric that knows how much it is a mean over, which need not be its rows."""

    __slots__ = ("count",)
    count: float


class Sum(float):
    """A batch's metric that is added to those of the others."""

    __slots__ = ()


def _mean(name: str, value: object, count: float) -> Mean:
    mean = Mean(as_number(name, value))
    mean.count = count
    return mean


class Measure:
    """A metric whose value for a batch says how it combines with those of the others."""

    def __init__(self, name: str, function: Metric) -> None:
        self.name, self.function = name, function
        inner, options = function, {}
        if isinstance(function, partial) and not function.args:
            inner, options = function.func, function.keywords
        self._inner, self._options = inner, options
        self._is_over_labels = any(inner is each for each in _OVER_LABELS)
        is_ours = self._is_over_labels or any(inner is each for each in _OVER_ELEMENTS)
        self._streams = is_ours or isinstance(inner, mean_over_rows)
        self._is_sum = is_ours and options.get("reduction") == "sum"

    def __call__(self, output: object, target: object) -> Any:
        made = put_by.get()
        if made is None or (type(output) is not np.ndarray and _has_layers(output)):
            return self.function(output, target)
        if not self._streams:
            made.append(Pending(self.name, self.function, (output, target)))
            return made[-1]
        value = self.function(output, target)
        return Sum(value) if self._is_sum else _mean(self.name, value, self._count(output, target))

    def _count(self, output: Any, target: object) -> float:
        """What it divides by."""
        options = self._options
        if isinstance(self._inner, mean_over_rows) or options.get("reduction") == "batchmean":
            return rows_of((output, target))
        if not self._is_over_labels:
            return int(np.size(output))
        labels = target if type(target) is np.ndarray else np.asarray(snapshot(target))
        if labels.ndim == np.ndim(output):  # Probabilities.
            return math.prod(labels.shape[:-1])
        counts, weight = labels != options.get("ignore_index", -100), options.get("weight")
        if weight is None:
            return int(np.count_nonzero(counts))
        return float(np.asarray(snapshot(weight), float)[labels[counts].astype(int)].sum())


def _has_layers(output: object) -> bool:
    return any(isinstance(leaf, Node) for leaf in flatten_tree(output)[0])


def _name_of(metric: object) -> str:
    return getattr(getattr(metric, "func", metric), "__name__", type(metric).__name__)


def by_name(metrics: Sequence[Metric] | Mapping[str, Metric]) -> dict[str, Measure]:
    if callable(metrics) or isinstance(metrics, str):
        raise ArgumentError(f"`metrics` is a list or a dict of functions, not {metrics!r}.")
    named = dict(metrics) if isinstance(metrics, Mapping) else {_name_of(m): m for m in metrics}
    if len(named) < len(metrics) or "loss" in named or not all(map(callable, named.values())):
        raise ArgumentError(
            'Metrics are functions with distinct names, none "loss". Pass a dict to name them.'
        )
    bare = {name: x.function if isinstance(x, Measure) else x for name, x in named.items()}
    return {name: Measure(name, function) for name, function in bare.items()}


def _shape(layer: Node) -> Shape | None:
    """None for the several results of a loop or a branch."""
    return layer.shape if type(layer.spec) is Spec else None


def _scalars(loss: Node) -> list[Node]:
    """The layers that reach the loss through arithmetic on scalars, and the loss itself."""
    scalars, seen = [loss], {id(loss)}
    for layer in scalars:
        for operand in layer.operands:
            if _shape(operand) == () and id(operand) not in seen:
                seen.add(id(operand))
                scalars.append(operand)
    return scalars


def counted(value: object, loss: Node, target: object) -> object:
    """The value of a loss that is a mean. Padding and class weights decide what it counts for."""
    if is_tracing():
        return value
    means = [loss] if is_mean_over_labels(loss) else [*filter(is_mean_over_labels, _scalars(loss))]
    if len(means) == 1:
        return _mean("loss", value, labels_counted(means[0], loss.hp.predict)[1])
    shape = getattr(target, "shape", ())
    if len(shape) > 1 and loss.operands and _shape(loss.operands[0]) == shape:
        return _mean("loss", value, math.prod(shape))
    return value


def reports_on(batches: Iterable[Batch], step: Callable[..., Metrics | None]) -> Iterator[Report]:
    made = put_by.get()
    for number, batch in enumerate(batches):
        if type(batch) is not tuple or not batch:
            require_batch(batch, number)
        rows, metrics = rows_of(batch), step(*batch)
        if made:
            metrics = metrics and _kept(metrics, made)
            made.clear()
        yield rows, metrics


def _kept(metrics: Metrics, made: list[Pending]) -> Metrics:
    """An override of `step` may have passed one through `float`, and a loader may reuse its arrays."""
    kept = dict(metrics)
    for part in made:
        if isinstance(kept.get(part.name), float) and kept[part.name] == part.value:
            kept[part.name] = part
    parts = [part for part in kept.values() if type(part) is Pending]
    targets = {id(part.pair[1]): part.pair[1] for part in parts}
    copies = {key: map_tree(_copied, target) for key, target in targets.items()}
    for part, key in [(part, id(part.pair[1])) for part in parts]:
        part.pair = part.pair[0], copies[key]
    return kept


def _copied(leaf: object) -> object:
    is_foreign = hasattr(leaf, "__dlpack__") and not isinstance(leaf, np.ndarray)
    return snapshot(leaf) if is_foreign else deepcopy(leaf)


def summarised(reports: Iterable[Report], metrics: Mapping[str, Measure]) -> dict[str, float]:
    """Each metric over all of the batches. A plain number counts by its batch's rows."""
    sums: dict[str, list[float]] = {}
    pending: dict[str, list[Pending]] = {}
    rows = None
    for rows, report in reports:
        for name, value in (report or {}).items():
            entry = sums.get(name) or sums.setdefault(name, [0.0, 0, 0])
            if type(value) is Pending:
                pending.setdefault(name, []).append(value)
            elif type(value) is Sum:
                entry[0] += value
                entry[2] += rows
            elif count := value.count if type(value) is Mean else rows:
                entry[0] += (value if type(value) is Mean else as_number(name, value)) * count
                entry[1] += count
    if rows is None:
        raise DataError("The data is empty: it gave no batch.")
    # A loss of zero passes for a sum, until another batch shows it to be a mean.
    found = {name: x / (count + zeros if count else 1) for name, (x, count, zeros) in sums.items()}
    for name, parts in pending.items():
        found[name] = of_whole_set(parts, parts[0].metric or metrics[parts[0].name].function)
    return found
