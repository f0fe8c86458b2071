"""Follows the rows of a batch through a program, by what each operation does to its axes.

An axis is never taken for the rows because of its length, which any other may share.
"""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from dlplugins.graph.node import Node
from dlplugins.graph.op import INPUT, input_node, written_number
from dlplugins.graph.op_types import Composite, Elementwise, bundle, pick
from dlplugins.graph.program import Program, flatten
from dlplugins.graph.spec import Spec
from dlplugins.ops import shapes
from dlplugins.ops.batching import is_map
from dlplugins.ops.branches import cond_op
from dlplugins.ops.indexing import gather
from dlplugins.ops.loops import scan_op
from dlplugins.ops.products import contract
from dlplugins.ops.reductions import Reduction
from dlplugins.ops.repeats import while_op
from dlplugins.ops.rounding import UNROUNDED


class Place(NamedTuple):
    """Where a value stands to the weights and to the batch."""

    is_learnt: bool = False
    """Whether a derivative passes through it to a weight."""
    is_data: bool = False
    axis: int | None = None
    """That of the rows, if it has them."""
    rows: int = 0
    """How many it has, or had before they were reduced."""
    batch: int = 0
    """How many there were before any were picked out."""
    stride: int = 1
    """How far apart they are on their axis, which a reshape may have merged with others."""
    examples: frozenset[tuple[int, Hashable]] = frozenset()
    """For a value of single rows: out of how many each was taken, or 0, and which it is."""
    is_picked: bool = False
    """Whether its rows were picked out, and so may be any share of the batch."""
    start: int | None = None
    """If they are a slice of neighbours, the position of the first."""
    is_looked_up: bool = False
    """Whether its rows are those of indices into a weight."""
    parts: tuple["Place", ...] = ()
    """For several results."""

    def on(self, axis: int | None) -> "Place":
        return self._replace(axis=axis)

    def alone(self, among: int, which: Hashable) -> "Place":
        return self._replace(axis=None, examples=frozenset([(among, which)]))


def with_rows(count: int, axis: int = 0, is_learnt: bool = False) -> Place:
    return Place(is_learnt, True, axis, count, count)


def skeleton(program: Program, inputs: Sequence[Node] = ()) -> list[Node]:
    """A node for each instruction, which holds no data, rounds no factor and belongs to no context."""
    given = inputs or list(map(input_node, program.input_specs))
    nodes: list[Node] = []
    remaining = iter(given)
    for op, slots, params, spec in program.instructions:
        operands: tuple[Node, ...] = tuple(nodes[slot] for slot in slots)
        plain = UNROUNDED.get(op, op)
        nodes.append(next(remaining) if op is INPUT else Node(plain, operands, params, spec))
    return nodes


def body_of(node: Node) -> Program:
    assert isinstance(node.op, Composite)
    return node.op.body(tuple(each.spec for each in node.operands), node.params)


def as_scan(node: Node) -> Node:
    """A `vmap` as a scan with no carries, and a `while_loop` as one turn of a scan with no items."""
    params, operands = dict(node.params), node.operands
    if node.op is while_op:
        body, carries, sequences, length = params["body"], len(params["body"].outputs), 0, 1
    elif is_map(node.op):
        mapped, nodes = params["mapped"], skeleton(params["body"])
        order = sorted(range(len(operands)), key=lambda at: not mapped[at])
        inputs = [nodes[params["body"].input_slots[at]] for at in order]
        body = flatten([nodes[slot] for slot in params["body"].outputs], inputs).program
        operands = tuple(operands[at] for at in order)
        carries, sequences, length = 0, sum(mapped), params["size"]
    else:
        return node
    own = {"body": body, "carries": carries, "length": length, "sequences": sequences}
    return Node(scan_op, operands, tuple((own | {"reverse": False}).items()), node.spec)


def bodies_of(node: Node, given: Sequence[Place]) -> list[tuple[Program, tuple[Place, ...]]]:
    """Each with the places of its inputs, which stand for the last of the operands."""
    if node.op is cond_op:
        return [(side, tuple(given[1:])) for _, side in node.params]
    if node.op in (scan_op, while_op):
        return [(dict(node.params)["body"], tuple(step_places(as_scan(node), given)[0]))]
    return [(body_of(node), tuple(given))] if isinstance(node.op, Composite) else []


def powers_of_rows(node: Node, given: Sequence[Place]) -> dict[int, float]:
    """For each number of an operation's body that follows the rows, its slot and its power."""
    rows = _first(given).rows
    specs = [each.spec for each in node.operands]
    for at, (spec, place) in enumerate(zip(specs, given, strict=True)):
        if place.axis is not None and place.rows == rows:
            shape = tuple(n * (1 + (axis == place.axis)) for axis, n in enumerate(spec.shape))
            specs[at] = spec._replace(shape=shape)
    assert isinstance(node.op, Composite)
    try:
        doubled = skeleton(node.op.body(tuple(specs), node.params))
    except Exception:  # It takes no other number of rows.
        return {}
    own = skeleton(body_of(node))
    if [each.op for each in own] != [each.op for each in doubled]:
        return {}
    numbers: list[Any] = [tuple(map(written_number, x)) for x in zip(own, doubled, strict=True)]
    changed = {at: b / a for at, (a, b) in enumerate(numbers) if a and b and a != b}
    return {at: round(math.log2(abs(ratio)), 5) for at, ratio in changed.items()}


