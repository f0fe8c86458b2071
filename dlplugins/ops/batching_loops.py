"""How branches and loops take a batch, whose rows may go different ways."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dlplugins.graph.node import Node
from dlplugins.graph.op import Flags, as_node, filled, input_node
from dlplugins.graph.op_types import calls_users_code, unbundled
from dlplugins.graph.program import Program, flatten
from dlplugins.graph.spec import Spec, Value
from dlplugins.ops.batching import Rows, Site, batched, rule
from dlplugins.ops.branches import branch, cond_op
from dlplugins.ops.elementwise import stop_gradient
from dlplugins.ops.indexing import gather
from dlplugins.ops.loops import scan_op
from dlplugins.ops.repeats import repeated, while_op
from dlplugins.ops.shapes import moveaxis


def _placeholders(specs: Sequence[Spec], mapped: Flags, size: int) -> list[Rows]:
    return [
        Rows(input_node(Spec((size, *spec.shape), spec.dtype) if on else spec), on, spec)
        for spec, on in zip(specs, mapped, strict=True)
    ]


def _nodes(rows: Sequence[Rows], mapped: Flags, size: int) -> list[Node]:
    """Those that must be `mapped` are made so."""
    return [as_node(x.stacked(size) if on else x.value) for x, on in zip(rows, mapped, strict=True)]


def _any(flags: Value) -> Node:
    return as_node(np.any(flags))


def _flags(rows: Sequence[Rows]) -> list[bool]:
    return [each.is_mapped for each in rows]


def _results(whole: Value, mapped: Flags, site: Site) -> list[Rows]:
    return list(map(Rows, unbundled(whole, len(mapped)), mapped, site.spec.parts))


@rule(cond_op)
def _cond(site: Site, test: Rows, *operands: Rows, then: Program, otherwise: Program) -> Any:
    size = site.size
    if not test.is_mapped:
        inputs = _placeholders(then.input_specs, _flags(operands), size)
        sides = [batched(side, inputs, size) for side in (then, otherwise)]
        mapped = [one.is_mapped or other.is_mapped for one, other in zip(*sides, strict=True)]
        held, outputs = (
            _nodes(inputs, _flags(inputs), size),
            [_nodes(x, mapped, size) for x in sides],
        )
        whole = branch(test.value, [each.value for each in operands], [held] * 2, outputs)
        return _results(whole, mapped, site)
    if calls_users_code(then) or calls_users_code(otherwise):
        return None
    taken, rest = (
        _for_some(*each, operands, size) for each in ((then, test.value), (otherwise, ~test.value))
    )
    pairs = zip(taken, rest, site.spec.parts, strict=True)
    return [
        Rows(np.where(test.with_rank(len(spec.shape)), a, b), True, spec) for a, b, spec in pairs
    ]


def _as_chosen(operands: Sequence[Rows], is_chosen: Value) -> list[Rows]:
    """The other rows become copies of a chosen one, so that they fail or give NaN only if it does."""
    if not len(is_chosen):
        return list(operands)
    first = np.argmax(is_chosen)

    def copied(x: Rows) -> Rows:
        column = is_chosen.reshape(-1, *[1] * len(x.spec.shape))
        return x._replace(value=np.where(column, x.value, stop_gradient(gather(x.value, first))))

    return [copied(each) if each.is_mapped else each for each in operands]


def _for_some(side: Program, is_chosen: Value, operands: Sequence[Rows], size: int) -> list[Value]:
    """The side's results in the rows that are chosen. It does not run if there are none."""
    chosen, inputs = (
        input_node(as_node(is_chosen).spec),
        _placeholders(side.input_specs, _flags(operands), size),
    )
    results = batched(side, _as_chosen(inputs, chosen), size)
    outputs = _nodes(results, [True] * len(results), size)
    zeros = [as_node(filled(each.spec, 0)) for each in outputs]
    held, given = (
        [chosen, *_nodes(inputs, _flags(inputs), size)],
        [is_chosen, *(x.value for x in operands)],
    )
    return unbundled(branch(_any(is_chosen), given, [held] * 2, [outputs, zeros]), len(outputs))


def _settled(
    body: Program,
    mapped: list[bool],
    carries: int,
    size: int,
    run: Callable[[list[Rows]], list[Rows]],
) -> tuple[list[Rows], list[Rows]]:
    """A turn's placeholders and results. A carry is mapped from the start if any turn makes it so."""
    while True:
        results = run(inputs := _placeholders(body.input_specs, mapped, size))
        reached = [mapped[at] or results[at].is_mapped for at in range(carries)]
        if reached == mapped[:carries]:
            return inputs, results
        mapped = reached + mapped[carries:]


@rule(scan_op)
def _scan(site: Site, *operands: Rows, body: Program, carries: int, **params: Any) -> list[Rows]:
    size, walked = site.size, range(carries, carries + params["sequences"])
    inputs, results = _settled(
        body, _flags(operands), carries, size, lambda x: batched(body, x, size)
    )
    given: list[Value] = list(_nodes(operands, _flags(inputs), size))
    for at in (at for at in walked if operands[at].is_mapped):
        given[at] = moveaxis(given[at], 0, 1)
    mapped = _flags(inputs[:carries] + results[carries:])
    turn = flatten(_nodes(results, mapped, size), _nodes(inputs, _flags(inputs), size)).program
    found = _results(scan_op(*given, body=turn, carries=carries, **params), mapped, site)
    stacks = [
        x._replace(value=moveaxis(x.value, 0, 1)) if x.is_mapped else x for x in found[carries:]
    ]
    return found[:carries] + stacks


@rule(while_op)
def _while(site: Site, *operands: Rows, body: Program, max_steps: int | None) -> list[Rows] | None:
    """It goes on while any row does. Rows that have ended keep their carries."""
    size, carries = site.size, len(body.outputs)
    shared_turn = input_node(body.input_specs[1])

    def run(inputs: list[Rows]) -> list[Rows]:
        if not inputs[0].is_mapped:
            return batched(body, inputs, size)
        going = inputs[0].value
        given = [
            inputs[0],
            Rows(shared_turn, False, shared_turn.spec),
            *_as_chosen(inputs[2:], going),
        ]
        pairs = zip(batched(body, given, size), inputs, strict=False)
        return [
            Rows(
                np.where(inputs[0].with_rank(len(old.spec.shape)), new.value, old.value),
                True,
                old.spec,
            )
            for new, old in pairs
        ]

    inputs, results = _settled(body, _flags(operands), carries, size, run)
    if inputs[0].is_mapped and calls_users_code(body):
        return None
    mapped = _flags(inputs)
    held, given = _nodes(inputs, mapped, size), _nodes(operands, mapped, size)
    following = dict(zip(held, _nodes(results, mapped[:carries], size), strict=False))
    values: dict[Node, Value] = dict(zip(held, given, strict=True))
    if mapped[0]:
        is_any_going = input_node(body.input_specs[0])
        values |= {is_any_going: _any(given[0]), shared_turn: np.array(0)}
        following = {
            is_any_going: _any(following[held[0]]),
            shared_turn: shared_turn + 1,
        } | following
    parts = repeated(values, following, max_steps)[-carries:]
    return list(map(Rows, parts, mapped, site.spec.parts))
