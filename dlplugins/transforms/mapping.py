"""`vmap`: traces a function on one row, and runs it on all the rows at once."""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError, TracingError
from dlplugins.core.trees import children, flatten_tree, unflatten_tree
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_value
from dlplugins.graph.op_types import unbundled
from dlplugins.graph.program import dependents, flatten
from dlplugins.graph.spec import Value
from dlplugins.ops import batching_loops, batching_rules  # noqa: F401
from dlplugins.ops.batching import vmap_op
from dlplugins.ops.bodies import in_context, is_data
from dlplugins.ops.shapes import arange, moveaxis, normal_axis, shape_of
from dlplugins.ops.turns import Turn, called


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """`f` on each position along an axis of its arguments, with the results stacked.

    `in_axes` is that axis, or None for what is passed whole: one for all the arguments, or a tree
    that follows theirs as far as it needs to. `out_axes` places the new axis in the results.
    Keyword arguments are passed whole. `f` is traced, and each row draws its own random numbers.
    """

    @wraps(f, updated=())
    def mapped(*arguments: object, **keywords: object) -> Any:
        leaves, structure = flatten_tree(arguments, is_data)
        axes = list(_axes(in_axes, arguments, "in_axes"))
        chosen = {
            at: _in_front(leaves[at], axis) for at, axis in enumerate(axes) if axis is not None
        }

        def row(_: None, items: dict[int, Node]) -> tuple[None, object]:
            given = unflatten_tree(structure, [items.get(at, x) for at, x in enumerate(leaves)])
            return None, called(f, "vmap", *given, **keywords)

        size = _common_size(list(chosen.values()))
        turn = Turn(
            "vmap", row, None, list(chosen.values()), flatten_tree(dict.fromkeys(chosen, 0))[1]
        )
        if turn.changed:
            raise TracingError(
                f"The rows of a vmap run at once, so they cannot change {turn.changed[0]}. "
                "Return the value, or use `scan`."
            )
        own_axes = _axes(out_axes, unflatten_tree(turn.output_structure, turn.outputs), "out_axes")
        results = _results(turn, list(chosen.values()), size, list(own_axes))
        return unflatten_tree(turn.output_structure, results)

    return mapped


def _axes(given: object, tree: object, name: str) -> Iterator[int | None]:
    """One for each leaf of the tree."""
    if given is None or (isinstance(given, int | np.integer) and not isinstance(given, bool)):
        yield from [None if given is None else int(given)] * len(flatten_tree(tree, is_data)[0])
        return
    own, parts = children(given), None if is_data(tree) else children(tree)
    if own is not None and parts is not None and isinstance(given, tuple | list):
        own = dict(zip(parts, own.values(), strict=False)) if len(own) == len(parts) else None
    if own is None or parts is None or own.keys() != parts.keys():
        raise ArgumentError(
            f"`{name}` must be an integer, None, or a tree of those that matches the "
            f"{'arguments' if name == 'in_axes' else 'results'}, and {given!r} does not."
        )
    for key, part in parts.items():
        yield from _axes(own[key], part, name)


def _in_front(leaf: object, axis: int) -> Value:
    if callable(leaf) or not shape_of(value := as_value(leaf)):
        raise ShapeError(f"vmap has no axis to map in {leaf!r}. Give it None in `in_axes`.")
    return moveaxis(value, axis, 0) if normal_axis(axis, value.ndim) else value


def _common_size(sequences: Sequence[Value]) -> int:
    if len(sizes := dict.fromkeys(each.shape[0] for each in sequences)) != 1:
        found = " and ".join(map(str, sizes)) or "none"
        raise ShapeError(f"vmap needs mapped axes of one length, but has {found}.")
    return sequences[0].shape[0]


def _results(turn: Turn, sequences: list[Value], size: int, axes: list[int | None]) -> list[Value]:
    held, starts = [*turn.items, turn.counter], [*sequences, arange(size)]
    roots = [*turn.following, *turn.outputs]  # Any carry is the order of traces.
    inside, shared = dependents(roots, held + turn.held)
    reached = set(flatten(roots, is_known=set(shared).__contains__).inputs)
    used = [at for at, node in enumerate(held) if node in reached]
    operands = [*(starts[at] for at in used), *turn.starts, *shared]
    body = flatten(roots, [*(held[at] for at in used), *turn.held, *shared]).program
    mapped = tuple(at < len(used) for at in range(len(operands)))
    whole = in_context(vmap_op, roots)(*operands, body=body, mapped=mapped, size=size)
    parts = unbundled(whole, len(roots))
    turn.last_carry(iter(map(np.all, parts[: len(turn.held)])))

    def placed(stack: Value, one: Node, axis: int | None) -> Value:
        if axis is not None:
            return moveaxis(stack, 0, axis) if normal_axis(axis, stack.ndim) else stack
        if one in inside:
            raise ShapeError(
                "A result of vmap differs between rows, so its `out_axes` cannot be None."
            )
        return one if isinstance(stack, Node) else stack[0]

    return list(map(placed, parts[len(turn.held) :], turn.outputs, axes))
