"""The native machine, from a program to an executable."""

import ctypes
import time
import weakref
from collections.abc import Iterator
from functools import partial

import numpy as np

from dlplugins.backends.cpu.autotune import ThreadAutotuner
from dlplugins.backends.cpu.blocking import CacheBlocking
from dlplugins.backends.cpu.callbacks import Run, calling_back
from dlplugins.backends.cpu.jit import MachineCode
from dlplugins.backends.cpu.launcher import ENTRY, Addresses, emit_plan
from dlplugins.backends.cpu.pool import Launches, launches
from dlplugins.backends.cpu.schedule import schedule
from dlplugins.backends.cpu.target import Target, host
from dlplugins.compiler.fusion import fuse
from dlplugins.compiler.listing import listing
from dlplugins.compiler.loop_ir import Callback, Loop, walk
from dlplugins.compiler.lowering.program import lower
from dlplugins.compiler.memory_plan import Kernel, Memory, size_class
from dlplugins.compiler.row_blocks import merge_rows
from dlplugins.compiler.simplify import simplify
from dlplugins.graph.arrays import Array, aligned_empty
from dlplugins.graph.program import Program

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.py_object)

# Only one executable runs at a time, so those of about the same size share their temporaries.
# A WeakValueDictionary's callbacks would drop a Ctrl-C that fell in them.
_arenas: dict[int, weakref.ref[Array]] = {}


class Plan:
    """A program as scheduled kernels over planned memory."""

    def __init__(
        self, program: Program, target: Target | None = None, takes_pointers: bool = False
    ) -> None:
        self.target, self.takes_pointers = target or host(), takes_pointers
        self.arguments, stages = lower(simplify(program))
        self.statements = schedule(merge_rows(fuse(stages), CacheBlocking()), self.target)
        self.kernels = [step for step in walk(self.statements) if isinstance(step, Kernel)]
        self.timed = [
            step
            for step in walk(self.statements)
            if isinstance(step, Kernel) or (isinstance(step, Loop) and step.parallel)
        ]
        self.callbacks = [step for step in walk(self.statements) if isinstance(step, Callback)]
        self.memory = Memory(self.statements)
        self.nbytes = self.memory.arena_bytes + self.memory.scratch_bytes * self.target.threads
        buffers = (buffer for step in walk(self.statements) for buffer in step.buffers())
        self.constants = {buffer: buffer.data for buffer in buffers if buffer.data is not None}

    def ir(self, timers: int = 0) -> str:
        constants = {buffer: data.ctypes.data for buffer, data in self.constants.items()}
        return emit_plan(
            self.arguments,
            self.statements,
            self.memory,
            Addresses(constants, timers),
            self.takes_pointers,
        )


class Executable:
    """`run` takes a tuple of C-ordered arrays, the inputs and then the outputs, with exactly the
    program's specs. It returns 0 unless a check failed. The caller holds the lock on cells.
    """

    def __init__(self, plan: Plan, timers: Array | None = None) -> None:
        code = MachineCode(plan.ir(0 if timers is None else timers.ctypes.data), plan.target)
        entry, size = _SIGNATURE(code.address(ENTRY)), size_class(plan.nbytes)
        ways = launches() if any(step.parallel for step in plan.timed) else Launches(0, 0)

        def bound_to(arena: Array) -> tuple[Run, Array]:
            start = ctypes.c_void_p(arena.ctypes.data)
            shared, alone = (partial(entry, start, ctypes.c_void_p(way)) for way in ways)
            has_choice = ways.shared and plan.target.threads > 1
            return ThreadAutotuner(shared, alone).run if has_choice else alone, arena

        if plan.callbacks:
            self.run, arena = calling_back(plan.callbacks, lambda: bound_to(_new_arena(size))), None
        else:
            self.run, arena = bound_to(_shared_arena(size))
        self.addresses = code.address(ENTRY), 0 if arena is None else arena.ctypes.data, ways.shared
        """Of the entry point, and of what it takes before its arrays."""
        self._kept_alive = (code, arena, list(plan.constants.values()))


def _new_arena(size: int) -> Array:
    return aligned_empty((size,), np.dtype(np.uint8))


def _shared_arena(size: int) -> Array:
    arena = _arenas[size]() if size in _arenas else None
    if arena is None:
        arena = _new_arena(size)
        _arenas[size] = weakref.ref(arena)
    return arena


def prepare(program: Program) -> Executable:
    return Executable(Plan(program))


def describe(plan: Plan, turns: list[tuple[Array, ...]] | None) -> Iterator[str]:
    yield f"memory: {plan.nbytes:,} bytes of temporaries"
    seconds = profile_kernels(plan, turns) if turns else None
    total = f", {seconds.pop() * 1e6:,.1f} us in all" if seconds else ""
    yield f"kernels: {len(plan.kernels)}{total}"
    yield from listing(plan.statements, iter(seconds) if seconds else None)


def profile_kernels(plan: Plan, turns: list[tuple[Array, ...]], budget: float = 0.3) -> list[float]:
    """The seconds of each of `plan.timed` in a run, then of the whole: medians over `budget` seconds."""
    timers = np.zeros(len(plan.timed) + 1, np.int64)
    executable = Executable(plan, timers)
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