@lru_cache(maxsize=1024)
def places_in(program: Program, inputs: tuple[Place, ...]) -> list[Place]:
    """That of each instruction."""
    places: list[Place] = []
    remaining = iter(inputs)
    for slot, node in enumerate(skeleton(program)):
        given = [places[each] for each in program.instructions[slot][1]]
        places.append(next(remaining) if node.op is INPUT else _place(node, given, slot))
    return places


def _results(program: Program, inputs: Sequence[Place]) -> list[Place]:
    places = places_in(program, tuple(inputs))
    return [places[slot] for slot in program.outputs]


def _first(places: Sequence[Place]) -> Place:
    """The operand to follow. Until data meets a weight, its first axis is only a presumption."""
    return max(places, key=lambda x: (x.is_learnt and x.is_data, x.axis is not None, x.is_data))


def _place(node: Node, given: list[Place], slot: int) -> Place:
    op, params = node.op, dict(node.params)
    if op is pick and given[0].parts:
        part: Place = given[0].parts[params["part"]]
        return part
    is_learnt = op.differentiable and any(each.is_learnt for each in given)
    if not any(each.is_data for each in given):
        return Place(is_learnt)
    if op in (cond_op, scan_op, while_op, bundle):
        return Place(is_learnt, True, parts=tuple(_parts(as_scan(node), given)))
    if isinstance(op, Composite):
        found = _results(body_of(node), given)[0]
        if not any(each.examples for each in given):  # Two calls of one layer have one body.
            found = found._replace(examples=frozenset((n, slot) for n, _ in found.examples))
    else:
        found = _moved(node, given, slot)
    if found.axis is not None:
        return found._replace(is_learnt=is_learnt, examples=frozenset())
    examples = found.examples.union(*(x.examples for x in given if x.is_learnt == is_learnt))
    is_reduced = any(x.is_learnt and x.rows and x.axis is None and not x.examples for x in given)
    keeps = found.examples and not is_reduced
    return found._replace(is_learnt=is_learnt, examples=examples if keeps else frozenset())


def _parts(node: Node, given: list[Place]) -> list[Place]:
    params = dict(node.params)
    if node.op is bundle:
        return given
    if node.op is cond_op:
        sides = [_results(body, given[1:]) for body in params.values()]
        return list(map(_first, zip(*sides, strict=True)))
    inputs, is_over_rows = step_places(node, given)
    results = _results(params["body"], inputs)
    carried, stacked = results[: params["carries"]], results[params["carries"] :]
    if is_over_rows:
        return carried + [with_rows(params["length"], 0, x.is_learnt) for x in stacked]
    return carried + [x if x.axis is None else x.on(x.axis + 1) for x in stacked]


def step_places(scan: Node, given: Sequence[Place]) -> tuple[list[Place], bool]:
    """Those of a step's inputs, and whether each step takes one row."""
    params, inputs = dict(scan.params), list(given)
    carries = params["carries"]
    for at in range(carries, carries + params["sequences"]):
        place, sequence = given[at], scan.operands[at]
        if place.axis:
            inputs[at] = place.on(place.axis - 1)
        elif place.axis == 0 and sequence.ndim > 2 and sequence.op is INPUT:
            inputs[at] = with_rows(sequence.shape[1])  # It was given with time first.
        elif place.axis == 0:
            inputs[at] = place.alone(place.rows, "each")
    for _ in range(2):  # A carry that starts as zeros takes its place from the step.
        following = _results(params["body"], inputs)[:carries]
        inputs[:carries] = map(_first, zip(following, inputs, strict=False))
    results = _results(params["body"], inputs)
    is_each = any(which == "each" for x in results if x.is_learnt for _, which in x.examples)
    return inputs, is_each and not any(x.is_learnt and x.axis is not None for x in results)


def _moved(node: Node, given: list[Place], slot: int) -> Place:
    op, params = node.op, dict(node.params)
    place = _first(given)
    if op is contract:
        return _contracted(node, given, slot)
    if op is shapes.concatenate:
        return _joined(node, given, params["axis"])
    if isinstance(op, Elementwise) or op is shapes.broadcast:
        return _broadcast(node, given)
    if op is gather:
        return _gathered(node, given, slot)
    source = node.operands[given.index(place)]
    is_only_row = {among for among, _ in place.examples} == {1}
    if op is shapes.reshape and is_only_row and node.shape == (1, *source.shape):
        return with_rows(1)  # A stack of the only row.
    if (axis := place.axis) is None or type(node.spec) is not Spec:
        return place
    if isinstance(op, Reduction):
        gone = 0 if params["keepdims"] else sum(each < axis for each in params["axes"])
        return place.on(None if axis in params["axes"] else axis - gone)
    if op is shapes.transpose:
        return place.on(params["axes"].index(axis))
    if op is shapes.reshape:
        return _reshaped(place, source, node)
    if op is shapes.select and (taken := len(params["region"][axis])) < source.shape[axis]:
        if taken == 1:
            return place.alone(source.shape[axis], params["region"][axis][0])
        first, second = params["region"][axis][:2] if taken else (0, 0)
        start = first if second == first + 1 else None
        return place._replace(rows=taken, stride=1, is_picked=True, start=start)
    return place if node.ndim > axis else place.on(None)


