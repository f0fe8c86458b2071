"""A plan as text, a line for each kernel."""

from collections.abc import Iterator, Sequence
from typing import Any

from dlplugins.compiler.loop_ir import Apply, Callback, Loop, Stage, subexpressions
from dlplugins.compiler.memory_plan import Kernel


def listing(steps: Sequence[Any], seconds: Iterator[float] | None, depth: int = 1) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Loop) and step.parallel:
            yield f"{'  ' * depth}{time_column(seconds)}{step.length} parallel blocks of rows"
            yield from listing(step.body, seconds, depth + 1)
        elif isinstance(step, Loop):
            if step.guard or step.length > 1:
                yield "  " * depth + ("branch" if step.guard else f"loop of {step.length} steps")
            yield from listing(step.body, seconds, depth + 1)
        elif isinstance(step, Callback):
            yield f"{'  ' * depth}{step.name}, in Python"
        else:
            yield "  " * depth + time_column(seconds) + _describe_kernel(step)


def time_column(seconds: Iterator[float] | None) -> str:
    return f"{next(seconds) * 1e6:9.1f} us  " if seconds else ""


def _describe_kernel(kernel: Kernel) -> str:
    what = "pack a factor" if kernel.stage is None else describe_stage(kernel.stage)
    nest = max(
        (nest for part in kernel.parts for nest in part.nests),
        key=lambda nest: nest.stage.outputs * nest.stage.depth,
    )
    rows, columns = nest.stage.extents[nest.stage.rank - 2 : nest.stage.rank]
    notes = [f"tile {rows}x{columns}"] * (rows > 1) + [f"{kernel.tasks} tasks"] * kernel.parallel
    return what + (f" ({', '.join(notes)})" if notes else "")


def describe_stage(stage: Stage) -> str:
    def functions(*exprs: Any) -> str:
        parts = (part for expr in exprs for part in subexpressions(expr))
        return " ".join(dict.fromkeys(part.function for part in parts if isinstance(part, Apply)))

    shape = list(stage.extents[: stage.rank])
    stores = functions(*(store.value for store in stage.stores))
    if stage.body is None:
        return f"{shape} {stores or 'copy'}"
    reduction = f"{shape} {stage.combine} over {list(stage.extents[stage.rank :])}"
    return f"{reduction} of {functions(stage.body) or 'values'}" + (
        f", then {stores}" if stores else ""
    )
