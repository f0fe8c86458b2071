"""Tells a stack of weights from one weight, by what a loss does with it."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from dlplugins.graph.node import Node
from dlplugins.graph.op import Op
from dlplugins.graph.program import Program
from dlplugins.ops.indexing import gather
from dlplugins.ops.products import contract, matmul
from dlplugins.ops.rounding import UNROUNDED
from dlplugins.runtime.protocols import Trainable
from dlplugins.runtime.step import Step
from dlplugins.runtime.tapping import CONVOLUTIONS
from dlplugins.runtime.weight_views import Axes, Body, View, bodies, of_inputs, views_in

EMBEDDINGS: set[Op] = set()
"""The operations whose first operand is a table."""


class WeightRole(NamedTuple):
    member_axes: tuple[int, ...] = ()
    """Along these it stacks separate weights, such as an ensemble's, or the layers of a scan."""
    is_table: bool = False
    """Whether an `Embedding` looks it up."""
    doubt: str = ""
    """If `member_axes` cannot be known, why."""


class _Use(NamedTuple):
    view: View
    kept: Axes | None = None
    """If a layer takes it whole: the axes of that layer's weight."""
    is_table: bool = False


def role_of(weight: Node, step: object) -> WeightRole:
    """In that step's loss; or, if that shows nothing, in the last one that did."""
    if isinstance(step, Step):
        if "roles" not in step.notes:
            program, inputs = step.computation.program, step.computation.inputs
            roles = _roles(program, tuple(isinstance(leaf, Trainable) for leaf in inputs))
            step.notes["roles"] = {inputs[at]: role for at, role in roles.items()}
        role: WeightRole | None = step.notes["roles"].get(weight)
        if role is not None and not role.doubt:
            vars(weight)["_role"] = tuple(role)
        elif role is not None and "_role" not in vars(weight):
            return role
    elif step is not None and "_role" not in vars(weight) and "_was_mapped" in vars(weight):
        return WeightRole(doubt="a `vmap` or a `scan` has mapped it, and this update has no loss")
    return WeightRole(*vars(weight).get("_role", ()))


@lru_cache(maxsize=16)
def _roles(program: Program, is_weight: tuple[bool, ...]) -> dict[int, WeightRole]:
    whole, shapes = of_inputs(program, is_weight), [spec.shape for spec in program.input_specs]
    uses: dict[int, list[_Use]] = defaultdict(list)
    for use in _uses(whole):
        uses[use.view.weight].append(use)
    roles = {at: _role(own, len(shapes[at])) for at, own in uses.items()}
    lengths = {shapes[at][0] for at, role in roles.items() if 0 in role.member_axes} - {1}
    for at, views in enumerate(whole[1]):
        if views and at not in roles and shapes[at][0] in lengths:
            doubt = f"it is not mapped, but is as long as the stacks of {shapes[at][0]} beside it"
            roles[at] = WeightRole(doubt=doubt)
    return roles


def _role(uses: list[_Use], rank: int) -> WeightRole:
    mapped = frozenset(axis for use in uses for axis in use.view.mapped)
    found = {frozenset(range(rank)).difference(x.kept) for x in uses if x.kept is not None}
    members = found.pop() if found else max((x.view.mapped for x in uses), key=len)
    is_table = any(use.is_table for use in uses)
    if found or not mapped <= members:
        return WeightRole(
            (), is_table, "the loss takes it apart in one place, and not so in another"
        )
    return WeightRole(tuple(sorted(members)), is_table)


def _uses(body: Body) -> Iterator[_Use]:
    program, views = body[0], views_in(*body)
    yield from (_Use(view) for own in body[1] for view in own if view.mapped)
    for instruction in program.instructions:
        op, slots, params, _ = instruction
        if not any(operands := [views[slot] for slot in slots]):
            continue
        if op in CONVOLUTIONS:
            yield from (_Use(view, view.axes) for view in operands[1] if None not in view.axes)
        elif op in EMBEDDINGS or (op is gather and program.specs_at(slots)[1].shape):
            tables = (view for view in operands[0] if _is_matrix(view.axes))
            yield from (_Use(view, view.axes, op in EMBEDDINGS) for view in tables)
        elif UNROUNDED.get(op, op) is matmul and operands[1] and len(operands[1][0].axes) > 2:
            stacks = (view for own in operands for view in own if _is_matrix(view.axes[-2:]))
            yield from (_Use(view, view.axes[-2:]) for view in stacks)
        elif op is contract:
            labels = dict(params)["labels"]
            for own, others, side in zip(labels, labels[1::-1], operands, strict=False):
                is_stacked = all(label in others and label in labels[2] for label in own[:-2])
                stacks = (view for view in side if is_stacked and _is_matrix(view.axes[-2:]))
                if not any(label in others and label in labels[2] for label in own[-2:]):
                    yield from (_Use(view, view.axes[-2:]) for view in stacks)
        else:
            for inner in bodies(program, instruction, operands):
                yield from _uses(inner)


def _is_matrix(axes: Axes) -> bool:
    return len(axes) == 2 and None not in axes
