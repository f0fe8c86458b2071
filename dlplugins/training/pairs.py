"""Finds where a loss pairs each row with every other, which ranks that share out a batch cannot."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations

from dlplugins.graph.node import Node
from dlplugins.graph.op_types import Elementwise
from dlplugins.graph.program import Program, flatten
from dlplugins.ops.products import contract
from dlplugins.training.evidence import digest_of, refusal
from dlplugins.training.rows import Place, bodies_of, places_in, skeleton

_SPLIT = (
    "The loss pairs its rows with each other, in `{op}`, but each rank has only its share of the "
    "batch, so the pairs between ranks would be lost. Train it in one process; or, for pairs within "
    "each rank, give each a batch of its own in your own loop, without `hp.shard`"
)


class Pairs:
    def __init__(self, program: Program, inputs: tuple[Place, ...], nodes: Sequence[Node]) -> None:
        places, slots = places_in(program, inputs), _pairings(program, inputs)
        self._nodes = [nodes[slot] for slot in slots]
        data = (
            {nodes[slot] for slot in program.input_slots if places[slot].is_data} if slots else ()
        )
        self.digests = [
            [
                sum(digest_of(x.source) for x in flatten([nodes[side]]).inputs if x in data)
                for side in program.instructions[slot][1]
                if _has_learnt_rows(places[side])
            ]
            for slot in slots
        ]
        """For each pairing, of the data behind each of its sides."""

    def require_whole(self, by_rank: Sequence[list[list[int]]]) -> None:
        """A side that is the same on all ranks, as embedded positions are, is not of the batch."""
        for node, *digests in zip(self._nodes, *by_rank, strict=False):
            if all(len(set(side)) > 1 for side in zip(*digests, strict=False)):
                raise refusal(_SPLIT.replace("{op}", node.op.name), node.origin)


def _has_learnt_rows(place: Place) -> bool:
    return place.is_learnt and place.axis is not None


@lru_cache(maxsize=1024)
def _pairings(program: Program, inputs: tuple[Place, ...]) -> list[int]:
    places = places_in(program, inputs)
    return [
        slot
        for slot, node in enumerate(skeleton(program))
        if _pairs(node, [places[each] for each in program.instructions[slot][1]])
    ]


def _pairs(node: Node, given: list[Place]) -> bool:
    """Whether the rows of two operands, which are as many, become two axes of the result."""
    sides = [(at, x.axis or 0) for at, x in enumerate(given) if _has_learnt_rows(x)]
    if not sides:
        return False
    if node.op is contract:
        *labels, result = dict(node.params)["labels"]
        axes = {at: labels[at][axis] for at, axis in sides if labels[at][axis] in result}
    elif isinstance(node.op, Elementwise):
        axes = {at: axis - node.operands[at].ndim for at, axis in sides}
    else:
        return any(_pairings(body, inner) for body, inner in bodies_of(node, given))
    pairs = combinations(axes, 2)
    return any(axes[a] != axes[b] and given[a].rows == given[b].rows > 1 for a, b in pairs)
