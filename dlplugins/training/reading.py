"""Reads a loss's program as a sum of terms, each a sum over the rows divided by some size.

It sees no values but through its questions, so a reading holds for any batch that answers alike.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from dlplugins.graph.node import Node
from dlplugins.graph.op import CONSTANT, INPUT, Op, as_node, constant_value, input_node
from dlplugins.graph.op_types import Composite, identity, pick
from dlplugins.graph.program import Program, flatten
from dlplugins.graph.spec import FLOAT64, Spec
from dlplugins.nn.classification import divisor_of, is_mean_over_labels
from dlplugins.ops import elementwise, shapes
from dlplugins.ops.branches import cond_op
from dlplugins.ops.loops import scan_op
from dlplugins.ops.products import contract, matmul
from dlplugins.ops.reductions import mean, total
from dlplugins.ops.statistics import root, var
from dlplugins.training.evidence import (
    UNCLEAR_NUMBER,
    Apart,
    Equals,
    Loop,
    Number,
    Question,
    Weights,
)
from dlplugins.training.factors import BY_ROWS, FIXED, TALLIED, Growth, Scaled
from dlplugins.training.rows import Place, body_of, places_in, skeleton, step_places

_ADDING = {elementwise.add, elementwise.subtract}
_PASSING: set[Op] = {elementwise.negative, elementwise.astype, identity, shapes.reshape}
_LINEAR = {*_ADDING, *_PASSING, mean, total, shapes.select, shapes.concatenate, shapes.transpose}
_LINEAR_NAMES = {"broadcast_to", "index", "cumsum", "guarded", "trace", "watch", "moving"}
_SCALING = {elementwise.multiply, elementwise.divide}
_BILINEAR = {*_SCALING, contract, matmul}
_BOUNDING = {"maximum", "clip", "where", "absolute", "stop_gradient"}

_APART = "so the gradients of {parts} cannot add up to that of the whole batch"
_NONLINEAR = f"The loss takes `{{op}}` of {{what}}, {_APART}. Train on the {{cure}}"
_COMPARES = (
    f"The loss compares its rows with each other, in `{{op}}`, {_APART}. Train on a mean or a sum "
    "over them, about a centre that is a weight or a constant"
)
_MISSCALED = (
    f"The loss scales a term by a number that depends on the batch, {_APART}. Divide a sum by one "
    "count, and scale a mean or a penalty by a constant"
)
_NORMALISED = (
    "The weights of the loss's rows add up to 1, so the share of each of {parts} in the whole is "
    "lost. Divide by their sum in the loss, as in `np.sum(weights * errors) / weights.sum()` with the "
    "weights as they were; or, if they are meant as they are, write `np.mean(weights * errors) * "
    "len(errors)`"
)
_HIDDEN_DIVISOR = (
    f"The means in the loss's `{{op}}` are over different numbers of labels, {_APART}. Return the "
    'losses from it with `reduction="none"`, or the scores, and take the mean outside'
)


class Kind(IntEnum):
    """Checkpoints hold these numbers."""

    WHOLE = 1
    """The loss of the batch as it stands, such as that of one example. Batches count equally."""
    MEAN = 2
    """Over rows, or over all of their entries."""
    RATIO = 3
    """A sum over a divisor that depends on the data, such as the number of labels that count."""
    SUM = 4
    PENALTY = 5
    """It does not depend on the batch, or else not on any weight."""


class Reduction(NamedTuple):
    """Terms with equal ones can be weighed together."""

    kind: Kind
    node: int = 0
    """For a ratio, the identity of its node. For a mean, its number of axes, since one may be time."""


class Fault(NamedTuple):
    """Why parts cannot make up the whole."""

    slot: int
    complaint: str
    unless: Node | None = None
    """A condition on the batch under which they can after all."""
    is_firm: bool = False
    """Whether it stands even if the value goes back into the rows, which it then only normalises."""


class Term(NamedTuple):
    reduction: Reduction
    size: Any = 1
    """What its sum is divided by: a number, or a node."""
    growth: Growth = FIXED
    """That of the size."""
    over: Scaled | None = None
    summands: int = 1
    is_running: bool = False
    """Whether it was added up from 0, as in a loop."""
    entries: int = 0
    """For a mean over labels, its size if none is left out."""
    sizes: tuple[int, ...] = ()
    """Those of the means that it adds up, which must keep in proportion from batch to batch."""


_PENALTY, _WHOLE = Term(Reduction(Kind.PENALTY)), Term(Reduction(Kind.WHOLE))
_KINDS = {FIXED: Kind.SUM, BY_ROWS: Kind.MEAN, TALLIED: Kind.RATIO}


class Reading:
    """The terms of a loss, each of which reaches it through sums and factors."""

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
        for node, slot in self.slots.items():
            self._slot = slot
            self._read(node)
        self.found: dict[Reduction, Term] = {}
        """One term of each reduction. A penalty goes with any that is no sum."""
        self.leaves: dict[int, Reduction] = {}
        self.sums: dict[int, list[bool]] = {}
        """The nodes above the leaves, and which of their operands are summands."""
        self.faults: list[Fault] = []
        self._collect()
        self.key = tuple(self.answers.values())
        del self._ask  # It holds the batch.

    def _answer(self, question: Question) -> Any:
        return self.answers.setdefault(question, self._ask(question))

    def _blame(self, node: Node, complaint: str, unless: Any = None, is_firm: bool = False) -> Term:
        fault = Fault(self._slot, complaint, unless, is_firm)
        self._faults[node] = (*self._faults.get(node, ()), fault)
        return _WHOLE

    def _has_rows(self, node: Node) -> bool:
        return self._places[node].axis is not None

    def _is_term(self, node: Node) -> bool:
        place = self._places[node]
        return place.is_learnt and place.is_data and place.axis is None

    def _read(self, node: Node) -> None:
        if node in self._terms or not self._places[node].is_learnt:
            return
        inherited = dict.fromkeys(x for each in node.operands for x in self._faults.get(each, ()))
        if faults := [x for x in inherited if x.is_firm or not self._has_rows(node)]:
            self._faults[node] = tuple(faults)
        if self._has_rows(node):
            terms = (self._terms[x] for x in node.operands if x in self._terms and not x.shape)
            if any(each is None or each.over for each in terms) and not self._is_of_examples(node):
                self._blame(node, _COMPARES.replace("{op}", node.op.name), is_firm=True)
        elif self._is_term(node) and type(node.spec) is Spec:
            self._terms[node] = self._term(node)

    def _is_of_examples(self, node: Node) -> bool:
        return any(self._places[each].examples for each in node.operands if not each.shape)

    def _summand(self, node: Node) -> Term | None:
        if node not in self._terms:
            place = self._places[node]
            if place.is_learnt and place.is_data:  # An array of losses is trained by its sum.
                self._terms[node] = self._sum(node, [node])
            else:
                self._terms[node] = self._penalty(node) if place.is_learnt else _PENALTY
        return self._terms[node]

    def _penalty(self, node: Node) -> Term:
        """As `len(y) * np.log(sigma)` shows, a function of the weights may be a sum over rows."""
        parts, pending = [], [node]
        while pending:
            each = pending.pop()
            if each.op in _ADDING:
                pending += each.operands
            elif self._places[each].is_learnt:
                parts.append(each)
        nodes = flatten([node]).nodes
        arrays = {each.operands[0].shape for each in nodes if each.op in (total, mean)}
        added = sum(each.op in _ADDING for each in nodes)
        others = frozenset([added, added + 1]).union(*map(_products, arrays))
        scaled = Scaled(self._rows, others=others - {1})
        growths = {self._growth(node, each, 1, scaled) for each in parts}
        if growths == {BY_ROWS}:
            return Term(Reduction(Kind.SUM), over=Scaled(self._rows))
        return _PENALTY if growths <= {FIXED} else self._blame(node, _MISSCALED)

    def _term(self, node: Node) -> Term | None:
        op, operands = node.op, node.operands
        if op is pick:
            return self._picked(node)
        if is_mean_over_labels(node) and operands[1].shape:
            size, over = divisor_of(node, lambda each: each), self._over(operands[1])
            reduction = Reduction(Kind.RATIO, id(node))
            return Term(reduction, size, TALLIED, over, entries=operands[1].size)
        rows = [x for x in operands if self._places[x].is_learnt and self._has_rows(x)]
        if rows or self._is_whole_example(node):
            return self._reduced(node, rows or [operands[0]])
        if op in _LINEAR or op.name in _LINEAR_NAMES:
            return self._added(node, operands if op in _LINEAR else operands[:1])
        if op is elementwise.where and not self._places[operands[0]].is_learnt:
            return self._added(node, operands[1:])
        if op in _BILINEAR:
            left, right = operands
            if op is not elementwise.divide and not self._is_term(left):
                left, right = right, left
            if self._is_term(left) and not self._is_term(right):
                return self._scaled(node, left, right)
        squared = _under_a_squared_root(node, self._is_two)
        if squared is not None and squared in self._terms:
            self._faults[node] = self._faults.get(squared, ())
            return self._terms[squared]
        if isinstance(op, Composite) and op is not root:
            return self._within(node, body_of(node), operands)
        return self._nonlinear(node)

    def _is_two(self, node: Node) -> bool:
        return _number(node) == 2 or self._is_written_as(node, 2)

    def _is_written_as(self, leaf: Node, number: int) -> bool:
        is_number = leaf.op is INPUT and leaf.spec.weak and leaf in self.slots
        return bool(is_number and self._answer(Equals(self.slots[leaf], number)))

    def _is_zero(self, node: Node) -> bool:
        """As the number that Python's `sum` starts from is."""
        return _number(node) == 0 or self._is_written_as(node, 0)

    def _is_whole_example(self, node: Node) -> bool:
        """Whether it is the first to reduce the entries of an example that came alone."""
        if node.op not in (mean, total) or node.shape or not self._places[node].examples:
            return False
        term = self._terms.get(node.operands[0])
        return term is not None and term.reduction.kind is Kind.WHOLE

    def _nonlinear(self, node: Node) -> Term:
        terms = [self._terms[each] for each in node.operands if each in self._terms]
        over = [x for x in terms if x is None or x.over]
        is_loop = any(each and each.is_running and each.summands > 1 for each in over)
        if not over or (self._places[node].examples and not is_loop):
            return _WHOLE
        is_sum = all(each and each.reduction.kind is Kind.SUM for each in over)
        complaint = _NONLINEAR.replace("{op}", "sqrt" if node.op is root else node.op.name)
        complaint = complaint.replace("{what}", "a sum over its rows" if is_sum else "a mean")
        complaint = complaint.replace("{cure}", "sum itself" if is_sum else "mean itself")
        return self._blame(node, complaint, is_firm=not node.shape)

    def _over(self, array: Node) -> Scaled:
        place = self._places[array]
        if place.axis is None:
            return Scaled(self._rows | {array.size}, _products(array.shape))
        shape = list(array.shape)
        shape[place.axis] //= max(place.rows, 1)
        return Scaled(frozenset([max(place.rows, 1), max(place.batch, 1)]), _products(tuple(shape)))

    def _reduced(self, node: Node, rows: list[Node]) -> Term | None:
        """An operation that takes the rows, and leaves none."""
        op = node.op
        if op is mean:
            array = rows[0]
            kind = Kind.RATIO if self._places[array].is_picked else Kind.MEAN
            over, sizes = self._over(array), (array.size,)
            term = Term(Reduction(kind, array.ndim), array.size, BY_ROWS, over, sizes=sizes)
            return self._scaled_inside(node, term, rows)
        if op in (total, contract, matmul):
            return self._sum(node, list(node.operands))
        if isinstance(op, Composite) and op is not var:
            return self._within(node, body_of(node), node.operands)
        if self._places[node].examples:
            return _WHOLE
        return self._blame(node, _COMPARES.replace("{op}", op.name), is_firm=not node.shape)

    def _sum(self, node: Node, factors: list[Node]) -> Term:
        rows = next(each for each in factors if self._places[each].is_learnt)
        term = Term(Reduction(Kind.SUM), over=self._over(rows))
        if self._is_fixed(node):
            return _PENALTY
        term = self._scaled_inside(node, term, factors)
        for leaf in self._row_weights(factors, self._places[rows].rows):
            shares = self._answer(Weights(self.slots[leaf]))
            if shares == "equal" and term.growth == FIXED:
                return term._replace(reduction=Reduction(Kind.MEAN), size=leaf.size, growth=BY_ROWS)
            if shares in ("unequal", "unknown") and term.growth == FIXED:
                is_raw = (
                    (np.abs(np.sum(leaf) - 1) > 1e-6) | (np.min(leaf) < 0) | (np.max(leaf) == 1)
                )
                self._blame(node, _NORMALISED, is_raw if shares == "unknown" else None)
        return term

    def _factors(self, products: Sequence[Node]) -> Iterator[tuple[Node, Node, int]]:
        """Each factor that has no weight behind it, after its user and before its power."""
        pending = [(each, 1) for each in products]
        for _ in range(64):
            if not pending:
                return
            node, power = pending.pop()
            if node.op in _PASSING:
                pending.append((node.operands[0], power))
            elif node.op in _SCALING:
                for at, each in enumerate(node.operands):
                    own = -power if at and node.op is elementwise.divide else power
                    yield node, each, own
                    pending += [(each, own)] if self._has_rows(each) else []

    def _row_weights(self, products: Sequence[Node], rows: int) -> Iterator[Node]:
        for each in [*products, *(x for _, x, power in self._factors(products) if power > 0)]:
            while each.op in _PASSING:
                each = each.operands[0]
            place = self._places[each]
            is_given = each.op is INPUT and each in self.slots and each.dtype.kind == "f"
            if is_given and place.axis == 0 and place.rows == rows > 1:
                yield each

    def _scaled_inside(self, node: Node, term: Term, products: list[Node]) -> Term:
        for user, factor, power in self._factors(products):
            if not factor.shape and not self._is_term(factor):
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

    def _added(self, node: Node, operands: Sequence[Node]) -> Term | None:
        summands = [x for x in operands if not self._is_zero(x)]
        terms = [self._summand(each) for each in summands]
        for each in summands:
            self._faults[node] = (*self._faults.get(node, ()), *self._faults.get(each, ()))
        self._faults[node] = tuple(dict.fromkeys(self._faults.get(node, ())))
        known = [x for x in terms if x and x != _PENALTY]
        is_running = node.op is elementwise.add and len(summands) < len(operands)
        is_running = is_running or any(each.is_running for each in known)
        count = sum(each.summands for each in known) if node.op in _ADDING else None
        if node.op in _ADDING and known and self._is_loop(node, summands, is_running):
            wider = frozenset().union(*(x.over.widths for x in known if x.over), [1])
            over = Scaled(self._rows | {len(self._places[node].examples)}, wider)
            return Term(Reduction(Kind.SUM), over=over, is_running=True, summands=count or 1)
        term = _common(terms)
        if term is None or term == _PENALTY:
            return term
        return term._replace(summands=count or term.summands, is_running=is_running)

    def _is_loop(self, node: Node, summands: Sequence[Node], is_running: bool) -> bool:
        """Whether it adds up the losses of single rows."""
        examples = self._places[node].examples
        if not examples or node.size > 1:
            return False
        has_all = all(0 < among <= len(examples) for among, _ in examples)
        if not is_running:
            return has_all and all(among > 1 for among, _ in examples)
        is_plain = has_all or len({self._places[x].examples for x in summands} - {frozenset()}) > 1
        is_first = len(summands) == 1 and node in self.slots
        return bool(self._answer(Loop(self._slot, is_plain))) if is_plain or is_first else False

    def _scaled(self, node: Node, left: Node, right: Node) -> Term | None:
        term, power = self._terms[left], -1 if node.op is elementwise.divide else 1
        if node.op not in _SCALING or term == _PENALTY:
            return term
        if term is not None:
            return self._times(node, term, node, right, power) if term.over else term
        if self._places[right].is_learnt:
            return self._nonlinear(node)
        leaves = {x: y for x in self._below([left]) if (y := self._summand(x))}
        trained = [x for leaf, x in leaves.items() if self._places[leaf].is_learnt]
        first = max(trained, key=lambda x: (x.reduction.kind is Kind.SUM, bool(x.over)))
        first = first._replace(summands=sum(each.summands for each in trained))
        scaled = self._times(node, first, node, right, power) if first.over else first
        if scaled.growth == first.growth:
            return None
        is_alike = all(
            each.reduction.kind is first.reduction.kind is not Kind.RATIO for each in trained
        )
        return scaled if is_alike else self._blame(node, _MISSCALED)

    def _times(
        self, node: Node, term: Term, user: Node, factor: Node, power: int, is_inside: bool = False
    ) -> Term:
        assert term.over is not None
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
            return self._blame(node, _MISSCALED)
        whole = term.growth.times(growth, -1)
        number = elementwise.cast(np.abs(factor.reshape(())), FLOAT64)
        size = term.size * number if power < 0 else term.size / number
        if growth.uneven > 0 or (whole == Growth(0, 1) and term.growth.uneven):
            # It undoes a division only if it is the very number that was divided by.
            is_undone = ~(np.abs(size - 1) > 1e-6) if not whole.degree else None
            self._blame(node, _MISSCALED, is_undone)
            whole = FIXED
        if whole.degree:  # Weights that are divided by their sum may have any.
            faults = self._faults.get(node, ())
            self._faults[node] = tuple(x for x in faults if x.complaint != _NORMALISED)
        kind = _KINDS.get(whole, Kind.WHOLE)
        reduction = Reduction(kind, 0 if kind in (Kind.SUM, Kind.MEAN) else id(node))
        sizes = (min(scaled.rows),) if kind is Kind.MEAN else ()
        return term._replace(reduction=reduction, size=size, growth=whole, entries=0, sizes=sizes)

    def _growth(
        self, node: Node, factor: Node, power: float, scaled: Scaled, user: Node | None = None
    ) -> Growth:
        """That of `factor ** power`, by which `user` scales a term."""
        op, place = factor.op, self._places[factor]
        if not factor.operands:
            if user is None or place.is_learnt or (op is INPUT and factor not in self.slots):
                return FIXED
            is_right = factor is user.operands[1] if user in self.slots else None
            slot = self.slots.get(user, self._slot)
            leaf = self.slots[factor] if op is INPUT else factor.params
            growth = self._answer(Number(leaf, slot, is_right, power, scaled))
            if growth is None:
                self._faults[node] = (*self._faults.get(node, ()), Fault(slot, UNCLEAR_NUMBER))
            return FIXED.times(growth or FIXED, power)
        if op in _SCALING:
            powers = power, -power if op is elementwise.divide else power
            left, right = factor.operands
            first = self._growth(node, left, powers[0], scaled, factor)
            return first.times(self._growth(node, right, powers[1], scaled, factor))
        if factor.dtype.kind == "b" or self._has_rows(factor):
            return FIXED
        if not place.is_data:
            # A number that is an argument of a compiled function is a count if it is summed.
            if op is total and not place.is_learnt and not factor.operands[0].shape:
                return FIXED.times(TALLIED, power)
            return (
                self._growth(node, factor.operands[0], power, scaled) if op in _PASSING else FIXED
            )
        if op in (total, mean, contract, matmul) and any(map(self._has_rows, factor.operands)):
            return FIXED.times(Growth(op is not mean, 1), power)
        if op in _LINEAR or op.name in _BOUNDING:
            data = [x for x in factor.operands if self._places[x].is_data and x.dtype.kind != "b"]
            growths = {self._growth(node, each, power, scaled) for each in data}
            if len(growths) <= 1:
                return growths.pop() if growths else FIXED
        self._blame(node, _MISSCALED)
        return FIXED

    def _within(
        self,
        node: Node,
        body: Program,
        operands: Sequence[Node],
        part: int = 0,
    ) -> Term:
        """An operation, such as a user's own loss, is what its body is, if that is one term."""
        inner = skeleton(body, operands)
        places = places_in(body, tuple(self._places[each] for each in operands))
        for each, place in zip(inner, places, strict=True):
            self._places.setdefault(each, place)
        for each, (op, *_) in zip(inner, body.instructions, strict=True):
            if op is not INPUT:
                self._read(each)
        out = inner[body.outputs[part]]
        if self._is_zero(out):
            return _PENALTY
        term = self._summand(out)
        self._faults[node] = (*self._faults.get(node, ()), *self._faults.get(out, ()))
        if term is not None:
            return term
        leaves = [self._summand(x) for x in self._below([out]) if self._places[x].is_learnt]
        return self._as_one(node, [each for each in leaves if each])

    def _as_one(self, node: Node, terms: Sequence[Term]) -> Term:
        """Terms that cannot be weighed apart, and so must be due the same weights."""
        counted = [each for each in terms if each != _PENALTY]
        if (term := _common(terms)) is not None:
            return term
        name = (node.operands[0] if node.op is pick else node).op.name
        if any(each.growth.degree != 1 for each in counted):
            complaint = f"The loss's `{name}` gives terms that are reduced differently, {_APART}"
            return self._blame(node, f"{complaint}. Return them apart, and add them outside")
        ratios = [each for each in counted if each.growth.uneven]
        sizes = tuple(size for each in counted for size in each.sizes)
        if not ratios:
            return counted[0]._replace(sizes=sizes)
        is_alike: Any = None
        if len(ratios) == len(counted):
            is_alike = np.all(np.stack([x.size == ratios[0].size for x in ratios]))
        elif all(each.entries for each in ratios):
            is_alike = np.all(np.stack([x.size == x.entries for x in ratios]))
        self._blame(node, _HIDDEN_DIVISOR.replace("{op}", name), is_alike)
        return ratios[0]._replace(sizes=sizes)

    def _picked(self, node: Node) -> Term:
        """A result of a branch, or what a loop adds up or stacks."""
        (whole,), part = node.operands, dict(node.params)["part"]
        params = dict(whole.params)
        if whole.op is cond_op:
            sides = (params["then"], params["otherwise"])
            terms = [self._within(node, side, whole.operands[1:], part) for side in sides]
            return self._as_one(node, [x for x in terms if x != _PENALTY])
        if whole.op is not scan_op:
            return _WHOLE if self._places[node].examples else self._nonlinear(node)
        body, carries, sequences = params["body"], params["carries"], params["sequences"]
        places, is_over_rows = step_places(whole, [self._places[x] for x in whole.operands])
        steps = list(map(input_node, body.input_specs[: carries + sequences]))
        self._places.update(zip(steps, places, strict=False))
        for at, each in enumerate(steps):
            if at < carries and not each.shape:  # What it starts from is a term like any other.
                steps[at] = as_node(0.0)
                self._places[steps[at]] = Place()
            elif self._is_term(each):
                self._terms[each] = self._terms.get(whole.operands[at]) or _WHOLE
        shared, before = whole.operands[len(steps) :], self._faults.get(node, ())
        term = self._within(node, body, [*steps, *shared], part)
        if is_over_rows:
            self._faults[node] = before
            if node.shape or part >= carries or not _adds_to(body, part):
                return _WHOLE
            over = Scaled(self._rows | {params["length"]}, term.over.widths if term.over else _ONE)
            return Term(Reduction(Kind.SUM), over=over)

        def at_each_step(value: Any) -> Any:
            walked = steps[carries:]
            graph = flatten([value], walked, self.slots.__contains__)
            if not set(graph.inputs).isdisjoint(steps[:carries]):
                return None
            given = [*whole.operands[carries : len(steps)], *graph.inputs[sequences:]]
            return pick(scan_op(*given, **params | {"body": graph.program, "carries": 0}), part=0)

        faults = self._faults.get(node, ())
        for fault in faults[len(before) :]:
            if fault.unless is not None:
                each = at_each_step(fault.unless)
                moved = fault._replace(unless=None if each is None else each.all())
                faults = tuple(moved if x is fault else x for x in faults)
        self._faults[node] = faults
        if isinstance(term.size, Node):
            sizes = at_each_step(term.size)
            is_alike = None if sizes is None else np.all(sizes == sizes[0])
            self._blame(node, _HIDDEN_DIVISOR.replace("{op}", "scan"), is_alike)
            term = term._replace(size=1 if sizes is None else sizes[0])
        term = term if term == _PENALTY else term._replace(summands=params["length"])
        start = whole.operands[part]
        if part < carries and not start.shape and self._places[start].is_learnt:
            return self._as_one(node, [term, self._summand(start) or _WHOLE])
        return term

    def _below(self, roots: Sequence[Node]) -> Iterator[Node]:
        """The nodes down to the terms."""
        pending, seen = list(roots[::-1]), set()
        while pending:
            node = pending.pop()
            if node not in seen:
                seen.add(node)
                if self._summand(node) is None:
                    pending += [x for x in node.operands[::-1] if self._is_summand(x, node)]
                yield node

    def _is_summand(self, operand: Node, node: Node) -> bool:
        if node.op in _BILINEAR:
            return self._is_term(operand)
        if node.op.name in _LINEAR_NAMES:
            return operand is node.operands[0]
        return operand.dtype.kind != "b" and not self._is_zero(operand)

    def _collect(self) -> None:
        for node in self._below(self._roots):
            slot = self._slot = self.slots[node]
            if (term := self._terms[node]) is None:
                self.sums[slot] = [self._is_summand(each, node) for each in node.operands]
                continue
            if term.growth not in _KINDS:
                self.faults.append(Fault(slot, _MISSCALED))
            known = self.found.get(term.reduction)
            self.found[term.reduction] = (known and _common([known, term])) or term
            self.leaves[slot] = term.reduction
        self.faults += dict.fromkeys(x for each in self._roots for x in self._faults.get(each, ()))
        host = next((each for each in self.found if each.kind < Kind.SUM), _WHOLE.reduction)
        if self.found.pop(_PENALTY.reduction, None):
            self.found.setdefault(host, _WHOLE)
            penalties = [slot for slot, each in self.leaves.items() if each.kind is Kind.PENALTY]
            self.leaves.update(dict.fromkeys(penalties, host))


