"""A CUDA plan as text, a line for each launch and each of its parts."""

import time
from collections.abc import Iterator

from dlplugins.backends.cuda.executable import Cells, Executable
from dlplugins.backends.cuda.launches import Blocks, Scheduled, within
from dlplugins.backends.cuda.mapping import Nest
from dlplugins.backends.cuda.plan import Plan
from dlplugins.backends.cuda.products import Gemm
from dlplugins.backends.cuda.workspace import Workspace
from dlplugins.backends.interface import Values
from dlplugins.compiler.listing import describe_loop, describe_stage, time_column
from dlplugins.compiler.loop_ir import Callback, Loop

_REPEATS = 50

Rehearsal = tuple[Executable, Cells, Values]


def describe(plan: Plan, rehearsal: Rehearsal | None) -> Iterator[str]:
    yield f"memory: {plan.memory.arena_bytes:,} bytes of temporaries"
    seconds = _profile(*rehearsal) if rehearsal and not plan.calls_python else None
    total = f", {sum(seconds) * 1e6:,.1f} us in all" if seconds else ""
    yield f"kernels: {plan.actions}{total}"
    yield from _lines(plan.statements, iter(seconds) if seconds else None, "  ")


def _profile(executable: Executable, cells: Cells, arguments: Values) -> list[float]:
    """The seconds of each outermost statement, when a graph repeats it."""
    gpu, plan, seconds = executable.gpu, executable.plan, []
    with gpu:
        workspace, stream = Workspace(plan, gpu), gpu.stream()
        arena = gpu.take_arena(plan.memory.arena_bytes)
        addresses = executable.addresses(cells, workspace, arena.address)
        _borrowed = workspace.take(arguments, addresses)
        for statement in plan.statements:
            repeats = 1 if isinstance(statement, Loop) else _REPEATS
            actions = [a for a in executable.actions([statement], addresses) if callable(a)]
            for action in actions:  # cuBLAS sets itself up at its first call.
                action(stream)
            graph, times = gpu.captured(actions * repeats), []
            for _ in range(5):
                start = time.perf_counter()
                graph(stream)
                stream.synchronize()
                times.append((time.perf_counter() - start) / repeats)
            seconds.append(min(times))
    return seconds


def _lines(body: list[Scheduled], seconds: Iterator[float] | None, indent: str) -> Iterator[str]:
    for statement in body:
        start = indent + time_column(seconds)
        below = " " * (len(start) + 2)
        if isinstance(statement, Loop):
            yield start + describe_loop(statement)
            yield from _lines(statement.body, None, below)
        elif isinstance(statement, Callback):
            yield f"{start}{statement.name}, in Python"
        elif isinstance(statement, Gemm):
            shape = [statement.batch] * (statement.batch > 1) + [statement.columns, statement.rows]
            yield f"{start}{shape} add over [{statement.depth}] of multiply, by cuBLAS"
        else:
            yield f"{start}kernel of {statement.blocks} blocks"
            for part in statement.parts:
                yield from (below + line for line in _part_lines(part))


def _part_lines(part: Nest | Blocks) -> Iterator[str]:
    if isinstance(part, Nest):
        yield f"{part.tasks} for {describe_stage(part.stage)}"
        return
    yield f"{part.tasks} that each run"
    _, *members = within([part.loop])
    for member in members:
        if isinstance(member, Nest):
            yield "  " + describe_stage(member.stage)
        else:
            count = sum(isinstance(each, Nest) for each in within([member]))
            yield f"  {describe_loop(member)}, over the next {count}"
