"""Recovers the batch axis: one graph for every size, from traces at several.

The traces must be the same operators, and each constant that differs must follow a formula.
"""

from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from dlplugins.graph.arrays import Array
from dlplugins.graph.node import Node, births
from dlplugins.graph.op import as_node, input_node
from dlplugins.graph.op_types import unbundled
from dlplugins.graph.program import Graph, Program, flatten
from dlplugins.graph.spec import INT64, Spec
from dlplugins.onnx.fitting import FITTED_SIZES, Formula, fit, reproduces
from dlplugins.onnx.lowering import branch, lower, lowered_since
from dlplugins.onnx.numbers import with_numbers_seen
from dlplugins.onnx.operators import ExportError, holds_array, int64s, operator, operator_named
from dlplugins.onnx.signature import Signature
from dlplugins.onnx.tracing import Trace

# Here axes shrink to length 1, and so broadcast and squeeze. Each may have a graph of its own.
_SMALL_SIZES = (1, 2)
# Odd and even, prime and round, and far enough apart to cross a limit such as `x[:256]`.
_LARGE_SIZES = (16, 97, 1024, 10_080)
# A size is not tried if the constants look set to grow by more bytes than this.
_MOST_GROWTH = 80_000_000
# A larger number in the model's code is taken for a seed or a mask, and not for a batch size.
_LARGEST_SIZE = 2**24
_CURE = "To export for the example's shapes alone, pass `batch_axes=None`."


class Exported(NamedTuple):
    graph: Graph
    output_names: list[str]
    output_shapes: list[tuple[int | str | None, ...]]
    """An extent that varies is "batch", or None if it is not the batch size itself."""


def _outline(program: Program) -> list[object]:
    """Each instruction without its extents, and then the outputs."""
    rows = [
        (
            op,
            slots,
            [(name, _outline(x) if isinstance(x, Program) else x) for name, x in params],
            (len(spec.shape), spec.dtype) if isinstance(spec, Spec) else None,
        )
        for op, slots, params, spec in program.instructions
    ]
    return [*rows, program.outputs]


def _difference(first: Trace, other: Trace) -> list[Node] | None:
    """None if only their arrays differ. Else the nodes from where they part, which may be none."""
    rows = zip_longest(_outline(first.graph.program), _outline(other.graph.program))
    for slot, (mine, theirs) in enumerate(rows):
        if mine != theirs:
            return first.graph.nodes[slot:] + other.graph.nodes[slot:]
    for one, another in zip(first.graph.inputs, other.graph.inputs, strict=True):
        if one.source is not another.source and not holds_array(one) & holds_array(another):
            return []
    return None if first.output_names == other.output_names else []


def _refusal(message: str, suspects: list[Node]) -> ExportError:
    return ExportError(message, next((node.origin for node in suspects if node.origin), None))


def _sizes_beyond(numbers: set[int]) -> list[int]:
    """The code may compare the batch size with any of its `numbers`, so both sides are tried."""
    near = {n + by for n in numbers for by in (-1, 0, 1)}.union(_LARGE_SIZES)
    return sorted(size for size in near if FITTED_SIZES[-1] < size <= _LARGEST_SIZE)


def _traces(trace: Callable[[int], Trace], example: Trace) -> Iterator[Trace]:
    def at(size: int) -> Trace | None:
        try:
            return trace(size)
        except ExportError:
            raise
        except Exception as error:
            if size not in FITTED_SIZES:
                return None  # The model has no result there for the file to match.
            raise ExportError(
                f"The model takes a batch of {example.batch}, but not one of {size}: {error}\n"
                "  If an input has its batch on another axis, or has none, say so in `batch_axes`. "
                + _CURE
            ) from error

    first, numbers = with_numbers_seen(lambda: at(FITTED_SIZES[0]))
    assert first is not None
    yield first
    growth_per_row = 0.0
    for size in (*FITTED_SIZES[1:], *_SMALL_SIZES, *_sizes_beyond(numbers)):
        if size > _LARGE_SIZES[0] and size * growth_per_row > _MOST_GROWTH:
            break
        if traced := example if size == example.batch else at(size):
            yield traced
            growth_per_row = (traced.data_size - first.data_size) / size
    yield example


def _constants(traces: dict[int, Trace], at: int, is_shape: bool) -> dict[int, Array]:
    samples = {size: each.graph.inputs[at].source for size, each in traces.items()}
    if is_shape:  # `Reshape` can work out one extent by itself.
        varies = np.ptp([x for size, x in samples.items() if size not in _SMALL_SIZES], axis=0) > 0
        if varies.sum() == 1:
            alike = {size: x for size, x in samples.items() if x.shape == varies.shape}
            samples |= {size: np.where(varies, -1, x) for size, x in alike.items()}
    return samples


