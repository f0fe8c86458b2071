"""The lock and the clocks that a context's cells share.

A step holds its contexts' locks alone, and predictions share them.
"""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import TypeVar, TypeVarTuple

from dlplugins.core.copying import PartOfContext
from dlplugins.graph.waiting import forget_other_threads, holding, wanted

A = TypeVar("A")
T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_MOST_READERS = 32
_ranks, _threads = itertools.count(), itertools.count()
_domains: set["weakref.ref[Domain]"] = set()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.slot = next(_threads) % _MOST_READERS


_thread = _Thread()


class Domain(PartOfContext):
    """Cells and settings that change together. One with a name is the same in every copy."""

    def __init__(self, name: str | None = None) -> None:
        self.name, self.rank = name, next(_ranks)
        self.commits = self.settings = 0
        """Counts of changes, which tell in one comparison that there has been none."""
        self.renew_locks()
        _domains.add(weakref.ref(self, _domains.discard))

    def renew_locks(self) -> None:
        self.mutex = threading.RLock()
        """Holding it keeps steps out, but not predictions that have begun."""
        self.readers: dict[int, threading.RLock] = {}
        """A lock for each thread that has predicted. A step takes them all."""

    def __reduce__(self) -> tuple[object, ...]:
        return (named_domain, (self.name,)) if self.name else (Domain, ())


Domains = Sequence[Domain]
"""In the order that they are locked, which is the same in every thread."""


@cache
def named_domain(name: str) -> Domain:
    return Domain(name)


UNOWNED = named_domain("unowned")
"""That of shared variables, and of all else that belongs to no context."""


def in_order(domains: Iterable[Domain]) -> Domains:
    return sorted(set(domains), key=attrgetter("rank"))


def clock(domains: Domains, counter: str) -> Callable[[], int]:
    """Reads a number that grows whenever `counter` does in any of them."""
    if len(domains) < 2:
        return partial(getattr, domains[0], counter) if domains else int
    return lambda: sum(map(attrgetter(counter), domains))


def exclusively(domains: Domains, action: Callable[[*Ts], T], *arguments: *Ts) -> T:
    """Calls `action` while no other thread reads or writes their cells."""
    if not domains:
        return action(*arguments)
    return holding(domains[0].mutex, _without_readers, domains, action, arguments)


def _without_readers(domains: Domains, action: Callable[[*Ts], T], arguments: tuple[*Ts]) -> T:
    if len(domains) == 1 and not domains[0].readers:
        return action(*arguments)
    rest: Callable[[], T] = partial(exclusively, domains[1:], action, *arguments)
    for lock in [*domains[0].readers.values()]:
        rest = partial(holding, lock, rest)
    return rest()


def shared(domains: Domains, action: Callable[[*Ts], T], *arguments: *Ts) -> T:
    """Calls `action`, which must write and lock nothing, while no thread writes their cells."""
    domain, slot = domains[0], _thread.slot
    new = domain.readers.get(slot) or threading.RLock()
    own = holding(domain.mutex, domain.readers.setdefault, slot, new)  # A waiting step goes first.
    if len(domains) == 1:
        return holding(own, action, *arguments)
    return holding(own, lambda: shared(domains[1:], action, *arguments))


def locked(
    domains: Domains, action: Callable[[A], T], only_reads: bool, is_brief: bool
) -> Callable[[A], T]:
    """`action` under the cheapest locks that serve. One that `is_brief` takes no lock itself, and
    would lose more by sharing than it gained.
    """
    hold: Callable[..., T] = shared if only_reads and not is_brief else exclusively
    if len(domains) > 1 or not is_brief:
        return partial(hold, domains, action)
    (domain,) = domains

    def run(argument: A) -> T:
        if not wanted:  # This thread holds no lock, so it is in no circle of waiting.
            mutex = domain.mutex
            try:  # As in `holding`.
                mutex.acquire()
                if only_reads or not domain.readers:
                    return action(argument)
            finally:
                try:  # noqa: SIM105
                    mutex.release()
                except RuntimeError:
                    pass
        return hold(domains, action, argument)

    return run


def _renew_locks() -> None:
    """The threads that held them are not in the child. Commits are atomic, so it has whole steps."""
    forget_other_threads()
    for reference in list(_domains):
        if domain := reference():
            domain.renew_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
