"""Takes the greatest or the least of the values that are sent to each row."""

import math

import numpy as np

from dlplugins.graph.op_types import Composite, LazyDeltas
from dlplugins.graph.spec import Value
from dlplugins.ops.elementwise import cast
from dlplugins.ops.indexing import gather, scatter, scatter_set, take_along_axis
from dlplugins.ops.shapes import arange
from dlplugins.ops.statistics import argsort


@Composite
def row_extremes(
    x: Value, values: Value, places: Value, greatest: bool, is_distinct: bool
) -> Value:
    """Where a place repeats the last value wins, so the values are assigned in sorted order."""
    extreme = np.maximum if greatest else np.minimum
    if is_distinct:
        return scatter_set(x, extreme(gather(x, places), values), places, is_distinct=True)
    width = math.prod(x.shape[1:])
    columns = values.reshape(places.size, width).T
    # Either way, NaN is sorted last.
    keys = columns if greatest else -columns if x.dtype.kind == "f" else ~columns
    order = argsort(keys, axis=1, kind=None)
    targets = gather(places, order) * width + arange(width)[:, None]
    ordered = take_along_axis(columns, order)
    best = scatter_set(x.ravel(), ordered.ravel(), targets.ravel(), is_distinct=False)
    found: Value = extreme(x, best.reshape(x.shape))
    return found


@row_extremes.interpreted
def _(x: np.ndarray, values: Value, places: Value, greatest: bool, is_distinct: bool) -> Value:
    out = x.copy()
    (np.maximum if greatest else np.minimum).at(out, places, values)
    return out


@row_extremes.derivative
def _(delta: Value, out: Value, x: Value, values: Value, places: Value, **_: bool) -> LazyDeltas:
    """As in `np.max`, ties share the delta."""
    stays, wins = x == out, values == gather(out, places)
    ties = cast(stays, x.dtype) + scatter(cast(wins, x.dtype), places, shape=x.shape)
    share = delta / np.maximum(ties, 1)
    return [
        lambda: np.where(stays, share, 0),
        lambda: np.where(wins, gather(share, places), 0),
        None,
    ]
