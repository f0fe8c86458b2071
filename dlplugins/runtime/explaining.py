"""`explain`: how a layer would be trained, as text."""

from collections.abc import Iterator

from dlplugins.core.errors import ArgumentError
from dlplugins.graph.locking import exclusively
from dlplugins.graph.node import Node
from dlplugins.runtime.gradients import Gradient
from dlplugins.runtime.policy import WARM_UP_RUNS
from dlplugins.runtime.step import Step


def explain(layer: object, *, profile: bool = False) -> str:
    """Which machine trains `layer`, its kernels and memory, and what keeps any of it in Python.

    With `profile`, it also times each kernel; within parallel blocks, over all threads together.
    It takes no step, and changes nothing.
    """
    if not isinstance(layer, Node) or layer.hp is None:
        raise ArgumentError(f"`explain` takes a layer, not {layer!r}.")
    step = Step(layer.hp, layer)
    nodes = len(step.computation.program)
    heading = f"{layer!r}: {nodes} nodes, {len(step.weights)} trainable weights"
    return "\n".join([heading, *exclusively(step.domains, list, _lines(step, profile))])


def _lines(step: Step, profile: bool) -> Iterator[str]:
    step.plan()
    obstacles, policy = list(dict.fromkeys(step.obstacles())), step.hp.executor.policy
    if obstacles:
        yield f"update: in Python, since these are not `@fusible`: {', '.join(obstacles)}"
    elif any("after_deltas" in hp.hooks.implemented for hp in step.contexts):
        yield "update: a second native call, after the `after_deltas` hooks"
        obstacles = ["after_deltas"]
    else:
        yield "update: fused into the step"
    gradient = Gradient(step.hp, step.computation, len(step.roots), step.weights)
    fused = None if obstacles else step.job
    job, body = (fused, step.body) if fused else (gradient.job(), gradient.body)
    if policy.machine() == "numpy":
        yield "machine: numpy"
        return
    traced = job.trace(body, step.computation.arguments).traced
    arguments = step.computation.argument_values({}) if profile else None
    machine, lines = step.hp.executor.backend.describe(traced, [], arguments)
    if policy.compiles_at_once(job.usage) or job.compiled():
        yield f"machine: {machine}"
    else:
        yield f"machine: numpy for now; it compiles once it repeats, usually after {WARM_UP_RUNS} runs"
    yield from lines
