"""Follows weights through a program, and into its bodies, for as long as they keep their axes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from dlplugins.graph.op import INPUT, Op
from dlplugins.graph.op_types import Composite, Elementwise, bundle, identity, pick
from dlplugins.graph.program import Instruction, Program
from dlplugins.graph.spec import Shape, is_complex
from dlplugins.ops import complex_parts, elementwise, shapes
from dlplugins.ops.batching import is_map
from dlplugins.ops.branches import cond_op
from dlplugins.ops.indexing import gather
from dlplugins.ops.loops import scan_op
from dlplugins.ops.repeats import while_op

Axes = tuple[int | None, ...]
CALLS: set[Op] = set()
"""The operations whose results are those of their `body` on their operands."""


class View(NamedTuple):
    """A value that is a weight, a part of one, or a function of each of its entries."""

    weight: int
    """Its position among the inputs of the outermost program."""
    axes: Axes
    """For each axis of the value, the weight's."""
    around: Axes = ()
    """For each loop or map that it is within, the weight's axis which that runs along, if any."""
    is_exact: bool = True
    """Whether its delta is the weight's, rearranged."""
    is_picked: bool = False
    """Whether indexing has taken one position of an axis."""
    is_complex: bool = False

    @property
    def mapped(self) -> frozenset[int]:
        return frozenset(axis for axis in self.around if axis is not None)


Views = tuple[View, ...]
Body = tuple[Program, tuple[Views, ...]]
"""A program, and what its inputs are."""


def of_inputs(program: Program, is_weight: Sequence[bool]) -> Body:
    """Vectors and scalars are not followed."""
    return program, tuple(
        (View(at, tuple(range(len(spec.shape))), is_complex=is_complex(spec)),)
        if is_weight[at] and len(spec.shape) > 1
        else ()
        for at, spec in enumerate(program.input_specs)
    )


@lru_cache(maxsize=64)
def views_in(program: Program, inputs: tuple[Views, ...]) -> list[Any]:
    """`Views` for each slot, or a list of them where that is a bundle."""
    given, found = iter(inputs), list[Any]()
    for instruction in program.instructions:
        operands = [found[slot] for slot in instruction[1]]
        if instruction[0] is INPUT:
            found.append(next(given))
        else:
            found.append(_result(program, instruction, operands) if any(operands) else ())
    return found


def bodies(program: Program, instruction: Instruction, operands: Sequence[Views]) -> list[Body]:
    """Those that an instruction runs. The inside of a built-in function with a rule is its own."""
    op, slots, params, _ = instruction
    named, given = dict(params), tuple(operands)
    if op is cond_op:
        return [(side, given[1:]) for side in named.values()]
    if is_map(op):
        return [(named["body"], tuple(map(_within, given, named["mapped"])))]
    if op is scan_op:
        start, end = named["carries"], named["carries"] + named["sequences"]
        given = tuple(_within(x, start <= at < end) for at, x in enumerate(given))
        return [_with_steady_carries(named["body"], given, start)]
    if op is while_op:
        given = tuple(_within(x, False) for x in given)
        return [_with_steady_carries(named["body"], given, len(named["body"].outputs))]
    if op in CALLS:
        return [(named["body"], given)]
    if isinstance(op, Composite) and (
        not op.has_own_derivative or op.is_traced_for_shapes or "body" in named
    ):
        return [(op.body(program.specs_at(slots), params), given)]
    return []


def _within(views: Views, is_walked: bool) -> Views:
    return tuple(
        x._replace(axes=x.axes[is_walked:], around=(*x.around, x.axes[0] if is_walked else None))
        for x in views
    )


def _with_steady_carries(body: Program, inputs: tuple[Views, ...], carries: int) -> Body:
    """A carry is the weight itself only if every turn hands it on."""
    while True:
        views = views_in(body, inputs)
        kept = [
            tuple(x if x in views[slot] else x._replace(is_exact=False) for x in own)
            for own, slot in zip(inputs[:carries], body.outputs, strict=False)
        ]
        if tuple(kept) == inputs[:carries]:
            return body, inputs
        inputs = (*kept, *inputs[carries:])


def _result(program: Program, instruction: Instruction, operands: list[Any]) -> Any:
    op, slots, params, spec = instruction
    first, named, specs = operands[0], dict(params), program.specs_at(slots)
    if op is bundle:
        return operands
    if op is pick:
        return first[named["part"]]
    if op in (identity, elementwise.to_bfloat16):
        return first
    if op is elementwise.astype:
        return first if spec.dtype.kind == "f" else ()
    if op is shapes.transpose:
        return tuple(x._replace(axes=tuple(x.axes[at] for at in named["axes"])) for x in first)
    if op is shapes.reshape:
        return _reshaped(first, specs[0].shape, spec.shape)
    if op is shapes.select:
        is_picked = any(
            new == 1 != old for old, new in zip(specs[0].shape, spec.shape, strict=True)
        )
        return first if spec.shape == specs[0].shape else _inexact(first, is_picked)
    if op is gather:
        added = (None,) * (len(spec.shape) - len(specs[0].shape) + len(slots) - 1)
        parts = (x._replace(axes=added + x.axes[len(slots) - 1 :]) for x in first)
        return _inexact(tuple(parts), is_picked=True)
    if op in (complex_parts.real, complex_parts.imag, complex_parts.joined):
        whole = (own for own, x in zip(operands, specs, strict=True) if x.shape == spec.shape)
        return _inexact(tuple(x._replace(is_complex=True) for own in whole for x in own))
    if isinstance(op, Elementwise) and op.differentiable and spec.dtype.kind == "f":
        pairs = list(zip(operands, specs, strict=True))
        # Data that a weight is added to, as positions are to tokens, is no longer that weight.
        if op is elementwise.add and any(each.shape and not own for own, each in pairs):
            return ()
        return _inexact(tuple(x for own, each in pairs if each.shape == spec.shape for x in own))
    if op in CALLS or (isinstance(op, Composite) and op is not while_op and not is_map(op)):
        for body, inputs in bodies(program, instruction, operands):
            results = [views_in(body, inputs)[slot] for slot in body.outputs]
            if op in CALLS:
                return results
            is_exact = isinstance(results[0], list) or not op.has_own_derivative  # type: ignore[attr-defined]
            return results[0] if is_exact else _inexact(results[0])
    return ()


def _inexact(views: Views, is_picked: bool = False) -> Views:
    changed = (x._replace(is_exact=False, is_picked=x.is_picked or is_picked) for x in views)
    return tuple(dict.fromkeys(changed))


def _reshaped(views: Views, old: Shape, new: Shape) -> Views:
    """They survive only the coming and going of axes of length 1."""
    if old == new:
        return views
    before, after = ([at for at, n in enumerate(shape) if n != 1] for shape in (old, new))
    if [old[at] for at in before] != [new[at] for at in after]:
        return ()
    source = dict(zip(after, before, strict=True))
    return tuple(
        x._replace(
            axes=tuple(x.axes[source[at]] if at in source else None for at in range(len(new)))
        )
        for x in views
    )