def _formulas(traces: dict[int, Trace]) -> tuple[dict[int, Formula], set[int]]:
    """One for each array among the inputs, and the sizes that they all serve."""
    graph, served, formulas = traces[FITTED_SIZES[0]].graph, set(traces), {}
    shapes = {node.operands[1] for node in graph.nodes if node.op is operator_named("Reshape")}
    for at, leaf in enumerate(graph.inputs):
        if not holds_array(leaf):
            continue
        samples = _constants(traces, at, leaf in shapes)
        small = {size: samples.pop(size) for size in _SMALL_SIZES if size in samples}
        if (formula := fit(samples)) is None:
            raise _refusal(
                f"A constant, {leaf.spec} for a batch of {FITTED_SIZES[0]}, changes from call to "
                f"call, or with the batch size in a way that cannot be exported. {_CURE}",
                [node for node in graph.nodes if leaf in set(node.operands)],
            )
        formulas[at] = formula
        served -= {n for n, x in small.items() if not reproduces(formula, {n: x}, leaf.dtype)}
    return formulas, served


def _batch_size(signature: Signature, inputs: list[Node]) -> Node:
    axes = zip(inputs, (each.batch_axis for each in signature.inputs), strict=True)
    x, axis = next((node, axis) for node, axis in axes if axis is not None)
    extent = operator("Shape", Spec((1,), INT64), x, start=axis, end=axis + 1)
    return lowered_since(extent.birth, operator("Squeeze", Spec((), INT64), extent, int64s([0])))


def _output_shapes(traces: dict[int, Trace]) -> list[tuple[int | str | None, ...]]:
    def extent(values: tuple[int, ...]) -> int | str | None:
        return values[0] if len(set(values)) == 1 else "batch" if values == tuple(traces) else None

    outputs = zip(*(each.graph.program.output_specs for each in traces.values()), strict=True)
    return [tuple(map(extent, zip(*(x.shape for x in specs), strict=True))) for specs in outputs]


def _require_alike_outputs(first: Trace, small: Trace) -> None:
    mine, theirs = (each.graph.program.output_specs for each in (first, small))
    kinds = [[(len(spec.shape), spec.dtype) for spec in specs] for specs in (mine, theirs)]
    if kinds[0] != kinds[1] or first.output_names != small.output_names:
        raise ExportError(
            f"The model gives {', '.join(map(str, mine))} for a batch of {first.batch}, but "
            f"{', '.join(map(str, theirs))} for a batch of {small.batch}, and an ONNX output has "
            f"one rank and dtype. If it calls `squeeze`, give that an axis. {_CURE}"
        )


def for_any_batch(trace: Callable[[int], Trace], example: Trace, signature: Signature) -> Exported:
    traces: dict[int, Trace] = {}
    alike: dict[int, Trace] = {}
    for traced in _traces(trace, example):
        traces[traced.batch] = traced
        first = traces[FITTED_SIZES[0]]
        if (suspects := _difference(first, traced)) is None:
            alike[traced.batch] = traced
        elif traced.batch not in _SMALL_SIZES:
            raise _refusal(
                f"The model builds one graph for a batch of {first.batch}, and another for a batch "
                f"of {traced.batch}, as a Python loop or branch on `len(x)` does. {_CURE}",
                suspects,
            )
    formulas, served = _formulas(alike)
    inputs = first.graph.inputs[: len(signature.inputs)]
    batch, start = _batch_size(signature, inputs), next(births)
    leaves = list(first.graph.inputs)
    for at, formula in formulas.items():
        leaves[at] = _built(formula, batch)
    roots = lower(first.graph.program, leaves)
    for size in sorted(traces.keys() - served):
        _require_alike_outputs(first, traces[size])
        program, _, own = traces[size].graph
        test = lowered_since(next(births), batch == size)
        either = branch(test, lower(program, inputs + own[len(inputs) :]), roots, start)
        roots = list(map(as_node, unbundled(either, len(roots))))
    return Exported(flatten(roots, inputs), first.output_names, _output_shapes(traces))


def _built(formula: Formula, batch: Node) -> Node:
    start, value = next(births), formula(batch)
    if isinstance(value, Node):
        return lowered_since(start, value)
    return input_node(Spec(value.shape, value.dtype), value)


def for_one_batch(first: Trace, second: Trace) -> Exported:
    """Two calls must agree, or the file would freeze something that changes."""
    pairs = zip(first.graph.inputs, second.graph.inputs, strict=False)
    alike = (a.source.tobytes() == b.source.tobytes() for a, b in pairs if holds_array(a))
    if _difference(first, second) is not None or not all(alike):
        raise ExportError("The model changes from call to call, which an ONNX file cannot.")
    return Exported(first.graph, first.output_names, _output_shapes({first.batch: first}))
