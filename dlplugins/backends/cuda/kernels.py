"""Writes a kernel for each launch: which blocks run which part, and the rounds within a block."""

from collections.abc import Sequence

from dlplugins.backends.cuda.emitter import Emitter
from dlplugins.backends.cuda.launches import Blocks, Launch, Round
from dlplugins.backends.cuda.mapping import Nest
from dlplugins.backends.cuda.target import WARP, Target
from dlplugins.backends.cuda.threads import Index, barrier, counting, special_register
from dlplugins.backends.llvm.builder import Function, Module
from dlplugins.backends.llvm.codegen import Position, moved_slices, turns
from dlplugins.backends.llvm.memory import is_true
from dlplugins.compiler.loop_ir import COUNTER, Loop

LIBRARY = "__nv_"


def emit_kernels(launches: Sequence[Launch], target: Target) -> tuple[str, list[str]]:
    """The IR, and each launch's kernel. Launches that differ only in their buffers have one."""
    module = Module(is_aligned=True, library=LIBRARY)
    module.declare("@shared = external addrspace(3) global [0 x i8], align 16")
    functions = (_Writer(module, launch, target).code for launch in launches)
    names = [module.define(code, f"launch{number}") for number, code in enumerate(functions)]
    limits = f'!"maxntidx", i32 {target.threads}, !"minctasm", i32 {target.resident}'
    notes = ", ".join(f"!{number}" for number in range(len(set(names))))
    lines = [f"!{at} = !{{ptr @{name}, {limits}}}" for at, name in enumerate(dict.fromkeys(names))]
    return "\n".join([module.text(), f"!nvvm.annotations = !{{{notes}}}", *lines]), names


class _Writer:
    def __init__(self, module: Module, launch: Launch, target: Target) -> None:
        self.code = code = Function(module, ["ptr"] * len(launch.parameters), "ptx_kernel void")
        self._pointers = dict(zip(launch.parameters, code.parameters, strict=True))
        self._pointers[COUNTER] = "null"
        self._thread = special_register(code, "tid", target.threads)
        self._exchange = code.pure("addrspacecast ptr addrspace(3) @shared to ptr")
        self._scratch = code.offset(self._exchange, launch.exchange_bytes)
        for guard in launch.guards:
            truth = is_true(code, self._pointers[guard])
            code.return_if(code.effect(f"xor i1 {truth}, true"), "void")
        block, first = special_register(code, "ctaid", launch.blocks), 0
        for part in launch.parts:
            task = Index(code, code.pure(f"sub i32 {block.name}, {first}"), part.tasks)
            with code.when(code.pure(f"icmp ult i32 {task.name}, {part.tasks}")):
                task = task._replace(name="0") if part.tasks == 1 else task
                if isinstance(part, Nest):
                    self._emitter(part, self._thread).emit(task)
                else:
                    self._block(part, task)
                code.return_if("true", "void")
            first += part.tasks
        code.do("ret void")

    def _emitter(self, nest: Nest, thread: Index) -> Emitter:
        pointers = {
            each: self.code.offset(self._pointers[each.buffer], each.offset * each.dtype.itemsize)
            for each in nest.stage.in_memory
        }
        return Emitter(nest, Position(self.code, pointers), thread, self._exchange)

    def _block(self, part: Blocks, task: Index) -> None:
        code, base = self.code, self._scratch
        if part.spill:
            base = code.advance(self._pointers[part.spill], task.in_bits(64), part.scratch_bytes)
        offsets = {offset: code.offset(base, offset) for offset in sorted(part.scratch.values())}
        self._pointers |= {buffer: offsets[offset] for buffer, offset in part.scratch.items()}
        self._turn(part.loop, task.in_bits(64))

    def _turn(self, loop: Loop[Round], counter: str) -> None:
        self._pointers.update(moved_slices(self.code, loop, counter, self._pointers.__getitem__))
        for each in loop.body:
            self._round(each)
            if each is not loop.body[-1] or not loop.parallel:
                barrier(self.code)

    def _round(self, round_: Round) -> None:
        """Members that need few threads start at different warps, and so run at once."""
        threads, taken = self._thread.bound, 0
        for member in round_.members:
            with self.code.apart():
                if isinstance(member, Loop):
                    with turns(self.code, member, self._pointers.__getitem__) as counter:
                        self._turn(member, counter)
                    continue
                needed = -(-member.threads // WARP) * WARP
                first = taken if taken + needed <= threads else 0
                thread = self._thread.plus(-first % threads).modulo(threads)
                with self.code.loop(member.tasks) as counter:
                    self._emitter(member, thread).emit(counting(self.code, counter, member.tasks))
                taken = first + needed
