"""Finding places in a sorted table, and interpolating between them."""

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_value, filled
from dlplugins.graph.op_types import Composite
from dlplugins.graph.sizes import hint, usually_within, varies
from dlplugins.graph.spec import FLOAT64, INT64, Spec, Value, spec_of
from dlplugins.ops.elementwise import as_dtype, cast
from dlplugins.ops.indexing import gather, getitem
from dlplugins.ops.shapes import shape_of

_LONGEST_COUNTED = 32


def _comes_before(entry: Value, value: Value, side: str) -> Value:
    """In the order of `np.sort`, where NaN is last."""
    found: Value
    if side == "left":
        found = (entry < value) | (np.isnan(value) & (entry == entry))
    else:
        found = (entry <= value) | np.isnan(value)
    return found


@Composite
def searchsorted(table: Value, values: Value, side: str) -> Value:
    """Counts the entries of a short table, and bisects a long one."""
    (length,) = table.shape
    if usually_within(length, _LONGEST_COUNTED):
        entries = table.reshape(length, *[1] * values.ndim)
        return cast(_comes_before(entries, values, side).sum(0), INT64)
    steps = hint(length).bit_length() + 3 * varies(length)  # With room for the table to grow.
    while length >= 2**steps:
        steps += 1
    found = filled(Spec(values.shape, INT64), 0)
    for step in reversed(range(steps)):
        probe = np.minimum(as_value(length), found + 2**step)
        found = np.where(_comes_before(gather(table, probe - 1), values, side), probe, found)
    return found


searchsorted.interpreted(lambda table, values, side: table.searchsorted(values, side))
searchsorted.differentiable = False


@implements(np.searchsorted)
def _searchsorted(a: object, v: object, side: str = "left", sorter: object = None) -> Value:
    table, values = as_value(a), as_value(v)
    if side not in ("left", "right"):
        raise ArgumentError(f'searchsorted\'s `side` is "left" or "right", not {side!r}.')
    if len(shape_of(table)) != 1:
        raise ShapeError(f"searchsorted looks in a vector, not in the shape {shape_of(table)}.")
    if sorter is not None:
        if (shape := shape_of(order := as_value(sorter))) != table.shape:
            raise ShapeError(f"A `sorter` of shape {shape} cannot sort the shape {table.shape}.")
        table = getitem(table, order)
    dtype = np.promote_types(table.dtype, spec_of(values).dtype)
    return searchsorted(cast(table, dtype), cast(values, dtype), side=side)


@Composite
def interp(x: Value, xp: Value, fp: Value, left: Value, right: Value) -> Value:
    """At a knot, the slope is that of the piece after it, if there is one."""
    if xp.shape[0] == 1:
        inside = fp[0]
    else:
        piece = searchsorted(xp[1:-1], x, side="right")
        x0, x1, f0, f1 = (gather(each, at) for each in (xp, fp) for at in (piece, piece + 1))
        slope = (f1 - f0) / np.where(x1 == x0, 1, x1 - x0)
        from_start, from_end = slope * (x - x0) + f0, slope * (x - x1) + f1
        inside = np.where((x == x1) | (from_start != from_start), from_end, from_start)
        # Beside an infinite value the slope is of no use.
        level = np.where(x == x1, f1, np.where((x == x0) | (f0 == f1), f0, inside))
        inside = np.where(np.isfinite(slope), inside, level)
        inside = np.where(x != x, x, inside)
    return np.where(x < xp[0], left, np.where(x > xp[-1], right, inside))


@implements(np.interp)
def _interp(
    x: object,
    xp: object,
    fp: object,
    left: object = None,
    right: object = None,
    period: object = None,
) -> Value:
    x, xp, fp = (as_dtype(each, FLOAT64) for each in (x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ShapeError(
            f"interp needs `xp` and `fp` of one length, at least 1, not {xp.shape} and {fp.shape}."
        )
    if period is not None:
        period = abs(as_dtype(period, FLOAT64))
        if not isinstance(period, Node) and period == 0:
            raise ArgumentError("interp's `period` cannot be 0.")
        x, xp, left, right = x % period, xp % period, None, None
        order = np.argsort(xp)
        xp, fp = getitem(xp, order), getitem(fp, order)
        xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
        fp = np.concatenate([fp[-1:], fp, fp[:1]])
    given = (fp[0] if left is None else left), (fp[-1] if right is None else right)
    ends = [as_dtype(each, FLOAT64) for each in given]
    if any(each.shape for each in ends):
        raise ShapeError("interp takes one number for `left`, and one for `right`.")
    return interp(x, xp, fp, *ends)
