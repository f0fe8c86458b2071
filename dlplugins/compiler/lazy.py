"""Values that are not in memory yet: an expression, whose accesses have a stride for each axis."""

import math
import operator
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from dlplugins.compiler.loop_ir import Access, Apply, Expr, Rewriter, accesses, functions
from dlplugins.graph.sizes import divides, hint
from dlplugins.graph.spans import length_of
from dlplugins.graph.spec import Shape
from dlplugins.ops.shapes import Region, Window

_CHEAP = ("astype", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_DECODINGS = ("widen", "rounded", "scaled", "shifted")
_LIGHT = {*_CHEAP, "widen", "add", "subtract", "multiply", "bitwise_and"}


class _NotAffineError(Exception):
    pass


class Lazy(NamedTuple):
    """An array as an expression for its elements. A view of it only changes strides."""

    shape: Shape
    expr: Expr

    @property
    def is_narrow(self) -> bool:
        """Whether it lies in memory in fewer bits than it has."""
        return isinstance(self.expr, Apply) and self.expr.function in _DECODINGS

    @property
    def is_free(self) -> bool:
        """Whether using it again costs only a load, or a cast or comparison of loads."""
        expr = self.expr
        if isinstance(expr, Apply) and expr.function in _CHEAP:
            return not any(isinstance(operand, Apply) for operand in expr.operands)
        return self.is_narrow or not isinstance(expr, Apply)

    @property
    def is_cheap(self) -> bool:
        """Whether computing it again costs about what loading a stored copy would."""
        names, size = functions([self.expr]), math.prod(self.shape)
        whole = {load for load in accesses(self.expr) if footprint(load, self.shape) == size}
        is_light = len(names) + 3 * len(whole) <= 6 and _LIGHT.issuperset(names)
        return is_light and len(whole) < 2 and not any(load.indices for load in whole)

    def _viewed(self, shape: Shape, rule: Callable[[Access], Access]) -> "Lazy":
        def tidy(access: Access) -> Access:
            new = rule(access)
            return new.restrided([s * (n != 1) for s, n in zip(new.strides, shape, strict=True)])

        return Lazy(shape, Rewriter(tidy).expr(self.expr))

    def permuted(self, order: tuple[int | None, ...], shape: Shape | None = None) -> "Lazy":
        """Takes axes in `order`. None is a new axis, along which the value repeats."""
        if shape is None:
            shape = tuple(1 if axis is None else self.shape[axis] for axis in order)
        return self._viewed(shape, lambda access: access.permuted(order))

    def broadcast(self, shape: Shape) -> "Lazy":
        if shape == self.shape:
            return self
        added = len(shape) - len(self.shape)
        return self.permuted((*[None] * added, *range(len(self.shape))), shape)

    def selected(self, region: Region) -> "Lazy":
        def rule(access: Access) -> Access:
            pairs = list(zip(region, access.strides, strict=True))
            start = sum(span.start * stride for span, stride in pairs)
            return access.restrided([span.step * stride for span, stride in pairs], start)

        return self._viewed(tuple(map(length_of, region)), rule)

    def windowed(self, windows: tuple[Window, ...], shape: Shape) -> "Lazy":
        def rule(access: Access) -> Access:
            old, hops = access.strides, {axis: stride for axis, _, stride, _ in windows}
            between = [stride * hops.get(axis, 1) for axis, stride in enumerate(old)]
            return access.restrided(between + [old[axis] * gap for axis, _, _, gap in windows])

        return self._viewed(shape, rule)

    def reshaped(self, shape: Shape) -> "Lazy | None":
        """None if some access has no strides in the new shape, so that a copy is needed."""
        try:
            return self._viewed(shape, lambda access: _reshaped(access, self.shape, shape))
        except _NotAffineError:
            return None

    def natural_order(self) -> list[int]:
        """The axes, outermost first, as they lie in the largest thing that this reads."""
        axes = list(range(len(self.shape)))
        loads = [load for load in accesses(self.expr) if not load.indices]
        whole = [load for load in loads if footprint(load, self.shape) == math.prod(self.shape)]
        return sorted(axes, key=lambda axis: -abs(hint(whole[0].strides[axis]))) if whole else axes

    def order_for(self, shape: Shape) -> list[int]:
        """An order in memory in which it can be reshaped, as near its natural one as may be."""
        ends = set(accumulate(shape, operator.mul))
        groups: list[list[int]] = [[]]
        for axis, size in enumerate(accumulate(self.shape, operator.mul)):
            groups[-1].append(axis)
            groups += [[]] * (size in ends)
        loads = [load for load in accesses(self.expr) if not (load.indices or load.is_counter)]
        guide = max(loads, key=lambda load: hint(footprint(load, self.shape)), default=None)

        def spacing(group: list[int]) -> float:
            strides = [abs(hint(guide.strides[axis])) for axis in group] if guide else []
            return min(filter(None, strides), default=math.inf)

        return [axis for group in sorted(groups, key=spacing, reverse=True) for axis in group]


def footprint(access: Access, extents: Shape) -> int:
    """The number of positions at which an access differs."""
    return math.prod(extent for axis, extent in enumerate(extents) if access.varies(axis))


def _reshaped(access: Access, old_shape: Shape, shape: Shape) -> Access:
    runs: list[tuple[int, int]] = []  # Evenly spaced runs of axes, as extent and stride.
    for extent, stride in zip(old_shape, access.strides, strict=True):
        if runs and runs[-1][1] == extent * stride:
            runs[-1] = (runs[-1][0] * extent, stride)
        elif extent != 1:
            runs.append((extent, stride))
    strides: list[int] = []
    left, stride = 1, 0
    for extent in reversed(shape):
        if left == 1 and extent != 1 and runs:
            left, stride = runs.pop()
        if not divides(extent, left):
            raise _NotAffineError
        strides.append(stride)
        left, stride = left // extent, stride * extent
    return access.restrided(strides[::-1])
