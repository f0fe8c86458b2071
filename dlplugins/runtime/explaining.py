"""`explain`: how a layer is trained or predicted, as text."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
from toolz import unique

from dlplugins.backends.interface import Traced
from dlplugins.core.errors import ArgumentError
from dlplugins.core.origins import describe_origin
from dlplugins.core.trees import flatten_tree
from dlplugins.graph.node import Node
from dlplugins.graph.sizes import varies
from dlplugins.graph.spec import parts_of
from dlplugins.runtime import policy, serving
from dlplugins.runtime.computation import Computation
from dlplugins.runtime.evaluation import Prediction
from dlplugins.runtime.families import SizedCall
from dlplugins.runtime.native_call import NativeCall
from dlplugins.runtime.serving import Stage
from dlplugins.runtime.step import NO_AUX, Step

_MOST_PROMOTIONS = 5


def explain(
    layer: object,
    *,
    profile: bool = False,
    train: bool | None = None,
    only: object = None,
    aux: object = NO_AUX,
) -> str:
    """Which machine runs `layer`, its sizes, kernels and memory, and what keeps any of it in Python.

    It describes `layer.train(only=only, aux=aux)`; or `layer.predict()`, if that is all that the
    graph has been used for. `train` chooses between them. With `profile`, it also times each kernel;
    within parallel blocks, over all threads together. It takes no step, and changes nothing.
    """
    if not isinstance(layer, Node) or layer.hp is None:
        raise ArgumentError(f"`explain` takes a layer, not {layer!r}.")
    if only is not None or aux is not NO_AUX:
        if train is not None and not train:
            raise ArgumentError("`only` and `aux` belong to a step, so `train` cannot be False.")
        train = True
    hp, computation = layer.hp, Computation([layer])

    def lines() -> Iterator[str]:
        jobs = serving.jobs_like(hp.executor, computation)
        is_predicted = bool(jobs) and not any(job.usage.trains for job in jobs)
        if (layer.dtype.kind == "f" and not is_predicted) if train is None else train:
            return _step_lines(Step(hp, layer, only, aux), profile)
        return _prediction_lines(serving.prediction_like(hp, computation, jobs), profile)

    others = [x for x in flatten_tree(aux)[0] if isinstance(x, Node)]
    whole = Computation([layer, *others]) if others else computation
    return f"{layer!r}: " + serving.unnoticed(hp.executor, whole, lambda: "\n".join(lines()))


def _prediction_lines(prediction: Prediction, profile: bool) -> Iterator[str]:
    yield f"{len(prediction.computation.program)} nodes"
    yield "update: none, since this is a prediction"
    yield from _stage_lines(serving.prediction_stage(prediction), False, profile)


def _step_lines(step: Step, profile: bool) -> Iterator[str]:
    yield f"{len(step.computation.program)} nodes, {len(step.weights)} trainable weights"
    step.plan()
    stage = serving.step_stage(step)
    is_op_by_op = not stage.code() and serving.runs_op_by_op(step)
    if obstacles := dict.fromkeys(step.obstacles()):
        yield f"update: in Python, since these are not `@fusible`: {', '.join(obstacles)}"
    elif serving.has_hook_between_stages(step):
        yield "update: a second native call, after the `after_deltas` hooks"
    elif is_op_by_op or stage.job is not step.job:
        yield "update: apart for now, and fused into the step once that has repeated"
    else:
        yield "update: fused into the step"
    yield from _stage_lines(stage, is_op_by_op, profile)


def _stage_lines(stage: Stage, is_op_by_op: bool, profile: bool) -> Iterator[str]:
    executor, job, body, computation, keys = stage
    if executor.policy.machine() == "numpy":
        yield "machine: numpy"
        yield from _promotions(computation)
        return
    code = stage.code()
    kernels: Iterable[str] = ()
    if is_op_by_op:
        yield "machine: op by op, on native code for each operation"
    else:
        traced = (code or job.trace(body, [*computation.arguments, *keys])).traced
        sizes, lifted = (code.values, code.lifted) if isinstance(code, SizedCall) else ([], [])
        arguments = [*computation.argument_values({}), *keys, *lifted] if profile else None
        machine, kernels = executor.backend.describe(traced, sizes, arguments)
        yield f"machine: {machine if code else _before_compiling(stage, machine)}"
        yield f"sizes: {_sizes(stage, code)}"
    yield f"compilations: {executor.compilations} in this context"
    yield from _promotions(computation)
    yield from kernels


def _before_compiling(stage: Stage, machine: str) -> str:
    if stage.is_due():
        return f"{machine}, from its next run"
    if stage.job.usage.operations > policy.LARGEST_EAGER:
        return "numpy for now; it is large, and compiles once that would repay"
    return f"numpy for now; it compiles once it repeats, usually after {policy.WARM_UP_RUNS} runs"


def _sizes(stage: Stage, code: NativeCall | SizedCall | None) -> str:
    if isinstance(code, SizedCall):
        values = ", ".join(f"n{at} = {value}" for at, value in enumerate(code.values))
        return f"variable, {_varying(code.traced)}; here {values}"
    family = stage.job.family()
    if not stage.executor.backend.varies_sizes:
        return "fixed, since this machine compiles each shape apart"
    if not stage.job.may_vary:
        return "fixed, since a plugin takes over the step; only its gradients can share their code"
    if family and family.variants.all:
        return f"fixed here; for others, variable {_varying(family.variants.all[0].made.traced)}"
    if family and family.variants.failures:
        return f"fixed, since they could not vary: {family.variants.failures[-1].splitlines()[0]}"
    return "fixed so far"


def _varying(traced: Traced) -> str:
    specs = [str(spec) for spec in traced.program.input_specs if varies(*spec.shape)]
    return f"in the inputs {', '.join(unique(specs))}" if specs else "within the graph"


def _promotions(computation: Computation) -> list[str]:
    """Where float32 becomes float64, unless that only follows from an earlier such place."""

    def holds(node: Node, dtype: type) -> bool:
        return any(part.dtype == dtype and not part.weak for part in parts_of(node.spec))

    widened: set[Node] = set()
    lines: dict[str, None] = {}
    for node in computation.nodes:
        if not holds(node, np.float64):
            continue
        if not widened.isdisjoint(node.operands):
            widened.add(node)
        elif not holds(node, np.float32) and any(holds(x, np.float32) for x in node.operands):
            widened.add(node)
            where = f" at {describe_origin(node.origin)}" if node.origin else ""
            lines[f"precision: float32 becomes float64 in `{node.op.name}`{where}"] = None
    return list(lines)[:_MOST_PROMOTIONS]


def describe_compilations(runs: Iterable[Step | Prediction]) -> str:
    """For a compiled function: how much code serves the runs that its traces make."""

    def serves(run: Step | Prediction) -> tuple[Stage, NativeCall | SizedCall | None]:
        stage = serving.step_stage(run) if isinstance(run, Step) else serving.prediction_stage(run)
        return stage, stage.code()

    found = [serving.unnoticed(x.hp.executor, x.computation, partial(serves, x)) for x in runs]
    shared = {code.call for _, code in found if isinstance(code, SizedCall)}
    exact = {code for _, code in found if isinstance(code, NativeCall)}
    total = sum(executor.compilations for executor in {stage.executor for stage, _ in found})
    return (
        f"Compilations: {len(exact)} in use for fixed sizes and {len(shared)} for sizes that vary, "
        f"of {total} in its context."
    )
