"""Describes a plan's kernels, and times each."""

import time
from collections.abc import Iterator, Sequence

import numpy as np

from dlplugins.backends.cpu.executable import Executable
from dlplugins.backends.cpu.plan import Plan
from dlplugins.compiler.listing import listing
from dlplugins.graph.arrays import Array
from dlplugins.graph.sizes import evaluator


def describe(
    plan: Plan, values: Sequence[int], turns: list[tuple[Array, ...]] | None
) -> Iterator[str]:
    """`values` are those of its variables."""
    yield f"memory: {evaluator(values)(plan.nbytes):,} bytes of temporaries"
    seconds = profile_kernels(plan, values, turns) if turns else None
    total = f", {seconds.pop() * 1e6:,.1f} us in all" if seconds else ""
    yield f"kernels: {len(plan.kernels)}{total}"
    yield from listing(plan.statements, iter(seconds) if seconds else None)


def profile_kernels(
    plan: Plan, values: Sequence[int], turns: list[tuple[Array, ...]], budget: float = 0.3
) -> list[float]:
    """The median seconds, over `budget`, of each kernel and parallel loop, and then of a whole run."""
    timers = np.zeros(plan.timers + 1, np.int64)
    executable = Executable(plan.compiled(plan.module(timers.ctypes.data)), plan.callbacks)
    if plan.env and (sizes := executable.size_table(values)):
        turns = [(sizes.table, *turn) for turn in turns]
    samples: list[tuple[float, Array]] = []
    start = time.perf_counter()
    while len(samples) < 3 or time.perf_counter() - start < budget:
        timers[:-1] = 0
        executable.run(turns[len(samples) % len(turns)])
        samples.append((time.perf_counter(), timers.copy()))
    # The last timer holds the counter itself, which gives its rate against the clock.
    (began, first), (ended, last) = samples[0], samples[-1]
    tick = (ended - began) / max(int(last[-1] - first[-1]), 1)
    whole = np.median(np.diff([moment for moment, _ in samples]))
    return [*np.median([ticks[:-1] for _, ticks in samples[1:]], axis=0) * tick, float(whole)]
