"""`explain`: how a layer would be trained, as text."""

from collections.abc import Iterator, Sequence
from typing import Any

from dlplugins.core.errors import ArgumentError, UnsupportedError
from dlplugins.graph.cell import LOCK
from dlplugins.graph.node import Node
from dlplugins.graph.spec import Value
from dlplugins.machines.kernel import Apply, Loop, Stage, subexpressions
from dlplugins.machines.tiers import WARM_UP_RUNS
from dlplugins.plugins.gradient import Gradient
from dlplugins.plugins.step import Step


def explain(layer: Any) -> str:
    """Which machine trains `layer`, its kernels and memory, and what keeps any of it in Python.

    It runs no step, and changes nothing.
    """
    if not isinstance(layer, Node) or layer.hp is None:
        raise ArgumentError(f"`explain` takes a layer, not {layer!r}.")
    with LOCK:
        step = Step(layer.hp, layer)
        heading = (
            f"{layer!r}: {len(step.formula.program)} nodes, {len(step.weights)} trainable weights"
        )
        return "\n".join([heading, *_lines(step)])


def _lines(step: Step) -> Iterator[str]:
    if step.is_taped:
        yield "machine: numpy, since a plugin's own `DeepLearning` instance takes part"
        return
    obstacles = list(dict.fromkeys(step.obstacles()))
    if obstacles:
        yield f"update: in Python, since these are not `@fusible`: {', '.join(obstacles)}"
    elif any("after_deltas" in hp.hooks.implemented for hp in step.contexts):
        yield "update: a second native call, after the `after_deltas` hooks"
        obstacles = ["after_deltas"]
    else:
        yield "update: fused into the step"
    gradient = Gradient(step.hp, step.formula, len(step.roots), step.weights)
    job, body = (
        (gradient.job(), gradient.body) if obstacles or not step.job else (step.job, step.body)
    )
    if step.hp.machine == "numpy" or job.obstacle:
        yield "machine: numpy" + (f", since {job.obstacle}" if job.obstacle else "")
        return
    arguments: Sequence[Value] = step.formula.arguments
    from dlplugins.machines.cpu.machine import Plan, host  # LLVM takes long to import.

    try:
        plan = Plan(job.trace(body, arguments).program, host())
    except UnsupportedError as error:
        yield f"machine: numpy. {error}"
        return
    if step.hp.machine == "native" or job.compiled():
        yield f"machine: native ({host().cpu}, {host().threads} threads)"
    else:
        yield f"machine: numpy for now; it compiles once it repeats, usually after {WARM_UP_RUNS} runs"
    yield f"memory: {plan.nbytes:,} bytes of temporaries"
    yield f"kernels: {len(plan.kernels)}, for these stages"
    yield from _stage_lines(plan.stages, indent="  ")


def _stage_lines(steps: Sequence[Any], indent: str) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Loop):
            yield f"{indent}loop of {step.length} steps"
            yield from _stage_lines(step.body, indent + "  ")
        else:
            yield indent + describe_stage(step)


def describe_stage(stage: Stage) -> str:
    def functions(*exprs: Any) -> str:
        parts = (part for expr in exprs for part in subexpressions(expr))
        return ", ".join(dict.fromkeys(part.function for part in parts if isinstance(part, Apply)))

    shape = list(stage.extents[: stage.rank])
    stores = functions(*(store.value for store in stage.stores))
    if stage.body is None:
        return f"{shape} {stores or 'copy'}"
    reduction = f"{shape} {stage.combine} over {list(stage.extents[stage.rank :])}"
    return (
        reduction
        + f" of {functions(stage.body) or 'values'}"
        + (f", then {stores}" if stores else "")
    )
