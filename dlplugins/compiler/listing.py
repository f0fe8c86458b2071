"""Scheduled statements as text, a line for each kernel."""

from collections.abc import Iterator, Sequence

from toolz import unique

from dlplugins.compiler.loop_ir import Callback, Item, Loop, Routine, Stage, functions
from dlplugins.compiler.memory_plan import Kernel, Scheduled
from dlplugins.graph.sizes import hint
from dlplugins.graph.spec import BOOL


def listing(
    body: Sequence[Scheduled], seconds: Iterator[float] | None, depth: int = 1
) -> Iterator[str]:
    indent = "  " * depth
    for statement in body:
        if isinstance(statement, Loop):
            if statement.parallel:
                yield f"{indent}{time_column(seconds)}{statement.length} parallel blocks of rows"
            elif statement.guard or statement.length != 1:
                yield indent + describe_loop(statement)
            yield from listing(statement.body, seconds, depth + 1)
        elif isinstance(statement, Callback):
            yield f"{indent}{statement.name}{'' if isinstance(statement, Routine) else ', in Python'}"
        else:
            yield indent + time_column(seconds) + _describe_kernel(statement)


def time_column(seconds: Iterator[float] | None) -> str:
    return f"{next(seconds) * 1e6:9.1f} us  " if seconds else ""


def _describe_kernel(kernel: Kernel) -> str:
    what = "pack a factor" if kernel.stage is None else describe_stage(kernel.stage)
    nests = (nest for part in kernel.parts for nest in part.nests)
    nest = max(nests, key=lambda nest: hint(nest.stage.outputs * nest.stage.depth))
    rows, columns = nest.stage.extents[nest.stage.rank - 2 : nest.stage.rank]
    notes = [f"tile {rows}x{columns}"] * (rows > 1) + [f"{kernel.tasks} tasks"] * kernel.parallel
    return what + (f" ({', '.join(notes)})" if notes else "")


def describe_loop(loop: Loop[Item]) -> str:
    if loop.guard and loop.guard.dtype == BOOL:
        return "while loop" if loop.is_while else "branch"
    return f"loop of {'up to ' * bool(loop.guard)}{loop.length} steps"


def describe_stage(stage: Stage) -> str:
    shape, stores = list(stage.extents[: stage.rank]), " ".join(unique(functions(stage.values)))
    if stage.body is None:
        return f"{shape} {stores or 'copy'}"
    terms = " ".join(unique(functions([stage.body]))) or "values"
    reduction = f"{shape} {stage.combine} over {list(stage.extents[stage.rank :])} of {terms}"
    return f"{reduction}, then {stores}" if stores else reduction
