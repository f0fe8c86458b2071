"""`cond` and `only_if`: branches on a value, with the writes and updates that each side makes."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from types import FunctionType
from typing import Any

import numpy as np

from dlplugins.core.errors import ShapeError, TracingError
from dlplugins.core.trees import Structure, unflatten_tree
from dlplugins.graph.cell import current
from dlplugins.graph.guards.accesses import variables_of
from dlplugins.graph.node import Node, births
from dlplugins.graph.op import as_node, as_value
from dlplugins.graph.op_types import (
    is_elementwise,
    promoted,
    unbundled,
)
from dlplugins.graph.program import flatten
from dlplugins.graph.spec import BOOL, Value, spec_of
from dlplugins.graph.storage import unpacked
from dlplugins.graph.tracing import Tracing
from dlplugins.ops.bodies import Body, T, is_outside, traced_body, values_like, values_of
from dlplugins.ops.branches import branch
from dlplugins.ops.effects import Effects, scope
from dlplugins.ops.elementwise import cast, choose
from dlplugins.ops.writes import Writes, common_spec, conformed, write_all


def _with_effects(sides: list[list[Node]], scopes: list[Effects]) -> Effects:
    """Makes each side also output what either one changes. Returns the effects of both."""
    both = Effects(scopes[0].start)
    for each in scopes:
        both.updates |= each.updates
        both.sites |= each.sites
        both.token = each.token if each.fired else both.token
    for side, each in zip(sides, scopes, strict=True):
        changed = [each.updates.get(variable, variable) for variable in both.updates]
        side[:0] = changed + [each.token] * both.fired
    return both


def cond(
    test: object, then: Callable[..., Any], otherwise: Callable[..., Any], *operands: object
) -> Any:
    """`then(*operands) if test else otherwise(*operands)`, decided at each run.

    Both functions are traced now, and must return trees of the same structure and shapes. They may
    use weights and layers from outside. Only the chosen one is computed, and only its writes count.
    """
    return _cond(test, [partial(side, *operands) for side in (then, otherwise)], may_select=False)


def only_if(condition: Value, action: Callable[[], object]) -> None:
    """`if condition: action()`, in a form that a `@fusible` method may use on a value."""

    def act() -> None:
        action()

    if isinstance(condition, Node):
        _cond(condition, [wraps(action)(act), lambda: None], may_select=True)
    elif condition:
        action()


def _cond(test: object, calls: Sequence[Callable[[], object]], may_select: bool) -> Any:
    """If it `may_select`, cheap sides are both computed, which lets them fuse with their neighbours."""
    test, transaction = as_value(test), current.get()
    if spec_of(test).size != 1:
        raise ShapeError(
            f"cond needs a single test, not one of shape {spec_of(test).shape}. "
            "To choose for each element, use `np.where`."
        )
    taken = None if isinstance(test, Node) else 0 if test else 1
    if taken is not None and transaction is not None and transaction.holds_back and not scope.get():
        return calls[taken]()  # Within a step, where values are computed as they are written.
    start, outer, construct = next(births), scope.get(), object()
    scopes = [outer and Effects(outer.token, outer) for _ in calls]
    traced = []
    for side in (0, 1) if taken != 1 else (1, 0):
        try:
            traced.append(_traced_side(Body(construct, side, []), scopes[side], calls[side]))
        except (np.linalg.LinAlgError, IndexError, ArithmeticError):
            if taken in (None, side) or outer:
                raise
            write_all(traced[0][1])  # Plain arrays were computed at once, on the side not taken.
            return traced[0][0]
    (first, second), writes = zip(*(traced if taken != 1 else traced[::-1]), strict=True)
    sides, structure = _alike(first, second)
    cells = list(writes[0] | writes[1]) if taken is None else []
    for cell in cells:
        values = [each[cell] if cell in each else unpacked(cell.read()) for each in writes]
        spec = common_spec(cell, *map(spec_of, values))
        for results, value in zip(sides, values, strict=True):
            results.append(as_node(conformed(value, spec)))
    if outer:
        either = _with_effects(sides, [each for each in scopes if each])

    both = flatten(sides[0] + sides[1], is_known=partial(is_outside, start))
    if isinstance(transaction, Tracing):
        transaction.branches.append(range(start, next(births)))
    test, count = cast(test, BOOL).reshape(()), len(sides[0])
    if may_select and all(map(is_elementwise, set(both.nodes).difference(both.inputs))):
        computed = both.program(*both.inputs)
        parts: Iterator[Value] = map(choose, [test] * count, computed[:count], computed[count:])
    else:
        parts = iter(unbundled(branch(test, both.inputs, [both.inputs] * 2, sides), count))
    if outer:
        outer.absorb(either, parts)
    returned = unflatten_tree(structure, parts)
    write_all(dict(zip(cells, parts, strict=True)) if taken is None else writes[taken])
    return returned


def _traced_side(body: Body, effects: Effects | None, call: Callable[[], T]) -> tuple[T, Writes]:
    """In a fusible method, Python's own assignments would be made whichever side was taken."""
    function = inspect.unwrap(getattr(call, "func", call))
    is_checked = type(current.get()) is Tracing and isinstance(function, FunctionType)
    before = variables_of(function) if is_checked else {}
    traced = traced_body(body, effects, call, {})
    for name, value in variables_of(function).items() if is_checked else ():
        if before.get(name) is not value:
            raise TracingError(
                f"A branch cannot assign the variable `{name}` of the method around it, since both "
                "sides are traced. Return the value from `cond`, or keep it in `State`."
            )
    return traced


def _alike(first: object, second: object) -> tuple[list[list[Node]], Structure]:
    """The values that each side returned, in the same order and dtypes."""
    left, structure = values_of(first)
    right = values_like(second, structure)
    if right is None:
        raise ShapeError("The branches of a cond must return alike, but their structures differ.")
    one, other = ([spec_of(each).shape for each in side] for side in (left, right))
    if one != other:
        raise ShapeError(f"The branches of a cond must return alike, not {one} and {other}.")
    dtypes = [promoted(spec_of(a), spec_of(b)) for a, b in zip(left, right, strict=True)]
    return [[as_node(x) for x in map(cast, side, dtypes)] for side in (left, right)], structure