_ONE = frozenset([1])


def _common(terms: Sequence[Term | None]) -> Term | None:
    """The one term that these add up to, if there is one."""
    others = [each for each in terms if each != _PENALTY]
    reductions = {each and each.reduction for each in others}
    has_penalty = len(others) < len(terms)
    if len(reductions) > 1 or (has_penalty and Reduction(Kind.SUM) in reductions):
        return None
    if not others:
        return _PENALTY
    sizes = tuple(size for each in others if each for size in each.sizes)
    return others[0] and others[0]._replace(sizes=sizes)


def _products(shape: tuple[int, ...]) -> frozenset[int]:
    subsets = (x for count in range(len(shape) + 1) for x in combinations(shape, count))
    return frozenset(map(math.prod, subsets))


def _number(node: Node) -> object:
    return constant_value(node) if node.op is CONSTANT and not node.shape else None


def _adds_to(body: Program, carry: int) -> bool:
    op, slots, _, _ = body.instructions[body.outputs[carry]]
    return op in _ADDING and body.input_slots[carry] in slots


def _under_a_squared_root(node: Node, is_two: Callable[[Node], bool]) -> Node | None:
    """As in `norm(errors) ** 2`."""
    first, last = node.operands[0], node.operands[-1]
    if first.op not in (root, elementwise.sqrt):
        return None
    is_square = node.op is elementwise.multiply and first is last
    return (
        first.operands[0] if is_square or (node.op is elementwise.power and is_two(last)) else None
    )
