"""How a loss on parts of a batch makes up the loss on the whole: which terms are means, and of what.

A window of accumulated batches and the ranks of a parallel job both go by it.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from dlplugins.core.errors import UnsupportedError
from dlplugins.core.origins import describe_origin
from dlplugins.graph.guards.accesses import follows_literal
from dlplugins.graph.node import Node, is_weight
from dlplugins.graph.op import CONSTANT, INPUT, as_node, input_node
from dlplugins.graph.op_types import Composite, Elementwise, identity
from dlplugins.graph.program import flatten
from dlplugins.graph.spec import FLOAT64, Spec, Value
from dlplugins.nn.classification import divisor_of, is_mean_over_labels
from dlplugins.ops import elementwise, shapes
from dlplugins.ops.products import contract, matmul
from dlplugins.ops.reductions import mean, total
from dlplugins.runtime.computation import Draw, Mode, Stream

_ADDING = {elementwise.add, elementwise.subtract, elementwise.negative}
_PASSING = {identity, elementwise.astype, shapes.reshape}
_SCALING = {elementwise.multiply, elementwise.divide}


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
    size: "int | Node" = 1
    """What it is a mean over: a number, or the node that divides or holds the labels."""

    def size_by(self, value_of: Callable[[Node], Value]) -> Value:
        if not isinstance(self.size, Node):
            return float(self.size)
        if is_mean_over_labels(self.size):
            return divisor_of(self.size, value_of)
        return elementwise.cast(abs(value_of(self.size)), FLOAT64)


_PENALTY, _WHOLE, _SUM = (Term(Reduction(kind)) for kind in (Kind.PENALTY, Kind.WHOLE, Kind.SUM))


class Terms:
    """The terms of a loss, each of which reaches it through sums and constant factors."""

    def __init__(self, roots: Sequence[Node], given: "Terms | None" = None) -> None:
        self._roots = roots
        self._learnt: set[Node] = given._learnt if given else set()
        """The nodes that a derivative passes through to a weight."""
        self._of_data: set[Node] = given._of_data if given else set()
        self._with_rows: set[Node] = given._with_rows if given else set()
        self._terms: dict[Node, Term | None] = {}
        """For each scalar, what it is, or None if it adds up terms that must be weighed apart."""
        self.nonlinear: Node | None = None
        """An operation on a mean, such as its root, that no weighing of parts can reproduce."""
        self._nodes = flatten(roots).nodes
        for node in self._nodes:
            self._trace_sources(node)
            if type(node.spec) is Spec and not node.shape:
                self._terms[node] = self._term(node) if node in self._learnt else _PENALTY
        for root in roots:
            self._terms.setdefault(root, _SUM if root in self._with_rows else _WHOLE)
        self.found: dict[Reduction, Term] = {}
        """One term of each reduction. A penalty goes with any that is no sum."""
        self._leaves: dict[Node, Reduction] = {}
        self._collect()

    def _trace_sources(self, node: Node) -> None:
        if node.op is INPUT:
            is_data = type(node.source) not in (Mode, Stream) and node.source is not Draw
            if is_weight(node):
                self._learnt.add(node)
            elif is_data and node.shape and not hasattr(node.source, "buffers"):
                self._of_data.add(node)
                self._with_rows.add(node)
            return
        if node.op.differentiable and not self._learnt.isdisjoint(node.operands):
            self._learnt.add(node)
        if self._of_data.isdisjoint(node.operands):
            return
        self._of_data.add(node)
        shape = node.shape if type(node.spec) is Spec else (0,)
        # In `w - target`, each entry belongs to one of the weight's, and not to a row of a batch.
        is_weights = (
            isinstance(node.op, Elementwise)
            and shape[:1] != (1,)
            and any(
                each.shape == shape and each in self._learnt and each not in self._with_rows
                for each in node.operands
            )
        )
        if shape and not is_weights and not self._with_rows.isdisjoint(node.operands):
            self._with_rows.add(node)

    def _term(self, node: Node) -> Term | None:
        op, operands = node.op, node.operands
        scalars = [self._terms[each] for each in operands if each in self._terms]
        if node not in self._of_data and all(each == _PENALTY for each in scalars):
            return _PENALTY
        if (op in _ADDING or op in _PASSING) and len(scalars) == len(operands):
            return _added(scalars)
        if op in _SCALING:
            return self._scaled(node, *operands)
        rows = next((each for each in operands if each in self._with_rows), None)
        if rows is not None and type(rows.spec) is Spec:
            return self._reduced(node, rows)
        if any(each is None or each.reduction.kind in (Kind.MEAN, Kind.RATIO) for each in scalars):
            self.nonlinear = self.nonlinear or node
        return _WHOLE

    def _reduced(self, node: Node, rows: Node) -> Term:
        op = node.op
        if is_mean_over_labels(node):
            return Term(Reduction(Kind.RATIO, id(node)), node) if node.operands[1].shape else _WHOLE
        if op is mean:
            return Term(Reduction(Kind.MEAN), rows.size)
        if op is total:
            inner = rows.operands
            if rows.op is mean and 0 in dict(rows.params)["axes"]:
                return Term(Reduction(Kind.MEAN), len(inner[0]))
            is_scaled = rows.op in _SCALING and inner[1] not in self._learnt and not inner[1].shape
            return self._over_count(rows, inner[1], len(rows)) or _SUM if is_scaled else _SUM
        if op in (contract, matmul):
            return _SUM if self._with_rows.issuperset(node.operands) else _WHOLE
        if isinstance(op, Composite):
            return self._within(node, op)
        return _WHOLE

    def _within(self, node: Node, op: Composite) -> Term:
        """An operation, such as a user's own loss, is what its body is, if that is simple."""
        stand_ins = [input_node(each.spec, Draw) for each in node.operands]
        for marked in (self._learnt, self._of_data, self._with_rows):
            marked.update(
                new for new, old in zip(stand_ins, node.operands, strict=True) if old in marked
            )
        out = as_node(op.body(tuple(each.spec for each in stand_ins), node.params)(*stand_ins)[0])
        inner = Terms([out], self)
        self.nonlinear = self.nonlinear or (inner.nonlinear and node)
        term = inner._terms[out]
        if term is not None and isinstance(term.size, Node):  # Its divisor, of the real operands.
            from_outside = flatten([term.size], stand_ins).program(*node.operands)[0]
            return Term(Reduction(Kind.RATIO, id(node)), from_outside)
        return term or _WHOLE

    def _scaled(self, node: Node, left: Node, right: Node) -> Term | None:
        if node.op is elementwise.multiply and self._terms[left] == _PENALTY:
            left, right = right, left
        term = self._terms[left]
        if self._terms[right] != _PENALTY or (term is None and right in self._learnt):
            kinds = {each and each.reduction.kind for each in (term, self._terms[right])}
            if not kinds.isdisjoint([None, Kind.MEAN, Kind.RATIO]):
                self.nonlinear = self.nonlinear or node
            return _WHOLE
        if term == _SUM or (term == _WHOLE and node.op is elementwise.divide):
            return self._over_count(node, right, self._rows_under(left)) or term
        return term

    def _rows_under(self, scalar: Node) -> int:
        while scalar not in self._with_rows and scalar.operands:
            scalar = next((x for x in scalar.operands if x in self._of_data), scalar.operands[0])
        return len(scalar) if scalar.shape else 1

    def _over_count(self, node: Node, factor: Node, rows: int) -> Term | None:
        """A sum is a mean once it is divided by a count, and not by a mere factor such as 2."""
        number, divides = _number_in(factor), node.op is elementwise.divide
        if factor in self._learnt:
            return None
        if number is None:
            return Term(Reduction(Kind.RATIO, id(node)), factor) if divides else None
        count = number if divides else 1 / (number or np.inf)
        if count < 1 or abs(count - round(count)) > 1e-6 * count:
            return None
        is_of_rows = round(count) % max(rows, 1) == 0 and count != 2
        is_literal = not divides or (node.origin is not None and follows_literal(*node.origin))
        if not is_literal or (is_of_rows and rows > 2):
            return Term(Reduction(Kind.MEAN), round(count))
        return None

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
        return node.op not in _SCALING or self._terms[operand] is None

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
                operands = [
                    made.get(x, x) if self._is_summand(x, node) else x for x in node.operands
                ]
                made[node] = node.op(*operands, **dict(node.params))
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


def _number_in(node: Node) -> Any:
    """The Python number that a leaf was written as. A NumPy scalar was computed from the data."""
    if node.op is CONSTANT and node.spec.weak:
        return CONSTANT.evaluate(**dict(node.params))
    return node.source if type(node.source) in (int, float) else None
