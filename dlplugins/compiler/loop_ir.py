"""The form that all native work takes: affine loop nests, with no schedule yet."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dlplugins.graph.arrays import Array
from dlplugins.graph.spec import INT64, DType, Shape, Spec


class MemorySpace(Enum):
    """Where a buffer's memory comes from."""

    ARGUMENT = auto()
    CONSTANT = auto()
    ARENA = auto()
    SCRATCH = auto()  # Private to the thread that runs a task.
    SLICE = auto()  # A part of another buffer, which moves with a loop's counter.
    STATUS = auto()
    COUNTER = auto()  # Nowhere: each element is its own position.


@dataclass(eq=False)
class Buffer:
    size: int
    dtype: DType
    home: MemorySpace = MemorySpace.ARENA
    data: Array | None = None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


# Set when a check fails.
STATUS = Buffer(1, INT64, MemorySpace.STATUS)
COUNTER = Buffer(0, INT64, MemorySpace.COUNTER)


class Access(NamedTuple):
    """The element at `offset + strides · position`, plus each index in `via` times its stride."""

    buffer: Buffer
    offset: int
    strides: tuple[int, ...]
    via: tuple[tuple["Access", int], ...] = ()

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    def varies(self, axis: int) -> bool:
        return self.strides[axis] != 0 or any(index.varies(axis) for index, _ in self.via)

    def is_contiguous(self, axis: int) -> bool:
        return self.strides[axis] == 1 and not any(index.varies(axis) for index, _ in self.via)


class Literal(NamedTuple):
    """A number, held as bytes so that -0.0 and NaN compare exactly."""

    bits: bytes
    dtype: DType

    @property
    def number(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0]


class Apply(NamedTuple):
    function: str
    operands: tuple["Expr", ...]
    dtype: DType


class Total(NamedTuple):
    """The finished accumulator of the stage."""

    dtype: DType


Expr = Access | Literal | Apply | Total
# Gives an access's new offset and strides, from its old ones.
Reindex = Callable[[int, tuple[int, ...]], tuple[int, tuple[int, ...]]]


def is_native(dtype: DType) -> bool:
    """Whether native code can compute with it, and not just move it."""
    return dtype.kind != "f" or dtype.itemsize in (4, 8)


def literal(number: Any, dtype: DType) -> Literal:
    return Literal(np.asarray(number).astype(dtype).tobytes(), dtype)


def converted(expr: Expr, dtype: DType) -> Expr:
    if expr.dtype == dtype:
        return expr
    return (
        literal(expr.number, dtype)
        if isinstance(expr, Literal)
        else Apply("astype", (expr,), dtype)
    )


def subexpressions(expr: Expr) -> Iterator[Expr]:
    pending = [expr]
    while pending:
        expr = pending.pop()
        yield expr
        if isinstance(expr, Apply):
            pending.extend(expr.operands[::-1])
        elif isinstance(expr, Access) and expr.via:
            pending.extend(index for index, _ in expr.via)


def accesses(expr: Expr) -> list[Access]:
    return [part for part in subexpressions(expr) if isinstance(part, Access)]


