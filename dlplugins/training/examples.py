"""Finds a Python loop that gives the model one row at a time, as in `model(x[i : i + 1])`.

Each slice reaches the graph as an array of its own, which looks like a whole batch of one row.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from dlplugins.graph.node import Node, is_weight
from dlplugins.graph.op import written_number
from dlplugins.graph.op_types import Elementwise
from dlplugins.graph.program import Program, flatten
from dlplugins.ops.elementwise import add
from dlplugins.ops.reductions import mean, total
from dlplugins.ops.shapes import concatenate
from dlplugins.training.evidence import UNCLEAR_LOOP, Claim, History, Site, digest_of
from dlplugins.training.factors import BY_ROWS, FIXED, Seen
from dlplugins.training.rows import Place, places_in, skeleton

UNCLEAR_MEANS = (
    "The loss adds up means over arrays of one row each, which could be either the examples of a "
    "batch or views of one example. Divide by their number, as in `sum(losses) / len(losses)`; or, "
    'for a sum over examples, reduce each by a sum, as with `reduction="sum"`'
)


class Examples:
    def __init__(
        self, program: Program, inputs: tuple[Place, ...], nodes: Sequence[Node], history: History
    ) -> None:
        self.inputs = inputs
        """Their places, with each such slice taken for an example."""
        self.claims: dict[Site, Claim] = {}
        self.unclear: int | None = None
        """The slot of a mean that only a guess has made an example's."""
        self.lone: int | None = None
        """The slot of a loop's only turn."""
        self._nodes = nodes
        turns: defaultdict[Site, dict[int, Place]] = defaultdict(dict)
        for slot, place in _first_scalars(program, inputs):
            turns[nodes[slot].origin, "turns"][slot] = place
        for site, places in turns.items():
            ends = [nodes[slot] for slot in places]
            are_apart = all(x.axis is not None and x.batch == 1 for x in places.values())
            has_examples = any(x.examples for x in places.values())
            if (are_apart or (has_examples and len(ends) == 1)) and site in history:
                is_loop = history[site].growth == BY_ROWS
            elif are_apart:
                is_loop = len(ends) > 1 and _are_examples(*ends[:2]) and self._are_joined(ends)
            else:
                is_loop = len({x.examples for x in places.values() if x.examples}) > 1
            if is_loop or not (are_apart or has_examples):
                history[site] = Seen(0, 0, BY_ROWS if is_loop else FIXED)
            if are_apart or site in history:
                self.claims[site] = Claim(True, is_loop, 0, UNCLEAR_LOOP)
            if is_loop and are_apart:
                self._take_apart(program, ends)
                if len(ends) == 1:
                    self.lone = next(iter(places))
                elif _is_mean(ends[0]):
                    self.unclear = next(iter(places))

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

    def _take_apart(self, program: Program, ends: Sequence[Node]) -> None:
        turn_of = {leaf: at for at, end in enumerate(ends) for leaf in flatten([end]).inputs}
        leaves = (self._nodes[slot] for slot in program.input_slots)
        self.inputs = tuple(
            place.alone(len(ends), turn_of[leaf]) if leaf in turn_of and place.rows == 1 else place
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
