"""A Program as CUDA launches over planned memory. Making one needs no GPU."""

from collections.abc import Sequence
from typing import NamedTuple

from dlplugins.backends.cuda.kernels import emit_kernels
from dlplugins.backends.cuda.launches import Launch, Scheduled
from dlplugins.backends.cuda.schedule import schedule
from dlplugins.backends.cuda.target import Target
from dlplugins.backends.cuda.transfers import transfers_for
from dlplugins.compiler.fusion import fuse
from dlplugins.compiler.loop_ir import Buffer, Callback, Loop, MemorySpace, walk
from dlplugins.compiler.lowering.program import lower
from dlplugins.compiler.memory_plan import Memory
from dlplugins.compiler.simplify import simplify
from dlplugins.graph.program import Program
from dlplugins.ops.statistics import cumsum, cumsum_in_blocks


class _Moved(NamedTuple):
    """A statement that only keeps buffers alive, as they come from the host or go to it."""

    moved: list[Buffer]

    def buffers(self) -> list[Buffer]:
        return self.moved


class Plan:
    """The first `arguments` inputs and `results` outputs belong to a run. The rest are cells,
    but for the last output, which is the check and holds nothing.
    """

    def __init__(self, program: Program, target: Target, arguments: int, results: int) -> None:
        self.target, inputs = target, len(program.input_specs)
        buffers, statements, _ = lower(
            simplify(program, {cumsum: lambda *_, **__: cumsum_in_blocks})
        )
        statements = fuse(statements, joins_scalars=False)
        self.argument_specs = program.input_specs[:arguments]
        self.result_specs = program.output_specs[:results]
        self.cells = buffers[arguments:inputs] + buffers[inputs + results : -1]
        given, returned = buffers[:arguments], buffers[inputs : inputs + results]
        self.transfers = transfers = transfers_for(statements, given, returned)
        self.statements = schedule(statements, target, before=transfers.fetches)
        everything = list(walk(self.statements))
        self.launches = [each for each in everything if isinstance(each, Launch)]
        callbacks = [each for each in everything if isinstance(each, Callback)]
        self.calls_python = bool(callbacks)
        self.left_to_numpy = [each.name for each in callbacks if not each.is_users]
        early = _Moved(list(transfers.uploaded.values()))
        late = _Moved(list(transfers.downloaded.values()))
        for buffer in early.moved + late.moved:
            buffer.space = MemorySpace.ARENA  # Only now, so that no block has taken it for its own.
        self.memory = Memory([early, *self.statements, late])
        used = (buffer for statement in everything for buffer in statement.buffers())
        self.constants = {buffer: buffer.data for buffer in used if buffer.data is not None}
        self.actions = _count_actions(self.statements)
        """How many launches and calls it makes, with its loops unrolled."""

    def kernels(self) -> tuple[str, list[str]]:
        return emit_kernels(self.launches, self.target)


def _count_actions(body: Sequence[Scheduled]) -> int:
    return sum(s.length * _count_actions(s.body) if isinstance(s, Loop) else 1 for s in body)
