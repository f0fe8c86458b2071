"""Finds a Python loop that gives the model one row at a time, as in `model(x[i : i + 1])`.

Each slice reaches the graph as an array of its own, which looks like a whole batch of one row.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

from dlplugins.core.origins import Origin
from dlplugins.graph.node import Node, is_weight
from dlplugins.graph.op import INPUT, written_number
from dlplugins.graph.op_types import Elementwise
from dlplugins.graph.program import Program, flatten
from dlplugins.ops.elementwise import add
from dlplugins.ops.products import matmul
from dlplugins.ops.reductions import mean, total
from dlplugins.ops.shapes import concatenate
from dlplugins.training.evidence import UNCLEAR_LOOP, Claim, History, Site, digest_of
from dlplugins.training.factors import BY_ROWS, FIXED, Seen
from dlplugins.training.kinds import Fault
from dlplugins.training.looping import is_call, is_in_adding_loop
from dlplugins.training.rows import Place, places_in, skeleton
from dlplugins.training.scaling import LINEAR, SCALING

UNCLEAR_MEANS = (
    "The loss adds up means over arrays of one row each, which could be either the examples of a "
    "batch or views of one example. Divide by their number, as in `sum(losses) / len(losses)`; or, "
    'for a sum over examples, reduce each by a sum, as with `reduction="sum"`'
)
UNCLEAR_TURN = (
    "The loss is added up by a loop that took one turn, for a batch of one row. A loop over examples "
    "would make it a sum over the batch, and any other loop would not. For a mean over examples, "
    "divide by their number, as in `sum(losses) / len(losses)`; for a sum, reduce each by one, as "
    'with `reduction="sum"`; or, if the loop is over something else, take its one term without it'
)
_UNSTARTED = (
    "The loss adds up the losses of examples, but not from 0, and so cannot be told from the terms "
    "of one example. Start the total at 0, as `sum(losses)` does"
)
_ARRAYS = (
    "The loss adds up an array for each example, and reduces only their total. Reduce each to a "
    "number first, as in `sum(x.mean() for x in errors) / len(errors)`, or give the model the "
    "examples as the rows of one array"
)


class Examples:
    def __init__(
        self, program: Program, inputs: tuple[Place, ...], nodes: Sequence[Node], history: History
    ) -> None:
        self.inputs = inputs
        """Their places, with each such slice taken for an example."""
        self.claims: dict[Site, Claim] = {}
        self.faults: list[Fault] = []
        self.unless_mean: list[Fault] = []
        """Where only a guess has made a term an example's, which matters if those are added up."""
        self.unless_looped: list[Fault] = []
        """Where there are examples, which the reading must then find to be joined."""
        self._program, self._nodes = program, nodes
        turns: defaultdict[Site, dict[int, Place]] = defaultdict(dict)
        for slot, place in _first_scalars(program, inputs):
            turns[nodes[slot].origin, "turns"][slot] = place
        for origin, slot, place in _added_arrays(program, inputs, nodes):
            turns[origin, "arrays"][slot] = place
        for site, places in turns.items():
            self._read(site, places, history)

    def _read(self, site: Site, places: dict[int, Place], history: History) -> None:
        """`places` has the slots at which one line of the code made numbers of the data."""
        ends, slot = [self._nodes[slot] for slot in places], next(iter(places))
        are_apart = all(x.axis is not None and x.batch == 1 for x in places.values())
        examples = {x.examples for x in places.values() if x.examples}
        is_single = len(ends) == 1 and (are_apart or bool(examples))
        is_guess, several = False, (site[0], "several terms")
        if (are_apart or is_single) and site in history:
            is_loop = history[site].growth == BY_ROWS
        elif is_single:
            is_loop = is_guess = several not in history and self._is_only_turn(ends[0])
        elif are_apart:
            is_loop = len(_by_example(ends)) > 1 and self._are_joined(ends)
        else:
            is_loop = len(examples) > 1
        if (is_loop and not is_guess) or not (are_apart or examples):
            history[site] = Seen(0, 0, BY_ROWS if is_loop else FIXED)
        elif len(ends) > 1:  # As a loop over time has, though a later sequence may have one step.
            history[several] = Seen(0, 0, FIXED)
        if are_apart or is_single or site in history:
            self.claims[site] = Claim(True, is_loop, 0, UNCLEAR_LOOP)
        if not is_loop:
            return
        if ends[0].size > 1:
            self.faults.append(Fault(slot, _ARRAYS))
        is_sure = not are_apart and all(among for each in examples for among, _ in each)
        if are_apart or (is_single and not is_sure):
            self._take_apart(ends, are_apart)
        if is_guess and not is_sure and not _is_sum(ends[0]):
            self.unless_mean.append(Fault(slot, UNCLEAR_TURN))
        elif are_apart and len(ends) > 1 and _is_mean(ends[0]):
            self.unless_mean.append(Fault(slot, UNCLEAR_MEANS))
        if is_single or self._are_joined(ends):
            self.unless_looped.append(
                Fault(slot, UNCLEAR_LOOP if is_single and not is_guess else _UNSTARTED)
            )

    def _is_only_turn(self, end: Node) -> bool:
        """Whether a loop has added it, and no other, to a total, or has stacked it."""
        if is_in_adding_loop(end.origin):
            return True
        holders = {end}
        for slot, given in _joins(self._program):
            node = self._nodes[slot]
            if holders.isdisjoint(self._nodes[each] for each in given):
                continue
            holders.add(node)
            if node.op is concatenate and len(given) == 1:
                return True
            if node.op is add and node.operands[1] in holders:
                is_total = _is_start(node.operands[0]) and is_call(node.origin)
                if is_total or is_in_adding_loop(node.origin):
                    return sum(x.op is add and x.origin == node.origin for x in self._nodes) == 1
        return False

    def _are_joined(self, ends: Sequence[Node]) -> bool:
        """As a loop joins its turns. In `loss(real) + loss(fake)`, both are of one row."""
        below = {node: {at} for at, node in enumerate(ends)}
        joins, starts = [], set()
        for node in self._nodes:
            reached = [below[each] for each in node.operands if each in below]
            if node in below or not reached:
                continue
            below[node] = set().union(*reached)
            if node.op is add and any(written_number(x) == 0 or x in starts for x in node.operands):
                starts.add(node)
            if len(below[node]) > max(map(len, reached)):
                joins.append(node)
        if len(joins) > 1 and joins[0].op is add and joins[0].origin == joins[1].origin:
            return True
        if joins and joins[0].op is concatenate:  # It may hold the scores of one example instead.
            users = (x for x in self._nodes if any(each is joins[0] for each in x.operands))
            return all(x.op in (mean, total) or isinstance(x.op, Elementwise) for x in users)
        return bool(joins) and joins[0] in starts

    def _take_apart(self, ends: Sequence[Node], have_rows: bool) -> None:
        turns = _by_example(ends)
        turn_of = {leaf: at for at, own in enumerate(turns) for leaf in flatten(own).inputs}
        leaves = (self._nodes[slot] for slot in self._program.input_slots)
        self.inputs = tuple(
            place.alone(len(turns), turn_of[leaf])
            if leaf in turn_of and (place.rows == 1 if have_rows else place.is_data)
            else place
            for leaf, place in zip(leaves, self.inputs, strict=True)
        )


