"""Stages: affine loop nests with no schedule yet."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from dlplugins.compiler.loop_ir.expressions import (
    LIMIT,
    Access,
    Accumulator,
    Apply,
    Buffer,
    Expr,
    accesses,
)
from dlplugins.graph.sizes import ceil_div, hint, varies
from dlplugins.graph.spec import Shape

# What may stand between a factor and its load, which is their first operand.
_OF_FACTORS = ("widen", "rounded", "scaled", "word", "unsigned")


class Write(Enum):
    SET = auto()
    ADD = auto()
    LOCAL = auto()  # Read only by later stores of the same stage, so it never reaches memory.
    FLAG = auto()  # Sets the status if the value is true anywhere.


class Store(NamedTuple):
    target: Access
    value: Expr
    mode: Write = Write.SET


@dataclass(frozen=True)
class Stage:
    """A loop nest. At each position it combines `body` over the reduced axes, which come last,
    and then makes its stores in order. A store may read what an earlier one wrote there.
    """

    extents: Shape
    stores: tuple[Store, ...]
    reduced: int = 0
    combine: str = ""
    body: Expr | None = None
    limits: tuple[Access, ...] = ()
    """A position is skipped where any of these is not above 0. Each falls along its axes."""

    @property
    def rank(self) -> int:
        """The number of axes that are not reduced."""
        return len(self.extents) - self.reduced

    @property
    def reduced_axes(self) -> range:
        return range(self.rank, len(self.extents))

    @property
    def outputs(self) -> int:
        return math.prod(self.extents[: self.rank])

    @property
    def depth(self) -> int:
        return math.prod(self.extents[self.rank :])

    @property
    def scatters(self) -> bool:
        """Whether two positions may store to one element, so that their order matters."""
        return any(store.target.indices or store.mode is Write.ADD for store in self.stores)

    @cached_property
    def factors(self) -> tuple[Access, ...]:
        """The loads of the two factors, if it is a product: a sum of `factor * factor`."""
        body = self.body
        if self.combine != "add" or not isinstance(body, Apply):
            return ()
        if body.function != "multiply" and not body.function.startswith("dot."):
            return ()
        loads = []
        for factor in body.operands[:2]:
            while isinstance(factor, Apply) and factor.function in _OF_FACTORS:
                factor = factor.operands[0]
            loads += [factor] if isinstance(factor, Access) and not factor.indices else []
        return tuple(loads) if len(loads) == 2 else ()

    @property
    def values(self) -> list[Expr]:
        return [store.value for store in self.stores]

    def targets(self, mode: Write) -> list[Access]:
        return [store.target for store in self.stores if store.mode is mode]

    @property
    def result(self) -> Access:
        """The target whose layout a schedule should follow."""
        return (self.targets(Write.SET) or [self.stores[0].target])[0]

    def buffers(self) -> list[Buffer]:
        return [access.buffer for access in self.pointers]

    def written(self) -> list[Buffer]:
        return [store.target.buffer for store in self.stores]

    @cached_property
    def loads(self) -> list[Access]:
        read = [self.body] if self.body else []
        for store in self.stores:
            read += [store.value, *(index for index, _ in store.target.indices)]
        return [access for expr in read for access in accesses(expr)]

    @cached_property
    def in_memory(self) -> list[Access]:
        """The distinct accesses that touch memory."""
        local = set(self.targets(Write.LOCAL))
        touched = dict.fromkeys([*self.loads, *(store.target for store in self.stores)])
        return [access for access in touched if access not in local]

    @property
    def pointers(self) -> list[Access]:
        """What its code is given."""
        return [*self.in_memory, *self.limits]

    def is_ragged(self, axis: int) -> bool:
        """Whether only a call can tell how far an axis goes."""
        return varies(self.extents[axis]) or any(limit.strides[axis] for limit in self.limits)

    @property
    def tileable_axes(self) -> list[int]:
        """Those along which every result reduces as many terms, unlike the pieces of a ragged sum."""
        ragged = [limit for limit in self.limits if any(limit.strides[self.rank :])]
        return [axis for axis in range(self.rank) if not any(x.strides[axis] for x in ragged)]

    @cached_property
    def hinted(self) -> "Stage":
        """With every size at its hint, for choosing a schedule."""
        strides = (stride for access in self.pointers for stride in access.strides)
        if not varies(*self.extents, *strides):
            return self
        rewriter = Rewriter(lambda x: x.restrided(n and (hint(n) or 2) for n in x.strides))
        return rewriter.stage(
            self, tuple(max(hint(n), 2) if varies(n) else n for n in self.extents)
        )

    def permuted(self, order: Sequence[int | None], reduced: int | None = None) -> "Stage":
        """Takes axes in `order`, where None is a new one. Any that is left out has length 1."""
        if reduced in (None, self.reduced) and list(order) == list(range(len(self.extents))):
            return self
        extents = tuple([1 if axis is None else self.extents[axis] for axis in order])
        return Rewriter(lambda access: access.permuted(order)).stage(self, extents, reduced)

    def split(self, axis: int, count: int, size: int, start: int = 0) -> "Stage":
        """Replaces an axis by two, which cover `count * size` positions from `start`."""

        def rule(access: Access) -> Access:
            old = access.strides
            pair = (old[axis] * size * (count != 1), old[axis] * (size != 1))
            return access.restrided((*old[:axis], *pair, *old[axis + 1 :]), start * old[axis])

        extents = (*self.extents[:axis], count, size, *self.extents[axis + 1 :])
        return Rewriter(rule).stage(self, extents, self.reduced + (axis >= self.rank))

    def cut(self, axis: int, size: int) -> list["Stage"]:
        """Splits an axis into pieces of `size`: a stage for the whole ones, and one for the rest.

        If the extent varies, there is one stage, whose last piece is ragged.
        """
        extent = self.extents[axis]
        count, rest = divmod(extent, size)
        if varies(rest):
            is_limited = any(_is_end_of(limit, axis, extent) for limit in self.limits)
            stage = self if is_limited else self.limited(axis, extent)
            return [stage.split(axis, ceil_div(extent, size), size)]
        pieces = [(count, size, 0), (1, rest, count * size)]
        return [self.split(axis, *piece) for piece in pieces if piece[0] and piece[1]]

    def limited(self, axis: int, end: int, counter: Buffer = LIMIT) -> "Stage":
        strides = tuple(-(each == axis) for each in range(len(self.extents)))
        return replace(self, limits=(*self.limits, Access(counter, end, strides)))

    def with_stores(self, stores: Sequence[Store]) -> "Stage":
        return Stage(
            self.extents, tuple(stores), self.reduced, self.combine, self.body, self.limits
        )


def _is_end_of(limit: Access, axis: int, extent: int) -> bool:
    """Whether a limit stops an axis at its extent."""
    step = -limit.strides[axis]
    return limit.buffer is LIMIT and step != 0 and ceil_div(limit.offset, step) == extent


class Rewriter(NamedTuple):
    """Rebuilds expressions and stages, by a rule for each kind of leaf. Every pass uses this one."""

    on_access: Callable[[Access], Access] = lambda access: access
    on_accumulator: Callable[[Accumulator], Expr] = lambda accumulator: accumulator

    def expr(self, expr: Expr) -> Expr:
        if isinstance(expr, Access):
            return self.access(expr)
        if isinstance(expr, Apply):
            return Apply(expr.function, tuple([self.expr(e) for e in expr.operands]), expr.dtype)
        return self.on_accumulator(expr) if isinstance(expr, Accumulator) else expr

    def access(self, access: Access) -> Access:
        new = self.on_access(access)
        if not new.indices:
            return new
        return new._replace(indices=tuple((self.access(index), n) for index, n in new.indices))

    def stage(self, old: Stage, extents: Shape | None = None, reduced: int | None = None) -> Stage:
        """Rewrites a stage. Rules that change its axes need the new `extents` and `reduced`."""
        stores = [Store(self.access(to), self.expr(value), mode) for to, value, mode in old.stores]
        extents = old.extents if extents is None else extents
        reduced = old.reduced if reduced is None else reduced
        body, limits = old.body and self.expr(old.body), tuple(map(self.access, old.limits))
        return Stage(extents, tuple(stores), reduced, old.combine, body, limits)
