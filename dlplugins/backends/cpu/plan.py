"""A program's plan for this processor, and the machine code that is made of it."""

from dlplugins.backends.cpu.artifact import Artifact
from dlplugins.backends.cpu.blocking import CacheBlocking
from dlplugins.backends.cpu.jit import object_code
from dlplugins.backends.cpu.launcher import emit_plan
from dlplugins.backends.cpu.schedule import schedule
from dlplugins.backends.cpu.substitutes import SUBSTITUTES
from dlplugins.backends.cpu.target import Target, host
from dlplugins.backends.llvm.builder import Module
from dlplugins.backends.llvm.pieces import pieces_of
from dlplugins.compiler.coalescing import coalesce
from dlplugins.compiler.dependences import total_work
from dlplugins.compiler.fusion import fuse
from dlplugins.compiler.loop_ir import Callback, Loop, walk
from dlplugins.compiler.lowering.program import lower
from dlplugins.compiler.memory_plan import Kernel, Memory
from dlplugins.compiler.row_blocks import merge_rows
from dlplugins.compiler.simplify import simplify
from dlplugins.graph.program import Aliases, Program
from dlplugins.graph.sizes import ShapeEnv

_MOST_PIECES = 4


class Plan:
    """A program as scheduled kernels over planned memory. `env` has its variables, if any."""

    def __init__(
        self,
        program: Program,
        target: Target | None = None,
        takes_pointers: bool = False,
        env: ShapeEnv | None = None,
        aliases: Aliases = (),
    ) -> None:
        self.target, self.takes_pointers, self.env = target or host(), takes_pointers, env
        self.arguments, stages, results = lower(simplify(program, SUBSTITUTES), aliases)
        stages = coalesce(fuse(stages), results)
        self.work = total_work(stages)
        self.statements = schedule(merge_rows(stages, CacheBlocking()), self.target)
        statements = list(walk(self.statements))
        self.kernels = [each for each in statements if isinstance(each, Kernel)]
        loops = [each for each in statements if isinstance(each, Loop) and each.parallel]
        self.timers = len(self.kernels) + len(loops)
        self.is_parallel = bool(loops) or any(kernel.parallel for kernel in self.kernels)
        self.callbacks = [each for each in statements if isinstance(each, Callback)]
        self.memory = Memory(self.statements)
        self.nbytes = self.memory.arena_bytes + self.memory.scratch_bytes * self.target.threads
        buffers = (buffer for statement in statements for buffer in statement.buffers())
        constants = dict.fromkeys(buffer for buffer in buffers if buffer.data is not None)
        self.constants = {buffer: number for number, buffer in enumerate(constants)}

    def module(self, timers: int = 0) -> Module:
        return emit_plan(self, timers)

    def compiled(self, module: Module | None = None) -> Artifact:
        module = module or self.module()
        constants = [each.data.tobytes() for each in self.constants if each.data is not None]
        variables, nbytes = (len(self.env.variables), 0) if self.env else (0, self.nbytes)
        code = object_code(pieces_of(module, min(self.target.threads, _MOST_PIECES)), self.target)
        return Artifact(code, constants, nbytes, self.is_parallel, variables, len(module.sizes))
