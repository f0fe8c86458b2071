"""How many threads this process has processors for."""

import os
import sys
from pathlib import Path

_MOST_THREADS = 32
_SYSFS = Path("/sys/devices/system/cpu")

if sys.platform == "linux":
    import proclimits

    def allowed_processors() -> set[int]:
        """Those that the system may run it on. A hyperthread counts as one."""
        return os.sched_getaffinity(0)

    def _cores() -> int | None:
        """Among the allowed processors, which are often both halves of a few of the host's cores."""
        paths = (_SYSFS / f"cpu{at}/topology/thread_siblings_list" for at in allowed_processors())
        try:
            return len({path.read_bytes() for path in paths})
        except OSError:  # A sandbox may hide them.
            return None

    def _quota() -> float | None:
        """The processors' worth of time that its cgroup, or any above that, is limited to."""
        return proclimits.get_cpu_limit()

else:
    import psutil

    def allowed_processors() -> set[int]:
        if sys.platform == "darwin":  # It binds no process.
            return set(range(os.cpu_count() or 1))
        return set(psutil.Process().cpu_affinity())

    def _cores() -> int | None:
        cores: int | None = psutil.cpu_count(logical=False)
        return cores

    def _quota() -> float | None:
        return None


def thread_count() -> int:
    """One for each core, or as many as `OMP_NUM_THREADS` asks, within its processors and quota.

    A quota is rounded down: threads that spin would use it up, and then all be stopped.
    """
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    wanted = (asked.isdecimal() and int(asked)) or _cores()
    limits = wanted, len(allowed_processors()), _quota(), _MOST_THREADS
    return max(int(min(filter(None, limits))), 1)
