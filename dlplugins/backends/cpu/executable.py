"""Loaded machine code, and the memory that a call of it needs."""

import ctypes
import hashlib
import weakref
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from dlplugins.backends import disk_cache
from dlplugins.backends.cpu.artifact import CONSTANTS, ENTRY, FILL_SIZES, Artifact
from dlplugins.backends.cpu.autotune import ThreadAutotuner
from dlplugins.backends.cpu.caches import caches
from dlplugins.backends.cpu.callbacks import Entry, Run, calling_back
from dlplugins.backends.cpu.jit import MachineCode
from dlplugins.backends.cpu.pool import Launches, launches
from dlplugins.backends.cpu.target import host
from dlplugins.backends.fingerprint import fingerprint
from dlplugins.backends.interface import COMPILING, PLAIN_CELLS, Cached, CellUses, SizeTable
from dlplugins.graph.arrays import CACHE_LINE, Array, aligned_empty, size_class
from dlplugins.graph.program import Program
from dlplugins.graph.sizes import ShapeEnv

if TYPE_CHECKING:
    from dlplugins.compiler.loop_ir import Callback

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.py_object)
_FILL_SIZES = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)

_LARGE = 4 << 20

# Executables of about the same size share their idle arenas, as do all large ones. A
# WeakValueDictionary's callbacks would drop a Ctrl-C that fell in them.
_arenas: dict[int, "weakref.ref[_Arenas]"] = {}


class _Arenas(list[tuple[ctypes.c_void_p, Array]]):
    """Those that no call is using, each with its address."""


class Executable:
    """`run` takes a tuple of C-ordered arrays, the inputs and then the outputs, with exactly the
    program's specs. It returns 0 unless a check failed. Each call in progress has its own arena.

    If sizes vary, their table comes before the inputs.
    """

    def __init__(self, artifact: Artifact, callbacks: Sequence["Callback"] = ()) -> None:
        with COMPILING:
            code = MachineCode(artifact.code, host())
            ways = launches() if artifact.is_parallel else Launches(0, 0)
            self.entry, self.launch = code.address(ENTRY), ways.shared
            self.nbytes = size_class(artifact.nbytes)
            shared_size = _LARGE if artifact.sizes else min(self.nbytes, _LARGE)
            idle = _Arenas() if artifact.prepares else _idle_arenas(shared_size)
            self._fill_sizes = artifact.sizes and _FILL_SIZES(code.address(FILL_SIZES))
            constants = list(map(_placed, artifact.constants))
            if constants:
                table = (ctypes.c_void_p * len(constants)).from_address(code.address(CONSTANTS))
                table[:] = [each.ctypes.data for each in constants]
        self._variables, self._sizes = artifact.variables, artifact.sizes
        entry: Entry = _SIGNATURE(self.entry)
        size, variables = self.nbytes, artifact.variables
        entry = _committing(entry) if artifact.has_aliases else entry
        self.calls_python = bool(callbacks)
        call = calling_back(callbacks, entry) if callbacks else None

        def runner(way: ctypes.c_void_p) -> Run:
            def run(arrays: tuple[Array, ...]) -> int:
                try:
                    start, arena = taken = idle.pop()
                except IndexError:
                    start, arena = taken = _addressed(_new_arena(size))
                if len(arena) < (needed := int(arrays[0][variables]) if variables else size):
                    start, arena = taken = _addressed(_new_arena(size_class(needed)))
                status: int = call(arena, start, way, arrays) if call else entry(start, way, arrays)
                idle.append(taken)
                return status

            return run

        shared, alone = (runner(ctypes.c_void_p(way)) for way in ways)
        has_choice = ways.shared and host().threads > 1
        work_at = variables + 1 if variables else None
        self.run: Run = ThreadAutotuner(shared, alone, work_at).run if has_choice else alone
        self._kept_alive = (code, constants)

    def size_table(self, values: Sequence[int]) -> SizeTable | None:
        """For those values of its variables, unless a guard fails."""
        assert self._fill_sizes
        table = np.empty(self._sizes, np.int64)
        table[: self._variables] = values
        if self._fill_sizes(table.ctypes.data) < 0:
            return None
        return SizeTable(table, *table[self._variables : self._variables + 2].tolist())


def _committing(entry: Entry) -> Entry:
    """Code that writes cells in place is called by the function that ends its arrays."""
    return lambda start, way, arrays: arrays[-1](partial(entry, start, way, arrays))  # type: ignore[operator]


def compiled(
    program: Program,
    env: ShapeEnv | None,
    cached: Cached[Executable],
    takes_pointers: bool = False,
    cells: CellUses = PLAIN_CELLS,
) -> Executable:
    key = fingerprint(program, env, host(), caches(), takes_pointers, cells)
    make = partial(_made, program, env, key, takes_pointers, cells)
    return cached(key or (program, takes_pointers, cells), make)


def _made(
    program: Program, env: ShapeEnv | None, key: bytes | None, takes_pointers: bool, cells: CellUses
) -> Executable:
    """From the cache on disk if it can be. A plan that calls Python is made again, for its calls."""
    if stored := key and disk_cache.read(key):
        return Executable(Artifact.from_bytes(stored))
    from dlplugins.backends.cpu.plan import Plan  # A process that finds its code needs no compiler.

    plan = Plan(program, takes_pointers=takes_pointers, env=env, cells=cells)
    module = plan.module()
    if plan.callbacks or key is None:
        data = [
            hashlib.sha256(x.data.tobytes()).digest() for x in plan.constants if x.data is not None
        ]
        key = fingerprint(module.text(), env, host(), plan.nbytes, data, cells)
        if stored := key and disk_cache.read(key):
            return Executable(Artifact.from_bytes(stored), plan.callbacks)
    artifact = plan.compiled(module)
    if key:
        disk_cache.write(key, artifact.to_bytes())
    return Executable(artifact, plan.callbacks)


def _placed(constant: bytes) -> Array:
    return np.frombuffer(constant, np.uint8)


def _addressed(arena: Array) -> tuple[ctypes.c_void_p, Array]:
    return ctypes.c_void_p(arena.ctypes.data), arena


def _new_arena(size: int) -> Array:
    arena = aligned_empty((size,), np.dtype(np.uint8))
    arena[:CACHE_LINE] = 0  # It is prepared for no version.
    return arena


def _idle_arenas(size: int) -> _Arenas:
    idle = _arenas[size]() if size in _arenas else None
    if idle is None:
        idle = _Arenas()
        _arenas[size] = weakref.ref(idle)
    return idle
