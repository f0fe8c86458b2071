"""A program's plan for this processor, its compiled code, and the memory that a call needs."""

import ctypes
import time
import weakref
from collections.abc import Iterator

import numpy as np

from dlplugins.backends.cpu.autotune import ThreadAutotuner
from dlplugins.backends.cpu.blocking import CacheBlocking
from dlplugins.backends.cpu.callbacks import Run, calling_back
from dlplugins.backends.cpu.jit import MachineCode
from dlplugins.backends.cpu.launcher import ENTRY, emit_plan
from dlplugins.backends.cpu.pool import Launches, launches
from dlplugins.backends.cpu.schedule import schedule
from dlplugins.backends.cpu.target import Target, host
from dlplugins.backends.interface import COMPILING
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

# Executables of about the same size share their idle arenas. A WeakValueDictionary's callbacks
# would drop a Ctrl-C that fell in them.
_arenas: dict[int, "weakref.ref[_Arenas]"] = {}


class Plan:
    """A program as scheduled kernels over planned memory."""

    def __init__(
        self, program: Program, target: Target | None = None, takes_pointers: bool = False
    ) -> None:
        self.target, self.takes_pointers = target or host(), takes_pointers
        self.arguments, stages = lower(simplify(program))
        self.statements = schedule(merge_rows(fuse(stages), CacheBlocking()), self.target)
        statements = list(walk(self.statements))
        self.kernels = [each for each in statements if isinstance(each, Kernel)]
        loops = [each for each in statements if isinstance(each, Loop) and each.parallel]
        self.timers = len(self.kernels) + len(loops)
        self.is_parallel = bool(loops) or any(kernel.parallel for kernel in self.kernels)
        self.callbacks = [each for each in statements if isinstance(each, Callback)]
        self.memory = Memory(self.statements)
        self.nbytes = self.memory.arena_bytes + self.memory.scratch_bytes * self.target.threads
        buffers = (buffer for statement in statements for buffer in statement.buffers())
        self.constants = {buffer: buffer.data for buffer in buffers if buffer.data is not None}

    def ir(self, timers: int = 0) -> str:
        return emit_plan(self, timers)


class _Arenas(list[tuple[ctypes.c_void_p, Array]]):
    """Those that no call is using, each with its address."""


class Executable:
    """`run` takes a tuple of C-ordered arrays, the inputs and then the outputs, with exactly the
    program's specs. It returns 0 unless a check failed. Each call in progress has its own arena.
    """

    def __init__(self, plan: Plan, timers: Array | None = None) -> None:
        with COMPILING:
            code = MachineCode(plan.ir(0 if timers is None else timers.ctypes.data), plan.target)
            ways = launches() if plan.is_parallel else Launches(0, 0)
            self.entry, self.launch = code.address(ENTRY), ways.shared
            self.nbytes = size_class(plan.nbytes)
            idle = _idle_arenas(self.nbytes)
        entry, size, callbacks = _SIGNATURE(self.entry), self.nbytes, plan.callbacks
        call = calling_back(callbacks, entry) if callbacks else None

        def runner(way: ctypes.c_void_p) -> Run:
            def run(arrays: tuple[Array, ...]) -> int:
                try:
                    start, arena = taken = idle.pop()
                except IndexError:
                    arena = _new_arena(size)
                    start, _ = taken = ctypes.c_void_p(arena.ctypes.data), arena
                status: int = call(arena, start, way, arrays) if call else entry(start, way, arrays)
                idle.append(taken)
                return status

            return run

        shared, alone = (runner(ctypes.c_void_p(way)) for way in ways)
        has_choice = ways.shared and plan.target.threads > 1
        self.run: Run = ThreadAutotuner(shared, alone).run if has_choice else alone
        self._kept_alive = (code, list(plan.constants.values()))


def _new_arena(size: int) -> Array:
    return aligned_empty((size,), np.dtype(np.uint8))


def _idle_arenas(size: int) -> _Arenas:
    idle = _arenas[size]() if size in _arenas else None
    if idle is None:
        idle = _Arenas()
        _arenas[size] = weakref.ref(idle)
    return idle


def describe(plan: Plan, turns: list[tuple[Array, ...]] | None) -> Iterator[str]:
    yield f"memory: {plan.nbytes:,} bytes of temporaries"
    seconds = profile_kernels(plan, turns) if turns else None
    total = f", {seconds.pop() * 1e6:,.1f} us in all" if seconds else ""
    yield f"kernels: {len(plan.kernels)}{total}"
    yield from listing(plan.statements, iter(seconds) if seconds else None)


def profile_kernels(plan: Plan, turns: list[tuple[Array, ...]], budget: float = 0.3) -> list[float]:
    """The median seconds, over `budget`, of each kernel and parallel loop, and then of a whole run."""
    timers = np.zeros(plan.timers + 1, np.int64)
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
