"""The loop IR: statements, which are affine loop nests with no schedule yet, and expressions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from dlplugins.graph.arrays import Array
from dlplugins.graph.sizes import Size, ceil_div, hint, varies
from dlplugins.graph.spec import INT64, DType, Shape, Spec
from dlplugins.graph.storage import bfloat16_bits

# What a loop holds: statements at first, and later whatever a backend schedules them as.
Item = TypeVar("Item")
_Other = TypeVar("_Other")


BFLOAT16: DType = np.dtype("V2")
"""The upper half of a float32. Nothing is computed in it."""
# What may stand between a factor and its load, which is their first operand.
_OF_FACTORS = ("widen", "scaled", "word", "unsigned")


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
    """A flat run of `size` elements. Only a constant has `data`."""

    size: int
    dtype: DType
    space: MemorySpace = MemorySpace.ARENA
    data: Array | None = None
    fits_bfloat16: bool = False
    """Whether a copy of it in that type loses nothing."""
    base: "Buffer | None" = None
    """The buffer whose bytes it views from `start` on. A view is only read."""
    start: int = 0

    @property
    def owner(self) -> "Buffer":
        return self.base.owner if self.base else self

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


# Set when a check fails.
STATUS = Buffer(1, INT64, MemorySpace.STATUS)
COUNTER = Buffer(0, INT64, MemorySpace.COUNTER)
# An access to it counts down the positions that are left before a ragged end.
LIMIT = Buffer(0, np.dtype(np.uint8), MemorySpace.COUNTER)


class Access(NamedTuple):
    """The element at `offset + strides · position`, plus each of `indices` times its stride."""

    buffer: Buffer
    offset: int
    strides: tuple[int, ...]
    indices: tuple[tuple["Access", int], ...] = ()

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def is_counter(self) -> bool:
        return self.buffer.space is MemorySpace.COUNTER

    def varies(self, axis: int) -> bool:
        return self.strides[axis] != 0 or any(index.varies(axis) for index, _ in self.indices)

    def is_contiguous(self, axis: int) -> bool:
        return self.strides[axis] == 1 and not any(index.varies(axis) for index, _ in self.indices)

    def restrided(self, strides: Iterable[int], shift: int = 0) -> "Access":
        return Access(self.buffer, self.offset + shift, tuple(strides), self.indices)

    def permuted(self, order: Sequence[int | None]) -> "Access":
        """Takes axes in `order`. None is a new axis, along which the element stays the same."""
        strides = [0 if axis is None else self.strides[axis] for axis in order]
        return Access(self.buffer, self.offset, tuple(strides), self.indices)


class Literal(NamedTuple):
    """A number, held as bytes so that -0.0 and NaN compare exactly."""

    bits: bytes
    dtype: DType

    @property
    def number(self) -> float:
        number: float = np.frombuffer(self.bits, self.dtype)[0]
        return number


class Apply(NamedTuple):
    """An elementwise primitive, by its name."""

    function: str
    operands: tuple["Expr", ...]
    dtype: DType


class SizeValue(NamedTuple):
    """A size that varies, as a number."""

    size: int
    dtype: DType = INT64


class Accumulator(NamedTuple):
    """The result of the stage's reduction, as its stores read it."""

    dtype: DType


Expr = Access | Literal | SizeValue | Apply | Accumulator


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

    def stage(
        self, old: "Stage", extents: Shape | None = None, reduced: int | None = None
    ) -> "Stage":
        """Rewrites a stage. Rules that change its axes need the new `extents` and `reduced`."""
        stores = [Store(self.access(to), self.expr(value), mode) for to, value, mode in old.stores]
        extents = old.extents if extents is None else extents
        reduced = old.reduced if reduced is None else reduced
        body, limits = old.body and self.expr(old.body), tuple(map(self.access, old.limits))
        return Stage(extents, tuple(stores), reduced, old.combine, body, limits)


def is_native(dtype: DType) -> bool:
    """Whether native code can compute in a dtype, and not just move it."""
    return dtype.kind != "f" or dtype.itemsize in (4, 8)


def literal(number: float, dtype: DType) -> Expr:
    if isinstance(number, Size):
        return converted(SizeValue(number), dtype)
    if dtype == BFLOAT16:
        return Literal(bfloat16_bits(np.asarray(number)).tobytes(), dtype)
    return Literal(np.asarray(number).astype(dtype).tobytes(), dtype)


def converted(expr: Expr, dtype: DType) -> Expr:
    if expr.dtype != dtype and isinstance(expr, Literal):
        return literal(expr.number, dtype)
    return expr if expr.dtype == dtype else Apply("astype", (expr,), dtype)


