"""`scan`: a loop over the first axis of some sequences."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dlplugins.core.errors import ShapeError
from dlplugins.core.trees import unflatten_tree
from dlplugins.graph.op_types import unbundled
from dlplugins.graph.program import dependents, flatten
from dlplugins.graph.spec import Value, spec_of
from dlplugins.ops.bodies import (
    in_context,
    values_of,
)
from dlplugins.ops.loops import scan_op
from dlplugins.ops.shapes import arange, integers
from dlplugins.ops.turns import Turn, called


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
    sequences, structure = values_of(xs)
    steps, step = _common_length(sequences, length), partial(called, f, "scan")
    turn = Turn("scan", step, carry, sequences, structure, -1 if reverse else 0)
    held, items, roots = turn.held, list(turn.items), turn.following + turn.outputs
    if any(node is turn.counter for node in flatten(roots, held + items).inputs):
        items.append(turn.counter)
        sequences.append(arange(steps))
    _, shared = dependents(roots, held + items)
    params = {"body": flatten(roots, held + items + shared).program, "reverse": bool(reverse)}
    params |= {"carries": len(held), "sequences": len(items), "length": steps}
    out = in_context(scan_op, roots)(*turn.starts, *sequences, *shared, **params)
    parts = iter(unbundled(out, len(roots)))
    return turn.last_carry(parts), unflatten_tree(turn.output_structure, parts)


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
