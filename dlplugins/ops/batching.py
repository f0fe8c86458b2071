"""Runs a program on a whole batch at once, by one rule for each kind of operation.

A value that differs between the rows of the batch is *mapped*, and has them as a new first axis.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from dlplugins.graph.differentiation import linearize
from dlplugins.graph.node import Node, Params
from dlplugins.graph.op import (
    Deltas,
    Dual,
    Flags,
    Linearized,
    Op,
    Tangents,
    Values,
    as_node,
    input_node,
)
from dlplugins.graph.op_types import Composite, Elementwise, bundle, identity, pick, unbundled
from dlplugins.graph.program import Instruction, Program, flatten
from dlplugins.graph.spec import Bundle, Parts, Shape, Spec, Value, parts_of
from dlplugins.ops.bodies import Pushed, seed_for
from dlplugins.ops.elementwise import cast
from dlplugins.ops.loops import scan_op
from dlplugins.ops.shapes import broadcast, reshape


class Rows(NamedTuple):
    value: Value
    is_mapped: bool
    spec: Spec
    """Of one row."""

    def stacked(self, size: int) -> Value:
        """With the batch's axis, whether it is mapped or not."""
        shape = (size, *self.spec.shape)
        return self.value if self.is_mapped else broadcast(self.value, shape=shape)

    def with_rank(self, rank: int) -> Value:
        """So that it broadcasts against other values whose rows have that many axes."""
        if not self.is_mapped or len(self.spec.shape) == rank:
            return self.value
        padded: Shape = (1,) * (rank - len(self.spec.shape)) + self.spec.shape
        return reshape(self.value, shape=(self.value.shape[0], *padded))


Batched = Rows | list[Rows]
"""A bundle is a list, since only some of its parts may be mapped."""


class Site(NamedTuple):
    """One use of an operation, of which some operand is mapped."""

    op: Op
    spec: Any
    size: int
    """How many rows there are."""


Rule = Callable[..., Value | Batched | None]
"""Takes a `Site`, `Rows` for each operand, and the parameters. A plain value that it gives is
mapped, and None asks for the way that an operation with no rule goes.
"""
RULES: dict[Op | type[Op], Rule] = {}


def rule(*kinds: Op | type[Op]) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def batched(program: Program, inputs: Sequence[Rows], size: int, opens: bool = False) -> list[Any]:
    """If it `opens` them, composites give way to their bodies even if that loses a derivative."""

    def step(slot: int, instruction: Instruction, operands: list[Any]) -> Batched:
        op, _, params, spec = instruction
        if op is pick:
            part: Rows = operands[0][dict(params)["part"]]
            return part
        if op is identity:
            same: Batched = operands[0]
            return same
        if not any(each.is_mapped for each in operands):
            node = Node(op, tuple(as_node(each.value) for each in operands), params, spec)
            return _as_rows(node, False, spec)
        site, found = Site(op, spec, size), None
        own = next((RULES[x] for x in (op, *type(op).__mro__) if x in RULES), None)
        if own and not opens:
            found = own(site, *operands, **dict(params))
        if found is None:
            found = _without_rule(site, operands, params, opens)
        return found if isinstance(found, Rows | list) else _as_rows(found, True, spec)

    values: list[Any] = program.walk(list[Any](inputs), step)
    return [values[slot] for slot in program.outputs]


def _as_rows(value: Value, is_mapped: bool, spec: Spec | Bundle) -> Batched:
    if isinstance(spec, Spec):
        return Rows(value, is_mapped, spec)
    return list(
        map(Rows, unbundled(value, len(spec.parts)), [is_mapped] * len(spec.parts), spec.parts)
    )


def _without_rule(site: Site, operands: list[Rows], params: Params, opens: bool) -> Batched:
    op, specs = site.op, tuple(each.spec for each in operands)
    if isinstance(op, Composite) and (opens or not op.has_own_derivative):
        found: Batched = batched(op.body(specs, params), operands, site.size)[0]
        return found
    if isinstance(op, Composite):
        alone = _alone(site, operands, params)
        mapped = tuple(each.is_mapped for each in operands)
        whole = _keeping(*(x.value for x in operands), body=alone, mapped=mapped, size=site.size)
        return _opened(whole, site.spec)
    return row_by_row(site, operands, params)


def _alone(
    site: Site, operands: Sequence[Rows], params: Params, order: Sequence[int] = ()
) -> Program:
    """The operation as a program, with an output for each part, and with its inputs in `order`."""
    inputs = [input_node(each.spec) for each in operands]
    node = Node(site.op, tuple(inputs), params, site.spec)
    parts = unbundled(node, len(site.spec.parts)) if isinstance(site.spec, Bundle) else [node]
    return flatten(list(map(as_node, parts)), [inputs[at] for at in order] or inputs).program