@lru_cache(maxsize=256)
def _first_scalars(program: Program, inputs: tuple[Place, ...]) -> list[tuple[int, Place]]:
    """The slots at which arrays that are learnt from data become numbers, and those arrays' places."""
    nodes, places = skeleton(program), places_in(program, inputs)
    found, reduced = [], set[int]()
    for slot, (_, slots, _, _) in enumerate(program.instructions):
        given = [each for each in slots if places[each].is_learnt and places[each].is_data]
        if not reduced.isdisjoint(given):
            reduced.add(slot)
        elif given and not places[slot].parts and getattr(nodes[slot].spec, "shape", None) == ():
            reduced.add(slot)
            found.append((slot, places[given[0]]))
    return found


def _added_arrays(
    program: Program, inputs: tuple[Place, ...], nodes: Sequence[Node]
) -> Iterator[tuple[Origin | None, int, Place]]:
    """The arrays of single rows that a line adds to 0 in turn, as terms of the loss."""
    totals: set[Node] = set()
    for slot, summand, place in _linear_additions(program, inputs):
        node, before = nodes[slot], nodes[slot].operands[0]
        if _is_start(before) or (before in totals and before.origin == node.origin):
            totals.add(node)
            yield node.origin, summand, place


@lru_cache(maxsize=256)
def _linear_additions(program: Program, inputs: tuple[Place, ...]) -> list[tuple[int, int, Place]]:
    """Those of such an array that the loss only reduces and scales: each slot, and its summand's."""
    places, linear, found = places_in(program, inputs), set(program.outputs), []
    for slot in reversed(range(len(program))):
        op, slots, _, spec = program.instructions[slot]
        learnt = [each for each in slots if places[each].is_learnt]
        if slot in linear and (op in LINEAR or (op in SCALING and len(learnt) == 1)):
            linear.update(learnt)
            if op is add and spec.shape and slots[1] in learnt:
                place = places[slots[1]]
                found += [(slot, slots[1], place)] * bool(place.examples or place.batch == 1)
    return found[::-1]


@lru_cache(maxsize=256)
def _joins(program: Program) -> list[tuple[int, tuple[int, ...]]]:
    """The slots that add, or that compute one number from others, and their operands'."""
    is_number = [getattr(node.spec, "size", 0) == 1 for node in skeleton(program)]
    return [
        (slot, slots)
        for slot, (op, slots, _, _) in enumerate(program.instructions)
        if op is add or (slots and is_number[slot] and all(is_number[each] for each in slots))
    ]


def _is_start(node: Node) -> bool:
    """Whether it is the plain 0 that a total starts from."""
    return bool(node.op is INPUT and node.spec.weak and node.source == 0)


def _by_example(ends: Sequence[Node]) -> list[list[Node]]:
    """An inner loop, as over heads or time, makes several numbers of each."""
    found = [[ends[0]]]
    for end in ends[1:]:
        if _are_examples(found[-1][0], end):
            found.append([])
        found[-1].append(end)
    return found


def _are_examples(first: Node, second: Node) -> bool:
    """Whether the same weights took other data. Heads differ in weights, and time steps share data."""
    (weights, rows, fed), (their_weights, their_rows, their_fed) = map(_taken_by, (first, second))
    return weights == their_weights and rows.isdisjoint(their_rows) and fed != their_fed


def _taken_by(end: Node) -> tuple[set[Node], set[Node], set[Node | int]]:
    """Its weights, its arrays of one row, and the contents of those that are not only targets."""
    _, nodes, leaves = flatten([end])
    rows = {x for x in leaves if x.shape[:1] == (1,) and not hasattr(x.source, "buffers")}
    fed = rows.intersection(flatten([x for x in nodes if any(map(is_weight, x.operands))]).inputs)
    contents = {x if x.source is None else digest_of(x.source) for x in fed or rows}
    return set(filter(is_weight, leaves)), rows, contents


def _is_mean(node: Node) -> bool:
    return node.op is mean or ("reduction", "mean") in node.params


def _is_sum(node: Node) -> bool:
    return node.op in (total, matmul) or ("reduction", "sum") in node.params