def subexpressions(expr: Expr) -> Iterator[Expr]:
    pending = [expr]
    while pending:
        expr = pending.pop()
        yield expr
        if isinstance(expr, Apply):
            pending.extend(expr.operands[::-1])
        elif isinstance(expr, Access) and expr.indices:
            pending.extend(index for index, _ in expr.indices)


def accesses(expr: Expr) -> list[Access]:
    """In the order of `subexpressions`. Passes spend much of their time here."""
    found: list[Access] = []
    pending = [expr]
    while pending:
        part = pending.pop()
        if type(part) is Apply:
            pending += part.operands[::-1]
        elif type(part) is Access:
            found.append(part)
            if part.indices:
                pending += [index for index, _ in part.indices]
    return found


def functions(exprs: Iterable[Expr]) -> list[str]:
    """The name of the function in each `Apply`."""
    return [part.function for e in exprs for part in subexpressions(e) if isinstance(part, Apply)]


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides that pack `shape` with its axes in `order`, outermost first."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride if shape[axis] != 1 else 0
        stride *= shape[axis]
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


class Slice(NamedTuple):
    """At turn `t`, `buffer` starts at `(first + t // period * direction) % slots * stride` in
    `parent`, which may be an earlier slice of the same loop.
    """

    buffer: Buffer
    parent: Buffer
    stride: int
    first: int
    direction: int
    slots: int
    period: int = 1


@dataclass
class Loop(Generic[Item]):
    """Statements that run `length` times.

    With a `guard`, they run only if that boolean is true, or only as often as that integer says.
    """

    length: int
    slices: list[Slice] = field(default_factory=list)
    body: list[Item] = field(default_factory=list)
    guard: Buffer | None = None
    parallel: bool = False
    """Whether its turns may run at once, on several threads."""
    is_while: bool = False
    """Whether it runs until its guard is false or a check fails. `length` is then only a guess."""

    def with_body(self, body: list[_Other]) -> "Loop[_Other]":
        return Loop(self.length, self.slices, body, self.guard, self.parallel, self.is_while)

    def written(self) -> list[Buffer]:
        return []

    def buffers(self) -> list[Buffer]:
        """The buffers that the loop itself uses, apart from its body."""
        return [each for each in (self.guard, *(piece.parent for piece in self.slices)) if each]


class CustomCall(ABC):
    """A call that passes order by the buffers that it uses, but do not look into."""

    @abstractmethod
    def buffers(self) -> list[Buffer]: ...

    @abstractmethod
    def written(self) -> list[Buffer]: ...

    def renamed(self, names: Mapping[Buffer, Buffer]) -> "CustomCall":
        """With other buffers in place of some."""
        raise NotImplementedError


@dataclass
class Barrier(CustomCall):
    """No statement is scheduled across it, and what reads `held` after it fuses with none before."""

    held: list[Buffer]

    def buffers(self) -> list[Buffer]:
        return self.held

    def written(self) -> list[Buffer]:
        return self.held

    def renamed(self, names: Mapping[Buffer, Buffer]) -> "Barrier":
        return Barrier([names.get(buffer, buffer) for buffer in self.held])


@dataclass
class Callback(CustomCall):
    """A call into Python, from and to buffers in C order."""

    name: str
    function: Callable[..., Sequence[ArrayLike]]
    inputs: list[tuple[Buffer, Spec]]
    outputs: list[tuple[Buffer, Spec]]
    is_users: bool
    """Whether it is the user's own code, and not NumPy standing in for a kernel."""

    def buffers(self) -> list[Buffer]:
        return [buffer for buffer, _ in self.inputs + self.outputs]

    def written(self) -> list[Buffer]:
        return [buffer for buffer, _ in self.outputs]

    def renamed(self, names: Mapping[Buffer, Buffer]) -> "Callback":
        inputs, outputs = (
            [(names.get(buffer, buffer), spec) for buffer, spec in side]
            for side in (self.inputs, self.outputs)
        )
        return replace(self, inputs=inputs, outputs=outputs)


class Routine(Callback):
    """A call, like that, into code that the backend writes by hand for this `name`."""


Statement = Stage | CustomCall | Loop["Statement"]


def walk(statements: Iterable[Item]) -> Iterator[Item]:
    """Statements at every depth, in order, with each loop before its body."""
    for statement in statements:
        yield statement
        if isinstance(statement, Loop):
            yield from walk(statement.body)