def _opened(whole: Value, spec: Spec | Bundle) -> Batched:
    parts = _as_rows(whole, True, Bundle(tuple(parts_of(spec))))
    assert isinstance(parts, list)
    return parts if isinstance(spec, Bundle) else parts[0]


def row_by_row(site: Site, operands: Sequence[Rows], params: Params) -> Batched:
    """A loop serves any operation, and runs an opaque one just as Python would."""
    order = sorted(range(len(operands)), key=lambda at: not operands[at].is_mapped)
    whole = scan_op(
        *(operands[at].value for at in order),
        body=_alone(site, operands, params, order),
        reverse=False,
        carries=0,
        sequences=sum(each.is_mapped for each in operands),
        length=site.size,
    )
    return _opened(whole, site.spec)


def on_all_rows(
    body: Program, operands: Values, mapped: Flags, size: int, opens: bool = False
) -> list[Value]:
    """Each output, with the batch's axis."""
    inputs = list(map(Rows, operands, mapped, body.input_specs))
    return [each.stacked(size) for each in batched(body, inputs, size, opens)]


class _Map(Composite):
    """`body` on each row of the operands that are `mapped`. Every result is mapped."""

    def __init__(self, name: str, opens: bool) -> None:
        def results(*operands: Value, body: Program, mapped: Flags, size: int) -> Value:
            return bundle(*on_all_rows(body, operands, mapped, size, opens))

        super().__init__(results, name)

    def evaluate(self, *operands: Value, **params: object) -> Value:
        return self.body_for(operands, params)(*operands)[0]


class _MapKeepingDerivative(_Map):
    """Its derivative is the batch of its body's, and not the derivative of its body's batch."""

    def linearize(  # type: ignore[override]
        self, operands: Values, wanted: Flags, params: dict[str, Any], out: Value | None
    ) -> Linearized[Parts]:
        def pullback(deltas: Parts) -> Deltas:
            reached, backward = _backward(params["body"], tuple(wanted), tuple(deltas))
            mapped = (*params["mapped"], *[True] * len(deltas))
            whole = vmap_op(
                *operands, *deltas.values(), body=backward, mapped=mapped, size=params["size"]
            )
            found = dict(zip(reached, unbundled(whole, len(reached)), strict=True))
            return list(map(found.get, range(len(operands))))

        return self(*operands, **params) if out is None else out, pullback

    def push(
        self, operands: Sequence[Node], tangents: Tangents, params: dict[str, Any], out: Node
    ) -> Dual:
        step = Pushed(params["body"], [each is not None for each in tangents])
        given = [at for at, each in enumerate(tangents) if each is not None]
        reached = [part for part, each in enumerate(step.tangents) if each is not None]
        seeds = [seed for seed in step.seeds if seed is not None]
        forward = flatten(list(map(step.tangent, reached)), step.inputs + seeds).program
        mapped = (*params["mapped"], *(params["mapped"][at] for at in given))
        values = [*operands, *(each for each in tangents if each is not None)]
        return out, dict(
            zip(reached, on_all_rows(forward, values, mapped, params["size"]), strict=True)
        )


@lru_cache(maxsize=256)
def _backward(body: Program, wanted: Flags, parts: Sequence[int]) -> tuple[list[int], Program]:
    """The operands that those parts' deltas reach, and a program from operands and deltas to theirs."""
    inputs = list(map(input_node, body.input_specs))
    seeds = {part: seed_for(body.output_specs[part]) for part in parts}
    _, pull = linearize(body, inputs, wanted)
    found = pull([seeds.get(part) for part in range(len(body.outputs))])
    deltas = {at: as_node(each) for at, each in enumerate(found) if each is not None}
    return list(deltas), flatten(list(deltas.values()), [*inputs, *seeds.values()]).program


vmap_op = _Map("vmap", opens=False)
_keeping = _MapKeepingDerivative("vmap of a custom derivative", opens=True)


def is_map(op: Op) -> bool:
    return isinstance(op, _Map)


@rule(Elementwise)
def _elementwise(site: Site, *operands: Rows, **params: object) -> Value:
    assert isinstance(site.op, Elementwise)
    dtypes = site.op.dtypes(*(each.spec for each in operands), **params)
    values = [each.with_rank(len(site.spec.shape)) for each in operands]
    for at, each in enumerate(operands):
        if (
            each.is_mapped and each.spec.weak
        ):  # It stood for a Python number, which promotes nothing.
            values[at] = cast(values[at], dtypes[at])
    return site.op(*values, **params)
