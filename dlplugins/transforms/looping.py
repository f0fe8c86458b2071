"""`while_loop`: traces a test and a turn, and repeats the turn for as long as the test holds."""

import operator
from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np

from dlplugins.core.errors import ArgumentError, BoundsError, ShapeError
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_node, as_value, input_node
from dlplugins.graph.op_types import unbundled
from dlplugins.graph.program import dependents, flatten
from dlplugins.graph.spec import BOOL, Spec, Value, spec_of
from dlplugins.ops.bodies import in_context, values_like, values_of
from dlplugins.ops.checks import guarded
from dlplugins.ops.elementwise import cast
from dlplugins.ops.repeats import while_op
from dlplugins.ops.turns import Turn, called


def while_loop(
    test: Callable[[Any], object],
    body: Callable[[Any], object],
    carry: object,
    *,
    max_steps: SupportsIndex | None = None,
) -> Any:
    """`while test(carry): carry = body(carry)`, and then `carry`, which may be a tree.

    Both functions are traced, and may use weights from outside. Reverse mode needs `max_steps`,
    and a loop that would take more turns raises `BoundsError`.
    """
    most = _checked(max_steps)

    def goes_on(carry: object) -> Value:
        if spec_of(value := as_value(called(test, "while_loop", carry))).size != 1:
            raise ShapeError(
                f"The test of a while_loop must give one value, not {spec_of(value).shape}. "
                "Write `np.any(...)`, or run a loop for each element with `vmap`."
            )
        return cast(value, BOOL).reshape(())

    def within_limit(wanted: Value, turns: Value) -> Value:
        if most is None:
            return wanted
        message = f"A while_loop has not ended after its `max_steps`, {most}."
        return guarded(wanted, ~wanted | (turns < most), error=BoundsError, message=message)

    def step(given: object, _: None) -> tuple[object, Value | None]:
        following = called(body, "while_loop", given)
        is_alike = values_like(following, values_of(given)[1]) is not None
        return following, goes_on(following) if is_alike else None

    turn = Turn("while_loop", step, carry)
    turns = turn.counter + 1
    roots = list(map(as_node, [within_limit(turn.outputs[0], turns), turns, *turn.following]))
    held = [input_node(Spec((), BOOL)), turn.counter, *turn.held]
    starts = within_limit(goes_on(turn.first_carry), np.array(0)), np.array(0), *turn.starts
    _, shared = dependents(roots, held)
    params = {"body": flatten(roots, held + shared).program, "max_steps": most}
    whole = in_context(while_op, roots)(*starts, *shared, **params)
    return turn.last_carry(iter(unbundled(whole, len(roots))[2:]))


def _checked(max_steps: SupportsIndex | None) -> int | None:
    if max_steps is None:
        return None
    if (
        isinstance(max_steps, Node)
        or not isinstance(max_steps, SupportsIndex)
        or operator.index(max_steps) < 0
    ):
        raise ArgumentError(
            f"`max_steps` must be a plain integer, 0 or more, not {max_steps!r}. In a compiled "
            "function, give it through `fixed_args`."
        )
    return operator.index(max_steps)
