"""Random layers. Each has one value in a run, and a new one in the next."""

import math

import numpy as np
from numpy.typing import DTypeLike

from dlplugins.core.copying import PartOfContext
from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.core.origins import current_origin
from dlplugins.graph.node import Node
from dlplugins.graph.op import Op, as_value, input_node
from dlplugins.graph.op_types import broadcast_shape
from dlplugins.graph.spec import FLOAT32, FLOAT64, INT64, Spec, Value, spec_of
from dlplugins.ops import draws
from dlplugins.ops.bodies import enclosing_steps
from dlplugins.ops.elementwise import cast
from dlplugins.ops.shapes import integers, shape_of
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
        given = broadcast_shape("A draw", list(map(shape_of, parameters)))
        shape = given if shape is None else integers(shape, "A shape")
        dtype = np.dtype(getattr(self._hp, "dtype", FLOAT32) if dtype is None else dtype)
        fits = min(shape, default=0) >= 0 and math.prod(shape) <= draws.MOST_DRAWN
        if dtype not in (FLOAT32, FLOAT64) or not fits:
            raise ArgumentError(
                f"A draw is float32 or float64, of at most 2**32 numbers, not {Spec(shape, dtype)}."
            )
        if broadcast_shape("A draw", [given, shape]) != shape:
            raise ShapeError(f"Parameters of shape {given} do not fit a draw of shape {shape}.")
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


def _real(bound: Data) -> Value:
    """So that the distance between two narrow integers cannot overflow."""
    bound = as_value(bound)
    return bound if spec_of(bound).dtype.kind == "f" else bound * 1.0


def _scaled(drawn: Value, scale: Value | float, shift: Value | float) -> Value:
    if type(scale) is type(shift) is float and (scale, shift) == (1, 0):
        return drawn
    return cast(drawn * scale + shift, drawn.dtype)
