"""Everything that changes between runs, and the transactions that change it all or not at all."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from dlplugins.core.errors import UnsupportedError
from dlplugins.graph.arrays import Array, aligned_empty, copy_out, has_set_bits, on_host
from dlplugins.graph.locking import UNOWNED, Domain, Domains, exclusively, in_order
from dlplugins.graph.spec import Operand, Value, spec_of
from dlplugins.graph.waiting import holding

if TYPE_CHECKING:
    from dlplugins.graph.node import Node

T = TypeVar("T")
V = TypeVar("V")

_LARGEST_WITH_SPARE = 1 << 18
"""In bytes."""


class Setting(Generic[T]):
    """A value that traced code may branch on. Changing it makes that code trace again."""

    label = "the shape or dtype of some State"
    """What it is, as the last write named it."""

    def __init__(self, value: T, domain: Domain = UNOWNED) -> None:
        self.value, self.domain = value, domain

    def get(self) -> T:
        if (transaction := current.get()) and transaction.traced:
            transaction.consult(self)
        return self.value

    def set(self, value: T, what: str) -> None:
        refuse_if_traced(f"set {what}")
        holding(self.domain.mutex, self._assign, value, what)

    def _assign(self, value: T, what: str) -> None:
        self.domain.settings += 1
        self.value, self.label = value, what


class Cell:
    """A number or an array that runs read and write.

    It has two buffers. A step reads the front one and writes the spare, and swaps them only once
    every check has passed. They lie wherever it last ran: in the host's memory, or in a GPU's.
    A large one has no spare until native code asks for it, and is otherwise written in place.
    """

    owner: Callable[[], object] | None = None
    """A weak reference to the weight whose value this is."""
    label = "a weight or a random counter"
    """What to call it in an error."""

    def __init__(self, value: Operand, domain: Domain = UNOWNED) -> None:
        self.domain, self.layout = domain, Setting(spec_of(value), domain)
        self.buffers: list[Any] = _buffers_holding(value)

    def __reduce__(self) -> tuple[object, ...]:
        read = self.stored if is_tracing() else self.read
        value = holding(self.domain.mutex, lambda: copy(read()))
        return Cell, (value, self.domain), {"label": self.label}

    def stored(self) -> Array:
        """The committed value. A later step overwrites an array, so copy one that is to be kept."""
        return self.value_in(self.buffers[0])

    def value_in(self, buffer: Any) -> Array:
        return buffer.item() if self.layout.value.weak else np.asarray(buffer)

    def spare(self) -> Array:
        if self.buffers[1] is None:
            self.buffers[1] = aligned_empty(*self.layout.value[:2])
        spare: Array = self.buffers[1]
        return spare

    def move_to(self, buffers: Sequence[object]) -> None:
        """The first of them holds its value. No write may be pending."""
        uninterrupted([partial(self.buffers.__setitem__, slice(None), buffers)], [self.domain])

    def move_to_host(self) -> None:
        if type(self.buffers[0]) is not np.ndarray:
            self.move_to(_buffers_holding(self.stored()))

    def read(self) -> Value:
        transaction = current.get()
        return transaction.read(self) if transaction else self.stored()

    def copy_out(self) -> Value:
        """Its value between two steps, for the caller to keep; or its node, while tracing."""
        return holding(self.domain.mutex, self._copied)

    def _copied(self) -> Value:
        value = self.read()
        return copy_out(value) if isinstance(value, np.ndarray | np.generic) else value

    def write(self, value: Operand) -> None:
        """Takes ownership of `value`. From here on, a number passes for an array."""
        if transaction := current.get():
            transaction.write(self, value)  # type: ignore[arg-type]
        else:
            hand_over({self: value}, None)  # type: ignore[dict-item]


def _buffers_holding(value: Operand) -> list[Any]:
    shape, dtype, _ = spec_of(value)
    is_blank = not has_set_bits(value)
    front = aligned_empty(shape, dtype, np.zeros if is_blank else np.empty)
    if not is_blank:
        front[...] = value
    return [front, aligned_empty(shape, dtype) if front.nbytes <= _LARGEST_WITH_SPARE else None]


def _commit(writes: dict[Cell, Value], domains: Domains) -> None:
    actions: list[Callable[[], None]] = []
    overwritten = [cell.buffers[0] for cell in writes if cell.buffers[1] is None]
    for cell, value in writes.items():
        if value is cell.buffers[1]:  # Native code wrote it there.
            actions.append(cell.buffers.reverse)
        elif (spec := spec_of(value)) != cell.layout.value:
            cell.domain.settings += 1
            actions.append(partial(cell.buffers.__setitem__, slice(None), _buffers_holding(value)))
            actions.append(partial(setattr, cell.layout, "value", spec))
        elif cell.buffers[1] is None:
            actions.append(partial(cell.buffers[0].__setitem__, ..., _apart(value, overwritten)))
        else:
            cell.buffers[1][...] = value
            actions.append(cell.buffers.reverse)
    uninterrupted(actions, domains)


def _apart(value: Value, others: Sequence[Array]) -> Array:
    """A copy, if it could be a view of any of `others`."""
    array = np.asarray(value)
    is_view = array.base is not None and any(np.may_share_memory(array, x) for x in others)
    return array.copy() if is_view else array


def hand_over(writes: dict[Cell, Value], transaction: "Transaction | None") -> None:
    if transaction:
        transaction.absorb(writes)
    elif writes:
        domains = in_order([cell.domain for cell in writes])
        exclusively(domains, _commit, writes, domains)


def uninterrupted(actions: Iterable[Callable[[], object]], domains: Domains) -> bool:
    """Runs built-in calls with no bytecode between them, so that Ctrl-C cannot split a commit.

    It stops at the first whose result is true, and tells whether there was one.
    """
    for domain in domains:
        domain.commits += 1
    return any(map(operator.call, actions))


class Transaction:
    """Holds writes back until it ends without an error."""

    holds_back = True
    traced = False
    """Whether reads give nodes, so that the code runs once on behalf of many runs."""
    takes_nodes = False
    """Whether a node may be written."""
    defers = False
    """Whether the traced code describes steps to be taken later, and is not part of one."""

    def __init__(self) -> None:
        self.parent = current.get()
        self.writes: dict[Cell, Value] = {}
        self.checked: dict[Cell, Value] = {}
        """The writes that have been found finite."""

    def read(self, cell: Cell) -> Value:
        if cell in self.writes:
            value = self.writes[cell]
            return cell.value_in(value) if value is cell.buffers[1] else on_host(value)
        return self.parent.read(cell) if self.parent else cell.stored()

    def holder(self, cell: Cell) -> Any:
        """Whatever holds the value that `read` gives, wherever that lies."""
        if cell in self.writes:
            return self.writes[cell]
        return self.parent.holder(cell) if self.parent else cell.buffers[0]

    def write(self, cell: Cell, value: Value) -> None:
        self.writes[cell] = value

    def absorb(self, writes: dict[Cell, Value]) -> None:
        self.writes.update(writes)

    def spares(self, cells: frozenset[Cell]) -> bool:
        """Whether none of `cells` has a write pending, so that their buffers can be used as they are."""
        return cells.isdisjoint(self.writes) and (not self.parent or self.parent.spares(cells))

    def consult(self, setting: Setting[T]) -> None:
        """Notes that a setting was read."""

    def refuse(self, action: str) -> None:
        """Raises if `action` would happen only while tracing, and not at every run."""

    def initial_value(self, node: "Node") -> Any:
        self.refuse("read `ival`")

    def defer(self, step: Any) -> Any:
        """Takes a training step that traced code asked for, and gives its future results."""
        self.refuse("call `train()`")


class StandIns(Transaction):
    """Gives some cells other values, which are fixed and never committed. Writes pass through."""

    def __init__(self, values: dict[Cell, Value]) -> None:
        super().__init__()
        self.writes = values
        self.holds_back = self.parent is not None and self.parent.holds_back

    def write(self, cell: Cell, value: Value) -> None:
        self.absorb({cell: value})

    def absorb(self, writes: dict[Cell, Value]) -> None:
        if not self.writes.keys().isdisjoint(writes):
            raise UnsupportedError(
                "A weight cannot be trained, loaded or assigned while it is replaced, as by "
                "`hp.replaced` or `hp.averaged`. Do that outside the block."
            )
        hand_over(writes, self.parent)

    def spares(self, cells: frozenset[Cell]) -> bool:
        return False


current: ContextVar[Transaction | None] = ContextVar("transaction", default=None)


def is_tracing() -> bool:
    transaction = current.get()
    return transaction is not None and transaction.traced


def refuse_if_traced(action: str) -> None:
    if transaction := current.get():
        transaction.refuse(action)


@contextmanager
def assigned(variable: ContextVar[T], value: T) -> Iterator[T]:
    """For use under `within`, or where it would do no harm if Ctrl-C left the value in place."""
    token = variable.set(value)
    try:
        yield value
    finally:
        with suppress(ValueError):  # Ctrl-C left this to the collector, and the context has gone.
            variable.reset(token)


def within(variable: ContextVar[V], value: V, action: Callable[..., T], *arguments: object) -> T:
    """Calls `action` with `variable` assigned. Ctrl-C can skip the end of a `with` block, but
    cannot leave this variable set, nor any that `action` sets.
    """
    context = copy_context()
    context.run(variable.set, value)
    return context.run(action, *arguments)


def atomically(action: Callable[..., T], *arguments: object) -> T:
    """Calls `action`. If it raises, no cell changes. Hold the domains of those that it reads."""
    if is_tracing():
        return action(*arguments)
    transaction = Transaction()
    result = within(current, transaction, action, *arguments)
    hand_over(transaction.writes, transaction.parent)
    return result