def _broadcast(node: Node, given: list[Place]) -> Place:
    pairs = list(zip(given, node.operands, strict=True))

    def merit(pair: tuple[Place, Node]) -> tuple[object, ...]:
        """Embedded positions are learnt too, but they are stretched over the batch."""
        place, each = pair
        is_stretched = (
            place.axis is not None and each.shape[place.axis] == 1 and node.size > each.size
        )
        is_sure = place.is_learnt and not place.is_looked_up
        return is_sure, not is_stretched, each.ndim, place.is_learnt

    candidates = [pair for pair in pairs if pair[0].axis is not None]
    if not candidates:
        return _first(given)
    found, operand = max(candidates, key=merit)
    found = found.on((found.axis or 0) + node.ndim - operand.ndim)
    # In `w - target`, each entry belongs to one of the weight's, and not to a row of a batch.
    rowless = [x for x, of in pairs if x.is_learnt and x.axis is None and of.shape == node.shape]
    if not rowless or any(x.is_learnt for x, _ in candidates):
        return found
    held = _first(rowless)
    return found if not held.is_data and node.shape[0] == 1 else held._replace(is_data=True)


def _contracted(node: Node, given: list[Place], slot: int) -> Place:
    *labels, result = dict(node.params)["labels"]
    place = _first(given)
    at = given.index(place)
    if place.axis is None:
        other = given[1 - at]
        if other.axis is None or not other.is_learnt:
            return place
        place, at = other, 1 - at
    assert place.axis is not None
    if (label := labels[at][place.axis]) in result:
        return place.on(result.index(label))
    other = given[1 - at]
    if other.axis is not None and (label := labels[1 - at][other.axis]) in result:
        return other.on(result.index(label))  # As in `adjacency @ features`.
    if other.is_data or not other.is_learnt:
        return place.on(None)
    # A weight has no axis for the rows, so these were features: as in `w @ x`, or of one example.
    free = [result.index(each) for each in labels[at] if each in result]
    if not free:
        return place.alone(0, slot)
    return with_rows(node.shape[free[0]], free[0])


def _joined(node: Node, given: list[Place], axis: int) -> Place:
    place, is_stack = _first(given), all(each.shape[axis] == 1 for each in node.operands)
    is_several = len(given) > 1 or node.size == 1
    if is_stack and is_several and len({x.examples for x in given if x.examples}) == len(given):
        return with_rows(len(given), axis)
    if is_stack and place.axis == axis and node.shape[axis + 1 : axis + 2] == (1,):
        return place.on(axis + 1)  # A single row could not be told from the new axis.
    return place


def _gathered(node: Node, given: list[Place], slot: int) -> Place:
    """The indices stand for the leading axes."""
    source, indices = given[0], node.operands[1:]
    leading = node.ndim - (node.operands[0].ndim - len(indices))
    if source.axis is not None and source.axis >= len(indices):
        return source.on(source.axis - len(indices) + leading)
    if source.axis is not None:
        chosen = indices[source.axis]
        if not leading:
            return source.alone(node.operands[0].shape[source.axis], slot)
        longest = chosen.shape.index(max(chosen.shape)) if chosen.shape else 0
        axis = leading - max(chosen.ndim, 1) + longest
        found = with_rows(node.shape[axis], axis)
        return found._replace(batch=source.batch, is_picked=True) if source.is_learnt else found
    place = _first(given)
    if source.is_data or place.axis is None:
        return source if source.is_data else place
    axis = place.axis + leading - node.operands[given.index(place)].ndim
    return place._replace(axis=axis, is_looked_up=source.is_learnt)


def _reshaped(place: Place, old: Node, new: Node) -> Place:
    assert place.axis is not None
    step = place.stride * math.prod(old.shape[place.axis + 1 :])
    afters = [math.prod(new.shape[axis + 1 :]) for axis in range(new.ndim)]
    holding = [at for at, after in enumerate(afters) if after <= step < after * new.shape[at]]
    if place.rows == 1:
        holding = [at for at, after in enumerate(afters) if after == step] or holding
        if not holding and (new.ndim < old.ndim and new.shape == old.shape[1:]):
            return place.alone(1, 0)
    if not new.shape:
        return place.on(None)
    axis = holding[0] if holding else 0
    return place._replace(axis=axis, stride=max(step // max(afters[axis], 1), 1))
