"""How many threads this process has processors for."""

import math
import os
import sys

import psutil

_MOST_THREADS = 32


def allowed_processors() -> set[int]:
    """Those that the system may run it on. A hyperthread counts as one."""
    if hasattr(psutil.Process, "cpu_affinity"):  # macOS binds no process.
        return set(psutil.Process().cpu_affinity())
    return set(range(psutil.cpu_count() or 1))


def _quota() -> float | None:
    """The processors' worth of time that its cgroup, or any above that, is limited to."""
    if sys.platform != "linux":
        return None
    import proclimits

    return proclimits.get_cpu_limit()


def thread_count() -> int:
    """One for each core, or as many as `OMP_NUM_THREADS` asks, within its processors and quota."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    wanted = (asked.isdecimal() and int(asked)) or psutil.cpu_count(logical=False)
    quota = math.ceil(_quota() or _MOST_THREADS)
    return min(wanted or _MOST_THREADS, len(allowed_processors()), quota, _MOST_THREADS)