def reindexed(expr: Any, reindex: Reindex) -> Any:
    if isinstance(expr, Apply):
        return Apply(
            expr.function, tuple([reindexed(e, reindex) for e in expr.operands]), expr.dtype
        )
    if isinstance(expr, Access):
        via = expr.via and tuple((reindexed(index, reindex), stride) for index, stride in expr.via)
        return Access(expr.buffer, *reindex(expr.offset, expr.strides), via)
    return expr


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides that pack `shape` with its axes in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step if shape[axis] != 1 else 0
        step *= shape[axis]
    return tuple(strides)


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

    @property
    def rank(self) -> int:
        """The number of axes that are not reduced."""
        return len(self.extents) - self.reduced

    @property
    def outputs(self) -> int:
        return math.prod(self.extents[: self.rank])

    @property
    def depth(self) -> int:
        return math.prod(self.extents[self.rank :])

    @property
    def scatters(self) -> bool:
        """Whether two positions may store to one element, so that their order matters."""
        return any(store.target.via or store.mode is Write.ADD for store in self.stores)

    @property
    def factors(self) -> tuple[Access, ...]:
        """The two factors, if it is a product: a sum of `load * load`."""
        body = self.body
        if self.combine != "add" or not isinstance(body, Apply) or body.function != "multiply":
            return ()
        loads = tuple(e for e in body.operands if isinstance(e, Access) and not e.via)
        return loads if len(loads) == 2 else ()

    def buffers(self) -> list[Buffer]:
        return [access.buffer for access in self.in_memory]

    def written(self) -> list[Buffer]:
        return [store.target.buffer for store in self.stores]

    def with_accesses(self, change: Callable[[Access], Access]) -> "Stage":
        def moved(expr: Any) -> Any:
            if isinstance(expr, Apply):
                return expr._replace(operands=tuple(map(moved, expr.operands)))
            if isinstance(expr, Access):
                return change(expr)._replace(via=tuple((moved(index), n) for index, n in expr.via))
            return expr

        stores = tuple(
            Store(moved(target), moved(value), mode) for target, value, mode in self.stores
        )
        return replace(self, stores=stores, body=moved(self.body))

    @cached_property
    def loads(self) -> list[Access]:
        read = [self.body] if self.body else []
        for store in self.stores:
            read += [store.value, *(index for index, _ in store.target.via)]
        return [access for expr in read for access in accesses(expr)]

    @cached_property
    def in_memory(self) -> list[Access]:
        """The distinct accesses that touch memory."""
        local = {store.target for store in self.stores if store.mode is Write.LOCAL}
        touched = dict.fromkeys([*self.loads, *(store.target for store in self.stores)])
        return [access for access in touched if access not in local]

    def reindexed(
        self, extents: Sequence[int], reindex: Reindex, reduced: int | None = None
    ) -> "Stage":
        stores = tuple(
            Store(reindexed(store.target, reindex), reindexed(store.value, reindex), store.mode)
            for store in self.stores
        )
        reduced = self.reduced if reduced is None else reduced
        return Stage(tuple(extents), stores, reduced, self.combine, reindexed(self.body, reindex))

    def permuted(self, order: Sequence[int | None], reduced: int | None = None) -> "Stage":
        """Takes axes in `order`, where None is a new one. Any that is left out has length 1."""
        return self.reindexed(
            [1 if axis is None else self.extents[axis] for axis in order],
            lambda offset, old: (offset, tuple(0 if a is None else old[a] for a in order)),
            reduced,
        )

    def split(self, axis: int, count: int, size: int, start: int = 0) -> "Stage":
        """Replaces an axis by two, which cover `count * size` positions from `start`."""

        def reindex(offset: int, old: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
            pair = (old[axis] * size * (count > 1), old[axis] * (size > 1))
            return offset + start * old[axis], (*old[:axis], *pair, *old[axis + 1 :])

        extents = (*self.extents[:axis], count, size, *self.extents[axis + 1 :])
        return self.reindexed(extents, reindex, self.reduced + (axis >= self.rank))

    def cut(self, axis: int, size: int) -> list["Stage"]:
        """Splits an axis into pieces of `size`: a stage for the whole ones, and one for the rest."""
        count, rest = divmod(self.extents[axis], size)
        pieces = [(count, size, 0), (1, rest, count * size)]
        return [self.split(axis, *piece) for piece in pieces if piece[0] and piece[1]]

    def with_stores(self, stores: Sequence[Store]) -> "Stage":
        return replace(self, stores=tuple(stores))


class Slice(NamedTuple):
    """At step `t`, `buffer` starts `(first + t * direction) % slots * step` elements into `parent`."""

    buffer: Buffer
    parent: Buffer
    step: int
    first: int
    direction: int
    slots: int


@dataclass
class Loop:
    """Steps that run `length` times. With a `guard`, they run only if that boolean is true."""

    length: int
    slices: list[Slice] = field(default_factory=list)
    body: list[Any] = field(default_factory=list)
    guard: Buffer | None = None
    parallel: bool = False
    """Whether its turns may run at once, on several threads."""

    def written(self) -> list[Buffer]:
        return []

    def buffers(self) -> list[Buffer]:
        """Those that the loop itself uses, apart from its steps."""
        return [each for each in (self.guard, *(piece.parent for piece in self.slices)) if each]


@dataclass
class Callback:
    """A call into Python, from and to buffers in C order."""

    name: str
    function: Callable[..., Sequence[Any]]
    inputs: list[tuple[Buffer, Spec]]
    outputs: list[tuple[Buffer, Spec]]
    is_users: bool
    """Whether it is the user's own code, and not NumPy standing in for a kernel."""

    def buffers(self) -> list[Buffer]:
        return [buffer for buffer, _ in self.inputs + self.outputs]

    def written(self) -> list[Buffer]:
        return [buffer for buffer, _ in self.outputs]


def all_steps(steps: Sequence[Any]) -> Iterator[Any]:
    """In order, with each loop before the steps in it."""
    for step in steps:
        yield step
        if isinstance(step, Loop):
            yield from all_steps(step.body)
