"""A program's plan for this processor, and the machine code that is made of it."""

from collections.abc import Collection

from dlplugins.backends.cpu.artifact import Artifact
from dlplugins.backends.cpu.blocking import CacheBlocking
from dlplugins.backends.cpu.dots import dots_of
from dlplugins.backends.cpu.jit import object_code
from dlplugins.backends.cpu.launcher import emit_plan
from dlplugins.backends.cpu.schedule import schedule, schedule_with_steady
from dlplugins.backends.cpu.substitutes import substitutes_for
from dlplugins.backends.cpu.target import Target, host
from dlplugins.backends.interface import PLAIN_CELLS, CellUses
from dlplugins.backends.llvm.builder import Module
from dlplugins.backends.llvm.pieces import pieces_of
from dlplugins.compiler import preparing
from dlplugins.compiler.chunking import chunk
from dlplugins.compiler.coalescing import coalesce
from dlplugins.compiler.dependences import total_work
from dlplugins.compiler.fusion import fuse
from dlplugins.compiler.loop_ir import Barrier, Buffer, Callback, Loop, MemorySpace, Statement, walk
from dlplugins.compiler.lowering.program import lower
from dlplugins.compiler.memory_plan import Kernel, Memory, Scheduled
from dlplugins.compiler.narrow import NarrowTypes
from dlplugins.compiler.row_blocks import merge_rows
from dlplugins.compiler.simplify import simplify
from dlplugins.graph.program import Program
from dlplugins.graph.sizes import ShapeEnv, hint
from dlplugins.graph.spec import INT64

_MOST_PIECES = 4


class Plan:
    """A program as scheduled kernels over planned memory. `env` has its variables, if any."""

    def __init__(
        self,
        program: Program,
        target: Target | None = None,
        takes_pointers: bool = False,
        env: ShapeEnv | None = None,
        cells: CellUses = PLAIN_CELLS,
    ) -> None:
        self.target, self.takes_pointers, self.env = target or host(), takes_pointers, env
        narrow = NarrowTypes(converts=True, multiplied=frozenset(dots_of(self.target)))
        simplified = simplify(program, substitutes_for(narrow))
        self.arguments, stages, results = lower(simplified, cells.aliases, narrow)
        self.cells, kept = cells, Barrier([])
        if cells.steady:
            self.statements, kept = self._with_preparation(stages, results)
        else:
            self.statements = schedule(self._blocked(fuse(chunk(stages)), results), self.target)
        statements = list(walk(self.statements))
        self.kernels = [each for each in statements if isinstance(each, Kernel)]
        loops = [each for each in statements if isinstance(each, Loop) and each.parallel]
        self.timers = len(self.kernels) + len(loops)
        self.is_parallel = bool(loops) or any(kernel.parallel for kernel in self.kernels)
        self.callbacks = [each for each in statements if type(each) is Callback]
        self.memory = Memory([kept, *self.statements, kept])
        kept_bytes = sum(buffer.nbytes for buffer in kept.buffers())
        self.prepares = 4 * kept_bytes > hint(self.memory.arena_bytes)
        """Whether it keeps enough between runs to deserve an arena of its own."""
        self.nbytes = self.memory.arena_bytes + self.memory.scratch_bytes * self.target.threads
        buffers = (buffer for statement in statements for buffer in statement.buffers())
        constants = dict.fromkeys(buffer for buffer in buffers if buffer.data is not None)
        self.constants = {buffer: number for number, buffer in enumerate(constants)}

    def _blocked(
        self, fused: list[Statement], results: set[Buffer], steady: Collection[Buffer] = ()
    ) -> list[Statement]:
        self.work = total_work(fused)
        return merge_rows(coalesce(fused, results, steady), CacheBlocking())

    def _with_preparation(
        self, stages: list[Statement], results: set[Buffer]
    ) -> tuple[list[Scheduled], Barrier]:
        """The statements, and the buffers that must last from one run to the next."""
        weights = [self.arguments[at] for at in self.cells.steady]
        for at in self.cells.halved:
            self.arguments[at].fits_bfloat16 = True
        first, rest, steady = preparing.split(stages, weights)
        fused = fuse([Loop(1, body=first), *chunk(rest)])  # Together, to know what each reads.
        block = fused.pop(next(at for at, each in enumerate(fused) if isinstance(each, Loop)))
        blocked = self._blocked(fused, results, steady)
        body, packing = schedule_with_steady(blocked, self.target, steady)
        self.arguments.append(Buffer(1, INT64, MemorySpace.ARGUMENT))
        stamping, is_stale = preparing.staleness(self.arguments[-1])
        preparation = schedule([block, *packing], self.target)
        made = dict.fromkeys(buffer for each in walk(preparation) for buffer in each.buffers())
        used = {buffer for each in walk(body) for buffer in each.buffers()}
        start = [*schedule([stamping], self.target), Loop(1, body=preparation, guard=is_stale)]
        return [*start, *body], Barrier([buffer for buffer in made if buffer in used])

    def module(self, timers: int = 0) -> Module:
        return emit_plan(self, timers)

    def compiled(self, module: Module | None = None) -> Artifact:
        module = module or self.module()
        constants = [each.data.tobytes() for each in self.constants if each.data is not None]
        variables, nbytes = (len(self.env.variables), 0) if self.env else (0, self.nbytes)
        code = object_code(pieces_of(module, min(self.target.threads, _MOST_PIECES)), self.target)
        uses = bool(self.cells.aliases), self.prepares
        return Artifact(
            code, constants, nbytes, self.is_parallel, variables, len(module.sizes), *uses
        )
