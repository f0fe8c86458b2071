"""Finds where a loss lets rows meet, which ranks that share out a batch cannot reproduce."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from itertools import combinations, pairwise

from dlplugins.core.origins import Origin
from dlplugins.graph.node import Node
from dlplugins.graph.op_types import Elementwise, bundle, pick
from dlplugins.graph.program import Program, flatten
from dlplugins.graph.spec import Value
from dlplugins.nn.normalization import MOMENT_OF_BATCH, NORM_IN_EITHER_MODE
from dlplugins.ops import shapes
from dlplugins.ops.batch_norm import by_batch
from dlplugins.ops.checks import guarded
from dlplugins.ops.elementwise import divide, multiply
from dlplugins.ops.loops import scan_op
from dlplugins.ops.modes import moving
from dlplugins.ops.ordering import after
from dlplugins.ops.products import contract
from dlplugins.ops.statistics import argsort, sort
from dlplugins.training.evidence import digest_of, refusal
from dlplugins.training.rows import Place, bodies_of, places_in, skeleton, step_places
from dlplugins.transforms.recomputing import recomputed

SPLIT = (
    "but each rank has only its share of the batch, so the result would not be that of one process. "
    "Train it in one process; or, for rows that meet only within each rank, give each a batch of its "
    "own in your own loop, without `hp.shard`"
)
_PAIRS = "pairs its rows with each other"
_POOLS = "makes each row depend on the others, as centring or a softmax over them does"
_HARMLESS = {moving, after, guarded, bundle, pick, MOMENT_OF_BATCH, NORM_IN_EITHER_MODE}
"""They pass their operands on apart, or else the ranks compute them together."""


class Couplings:
    def __init__(
        self,
        program: Program,
        inputs: tuple[Place, ...],
        nodes: Sequence[Node],
        counts: Collection[Node],
    ) -> None:
        """`counts` are the numbers that the reading of the loss has taken into account."""
        self._places = places_in(program, inputs)
        self._found = [
            (nodes[slot], deed, [nodes[x] for x in at])
            for slot, deed, at in _couplings(program, inputs, is_outermost=True)
            if not all(nodes[x] in counts for x in at)
        ]
        slots = (slot for slot in program.input_slots if self._places[slot].is_data)
        self._data = {nodes[slot] for slot in slots} if self._found else set()

    def digests(self, rows: int, value_of: Callable[[Node], Value]) -> list[list[int] | None]:
        """For each coupling, of the data behind each of its sides, on a rank that has `rows`.

        None is for one whose first axis is not that of the batch after all.
        """
        known: dict[Node, int] = {}
        found: list[list[int] | None] = []
        by_line: defaultdict[Origin | None, set[int]] = defaultdict(set)
        for node, _, sides in self._found:
            behind = [self._data.intersection(flatten([side]).inputs) for side in sides]
            known |= {x: digest_of(value_of(x)) for x in set().union(*behind) - known.keys()}
            digests = [sum(map(known.__getitem__, leaves)) for leaves in behind]
            by_line[node.origin].add(sum(digests))
            is_of_time = any(x.shape[1:2] == (rows,) != x.shape[:1] for x in set().union(*behind))
            found.append(None if is_of_time else digests)
        # A line that ran on other data for each row is in a loop over examples.
        are_looped = (len(by_line[node.origin]) >= rows for node, _, _ in self._found)
        return [None if is_looped else x for x, is_looped in zip(found, are_looped, strict=True)]

    def require_none(self, by_rank: Sequence[list[list[int] | None]]) -> None:
        """A side that is the same on all ranks, as embedded positions are, is not of the batch."""
        for (node, deed, _), *digests in zip(self._found, *by_rank, strict=False):
            sides = zip(*filter(None, digests), strict=False)
            if all(digests) and all(len(set(side)) > 1 for side in sides):
                raise refusal(f"The loss {deed}, in `{node.op.name}`, {SPLIT}", node.origin)


@lru_cache(maxsize=1024)
def _couplings(
    program: Program, inputs: tuple[Place, ...], is_outermost: bool = False, is_loss: bool = False
) -> list[tuple[int, str, list[int]]]:
    """The slot of each, what it does, and the slots of the operands whose rows meet."""
    places, found = places_in(program, inputs), []
    for slot, node in enumerate(skeleton(program)):
        slots = program.instructions[slot][1]
        given = [places[each] for each in slots]
        if node.op in _HARMLESS or (node.op is by_batch and is_outermost):
            continue
        if not any(x.is_data and x.batch > 1 for place in given for x in (place, *place.parts)):
            continue
        if coupling := _coupling(node, given, places[slot], is_outermost, is_loss):
            found.append((slot, coupling[0], [slots[at] for at in coupling[1]]))
    return found


def _coupling(
    node: Node, given: list[Place], place: Place, is_outermost: bool, is_loss: bool
) -> tuple[str, list[int]] | None:
    with_rows = [at for at, x in enumerate(given) if x.axis is not None]
    learnt = [at for at in with_rows if given[at].is_learnt]
    if _pairs(node, given, learnt):
        return _PAIRS, learnt
    if _walks_the_rows(node, given, with_rows):
        return _POOLS, with_rows
    pooled = [at for at, x in enumerate(given) if _is_pooled(x) or (learnt and _is_one_row(x))]
    if bodies := bodies_of(node, given):
        is_loss = all(x.axis is None for x in place.parts or [place]) and (is_outermost or is_loss)
        is_outermost = is_outermost and node.op is recomputed
        inner = (x for body, own in bodies for x in _couplings(body, own, is_outermost, is_loss))
        if first := next(inner, None):
            return first[1], (learnt if first[1] == _PAIRS else pooled) or with_rows
        return None
    if is_loss and node.op in (multiply, divide):  # The reading of the loss has been through it.
        pooled = [at for at in pooled if given[at].is_learnt or node.operands[at].shape]
    return (_POOLS, pooled) if pooled and with_rows and place.axis is not None else None


def _is_pooled(place: Place) -> bool:
    """Whether it was reduced over several rows."""
    return place.is_data and place.axis is None and place.rows > 1 and not place.examples


def _is_one_row(place: Place) -> bool:
    return place.is_learnt and any(among > 1 for among, _ in place.examples)


def _pairs(node: Node, given: list[Place], sides: list[int]) -> bool:
    """Whether the rows of two operands, which are as many, become two axes of the result."""
    if node.op is contract:
        *labels, result = dict(node.params)["labels"]
        axes = {at: labels[at][given[at].axis] for at in sides}
        axes = {at: label for at, label in axes.items() if label in result}
    elif isinstance(node.op, Elementwise):
        axes = {at: (given[at].axis or 0) - node.operands[at].ndim for at in sides}
    else:
        return False
    pairs = combinations(axes, 2)
    return any(axes[a] != axes[b] and given[a].rows == given[b].rows > 1 for a, b in pairs)


def _walks_the_rows(node: Node, given: list[Place], sides: list[int]) -> bool:
    """Whether it sorts, reverses, rolls or adds up along them, or takes neighbours together."""
    if not sides:
        return False
    params, first = dict(node.params), given[sides[0]]
    if node.op in (sort, argsort):
        return bool(params["axis"] % node.ndim == first.axis)
    if node.op is shapes.select:
        taken = params["region"][first.axis]
        return bool(len(taken) > 1 and taken[0] > taken[1])
    if node.op is scan_op:
        return step_places(node, given)[1] and _stacks_its_carry(params["body"], params["carries"])
    runs = [given[at] for at in sides if given[at].start is not None]
    pairs = [(a, b) for a, b in pairwise(runs) if a.batch == b.batch]
    if node.op is shapes.concatenate and params["axis"] == first.axis:
        return any((a.start or 0) > (b.start or 0) for a, b in pairs)
    is_near = (0 < abs((a.start or 0) - (b.start or 0)) < a.rows for a, b in pairs)
    return isinstance(node.op, Elementwise) and any(is_near)


def _stacks_its_carry(body: Program, carries: int) -> bool:
    nodes = skeleton(body)
    used = flatten([nodes[slot] for slot in body.outputs[carries:]]).inputs
    return not {nodes[slot] for slot in body.input_slots[:carries]}.isdisjoint(used)
