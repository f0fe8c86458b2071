"""A plan as text, a line for each launch and each of its parts."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from dlplugins.backends.cuda.executable import Executable
from dlplugins.backends.cuda.gpu import DeviceArray
from dlplugins.backends.cuda.launches import Blocks, within
from dlplugins.backends.cuda.mapping import Nest
from dlplugins.backends.cuda.plan import Plan
from dlplugins.backends.cuda.products import Product
from dlplugins.backends.cuda.workspace import Workspace
from dlplugins.compiler.listing import describe_stage, time_column
from dlplugins.compiler.loop_ir import Callback, Loop
from dlplugins.graph.spec import Value

_REPEATS = 50

Rehearsal = tuple[Executable, Sequence[DeviceArray], Sequence[Value]]


def describe(plan: Plan, rehearsal: Rehearsal | None) -> Iterator[str]:
    yield f"memory: {plan.memory.arena_bytes:,} bytes of temporaries"
    seconds = _profile(*rehearsal) if rehearsal and not plan.calls_python else None
    total = f", {sum(seconds) * 1e6:,.1f} us in all" if seconds else ""
    yield f"kernels: {plan.actions}{total}"
    yield from _lines(plan.steps, iter(seconds) if seconds else None, "  ")


def _profile(
    executable: Executable, cells: Sequence[DeviceArray], arguments: Sequence[Value]
) -> list[float]:
    """The seconds of each outermost step, when a graph repeats it."""
    gpu, plan, seconds = executable.gpu, executable.plan, []
    with gpu:
        space, stream = Workspace(plan, gpu), gpu.stream()
        arena = gpu.take_arena(plan.memory.arena_bytes)
        addresses = executable.addresses(cells, space, arena.address)
        _borrowed = space.take(arguments, addresses)
        for step in plan.steps:
            repeats = 1 if isinstance(step, Loop) else _REPEATS
            actions: list[Any] = list(executable.actions([step], addresses))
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


def _lines(steps: Sequence[Any], seconds: Iterator[float] | None, indent: str) -> Iterator[str]:
    for step in steps:
        start = indent + time_column(seconds)
        below = " " * (len(start) + 2)
        if isinstance(step, Loop):
            yield start + _kind_of(step)
            yield from _lines(step.body, None, below)
        elif isinstance(step, Callback):
            yield f"{start}{step.name}, in Python"
        elif isinstance(step, Product):
            shape = [step.batch] * (step.batch > 1) + [step.columns, step.rows]
            yield f"{start}{shape} add over [{step.depth}] of multiply, by cuBLAS"
        else:
            yield f"{start}kernel of {step.blocks} blocks"
            for part in step.parts:
                yield from (below + line for line in _part_lines(part))


def _kind_of(loop: Loop) -> str:
    return "branch" if loop.guard else f"loop of {loop.length} steps"


def _part_lines(part: Nest | Blocks) -> Iterator[str]:
    if isinstance(part, Nest):
        yield f"{part.tasks} for {describe_stage(part.stage)}"
        return
    yield f"{part.tasks} that each run"
    for step in within(part.loop.body):
        if isinstance(step, Nest):
            yield "  " + describe_stage(step.stage)
        else:
            count = sum(isinstance(each, Nest) for each in within(step.body))
            yield f"  {_kind_of(step)}, over the next {count}"
