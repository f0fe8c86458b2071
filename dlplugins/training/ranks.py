"""The processes of an MPI job, and a way for them to meet that cannot hang.

Every exchange starts with each rank saying what it is doing. So ranks that have drifted apart
find out, and one that has failed or ended is heard from.
"""

import atexit
import os
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import TypeVar

from dlplugins.core.errors import RankError
from dlplugins.core.extras import import_extra
from dlplugins.graph.arrays import Array

T = TypeVar("T")

_ENDING = "ending"


class Ranks:
    def __init__(self) -> None:
        self._mpi = import_extra("mpi4py.MPI", "DataParallel")
        self._world = self._mpi.COMM_WORLD.Dup()  # Apart from the user's own messages.
        # A plain communicator may fail on a pickle of over 2 GiB, which a checkpoint can be.
        self._for_any_size = import_extra("mpi4py.util.pkl5", "DataParallel").Intracomm(self._world)
        self.rank: int = self._world.Get_rank()
        self.count: int = self._world.Get_size()
        self._failures = 0
        if self.count > 1:
            atexit.register(self._leave, os.getpid())
            self._share_processors()

    def gather(self, doing: str, find: Callable[[], T]) -> list[T]:
        """What `find` gives on each rank. If it raises on one, every rank raises."""
        failures = self._failures
        try:
            own = find()
        except Exception as error:
            if self._failures == failures:  # Or else all have heard of it, in a gather of `find`'s.
                self._failures += 1
                self._world.allgather((doing, f"{type(error).__name__}: {error}", None))
            raise
        reports = self._world.allgather((doing, None, own))
        for rank, (theirs, failure, _) in enumerate(reports):
            self._failures += failure is not None or theirs != doing
            if failure is not None:
                raise RankError(f"Rank {rank} failed while {theirs}. {failure}")
            if theirs != doing:
                raise RankError(
                    f"Rank {rank} is {theirs} while rank {self.rank} is {doing}. "
                    "Every rank must take the same steps, in the same order."
                )
        return [found for _, _, found in reports]

    def from_leader(self, doing: str, find: Callable[[], T]) -> T:
        """What `find` gives on rank 0, where alone it runs."""
        own: list[T] = []
        self.gather(doing, lambda: own.append(find()) if self.rank == 0 else None)
        shared: T = self._for_any_size.bcast(own[0] if own else None)
        return shared

    def add_up(self, buffer: Array) -> None:
        """In place. Call it straight after a `gather`, which shows that every rank will."""
        self._world.Allreduce(self._mpi.IN_PLACE, buffer)

    def _share_processors(self) -> None:
        """Ranks that may run on the same processors divide them, unless the user has chosen."""
        from dlplugins.backends.cpu import processors  # Its libraries would slow every import.

        own, host = processors.allowed_processors(), self._mpi.Get_processor_name()
        places = self.gather("starting", lambda: (host, own))
        sharers = sum(name == host and not own.isdisjoint(cores) for name, cores in places)
        os.environ.setdefault("OMP_NUM_THREADS", str(max(processors.thread_count() // sharers, 1)))

    def _leave(self, process: int) -> None:
        if process != os.getpid() or self._mpi.Is_finalized():
            return
        _abort_after_error(process)
        ending = (_ENDING, None, None)
        while any(report[0] != _ENDING for report in self._world.allgather(ending)):
            pass


def _abort_after_error(process: int) -> None:
    """After an error that nothing caught, MPI's own ending would wait for the other ranks."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and hasattr(sys, "last_value") and process == os.getpid():
        is_running = mpi.Is_initialized() and not mpi.Is_finalized()
        if is_running and mpi.COMM_WORLD.Get_size() > 1:
            sys.stdout.flush()
            time.sleep(1)  # An abort drops what the launcher has yet to pass on of the traceback.
            mpi.COMM_WORLD.Abort(1)


# At import, since a program may start MPI itself, and fail before it makes a context.
atexit.register(_abort_after_error, os.getpid())


@cache
def ranks() -> Ranks:
    return Ranks()
