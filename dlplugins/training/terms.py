"""How a loss on parts of a batch makes up the loss on the whole: which terms are means, and of what.

A window of accumulated batches and the ranks of a parallel job both go by it.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from dlplugins.core.errors import UnsupportedError
from dlplugins.core.origins import describe_origin
from dlplugins.graph.node import Node, is_weight
from dlplugins.graph.op import CONSTANT, INPUT, Op, as_node, input_node
from dlplugins.graph.op_types import Composite, Elementwise, identity, pick
from dlplugins.graph.program import Program, flatten
from dlplugins.graph.spec import FLOAT64, Operand, Spec, Value
from dlplugins.nn.classification import divisor_of, is_mean_over_labels
from dlplugins.ops import elementwise, shapes
from dlplugins.ops.branches import cond_op
from dlplugins.ops.loops import scan_op
from dlplugins.ops.products import contract, matmul
from dlplugins.ops.reductions import mean, total
from dlplugins.runtime.computation import Draw, Mode, Stream
from dlplugins.training.factors import count_in

_LINEAR: set[Op] = {elementwise.add, elementwise.subtract, elementwise.negative, elementwise.astype}
_LINEAR |= {identity, mean, total, shapes.reshape, shapes.select, shapes.concatenate}
_SCALING = {elementwise.multiply, elementwise.divide}
_BILINEAR = {*_SCALING, contract, matmul}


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
    """For a ratio, the identity of its node."""


class Term(NamedTuple):
    reduction: Reduction
    size: float | Node = 1
    """What it is a mean over: a number, or the node that divides or holds the labels."""

    def size_by(self, value_of: Callable[[Node], Value]) -> Operand:
        if not isinstance(self.size, Node):
            return float(self.size)
        if is_mean_over_labels(self.size):
            return divisor_of(self.size, value_of)
        return elementwise.cast(np.abs(value_of(self.size)), FLOAT64)


_PENALTY, _WHOLE, _SUM = (Term(Reduction(kind)) for kind in (Kind.PENALTY, Kind.WHOLE, Kind.SUM))


class Terms:
    """The terms of a loss, each of which reaches it through sums and constant factors."""

    def __init__(self, roots: Sequence[Node], given: "Terms | None" = None) -> None:
        self._roots = roots
        self.learnt: set[Node] = given.learnt if given else set()
        """The nodes that a derivative passes through to a weight."""
        self.of_data: set[Node] = given.of_data if given else set()
        self.with_rows: set[Node] = given.with_rows if given else set()
        self.rows: int = given.rows if given else 0
        """Of the first data that meets a weight."""
        self._terms: dict[Node, Term | None] = dict(given.passed_in) if given else {}
        """For each node without rows, what it is, or None if it has terms to be weighed apart."""
        self.passed_in: dict[Node, Term | None] = {}
        """Those of the values that a branch is given."""
        self._culprits: dict[Node, Node] = {}
        self.nonlinear: Node | None = None
        """An operation on a mean, such as its root, that no weighing of parts can reproduce."""
        self._nodes = flatten(roots).nodes
        for node in self._nodes:
            self._trace_sources(node)
            if type(node.spec) is Spec and node not in self.with_rows and node not in self._terms:
                self._terms[node] = self._term(node) if node in self.learnt else _PENALTY
                # An array of means that goes back into the rows only normalises them.
                for blamed in self._culprits.keys() & {node, *node.operands}:
                    self._culprits[node] = self._culprits[blamed]
                    self.nonlinear = self.nonlinear if node.shape else self._culprits[node]
        for root in roots:
            self._terms.setdefault(root, _SUM if root in self.with_rows else _WHOLE)
        self.found: dict[Reduction, Term] = {}
        """One term of each reduction. A penalty goes with any that is no sum."""
        self.joined: list[tuple[Term, int]] = []
        """The ratios that `join` took for means, each with the size that it must prove to have."""
        self._leaves: dict[Node, Reduction] = {}
        self._collect()

    def _trace_sources(self, node: Node) -> None:
        if node.op is INPUT:
            is_data = type(node.source) not in (Mode, Stream) and node.source is not Draw
            if is_weight(node):
                self.learnt.add(node)
            elif is_data and node.shape and not hasattr(node.source, "buffers"):
                self.of_data.add(node)
                self.with_rows.add(node)
            return
        if node.op.differentiable and not self.learnt.isdisjoint(node.operands):
            self.learnt.add(node)
        if self.of_data.isdisjoint(node.operands):
            return
        self.of_data.add(node)
        shape = node.shape if type(node.spec) is Spec else (0,)
        # In `w - target`, each entry belongs to one of the weight's, and not to a row of a batch.
        alike = (x for x in node.operands if x in self.learnt and x not in self.with_rows)
        is_weights = isinstance(node.op, Elementwise) and shape[:1] != (1,)
        is_weights = is_weights and any(each.shape == shape for each in alike)
        rows = next((each for each in node.operands if each in self.with_rows), None)
        if rows is None:
            return
        if node.op is matmul and self.rows and rows.op is INPUT and len(rows) % self.rows:
            is_weights = any(map(is_weight, node.operands))  # A penalty's fixed matrix.
        if not self.rows and node in self.learnt and type(rows.spec) is Spec:
            self.rows = len(rows)
        if shape and not (is_weights or self._reduces_rows(node) or self._is_over_time(node)):
            self.with_rows.add(node)

    def _reduces_rows(self, node: Node) -> bool:
        """As `errors.mean(axis=0)` does. A sum that leaves as many rows was over time."""
        if node.op not in (mean, total) or 0 not in dict(node.params)["axes"]:
            return False
        is_of_rows = len(node.operands[0]) % (self.rows or 1) == 0
        return is_of_rows and (node.op is mean or self.rows not in node.shape)

    def _term(self, node: Node) -> Term | None:
        op, operands = node.op, node.operands
        terms = [self._terms[each] for each in operands if each in self._terms]
        if node not in self.of_data and all(each == _PENALTY for each in terms):
            return _PENALTY
        if op is pick:
            return self._picked(node)
        if len(terms) == len(operands):
            if op in _LINEAR or (op is elementwise.where and operands[0] not in self.learnt):
                return _added([self._terms[each] for each in operands if not _is_zero(each)])
            if op in _BILINEAR and len(operands) == 2:
                return self._scaled(node, *operands)
        rows = next((each for each in operands if each in self.with_rows), None)
        if rows is not None and type(rows.spec) is Spec:
            if op in _BILINEAR and terms and terms[0] not in (_PENALTY, _WHOLE):
                return terms[0]  # It weighs the means of columns.
            return self._reduced(node, rows)
        return self._nonlinear(node, terms)

    def _nonlinear(self, node: Node, terms: Sequence[Term | None]) -> Term:
        if any(each is None or each.reduction.kind in (Kind.MEAN, Kind.RATIO) for each in terms):
            self._culprits[node] = node
        return _WHOLE

    def _reduced(self, node: Node, rows: Node) -> Term:
        op = node.op
        if is_mean_over_labels(node):
            return Term(Reduction(Kind.RATIO, id(node)), node) if node.operands[1].shape else _WHOLE
        if op is mean:
            return Term(Reduction(Kind.MEAN), rows.size)
        if op is total:
            return self._weighted(rows) or _SUM
        if op in (contract, matmul) and self.with_rows.issuperset(node.operands):
            return next(filter(None, map(self._weighted, node.operands)), _SUM)
        if isinstance(op, Composite):
            body = op.body(tuple(each.spec for each in node.operands), node.params)
            return self._within(node, body, node.operands)
        return _WHOLE

    def _weighted(self, rows: Node) -> Term | None:
        """What the sum of `rows` is, if each was divided by a count or has a share of 1."""
        if (
            isinstance(given := rows.source, np.ndarray)
            and rows.dtype.kind == "f"
            and len(rows) > 1
        ):
            is_shares = rows.ndim == 1 and given.min() > 0 and np.isclose(given.sum(), 1)
            return Term(Reduction(Kind.MEAN), len(rows)) if is_shares else None
        if rows.op not in _SCALING:
            return None
        for each in rows.operands[::-1] if rows.op is elementwise.multiply else rows.operands[1:]:
            if not each.shape and (term := self._over_count(rows, each)):
                return term
        return next(filter(None, map(self._weighted, rows.operands)), None)

    def _within(self, node: Node, body: Program, operands: Sequence[Node], part: int = 0) -> Term:
        """An operation, such as a user's own loss, is what its body is, if that is simple."""
        stand_ins = [input_node(spec, Draw) for spec in body.input_specs]
        given = list(zip(stand_ins, operands, strict=True))
        for marked in (self.learnt, self.of_data, self.with_rows):
            marked.update(new for new, old in given if old in marked)
        self.with_rows -= {each for each in stand_ins if not each.shape}
        out = as_node(body(*(old if _is_zero(old) else new for new, old in given))[part])
        is_branch = node.op is pick and node.operands[0].op is cond_op
        self.passed_in = {new: self._terms[x] for new, x in given if is_branch and x in self._terms}
        inner = Terms([out], self)
        if inner.nonlinear is not None:
            self._culprits[node] = node
        term = inner._terms[out] or _WHOLE
        if not isinstance(term.size, Node):
            return term
        if node.op is pick:  # Its divisor is known only inside the loop or the branch.
            return Term(Reduction(Kind.MEAN), self.rows)
        from_outside = flatten([term.size], stand_ins).program(*operands)[0]
        return Term(Reduction(Kind.RATIO, id(node)), as_node(from_outside))

    def _picked(self, node: Node) -> Term:
        """A result of a branch, or the scalars that a loop over time adds up or stacks."""
        (whole,), part = node.operands, dict(node.params)["part"]
        params = dict(whole.params)
        if whole.op is cond_op:
            sides = (params["then"], params["otherwise"])
            terms = [self._within(node, side, whole.operands[1:], part) for side in sides]
            return _added(terms) or _WHOLE
        if not self._is_over_time(node):
            return _WHOLE
        carries = [whole if x.shape else as_node(0.0) for x in whole.operands[: params["carries"]]]
        return self._within(node, params["body"], [*carries, *whole.operands[len(carries) :]], part)

    def _is_over_time(self, node: Node) -> bool:
        if node.op is not pick or node.operands[0].op is not scan_op:
            return False
        params = dict(node.operands[0].params)
        is_scalar = not params["body"].output_specs[dict(node.params)["part"]].shape
        return is_scalar and params["length"] != self.rows

    def _scaled(self, node: Node, left: Node, right: Node) -> Term | None:
        if node.op is not elementwise.divide and self._terms[left] == _PENALTY:
            left, right = right, left
        term = self._terms[left]
        if self._terms[right] != _PENALTY or (term is None and right in self.learnt):
            return self._nonlinear(node, [term, self._terms[right]])
        divides = node.op is elementwise.divide
        if self._holds_sum(left) or (term == _WHOLE and divides):
            return self._over_count(node, right) or term
        if divides and term and term.reduction.kind is Kind.MEAN and not right.spec.weak:
            ratio = self._over_count(node, right)  # As by the mean of a mask.
            return ratio._replace(size=right * term.size) if ratio else term
        return term

    def _holds_sum(self, node: Node) -> bool:
        term = self._terms[node]
        return term == _SUM if term else any(map(self._holds_sum, node.operands))

    def _over_count(self, node: Node, factor: Node) -> Term | None:
        is_fixed = node.op in _SCALING and not factor.shape and factor not in self.learnt
        count = count_in(node, factor, self.rows) if is_fixed else None
        if isinstance(count, Node):
            return Term(Reduction(Kind.RATIO, id(node)), count)
        return None if count is None else Term(Reduction(Kind.MEAN), count)

    def _collect(self) -> None:
        pending, seen = list(self._roots[::-1]), set()
        while pending:
            node = pending.pop()
            if node not in seen:
                seen.add(node)
                if (term := self._terms[node]) is None:
                    pending += [x for x in node.operands[::-1] if self._is_summand(x, node)]
                else:
                    self.found.setdefault(term.reduction, term)
                    self._leaves[node] = term.reduction
        host = next((each for each in self.found if each.kind < Kind.SUM), None)
        penalties = [node for node, each in self._leaves.items() if each.kind is Kind.PENALTY]
        if penalties:
            del self.found[_PENALTY.reduction]
            host = host or _WHOLE.reduction
            self.found.setdefault(host, _WHOLE)
            self._leaves.update(dict.fromkeys(penalties, host))

    def _is_summand(self, operand: Node, node: Node) -> bool:
        if node.op in _BILINEAR:
            return self._terms[operand] is None
        return operand.dtype.kind != "b" and not _is_zero(operand)

    def join(self) -> bool:
        """Makes all one mean, if each is a mean or would be one with no label left out."""
        ratios = [term for term in self.found.values() if term.reduction.kind is not Kind.MEAN]
        nodes = [x for _, x in ratios if isinstance(x, Node) and is_mean_over_labels(x)]
        if len(nodes) < len(ratios):
            return False
        self.joined = [(x, node.operands[1].size) for x, node in zip(ratios, nodes, strict=True)]
        self.found = {Reduction(Kind.MEAN): Term(Reduction(Kind.MEAN), self.joined[0][1])}
        return True

    @property
    def is_sum(self) -> bool:
        """Whether the loss grows with its rows."""
        return {each.kind for each in self.found} - {Kind.WHOLE} == {Kind.SUM}

    def changed(self, change: Callable[[Node, Reduction], Value]) -> list[Value]:
        """The roots, with each term replaced by what `change` makes of it."""
        made: dict[Node, Value] = {}
        for node in self._nodes:
            if node in self._leaves:
                made[node] = change(node, self._leaves[node])
            elif node in self._terms and self._terms[node] is None:
                given = [made.get(x, x) if self._is_summand(x, node) else x for x in node.operands]
                made[node] = node.op(*given, **dict(node.params))
        return [made[root] for root in self._roots]

    def require_linear(self, parts: str, cure: str) -> None:
        if (node := self.nonlinear) is not None:
            place = f"\n  It was built at {describe_origin(node.origin)}" if node.origin else ""
            raise UnsupportedError(
                f"The loss takes `{node.op.name}` of a mean, so the gradients of {parts} cannot add "
                f"up to that of the whole batch. Train on the mean itself{cure}.{place}"
            )


def _added(terms: Sequence[Term | None]) -> Term | None:
    others = [each for each in terms if each != _PENALTY]
    reductions = {each and each.reduction for each in others}
    has_penalty = len(others) < len(terms)
    if len(reductions) > 1 or (has_penalty and _SUM in others):
        return None
    return others[0] if others else _PENALTY


def _is_zero(node: Node) -> bool:
    """As the number that Python's `sum` starts from is."""
    number = CONSTANT.evaluate(**dict(node.params)) if node.op is CONSTANT else node.source
    return type(number) in (int, float) and not number
