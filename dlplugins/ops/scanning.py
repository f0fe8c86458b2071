"""`scan`: traces a function as one turn of a loop, with the writes and updates that it makes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from dlplugins.core.errors import DerivativeError, ShapeError
from dlplugins.core.trees import unflatten_tree
from dlplugins.graph.cell import Cell, within
from dlplugins.graph.differentiation import active_slots
from dlplugins.graph.guards.observing import observe_pure
from dlplugins.graph.guards.packages import is_users
from dlplugins.graph.node import Node, births
from dlplugins.graph.op import Values, as_node, input_node
from dlplugins.graph.op_types import promoted, unbundled
from dlplugins.graph.program import dependents, flatten, rebuilt
from dlplugins.graph.spec import INT64, Spec, Value, spec_of
from dlplugins.ops.bodies import (
    Body,
    enclosing_bodies,
    enclosing_steps,
    first_layer,
    in_context,
    placeholder,
    traced_body,
    values_like,
    values_of,
)
from dlplugins.ops.effects import Effects, scope
from dlplugins.ops.elementwise import cast
from dlplugins.ops.loops import scan_op
from dlplugins.ops.shapes import arange, integers
from dlplugins.ops.writes import common_spec, conformed, write_all


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    carry: object,
    xs: object = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` along the first axis of `xs`, and stacks each `y`.

    Returns the last carry and the stack. `carry`, `xs` and `y` may be trees, and `f` may use
    weights from outside. `f` is traced, not called at each step. With no `xs`, give `length`.
    """
    starts, carry_structure = values_of(carry)
    sequences, sequence_structure = values_of(xs)
    steps = _common_length(sequences, length)
    like, counter = first_layer(starts + sequences), input_node(Spec((), INT64))
    items = [placeholder(Spec(each.shape[1:], each.dtype), like) for each in sequences]

    outer, since = scope.get(), next(births)
    walked = zip([*items, counter], [*sequences, np.zeros(1, int)], strict=True)
    firsts = {item: partial(_item, sequence, -1 if reverse else 0) for item, sequence in walked}

    def call(held: list[Node]) -> object:
        given = unflatten_tree(carry_structure, held), unflatten_tree(sequence_structure, items)
        turn = partial(within, enclosing_steps, (*enclosing_steps.get(), counter), f, *given)
        return observe_pure(turn, "The function of a scan", [f]).result if is_users(f) else turn()

    # A carry takes the dtype that the steps promote it to, so that `0` can start a float sum.
    # Each cell that a step is found to write is one more carry.
    specs = [spec_of(start) for start in starts]
    cells: dict[Cell, Spec] = {}
    while True:
        held = [placeholder(spec, like) for spec in specs]
        begun = {node: partial(as_node, start) for node, start in zip(held, starts, strict=True)}
        body = Body(counter, None, [], firsts | begun)
        inner = outer and Effects(input_node(outer.token.spec), outer)
        carried = {cell: input_node(spec) for cell, spec in cells.items()}
        pair, writes = traced_body(body, inner, partial(call, held), carried)
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise ShapeError(
                "The function of a scan must return a pair: `carry, y`. `y` may be None."
            )
        following = values_like(pair[0], carry_structure)
        if following is None:
            raise ShapeError("The function of a scan must return a carry of the structure it took.")
        settled = list(map(_carried, specs, map(spec_of, following)))
        written = cells | {
            cell: common_spec(cell, cells.get(cell) or spec_of(cell.read()), spec_of(value))
            for cell, value in writes.items()
        }
        if settled == specs and written == cells:
            break
        specs, cells = settled, written

    outputs, output_structure = values_of(pair[1])
    if body.derivatives:
        _refuse_partial_derivatives(body, held, following, held + items, starts + sequences)
    following = [cast(each, spec.dtype) for each, spec in zip(following, specs, strict=True)]
    roots = [as_node(cast(each, spec_of(each).dtype)) for each in following + outputs]
    starts = [cast(start, spec.dtype) for start, spec in zip(starts, specs, strict=True)]
    roots[:0] = [as_node(conformed(writes.get(c, carried[c]), spec)) for c, spec in cells.items()]
    starts[:0] = [conformed(cell.read(), spec) for cell, spec in cells.items()]
    held[:0] = carried.values()
    if outer and inner:
        # Each variable that the step updates is one more carry, and so is the order of its traces.
        stand_ins = {variable: input_node(variable.spec) for variable in inner.updates}
        changed = [*inner.updates.values(), *[inner.token] * inner.fired]
        copies = rebuilt(changed + roots, stand_ins, since)
        roots = [copies.get(node, node) for node in changed + roots]
        held = [*stand_ins.values(), *[inner.start] * inner.fired, *held]
        starts = [*stand_ins, *[outer.token] * inner.fired, *starts]
    if any(node is counter for node in flatten(roots, held + items).inputs):
        items.append(counter)
        sequences.append(arange(steps))
    _, shared = dependents(roots, held + items)
    params = {"body": flatten(roots, held + items + shared).program, "reverse": bool(reverse)}
    params |= {"carries": len(held), "sequences": len(items), "length": steps}
    out = in_context(scan_op, roots)(*starts, *sequences, *shared, **params)
    parts = iter(unbundled(out, len(roots)))
    if outer and inner:
        outer.absorb(inner, parts)
    write_all({cell: next(parts) for cell in cells})
    return unflatten_tree(carry_structure, parts), unflatten_tree(output_structure, parts)


def _varies(values: Sequence[Value], sources: set[Node]) -> list[bool]:
    """Whether a derivative would pass from each of `values` to any of `sources`."""
    program, nodes, _ = flatten(list(map(as_node, values)))
    active = active_slots(program, {slot for slot, node in enumerate(nodes) if node in sources})
    return [active[slot] for slot in program.outputs]


def _refuse_partial_derivatives(
    body: Body, held: list[Node], following: Values, placeholders: list[Node], given: Values
) -> None:
    """Within a step, a carry or an item hides what it was computed from."""
    for roots, targets in body.derivatives:
        outside = {target for target in targets if target.birth < body.construct.birth}
        hiding = set(compress(placeholders, _varies(given, outside)))
        while more := set(compress(held, _varies(following, outside | hiding))) - hiding:
            hiding |= more
        if any(_varies(roots, hiding)):
            raise DerivativeError(
                "Within a scan, a derivative cannot follow a carry or an item back to "
                f"{next(iter(outside)).describe() or 'the layer'} that it was computed from. "
                "Differentiate outside the scan; or, to hold it fixed, write `stop_gradient(x)`."
            )
        for enclosing in [each for each in enclosing_bodies.get() if each.side is None]:
            used = compress(given, [any(_varies(roots, {node})) for node in placeholders])
            enclosing.derivatives.append((list(map(as_node, used)), targets))


def _item(sequence: Value, at: int) -> Node:
    return as_node(sequence[at])


def _carried(before: Spec, after: Spec) -> Spec:
    if before.shape != after.shape:
        raise ShapeError(
            f"A scan's carry must keep its shape: {before.shape} became {after.shape}."
        )
    return Spec(before.shape, promoted(before, after))


def _common_length(sequences: Sequence[Value], length: int | None) -> int:
    shapes = [spec_of(sequence).shape for sequence in sequences]
    lengths = {shape[:1] for shape in shapes}
    lengths |= set() if length is None else {integers([length], "`length`")}
    if len(lengths) != 1 or min(lengths) < (0,):
        raise ShapeError(
            f"A scan needs one length, from the first axis of `xs` or from `length`, but got "
            f"the shapes {shapes} and length={length}."
        )
    return lengths.pop()[0]
