"""Random layers. Each has one value in a run, and a new one in the next."""

import math

import numpy as np
from numpy.typing import DTypeLike

from dlplugins.core.copying import PartOfContext
from dlplugins.core.errors import ArgumentError, DTypeError, ShapeError
from dlplugins.core.origins import current_origin
from dlplugins.graph.node import Node
from dlplugins.graph.op import Op, as_value, input_node
from dlplugins.graph.op_types import broadcast_shape
from dlplugins.graph.spec import FLOAT32, FLOAT64, INT64, UINT64, DType, Shape, Spec, Value, spec_of
from dlplugins.ops import discrete_draws, draws
from dlplugins.ops.bodies import enclosing_steps
from dlplugins.ops.checks import guarded
from dlplugins.ops.elementwise import cast
from dlplugins.ops.indexing import getitem
from dlplugins.ops.shapes import integers, normal_axis, shape_of
from dlplugins.plugins.differentiable import Data, Ints, Output
from dlplugins.plugins.operators import Operators
from dlplugins.runtime.computation import Draw, Stream, active


def draw_counters(stream: Stream) -> list[Node]:
    """What makes one draw differ from every other: the run, its number there, and scans' steps."""
    own = [input_node(Spec((), INT64, weak=True), each) for each in (stream, Draw)]
    return [*own, *enclosing_steps.get()]


class Random(PartOfContext):
    """`hp.random`. Parameters may be layers, and derivatives flow into them.

    In a plugin's `deltas`, and in an update, a draw is an array in place of a layer.
    """

    def __init__(self, hp: Operators) -> None:
        self._hp = hp
        self.stream = Stream(hp.seed, hp.executor.domain)

    def _draw(
        self, op: Op, shape: Ints | None, dtype: DTypeLike | None, *parameters: Value
    ) -> Value:
        """Of real numbers."""
        dtype = np.dtype(getattr(self._hp, "dtype", FLOAT32) if dtype is None else dtype)
        if dtype not in (FLOAT32, FLOAT64):
            raise ArgumentError(f"A draw is float32 or float64, not {dtype}.")
        return self._drawn(op, _fitting(shape, *map(shape_of, parameters)), dtype)

    def _drawn(self, op: Op, shape: Shape, dtype: DType) -> Value:
        run = active.get()
        if run is not None and run.draws_at_once:
            cell = self.stream.cell(None)
            cell.write(cell.read() + 1)
            return op(cell.read(), shape=shape, dtype=dtype)
        layer = self._hp.apply(op, *draw_counters(self.stream), shape=shape, dtype=dtype)
        layer.origin = current_origin()
        return layer

    def uniform(
        self,
        shape: Ints | None = None,
        low: Data = 0.0,
        high: Data = 1.0,
        dtype: DTypeLike | None = None,
    ) -> Output:
        """In [low, high)."""
        low, high = as_value(low), _real(high)
        return _scaled(self._draw(draws.uniform, shape, dtype, low, high), high - low, low)

    def normal(
        self,
        shape: Ints | None = None,
        mean: Data = 0.0,
        std: Data = 1.0,
        dtype: DTypeLike | None = None,
    ) -> Output:
        mean, std = as_value(mean), as_value(std)
        return _scaled(self._draw(draws.normal, shape, dtype, mean, std), std, mean)

    def bernoulli(self, shape: Ints | None = None, p: Data = 0.5) -> Output:
        """Booleans, each true with probability `p`."""
        p = as_value(p)
        if not isinstance(p, Node) and not np.all((p >= 0) & (p <= 1)):
            raise ArgumentError(f"A probability must be from 0 to 1, not {p}.")
        return self._draw(draws.uniform, shape, FLOAT32, p) < p

    def integers(
        self,
        shape: Ints | None,
        low: Data,
        high: Data | None = None,
        dtype: DTypeLike = np.int64,
    ) -> Output:
        """In [low, high), or with no `high` in [0, low)."""
        low, high = map(as_value, (0, low) if high is None else (low, high))
        dtype, kinds = np.dtype(dtype), {spec_of(each).dtype.kind for each in (low, high)}
        if not kinds | {dtype.kind} <= set("iu"):
            raise DTypeError("`integers` needs an integer `dtype`, and bounds that fit in 64 bits.")
        limits = np.iinfo(dtype.name)
        is_valid = (low < high) & (low >= limits.min) & (high - 1 <= limits.max)
        message = f"`integers(shape, low, high)` needs `low < high`, within the range of {dtype}."
        shape = _fitting(shape, shape_of(low), shape_of(high))
        upper, lower = (self._drawn(discrete_draws.random_bits, shape, UINT64) for _ in range(2))
        drawn = discrete_draws.integer_between(upper, lower, low, high, dtype=dtype)
        if isinstance(is_valid, Node):
            return guarded(drawn, is_valid, error=ArgumentError, message=message)
        if not np.all(is_valid):
            raise ArgumentError(message)
        return drawn

    def categorical(
        self, shape: Ints | None = None, p: Data | None = None, *, logits: Data | None = None
    ) -> Output:
        """Places along the last axis of `p`, which need not sum to 1, or of `logits`."""
        if (p is None) == (logits is None):
            raise ArgumentError("Write `categorical(p=...)` or `categorical(logits=...)`.")
        weights = as_value(logits if p is None else p)
        given = shape_of(weights)
        if not given or not given[-1]:
            raise ShapeError(
                f"`categorical` needs a last axis of categories, not the shape {given}."
            )
        unit = self._drawn(draws.uniform, _fitting(shape, given[:-1]), FLOAT64)
        return discrete_draws.category_at(unit, weights, are_logits=p is None)

    def permutation(self, x: Data, axis: int = 0) -> Output:
        """`x` shuffled along an axis. An integer stands for `np.arange(x)`."""
        values = as_value(x)
        given = shape_of(values)
        if not given:
            return self._drawn(discrete_draws.permutation, _fitting(integers(x, "A length")), INT64)
        axis = normal_axis(axis, len(given))
        return getitem(values, (*[slice(None)] * axis, self.permutation(given[axis])))


def _fitting(asked: Ints | None, *parameters: Shape) -> Shape:
    """The shape of a draw, which is that of its parameters unless one is asked for."""
    given = broadcast_shape("A draw", parameters)
    shape = given if asked is None else integers(asked, "A shape")
    if min(shape, default=0) < 0 or math.prod(shape) > draws.MOST_DRAWN:
        raise ArgumentError(
            f"A draw is of at most 2**32 numbers, and cannot have the shape {shape}."
        )
    if broadcast_shape("A draw", [given, shape]) != shape:
        raise ShapeError(f"Parameters of shape {given} do not fit a draw of shape {shape}.")
    return shape


def _real(bound: Data) -> Value:
    """So that the distance between two narrow integers cannot overflow."""
    bound = as_value(bound)
    return bound if spec_of(bound).dtype.kind == "f" else bound * 1.0


def _scaled(drawn: Value, scale: Value | float, shift: Value | float) -> Value:
    if type(scale) is type(shift) is float and (scale, shift) == (1, 0):
        return drawn
    return cast(drawn * scale + shift, drawn.dtype)
