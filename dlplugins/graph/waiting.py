"""Takes a lock in such a way that threads cannot wait for each other for ever.

A hook or an opaque operation may use another context while its own is locked, so no order of locks
can be kept. The thread that would close a circle goes on without the lock. Its owner is stopped
until that thread is done, so the effect is that of a nested call by the owner.
"""

import threading
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

wanted: dict[int, "threading.RLock | None"] = {}
"""For each thread that is within `holding`, the lock that it waits for."""
_deciding = [threading.RLock()]


def holding(lock: "threading.RLock", action: Callable[[*Ts], T], *arguments: *Ts) -> T:
    """Ctrl-C cannot leave it held. In Python 3.14, a `with` would not ensure that."""
    thread = threading.get_ident()
    is_nested = thread in wanted
    try:
        wanted[thread] = lock
        if is_nested and len(wanted) > 1 and _breaks_circle(thread):
            return action(*arguments)
        try:
            lock.acquire()
            wanted[thread] = None
            return action(*arguments)
        finally:
            try:  # noqa: SIM105 (Ctrl-C can fall in `suppress`.)
                lock.release()
            except RuntimeError:  # It fell while this was waiting.
                pass
    finally:
        if is_nested:
            wanted[thread] = None
        else:
            wanted.pop(thread, None)


def _breaks_circle(thread: int) -> bool:
    with _deciding[0]:
        chain = [thread]
        while (lock := wanted.get(chain[-1])) is not None:
            # Nothing but its text says who owns a built-in lock.
            owner = int(repr(lock).partition("owner=")[2].split()[0])
            if owner == thread and len(chain) > 1:
                wanted[thread] = None
                return True
            if owner in chain:
                break
            chain.append(owner)
    return False


def forget_other_threads() -> None:
    wanted.clear()
    _deciding[0] = threading.RLock()
