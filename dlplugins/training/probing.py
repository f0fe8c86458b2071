"""What a trainer's model, loss and metrics compute on a few rows, as a short list of numbers.

Values stay the same when a function is renamed, or a later release builds it from other operations.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from dlplugins.core.trees import Structure, flatten_tree, unflatten_tree
from dlplugins.graph.arrays import Array
from dlplugins.graph.columns import columns_of, matched_batch
from dlplugins.graph.node import Node
from dlplugins.graph.program import flatten
from dlplugins.nn.model import Model
from dlplugins.training.batches import rows_between, rows_of
from dlplugins.training.dataset import Dataset, extras_of, gathered, has_own_batches, with_columns
from dlplugins.training.deferred import pieces_of
from dlplugins.training.descriptions import is_library
from dlplugins.training.padding import Ragged
from dlplugins.training.rehearsal import interpreted, rehearsed, streamed
from dlplugins.training.slots import CellSlot, ConstantSlot, slots_of
from dlplugins.transforms.derivatives import grad

Reading = list[float] | None
"""The share of their size by which rounding may move some values, that size, and two projections
of them. None if they could not be computed.
"""
Probe = dict[str, list[Reading]]

# Checkpoints hold readings, so nothing that decides one may change.
_ROWS, _BATCHES = 64, 3
_ROUNDINGS = 256
_GRADIENT_TOLERANCE = 0.02  # Rounding may tip a unit over the edge of a ReLU.
_FIXED_TOLERANCE = 1e-4
_LARGEST_LABELS = 1 << 20
# Outputs are also moved and scaled, since two losses may agree wherever a trained model is right.
_VARIANTS = ((0, 1.0), (1, 1.0), (1, 0.3), (2, 30.0))


def probe(trainer: Any, data: Any) -> Probe | None:
    """None if the model or the loss cannot be run by themselves on any part of `data`."""
    for most in (_ROWS, None):  # A model may take batches of one size alone.
        try:
            return rehearsed(trainer, partial(_probe, trainer, data, most))
        except Exception:
            continue
    return None


def tries_every_row(data: Any) -> bool:
    if not isinstance(data, Dataset):
        return len(data) <= _BATCHES and all(rows_of(batch) <= _ROWS for batch in data)
    is_fixed = not has_own_batches(data) and extras_of(data).transform is None
    return is_fixed and math.prod(_layout(data, _ROWS)) == data.rows


def differences(then: Probe, now: Probe) -> list[str]:
    """The parts that compute something else. What follows a different model cannot be judged."""
    odd = [part for part in now | then if not are_alike(then.get(part, []), now.get(part, []))]
    return ["the model"] if "the model" in odd else odd


def fixed_parts(model: Model) -> Probe:
    """What training leaves as it is, and so what a checkpoint's values must not stand in for."""
    frozen = {path: weight for path, weight in model.weights().items() if not weight.trainable}
    found: dict[str, Any] = {path: CellSlot(w.source).view() for path, w in frozen.items()}
    slots = slots_of(model, []).items()
    found |= {path: slot.read() for path, slot in slots if isinstance(slot, ConstantSlot)}
    for path, part in {"": model, **model.models()}.items():
        numbers = vars(part).items() if is_library(type(part)) else ()
        found |= {f"{path}.{name}".lstrip("."): x for name, x in numbers if type(x) is float}
    return {f"`{path}`": [_reading([np.asarray(x)], _FIXED_TOLERANCE)] for path, x in found.items()}


def are_alike(then: list[Reading], now: list[Reading]) -> bool:
    def is_alike(old: Reading, new: Reading) -> bool:
        if old is None or new is None:
            return old is new
        return np.allclose(old[1:], new[1:], rtol=0, atol=old[0] * old[1])

    return len(then) == len(now) and all(map(is_alike, then, now))


def _probe(trainer: Any, data: Any, most: int | None) -> Probe:
    found: Probe = {"the model": [], "the loss": []}
    weights = [w for _, w in sorted(trainer.model.weights().items()) if w.trainable]
    for number, (*inputs, target) in enumerate(_batches(trainer.model, data, most)):
        leaves, structure = flatten_tree(trainer.model(*inputs))
        layers = [leaf for leaf in leaves if isinstance(leaf, Node)]
        arrays = interpreted(layers, training=True)
        floats = [x.dtype for x in (*weights, *arrays) if x.dtype.kind == "f"]
        rounding = max((float(np.finfo(dtype).eps) for dtype in floats), default=0)
        tolerance = min(max(_ROUNDINGS * rounding, 1e-9), _GRADIENT_TOLERANCE)
        found["the model"] += [_reading([array], tolerance) for array in arrays]
        if number == 0:
            inferred = _reading(streamed(layers, training=False), tolerance)
            gradient = _tried(partial(_model_gradient, layers, weights), _GRADIENT_TOLERANCE)
            found["the model"] += [inferred, gradient]
        output_of = partial(_with_layers_replaced, leaves, structure)
        variants = [[_varied(x, *variant) for x in arrays] for variant in _VARIANTS]
        losses = [_loss(trainer, weights, output_of, each, target, tolerance) for each in variants]
        if losses[0] is None:
            raise ValueError("The loss cannot be run by itself.")
        found["the loss"] += _loss_readings(losses)
        for name, metric in trainer.metrics.items():
            function = getattr(metric, "function", metric)
            found.setdefault(f"the metric `{name}`", []).extend(
                _tried(partial(_metric, function, output_of(each), target), 32 * tolerance)
                for each in variants
            )
    return found


