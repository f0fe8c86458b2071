"""Writes the entry point of a plan: one native call that runs every kernel and loop in order."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from dlplugins.machines.cpu.emitter import emit_nest
from dlplugins.machines.kernel import Buffer, Home, Loop
from dlplugins.machines.llvm.builder import Function, Module
from dlplugins.machines.plan import Kernel, Memory, Part

ENTRY = "run"


def emit_plan(
    arguments: Sequence[Buffer],
    steps: Sequence[Any],
    memory: Memory,
    constants: dict[Buffer, int],
    timers: int | None,
) -> str:
    """The IR of `i64 run(arena, launch, arrays)`, which returns 0 unless a check failed.

    `arrays` is a Python tuple of NumPy arrays. Their data pointers are read here, since asking
    for one in Python costs more than a small step does. Given the address of `timers`, it adds
    the ticks of each kernel to one, and leaves the counter itself in the last.
    """
    launcher = _Launcher(memory, constants, timers)
    code = launcher.code
    arena, _, arrays = code.parameters
    for position, buffer in enumerate(arguments):
        item = code.offset(arrays, tuple.__basicsize__ + position * tuple.__itemsize__)
        data = code.offset(code.effect(f"load ptr, ptr {item}"), object.__basicsize__)
        launcher.pointers[buffer] = code.effect(f"load ptr, ptr {data}")
    code.do(f"store i64 0, ptr {arena}")
    launcher.steps(steps)
    if timers:
        code.do(f"store i64 {launcher.ticks()}, ptr {launcher.next_timer()}")
    code.do(f"ret i64 {code.effect(f'load i64, ptr {arena}')}")
    code.module.define(code, ENTRY)
    return code.module.text()


class _Launcher:
    def __init__(self, memory: Memory, constants: dict[Buffer, int], timers: int | None) -> None:
        self.memory, self.constants, self.timer = memory, constants, timers
        self.code = Function(Module(), ["ptr", "ptr", "ptr"], "i64")
        self.pointers: dict[Buffer, str] = {}

    def _pointer(self, buffer: Buffer) -> str:
        """For scratch, that of the first thread."""
        arena = self.code.parameters[0]
        if buffer.home is Home.CONSTANT:
            return f"inttoptr (i64 {self.constants[buffer]} to ptr)"
        if buffer.home is Home.STATUS:
            return arena
        if buffer.home in (Home.ARENA, Home.SCRATCH):
            start = self.memory.arena_bytes if buffer.home is Home.SCRATCH else 0
            return self.code.offset(arena, start + self.memory.offsets[buffer])
        return self.pointers[buffer]

    def steps(self, steps: Sequence[Any]) -> None:
        for step in steps:
            if isinstance(step, Loop):
                self._loop(step)
                continue
            start = self.timer and self.ticks()
            (self._launch if step.parallel and step.tasks > 1 else self._run_here)(step)
            if start:
                code, timer = self.code, self.next_timer()
                spent = code.effect(f"sub i64 {self.ticks()}, {start}")
                total = code.effect(f"add i64 {code.effect(f'load i64, ptr {timer}')}, {spent}")
                code.do(f"store i64 {total}, ptr {timer}")

    def ticks(self) -> str:
        self.code.module.declare("declare i64 @llvm.readcyclecounter()")
        return self.code.effect("call i64 @llvm.readcyclecounter()")

    def next_timer(self) -> str:
        assert self.timer is not None
        self.timer += 8
        return f"inttoptr (i64 {self.timer - 8} to ptr)"

    def _loop(self, loop: Loop) -> None:
        code = self.code
        with code.loop(loop.length) as counter:
            for buffer, first, direction, slots in loop.slices:
                assert buffer.parent is not None
                slot = code.pure(f"add i64 {code.pure(f'mul i64 {counter}, {direction}')}, {first}")
                if first + (loop.length - 1) * direction >= slots:
                    slot = code.pure(f"urem i64 {slot}, {slots}")
                self.pointers[buffer] = code.advance(
                    self._pointer(buffer.parent), slot, buffer.nbytes
                )
            self.steps(loop.body)

    def _run_here(self, kernel: Kernel) -> None:
        pointers = {buffer: self._pointer(buffer) for buffer in kernel.buffers()}
        for part in kernel.parts:
            with ExitStack() as loops:
                extents = part.nests[0].stage.extents[: part.grid]
                position = [loops.enter_context(self.code.loop(extent)) for extent in extents]
                _call_nests(self.code, part, position, pointers)

    def _launch(self, kernel: Kernel) -> None:
        code, buffers = self.code, kernel.buffers()
        table = code.variable(f"[{len(buffers)} x ptr]")
        for slot, buffer in enumerate(buffers):
            code.do(f"store ptr {self._pointer(buffer)}, ptr {code.offset(table, 8 * slot)}")
        task = self._task_function(kernel, buffers)
        code.do(f"call void {code.parameters[1]}(ptr @{task}, ptr {table}, i64 {kernel.tasks})")

    def _task_function(self, kernel: Kernel, buffers: Sequence[Buffer]) -> str:
        code = Function(self.code.module, ["ptr", "i64", "i64"])
        table, task, thread = code.parameters
        pointers = {}
        for slot, buffer in enumerate(buffers):
            pointer = code.effect(f"load ptr, ptr {code.offset(table, 8 * slot)}")
            own = self.memory.scratch_bytes if buffer.home is Home.SCRATCH else 0
            pointers[buffer] = code.advance(pointer, thread, own)
        first = 0
        for part in kernel.parts:
            index = code.pure(f"sub i64 {task}, {first}")
            with code.when(code.pure(f"icmp ult i64 {index}, {part.tasks}")):
                position = []
                for extent in reversed(part.nests[0].stage.extents[: part.grid]):
                    position.append(code.pure(f"urem i64 {index}, {extent}"))
                    index = code.pure(f"udiv i64 {index}, {extent}")
                _call_nests(code, part, position[::-1], pointers)
            first += part.tasks
        code.do("ret void")
        return code.module.define(code)


def _call_nests(
    code: Function, part: Part, position: Sequence[str], pointers: dict[Buffer, str]
) -> None:
    for nest in part.nests:
        arguments = []
        for access in nest.stage.in_memory():
            size = access.dtype.itemsize
            pointer = code.offset(pointers[access.buffer], access.offset * size)
            for counter, stride in zip(position, access.strides, strict=False):
                pointer = code.advance(pointer, counter, stride * size)
            arguments.append(pointer)
        code.call(emit_nest(code.module, nest, part.grid), arguments)
