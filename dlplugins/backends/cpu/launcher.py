"""Writes the entry point of a plan: one native call that runs every kernel and loop in order."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from toolz import unique

from dlplugins.backends.cpu.artifact import CALLBACK_AT, CONSTANTS, ENTRY
from dlplugins.backends.cpu.eigensolver import emit_eigensolver
from dlplugins.backends.cpu.emitter import emit_nest
from dlplugins.backends.cpu.size_table import emit_size_table, reserve_sizes
from dlplugins.backends.llvm.builder import Function, Module, fixed_pointer
from dlplugins.backends.llvm.codegen import moved_slices, turns
from dlplugins.compiler.loop_ir import (
    COUNTER,
    LIMIT,
    STATUS,
    Buffer,
    Callback,
    Loop,
    MemorySpace,
    Routine,
    walk,
)
from dlplugins.compiler.memory_plan import Kernel, Part, Scheduled
from dlplugins.compiler.preparing import STAMP_AT
from dlplugins.graph.sizes import never_above

if TYPE_CHECKING:
    from dlplugins.backends.cpu.plan import Plan

# In a loop, a kernel this small is inlined, which lets single numbers stay in registers.
_LARGEST_INLINED = 16
# The addresses of the timers to come, if there are any, and the numbers of the callbacks.
_Numbering = tuple[Iterator[int] | None, Iterator[int]]


def emit_plan(plan: "Plan", timers: int) -> Module:
    """The IR of `i64 run(arena, launch, arrays)`, which returns 0 unless something failed.

    `arrays` is a Python tuple of NumPy arrays. Their data pointers are read here, since asking
    for one in Python costs more than a small step does. With `takes_pointers`, it is a table of them.
    If sizes vary, their table is the first array, or comes after the table of pointers.
    Unless `timers` is 0, each kernel adds its ticks to one there, and the last is set to the counter.
    """
    module = Module()
    module.has_cheap_masks = plan.target.vector_bytes == 64
    if plan.env:
        reserve_sizes(module, plan)
    if plan.constants:
        module.globals[CONSTANTS] = f"[{len(plan.constants)} x ptr]"
    code = Function(module, ["ptr"] * (4 if plan.takes_pointers else 3), "i64")
    arena, _, arrays, *table = code.parameters
    if plan.env:
        code.sizes = table[0] if table else _data_pointer(code, arrays, 0, is_pointer=False)
    numbering = itertools.count(timers, 8) if timers else None, itertools.count()
    launcher = _Launcher(code, plan, code.offset(arena, plan.memory.arena_bytes), numbering)
    launcher.pointers[STATUS] = arena
    launcher.arguments = {
        buffer: partial(_data_pointer, code, arrays, position, plan.takes_pointers)
        for position, buffer in enumerate(plan.arguments, 1 if plan.env and not table else 0)
    }
    code.do(f"store i64 0, ptr {arena}")
    if not plan.cells.steady:  # It overwrites whatever other code has prepared there.
        code.do(f"store i64 0, ptr {code.offset(arena, STAMP_AT)}")
    launcher.emit(plan.statements)
    if launcher.timers:
        code.do(f"store i64 {_ticks(code)}, ptr {fixed_pointer(next(launcher.timers))}")
    code.do(f"ret i64 {code.effect(f'load i64, ptr {arena}')}")
    module.define(code, ENTRY)
    if plan.env:
        emit_size_table(module, plan.env)
    return module


def _data_pointer(code: Function, arrays: str, position: int, is_pointer: bool) -> str:
    data = code.offset(arrays, 8 * position + (0 if is_pointer else tuple.__basicsize__))
    if not is_pointer:
        data = code.offset(code.pure(f"load ptr, ptr {data}"), object.__basicsize__)
    return code.pure(f"load ptr, ptr {data}")


def _ticks(code: Function) -> str:
    return code.effect(code.module.intrinsic("i64", "readcyclecounter"))


def _is_tiny(statement: Scheduled) -> bool:
    stage = statement.stage if isinstance(statement, Kernel) else None
    return stage is not None and never_above(math.prod(stage.extents), _LARGEST_INLINED)


def _numbers_in_loops(statements: Sequence[Scheduled]) -> set[Buffer]:
    loops = [s for s in statements if isinstance(s, Loop) and s.length != 1 and not s.parallel]
    used = (buffer for statement in filter(_is_tiny, walk(loops)) for buffer in statement.buffers())
    return {buffer for buffer in used if buffer.space is MemorySpace.ARENA and buffer.size == 1}


class _Launcher:
    """Writes statements into the entry point, or into the function for one turn of a parallel loop."""

    def __init__(self, code: Function, plan: "Plan", scratch: str, numbering: _Numbering) -> None:
        self.code, self.plan, self.memory, self._scratch = code, plan, plan.memory, scratch
        self.timers, self._callbacks = self._numbering = numbering
        self.pointers: dict[Buffer, str] = {COUNTER: "null", LIMIT: "null"}
        self.arguments: dict[Buffer, Callable[[], str]] = {}
        """Each argument's pointer is loaded by the statement that uses it."""
        self._repeats = False
        self._in_registers: set[Buffer] = set()
        """One call that is given a number's address, even outside its loop, keeps it in memory."""
        code.is_glue = True

    def pointer(self, buffer: Buffer) -> str:
        if buffer in self.pointers:
            return self.pointers[buffer]
        if buffer in self.arguments:
            return self.arguments[buffer]()
        if buffer.base:
            return self.code.offset(self.pointer(buffer.base), buffer.start)
        if buffer.space is MemorySpace.CONSTANT:
            slot = self.code.offset(f"@{CONSTANTS}", 8 * self.plan.constants[buffer])
            return self.code.pure(f"load ptr, ptr {slot}")
        if buffer.space is MemorySpace.ARENA and buffer.size == 1:
            # On the stack, LLVM can keep it in a register once its kernels are inlined.
            return self.pointers.setdefault(buffer, self.code.variable(f"[{buffer.nbytes} x i8]"))
        base = self._scratch if buffer in self.memory.private else self.pointers[STATUS]
        return self.code.offset(base, self.memory.offsets[buffer])

    def _table(self, pointers: Sequence[str]) -> str:
        table = self.code.variable(f"[{len(pointers)} x ptr]")
        for slot, pointer in enumerate(pointers):
            self.code.do(f"store ptr {pointer}, ptr {self.code.offset(table, 8 * slot)}")
        return table

    def emit(self, statements: Sequence[Scheduled]) -> None:
        self._in_registers |= _numbers_in_loops(statements)
        for statement in statements:
            with self.code.apart():
                self._emit_one(statement)

    def _emit_one(self, statement: Scheduled) -> None:
        if isinstance(statement, Routine):
            specs = [spec for _, spec in statement.inputs + statement.outputs]
            name = emit_eigensolver(self.code.module, specs, self.plan.target.vector_bytes)
            self.code.call(name, list(map(self.pointer, statement.buffers())))
        elif isinstance(statement, Callback):
            self._call_back(statement)
        elif isinstance(statement, Loop):
            (self._launch_loop if statement.parallel else self._loop)(statement)
        else:
            is_shared = statement.parallel and statement.tasks != 1
            with self._timed():
                (self._launch if is_shared else self._run_here)(statement)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        code, timer = self.code, next(self.timers) if self.timers else 0
        start = timer and _ticks(code)
        yield
        if timer:
            spent = code.effect(f"sub i64 {_ticks(code)}, {start}")
            code.effect(f"atomicrmw add ptr {fixed_pointer(timer)}, i64 {spent} monotonic")

    def _call_back(self, callback: Callback) -> None:
        """Python never sees values that follow a failed check."""
        code = self.code
        status = code.effect(f"load i64, ptr {self.pointers[STATUS]}")
        code.return_if(code.effect(f"icmp ne i64 {status}, 0"), "i64 1")
        number = fixed_pointer(next(self._callbacks))
        sizes = [code.sizes] if self.plan.env else []
        table = self._table([number, *map(self.pointer, callback.buffers()), *sizes])
        function = code.effect(f"load ptr, ptr {code.offset(self.pointers[STATUS], CALLBACK_AT)}")
        succeeded = code.effect(f"call i64 {function}(ptr {table})")
        code.return_if(code.effect(f"icmp ne i64 {succeeded}, 1"), "i64 1")

    def _loop(self, loop: Loop[Scheduled]) -> None:
        repeats = self._repeats
        self._repeats = repeats or loop.length != 1
        for each in walk([loop]) if loop.length != 1 and not repeats else ():
            for buffer in filter(self.arguments.__contains__, each.buffers()):
                self.pointer(buffer)  # Loaded once, before the loop.
        with turns(self.code, loop, self.pointer) as counter:
            self.turn(loop, counter)
        self._repeats = repeats

    def turn(self, loop: Loop[Scheduled], counter: str) -> None:
        self.pointers.update(moved_slices(self.code, loop, counter, self.pointer))
        self.emit(loop.body)

    def pointers_for(self, kernel: Kernel) -> dict[Buffer, str]:
        return {stand_in: self.pointer(buffer) for stand_in, buffer in kernel.bound.items()}

    def _run_here(self, kernel: Kernel) -> None:
        pointers = self.pointers_for(kernel)
        is_in_registers = not self._in_registers.isdisjoint(kernel.buffers())
        inline = (self._repeats or is_in_registers) and _is_tiny(kernel)
        self.code.is_glue &= not inline
        for part in kernel.parts:
            with ExitStack() as loops:
                extents = part.nests[0].stage.extents[: part.grid]
                position = [loops.enter_context(self.code.loop(extent)) for extent in extents]
                _call_nests(self.code, part, position, pointers, inline)

    @contextmanager
    def _tasks(self, buffers: Iterable[Buffer], count: int) -> Iterator[tuple["_Launcher", str]]:
        """Launches the function that the block writes. Yields its launcher, and the task's number."""
        unplaced = (MemorySpace.CONSTANT, MemorySpace.SLICE, MemorySpace.COUNTER)
        shared = [each for each in unique([STATUS, *buffers]) if each not in self.memory.private]
        shared = [each for each in shared if each.space not in unplaced or each in self.pointers]
        code = Function(self.code.module, ["ptr", "i64", "i64"])
        table, task, thread = code.parameters
        sizes = [self.code.sizes] if self.plan.env else []
        slots = (code.offset(table, 8 * slot) for slot in range(len(shared) + len(sizes)))
        loaded = [code.effect(f"load ptr, ptr {slot}") for slot in slots]
        code.sizes = loaded.pop() if sizes else code.sizes
        arena_end = code.offset(loaded[0], self.memory.arena_bytes)
        scratch = code.advance(arena_end, thread, self.memory.scratch_bytes)
        inner = _Launcher(code, self.plan, scratch, self._numbering)
        inner.pointers |= dict(zip(shared, loaded, strict=True))
        yield inner, task
        code.do("ret void")
        pointers = self._table([*map(self.pointer, shared), *sizes])
        arguments = (
            f"ptr @{code.module.define(code)}, ptr {pointers}, i64 {self.code.number(count)}"
        )
        self.code.do(f"call void {self.code.parameters[1]}({arguments})")

    def _launch_loop(self, loop: Loop[Scheduled]) -> None:
        buffers = [buffer for statement in walk([loop]) for buffer in statement.buffers()]
        with self._timed(), self._tasks(buffers, loop.length) as (inner, counter):
            inner.turn(loop, counter)

    def _launch(self, kernel: Kernel) -> None:
        with self._tasks(kernel.buffers(), kernel.tasks) as (inner, task):
            code, first = inner.code, 0
            pointers = inner.pointers_for(kernel)
            for part in kernel.parts:
                index = code.integer("sub", task, first)
                with code.when(code.integer("icmp ult", index, part.tasks)):
                    position = []
                    for extent in reversed(part.nests[0].stage.extents[: part.grid]):
                        position.append(code.integer("urem", index, extent))
                        index = code.integer("udiv", index, extent)
                    _call_nests(code, part, position[::-1], pointers, inline=False)
                first += part.tasks


def _call_nests(
    code: Function, part: Part, position: list[str], pointers: dict[Buffer, str], inline: bool
) -> None:
    for nest in part.nests:
        arguments = []
        for access in nest.stage.pointers:
            size = access.dtype.itemsize
            pointer = code.offset(pointers[access.buffer], access.offset * size)
            for counter, stride in zip(position, access.strides, strict=False):
                pointer = code.advance(pointer, counter, stride * size)
            arguments.append(pointer)
        if id(nest) not in code.module.known:
            code.module.known[id(nest)] = emit_nest(code.module, nest, part.grid)
        code.call(code.module.known[id(nest)], arguments, inline)