def _with_layers_replaced(leaves: list[object], structure: Structure, parts: Sequence[Any]) -> Any:
    given = iter(parts)
    return unflatten_tree(structure, (next(given) if isinstance(x, Node) else x for x in leaves))


def _batches(model: Any, data: Any, most: int | None) -> list[Any]:
    known = columns_of(model)
    if isinstance(data, Dataset):
        data = with_columns(data, known)
        if has_own_batches(data):
            return list(islice(_undisturbed(data), 1))
        count, size = _layout(data, most)
        rows = _telling_rows(data.arrays[-1], size * count).reshape(count, size)
        transformed = extras_of(data).transformed
        return [transformed(gathered(data, each), [0], at) for at, each in enumerate(rows)]
    chosen = sorted({0, len(data) // 2, len(data) - 1})
    batches = [matched_batch(deepcopy(data[at]), known) for at in chosen]
    return [rows_between(x, 0, most) if most and rows_of(x) > most else x for x in batches]


def _layout(data: Dataset, most: int | None) -> tuple[int, int]:
    """How many batches are tried, and of how many rows."""
    size = min(data.batch_size, data.rows, most or data.rows)
    return min(_BATCHES, math.ceil(_ROWS / size), data.rows // size), size


def _undisturbed(data: Dataset) -> Any:
    """A copy to iterate, which shares the arrays."""
    arrays = [*data.arrays, *(x for x in vars(data).values() if isinstance(x, np.ndarray))]
    twin = deepcopy(data, {id(x): x for x in arrays if x.nbytes > _LARGEST_LABELS})
    twin.shuffle = False
    if twin.seed is None and extras_of(data).transform is not None:
        twin.seed = 0
    twin.rewind()
    return twin


def _telling_rows(target: Array | Ragged, count: int) -> Array:
    """Rows from all over the data, with one of each label if there is room."""
    firsts: list[int] = []
    if not isinstance(target, Ragged) and target.dtype.kind in "iub" and target.size:
        labels = target[: max(_LARGEST_LABELS // target[0].size, 1)]
        firsts = (np.unique(labels, return_index=True)[1] // target[0].size).tolist()
    spread = (np.arange(count) * len(target) // count).tolist()
    return np.array([*dict.fromkeys(firsts + spread)][:count])


def _varied(array: Array, shift: int, scale: float) -> Array:
    return np.roll(array, shift) * scale if array.dtype.kind == "f" else array


def _model_gradient(layers: list[Node], weights: list[Any]) -> Iterator[Array]:
    floats = (layer for layer in layers if layer.dtype.kind == "f")
    cost = sum(np.sum(x * _pattern(x.size, 0).reshape(x.shape).astype(x.dtype)) for x in floats)
    return streamed(grad(cost, weights, allow_unused=True), training=True)


def _loss(
    trainer: Any,
    weights: list[Any],
    output_of: Any,
    arrays: list[Array],
    target: Any,
    tolerance: float,
) -> list[Reading] | None:
    """Its value, its gradient by the outputs, and that by weights which it uses itself."""
    layers = list(map(trainer.hp.constant, arrays))
    try:
        loss = trainer.loss(output_of(layers), target)
        value = _reading(streamed([loss], training=True), tolerance)
    except Exception:
        return None
    used = set(flatten([loss]).inputs)

    def gradient(wrt: list[Any]) -> Iterable[Array]:
        floats = [x for x in wrt if x in used and x.dtype.kind == "f"]
        return streamed(grad(loss, floats), training=True) if floats else []

    return [value, *(_tried(partial(gradient, wrt), tolerance) for wrt in (layers, weights))]


def _loss_readings(losses: list[list[Reading] | None]) -> list[Reading]:
    readings = [parts or [None, None, None] for parts in losses]
    for exact, moved in zip(readings[0], readings[1], strict=True):
        if exact and moved and exact[1]:  # Near a minimum, most of its digits have cancelled.
            exact[0] *= max(moved[1] / exact[1], 1)
    for _, *gradients in readings:
        for gradient in filter(None, gradients):
            gradient[0] *= 32
    return [reading for parts in readings for reading in parts]


def _metric(function: Any, output: Any, target: Any) -> list[Array]:
    return [np.array(float(function(*deepcopy((output, target)))))]


def _tried(compute: Callable[[], Iterable[Array]], tolerance: float) -> Reading:
    try:
        return _reading(compute(), tolerance)
    except Exception:
        return None


def _reading(arrays: Iterable[Array], tolerance: float) -> list[float]:
    squares, projections, start = 0.0, np.zeros(2), 0
    for piece in chain.from_iterable(map(pieces_of, arrays)):
        values = np.nan_to_num(piece.astype(np.float64), nan=3, posinf=5, neginf=-7)
        squares += float(values @ values)
        projections += [values @ _pattern(values.size, start + at) for at in (0, 1 << 30)]
        start += values.size
    return [tolerance, math.sqrt(squares), *projections.tolist()]


def _pattern(size: int, start: int) -> Array:
    """Scattered numbers from -1 to 1. They are made by arithmetic, which no release will change."""
    mixed = np.arange(start + 1, start + size + 1, dtype=np.uint32) * np.uint32(2654435761)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(2246822519)
    return mixed / 2.0**31 - 1
