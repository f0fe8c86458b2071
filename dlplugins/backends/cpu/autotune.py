"""Decides, by the clock, whether a short plan is worth sharing among threads.

Handing data to another core costs several times more when that core is on another chiplet, busy or
asleep, and this changes while a program runs. The results are the same either way.
"""

from time import perf_counter

from dlplugins.backends.cpu.callbacks import Run
from dlplugins.graph.arrays import Array

_TRIAL_RUNS = 32
_LEAST_REST = 256
_TRIALS_SHARE = 0.01
"""The most of its time that a plan may lose to trials of the slower way."""
_ALWAYS_SHARED_SECONDS = 1e-3


class ThreadAutotuner:
    """Times a trial of each way, keeps to the quicker for a while, and then tries again."""

    def __init__(self, shared: Run, alone: Run, work_at: int | None = None) -> None:
        """If sizes vary, `work_at` is where their table tells a call's work, to compare times by."""
        self._work_at = work_at
        self._shared, self._alone, self._chosen = shared, alone, shared
        self._rest = _LEAST_REST
        self._seconds: list[float] = []
        self._works: list[float] = []

    def run(self, arrays: tuple[Array, ...]) -> int:
        if self._rest:
            self._rest -= 1
            return self._chosen(arrays)
        seconds = self._seconds
        way = self._shared if len(seconds) < _TRIAL_RUNS else self._alone
        start = perf_counter()
        status = way(arrays)
        spent, work = (
            perf_counter() - start,
            1 if self._work_at is None else max(arrays[0][self._work_at], 1),
        )
        seconds.append(spent / work)
        self._works[len(seconds) - 1 :] = [work]
        if (
            len(seconds) == _TRIAL_RUNS
            and _settled(seconds) * sum(self._works) / _TRIAL_RUNS > _ALWAYS_SHARED_SECONDS
        ):
            self._seconds, self._chosen, self._rest = [], self._shared, _LEAST_REST
        elif len(seconds) >= 2 * _TRIAL_RUNS:
            self._choose(_settled(seconds[:_TRIAL_RUNS]), _settled(seconds[_TRIAL_RUNS:]))
        return status

    def _choose(self, shared: float, alone: float) -> None:
        lost_runs = _TRIAL_RUNS * abs(shared - alone) / min(shared, alone)
        self._seconds, self._chosen = [], self._shared if shared < alone else self._alone
        self._rest = max(_LEAST_REST, int(lost_runs / _TRIALS_SHARE))


def _settled(seconds: list[float]) -> float:
    """In the first half of a trial, workers wake and data moves between caches."""
    return max(sorted(seconds[_TRIAL_RUNS // 2 :])[_TRIAL_RUNS // 4], 1e-18)
