"""Reads single terms of a loss: a reduction over the rows, and the factors that scale it."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from dlplugins.graph.node import Node
from dlplugins.graph.op import INPUT, Op, written_number
from dlplugins.graph.op_types import bundle, identity, pick
from dlplugins.graph.program import Program, flatten
from dlplugins.graph.spec import FLOAT64, Spec
from dlplugins.ops import complex_parts, elementwise, shapes
from dlplugins.ops.ordering import after
from dlplugins.ops.products import contract, matmul
from dlplugins.ops.reductions import mean, total
from dlplugins.training.alignment import alignment_of
from dlplugins.training.evidence import (
    UNCLEAR_NUMBER,
    UNCLEAR_SUM,
    Apart,
    Empty,
    Equals,
    Number,
    Question,
    Recurring,
    Shared,
    Weights,
    Within,
)
from dlplugins.training.factors import BY_ROWS, FIXED, TALLIED, Growth, Scaled
from dlplugins.training.kinds import (
    KINDS,
    MISSCALED,
    NORMALISED,
    PENALTY,
    WHOLE,
    Fault,
    Kind,
    Reduction,
    Term,
)
from dlplugins.training.rows import Place, places_in, powers_of_rows, skeleton
from dlplugins.transforms.recomputing import recomputed

ADDING = {elementwise.add, elementwise.subtract}
PASSING: set[Op] = {elementwise.negative, elementwise.astype, identity, shapes.reshape}
LINEAR = {*ADDING, *PASSING, mean, total}
LINEAR |= {shapes.select, shapes.concatenate, shapes.transpose}
LINEAR |= {complex_parts.real, complex_parts.imag, complex_parts.joined}
SCALING = {elementwise.multiply, elementwise.divide}
_BOUNDING = {"maximum", "clip", "where", "absolute", "stop_gradient"}


class Scaling:
    """What is known of a program's nodes, on a copy of it that holds no data."""

    def __init__(
        self, program: Program, inputs: tuple[Place, ...], ask: Callable[[Question], object]
    ) -> None:
        self.nodes = skeleton(program)
        self.slots = {node: slot for slot, node in enumerate(self.nodes)}
        self.answers: dict[Question, object] = {}
        self._ask, self._roots = ask, [self.nodes[slot] for slot in program.outputs]
        self._places = dict(zip(self.nodes, places_in(program, inputs), strict=True))
        sizes = Counter(x.batch for x in self._places.values() if x.is_learnt and x.batch)
        self._rows = frozenset([size for size, _ in sizes.most_common(1)] or [1])
        self._terms: dict[Node, Term | None] = {}
        """For each node without rows, what it is, or None if it has terms to be weighed apart."""
        self._faults: dict[Node, tuple[Fault, ...]] = {}
        self._slot = 0
        self.factors: set[int] = set()
        """The slots of the numbers that were read as scaling a term."""
        self._arrays = alignment_of(program, inputs)
        self._within_whose: dict[Node, Within] = {}
        self._powers: dict[Node, float] = {}
        """For the numbers that a user's operation computes from its rows."""

    @cached_property
    def _looped(self) -> set[tuple[int, Hashable]]:
        """The examples of a batch that are added to others, or to the number that a sum starts from."""
        joins = (x for x in self.nodes if x.op in (elementwise.add, shapes.concatenate))
        found: set[tuple[int, Hashable]] = set()
        for node in joins:
            examples = [self._places[x].examples for x in node.operands if x.size == 1]
            if len(set(filter(None, examples))) > 1 or (examples and node.operands[0].spec.weak):
                found.update(each for own in examples for each in own if each[0])
        return found

    def _answer(self, question: Question) -> Any:
        return self.answers.setdefault(question, self._ask(question))

    def _blame(self, node: Node, complaint: str, unless: Any = None, is_firm: bool = False) -> Term:
        fault = Fault(self._slot, complaint, unless, is_firm)
        self._faults[node] = (*self._faults.get(node, ()), fault)
        return WHOLE

    def _entered(self, node: Node, body: Program, operands: Sequence[Node]) -> list[Node]:
        """A node for each instruction of the body that gives `node`."""
        inner = skeleton(body, operands)
        given = tuple(self._places[each] for each in operands)
        whose: Within = "user's" if node.op is pick or node.op.is_traced_for_shapes else "ours"
        for each, place in zip(inner, places_in(body, given), strict=True):
            if each not in self._places:
                self._places[each], self._within_whose[each] = place, whose
        if node.op.is_traced_for_shapes:
            self._powers.update((inner[at], x) for at, x in powers_of_rows(node, given).items())
        return inner

    def _behind(self, node: Node) -> Node | None:
        """Where `recompute` has hidden how a value was made, another node with that value."""
        if node.op is not pick:
            return node.operands[0] if node.op is after else None
        (whole,), part = node.operands, int(dict(node.params)["part"])
        if whole.op is not recomputed:
            return whole.operands[part] if whole.op is bundle else None
        body: Program = dict(whole.params)["body"]
        return self._entered(node, body, whole.operands)[body.outputs[part]]

    def _is_written_as(self, leaf: Node, number: int) -> bool:
        if leaf.op is not INPUT:
            return bool(written_number(leaf) == number)
        is_number = leaf.spec.weak and leaf in self.slots
        return bool(is_number and self._answer(Equals(self.slots[leaf], number)))

    def _has_rows(self, node: Node) -> bool:
        return self._places[node].axis is not None

    def _is_term(self, node: Node) -> bool:
        place = self._places[node]
        return place.is_learnt and place.is_data and place.axis is None

    def _penalty(self, node: Node) -> Term:
        """As `len(y) * np.log(sigma)` shows, a function of the weights may be a sum over rows."""
        parts, pending = [], [node]
        while pending:
            each = pending.pop()
            if each.op in ADDING:
                pending += each.operands
            elif self._places[each].is_learnt:
                parts.append(each)
        nodes = flatten([node]).nodes
        arrays = {each.operands[0].shape for each in nodes if each.op in (total, mean)}
        added = sum(each.op in ADDING for each in nodes)
        others = frozenset([added, added + 1]).union(*map(_products, arrays))
        scaled = Scaled(self._rows, others=others - {1})
        growths = {self._growth(node, each, 1, scaled) for each in parts}
        if growths == {BY_ROWS}:
            return Term(Reduction(Kind.SUM), over=Scaled(self._rows))
        return PENALTY if growths <= {FIXED} else self._blame(node, MISSCALED)

    def _over(self, array: Node) -> Scaled:
        place = self._places[array]
        if place.axis is None:
            return Scaled(self._rows | {array.size}, _products(array.shape))
        shape = list(array.shape)
        shape[place.axis] //= max(place.rows, 1)
        return Scaled(frozenset([max(place.rows, 1), max(place.batch, 1)]), _products(tuple(shape)))

    def _sum(self, node: Node, factors: list[Node]) -> Term:
        rows = next(each for each in factors if self._places[each].is_learnt)
        term = Term(Reduction(Kind.SUM), over=self._over(rows))
        if self._is_fixed(node):
            return PENALTY
        term = self._scaled_inside(node, term, factors)
        for leaf in self._row_weights(factors, self._places[rows].rows):
            shares = self._answer(Weights(self.slots[leaf])) if len(leaf) > 1 else "no"
            if shares == "equal" or len(leaf) == 1:  # One row's weight of 1 is a mask's too.
                has_been_equal = self._answer(Recurring(self._slot, shares == "equal", NORMALISED))
                shares = "equal" if has_been_equal else "no"
            if shares == "equal" and term.growth == FIXED:
                return term._replace(reduction=Reduction(Kind.MEAN), size=leaf.size, growth=BY_ROWS)
            if shares in ("unequal", "unknown") and term.growth == FIXED:
                is_raw = (
                    (np.abs(np.sum(leaf) - 1) > 1e-6) | (np.min(leaf) < 0) | (np.max(leaf) == 1)
                )
                self._blame(node, NORMALISED, is_raw if shares == "unknown" else None)
        return term

    def _factors(self, products: Sequence[Node]) -> Iterator[tuple[Node, Node, int]]:
        """Each factor that has no weight behind it, after its user and before its power."""
        pending = [(each, 1) for each in products]
        for _ in range(64):
            if not pending:
                return
            node, power = pending.pop()
            if node.op in PASSING:
                pending.append((node.operands[0], power))
            elif (hidden := self._behind(node)) is not None:
                pending.append((hidden, power))
            elif node.op in SCALING:
                for at, each in enumerate(node.operands):
                    own = -power if at and node.op is elementwise.divide else power
                    yield node, each, own
                    pending += [(each, own)] if self._has_rows(each) else []

    def _row_weights(self, products: Sequence[Node], rows: int) -> Iterator[Node]:
        for each in [*products, *(x for _, x, power in self._factors(products) if power > 0)]:
            while each.op in PASSING:
                each = each.operands[0]
            place = self._places[each]
            is_given = each.op is INPUT and each in self.slots and each.dtype.kind == "f"
            if is_given and place.axis == 0 and place.rows == rows > 0:
                yield each

    def _scaled_inside(self, node: Node, term: Term, products: list[Node]) -> Term:
        for user, factor, power in self._factors(products):
            if not factor.shape and not self._is_term(factor):
                term = self._times(node, term, user, factor, power, is_inside=True)
        return term

    def _scaled_each(self, node: Node, term: Term, turns: Sequence[Node]) -> Term:
        """The sum of a loop over examples, all of whose `turns` may be divided by one count."""
        assert term.over is not None
        nodes = flatten(turns[-1:], is_known=lambda each: each.ndim > 0 and each.size > 1).nodes
        entries = max((each.size for each in nodes if type(each.spec) is Spec), default=1)
        factors = [[x for x in self._factors([turn]) if not x[1].shape] for turn in turns]
        for column in zip(*factors, strict=False):
            leaves = tuple(self.slots.get(x, -1) for _, x, _ in column if x.op is INPUT)
            is_number = len(leaves) == len(turns) and -1 not in leaves
            if is_number and self._answer(Shared(leaves, max(term.summands, 1), entries)):
                user, factor, power = column[-1]
                term = self._times(node, term, user, factor, power, is_inside=True)
        return term

    def _is_fixed(self, node: Node) -> bool:
        """Whether a sum is over arrays that are no part of the batch, like a penalty's matrix."""
        if node not in self.slots or self._places[node].examples or node in set(self._roots):
            return False
        inside, outside = flatten([node]), flatten(self._roots, [node])
        own = [x for x in inside.inputs if self._places[x].is_data]
        met = [x for x in outside.nodes[1:] if self._places[x].is_learnt and self._meets_rows(x)]
        others = [x for x in flatten(met, [node]).inputs[1:] if self._places[x].is_data]
        if not others or not set(own).isdisjoint(others):
            return False

        def is_bare(data: Sequence[Node], nodes: Sequence[Node]) -> bool:
            users = [x for x in nodes if not set(data).isdisjoint(x.operands)]
            return all(x.op in (matmul, contract) or x.op.name == "einsum" for x in users)

        is_likely = is_bare(own, inside.nodes) and not is_bare(others, outside.nodes[1:])
        slots = (tuple(self.slots[x] for x in each) for each in (own, others))
        return bool(self._answer(Apart(self._slot, next(slots), next(slots), is_likely)))

    def _meets_rows(self, node: Node) -> bool:
        return any(self._places[x].is_learnt and self._has_rows(x) for x in (node, *node.operands))

    def _times(
        self, node: Node, term: Term, user: Node, factor: Node, power: int, is_inside: bool = False
    ) -> Term:
        assert term.over is not None
        if factor in self.slots:
            self.factors.add(self.slots[factor])
        if not term.is_running and not self._looped.isdisjoint(self._places[node].examples):
            return term  # A turn is weighed as a whole, however it is scaled.
        is_loop = term.is_running and self._places[node].examples
        scaled = term.over._replace(
            others=frozenset([term.summands] if term.summands > 1 and not is_loop else []),
            is_sum=not term.growth.degree,
            is_ratio=bool(term.growth.uneven),
            is_inside=is_inside,
        )
        growth = self._growth(node, factor, power, scaled, user)
        if growth == FIXED:
            return term
        if factor.size > 1:
            return self._blame(node, MISSCALED)
        whole = term.growth.times(growth, -1)
        number = elementwise.cast(np.abs(factor.reshape(())), FLOAT64)
        size = term.size * number if power < 0 else term.size / number
        if growth.uneven < 0:
            size = size * self._is_counting(node, factor)
        if growth.uneven > 0 or (whole == Growth(0, 1) and term.growth.uneven):
            # It undoes a division only if it is the very number that was divided by.
            is_undone = ~(np.abs(size - 1) > 1e-6) if not whole.degree else None
            self._blame(node, MISSCALED, is_undone)
            whole = FIXED
        if whole.degree:  # Weights that are divided by their sum may have any.
            faults = self._faults.get(node, ())
            self._faults[node] = tuple(x for x in faults if x.complaint != NORMALISED)
        kind = KINDS.get(whole, Kind.WHOLE)
        reduction = Reduction(kind, 0 if kind in (Kind.SUM, Kind.MEAN) else id(node))
        sizes = (min(scaled.rows),) if kind is Kind.MEAN else ()
        return term._replace(reduction=reduction, size=size, growth=whole, entries=0, sizes=sizes)

    def _is_counting(self, term: Node, count: Node) -> Any:
        """False where a guard, as in `max(mask.sum(), 1)`, stands in for a count of 0."""
        if count.op is INPUT and count in self.slots:
            return (
                np.any(term != 0) if self._answer(Empty(self.slots[count], self._arrays)) else True
            )
        data = [x for x in count.operands if self._places[x].is_data and x.dtype.kind != "b"]
        return data[0].reshape(()) != 0 if count.op.name in _BOUNDING and len(data) == 1 else True

    def _of_a_tally(self, node: Node, tally: Node, scaled: Scaled) -> Growth:
        """That of a sum or a mean of data, unless all rows share that, as they do classes' weights."""
        leaves = [x for x in flatten([tally]).inputs if self._places[x].is_data]
        slots = {self.slots.get(each) for each in leaves}
        is_shared = slots.issubset(self._arrays.across)
        # With one row, a mask needs no axis for the rows, and so only an earlier batch can tell.
        if is_shared and self._answer(Recurring(self._slot, max(scaled.rows) > 1, UNCLEAR_SUM)):
            return FIXED
        is_aligned = not is_shared and any(self._places[x].rows in scaled.rows for x in leaves)
        if (
            tally.op is not mean
            and not is_aligned
            and slots.isdisjoint([*self._arrays.along, None])
        ):
            self._blame(node, UNCLEAR_SUM)
        return Growth(tally.op is not mean, 1)

    def _growth(
        self, node: Node, factor: Node, power: float, scaled: Scaled, user: Node | None = None
    ) -> Growth:
        """That of `factor ** power`, by which `user` scales a term."""
        op, place = factor.op, self._places[factor]
        if not factor.operands:
            if user is None or place.is_learnt or (op is INPUT and factor not in self.slots):
                return FIXED
            if factor in self._powers:
                return FIXED.times(Growth(self._powers[factor]), power)
            is_right, within = factor is user.operands[1], self._within_whose.get(user)
            slot = self.slots.get(user, self._slot)
            leaf = self.slots[factor] if op is INPUT else factor.params
            growth = self._answer(Number(leaf, slot, is_right, within, power, scaled, self._arrays))
            if growth is None:
                self._faults[node] = (*self._faults.get(node, ()), Fault(slot, UNCLEAR_NUMBER))
            return FIXED.times(growth or FIXED, power)
        if (hidden := self._behind(factor)) is not None:
            return self._growth(node, hidden, power, scaled)
        if op in SCALING:
            powers = power, -power if op is elementwise.divide else power
            left, right = factor.operands
            first = self._growth(node, left, powers[0], scaled, factor)
            return first.times(self._growth(node, right, powers[1], scaled, factor))
        if factor.dtype.kind == "b" or self._has_rows(factor):
            return FIXED
        if op is total and not place.is_learnt and not factor.operands[0].shape:
            return FIXED.times(TALLIED, power)  # The sum of a number states that it is a count.
        if not place.is_data:
            return self._growth(node, factor.operands[0], power, scaled) if op in PASSING else FIXED
        if op in (total, mean, contract, matmul) and any(map(self._has_rows, factor.operands)):
            return FIXED.times(self._of_a_tally(node, factor, scaled), power)
        if op in LINEAR or op.name in _BOUNDING:
            data = [x for x in factor.operands if self._places[x].is_data and x.dtype.kind != "b"]
            growths = {self._growth(node, each, power, scaled) for each in data}
            is_bent = op in ADDING and any(self._is_written_as(x, 1) for x in factor.operands)
            if len(growths) <= 1 and not (is_bent and any(each.degree for each in growths)):
                return growths.pop() if growths else FIXED
        self._blame(node, MISSCALED)
        return FIXED


def _products(shape: tuple[int, ...]) -> frozenset[int]:
    subsets = (x for count in range(len(shape) + 1) for x in combinations(shape, count))
    return frozenset(map(math.prod, subsets))
