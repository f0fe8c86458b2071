"""Reads a loss's program as a sum of terms, each a sum over the rows divided by some size.

It sees no values but through its questions, so a reading holds for any batch that answers alike.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dlplugins.graph.node import Node
from dlplugins.graph.op import INPUT, as_node, input_node
from dlplugins.graph.op_types import Composite, bundle, pick
from dlplugins.graph.program import Program, flatten
from dlplugins.graph.spec import Spec
from dlplugins.nn.classification import divisor_of, is_mean_over_labels
from dlplugins.ops import elementwise
from dlplugins.ops.branches import cond_op
from dlplugins.ops.loops import scan_op
from dlplugins.ops.products import contract, matmul
from dlplugins.ops.reductions import mean, total
from dlplugins.ops.repeats import while_op
from dlplugins.ops.statistics import root, var
from dlplugins.training.evidence import (
    UNCLEAR_LOOP,
    Question,
    Recurring,
)
from dlplugins.training.factors import BY_ROWS, TALLIED, Scaled
from dlplugins.training.kinds import (
    APART,
    COMPARES,
    HIDDEN_DIVISOR,
    ITERATED,
    KINDS,
    MISSCALED,
    NONLINEAR,
    PENALTY,
    WHOLE,
    Fault,
    Kind,
    Reduction,
    Term,
    common,
)
from dlplugins.training.patterns import (
    adds_to,
    by_parts,
    carries_used,
    summands_of,
    under_a_squared_root,
)
from dlplugins.training.rows import Place, as_scan, body_of, places_in, step_places
from dlplugins.training.scaling import ADDING, LINEAR, SCALING, Scaling
from dlplugins.transforms.recomputing import recomputed

_LINEAR_NAMES = {"broadcast_to", "index", "cumsum", "guarded", "trace", "watch", "moving", "after"}
_BILINEAR = {*SCALING, contract, matmul}
_ONE = frozenset([1])


class Reading(Scaling):
    """The terms of a loss, each of which reaches it through sums and factors."""

    def __init__(
        self, program: Program, inputs: tuple[Place, ...], ask: Callable[[Question], object]
    ) -> None:
        super().__init__(program, inputs, ask)
        self._partial = {
            x
            for each in self.nodes
            if each.op in ADDING
            for x in each.operands[:1]
            if self._places[x].examples and self._places[x].examples < self._places[each].examples
        }
        """The sums of a loop's first turns."""
        self._results: dict[Node, Node] = {}
        """For an operation with a body, the node of that which gives its result."""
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

    @property
    def is_of_one_example(self) -> bool:
        """Whether it is an example's own loss, which no loop has added to anything."""
        is_looped = any(each and each.is_running for each in self._terms.values())
        return not is_looped and any(self._places[each].examples for each in self._roots)

    def _read(self, node: Node) -> None:
        if node in self._terms or not self._places[node].is_learnt:
            return
        inherited = dict.fromkeys(x for each in node.operands for x in self._faults.get(each, ()))
        if faults := [x for x in inherited if x.is_firm or not self._has_rows(node)]:
            self._faults[node] = tuple(faults)
        if self._has_rows(node):
            terms = (self._terms[x] for x in node.operands if x in self._terms and not x.shape)
            if any(each is None or each.over for each in terms) and not self._is_of_examples(node):
                self._blame(node, COMPARES.replace("{op}", node.op.name), is_firm=True)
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
                self._terms[node] = self._penalty(node) if place.is_learnt else PENALTY
        return self._terms[node]

    def _term(self, node: Node) -> Term | None:
        op, operands = node.op, node.operands
        if op is pick and operands[0].op is bundle:
            return self._added(node, [operands[0].operands[dict(node.params)["part"]]])
        if op is pick:
            return self._picked(node)
        if is_mean_over_labels(node) and operands[1].shape:
            size, over = divisor_of(node, lambda each: each), self._over(operands[1])
            reduction = Reduction(Kind.RATIO, id(node))
            return Term(reduction, size, TALLIED, over, entries=operands[1].size)
        rows = [x for x in operands if self._places[x].is_learnt and self._has_rows(x)]
        if rows or self._is_whole_example(node):
            return self._reduced(node, rows or [operands[0]])
        if op in LINEAR or op.name in _LINEAR_NAMES:
            return self._added(node, operands if op in LINEAR else operands[:1])
        if op is elementwise.where and not self._places[operands[0]].is_learnt:
            return self._added(node, operands[1:])
        if op in _BILINEAR:
            left, right = operands
            if op is not elementwise.divide and not self._is_term(left):
                left, right = right, left
            if self._is_term(left) and not self._is_term(right):
                return self._scaled(node, left, right)
        squared = under_a_squared_root(node, self._is_two)
        if squared is not None and squared in self._terms:
            self._faults[node] = self._faults.get(squared, ())
            return self._terms[squared]
        if isinstance(op, Composite) and op is not root:
            return self._within(node, body_of(node), operands)
        return self._nonlinear(node)

    def _is_two(self, node: Node) -> bool:
        return self._is_written_as(node, 2)

    def _is_zero(self, node: Node) -> bool:
        """As the number that Python's `sum` starts from is."""
        return self._is_written_as(node, 0)

    def _is_whole_example(self, node: Node) -> bool:
        """Whether it is the first to reduce the entries of an example that came alone."""
        if node.op not in (mean, total, matmul) or node.shape or not self._places[node].examples:
            return False
        terms = map(self._terms.get, node.operands)
        return all(term and term.reduction.kind is Kind.WHOLE for term in terms)

    def _nonlinear(self, node: Node) -> Term:
        source = node.operands[0] if node.op is pick else node
        terms = [self._terms[each] for each in source.operands if each in self._terms]
        over = [x for x in terms if x is None or x.over]
        is_loop = any(each and each.is_running and each.summands > 1 for each in over)
        if not over or (self._places[node].examples and not is_loop):
            return WHOLE
        is_sum = all(each and each.reduction.kind is Kind.SUM for each in over)
        complaint = NONLINEAR.replace("{op}", "sqrt" if node.op is root else source.op.name)
        complaint = complaint.replace("{what}", "a sum over its rows" if is_sum else "a mean")
        complaint = complaint.replace("{cure}", "sum itself" if is_sum else "mean itself")
        return self._blame(node, complaint, is_firm=not node.shape)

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
            return WHOLE
        return self._blame(node, COMPARES.replace("{op}", op.name), is_firm=not node.shape)

    def _added(self, node: Node, operands: Sequence[Node]) -> Term | None:
        summands = [x for x in operands if not self._is_zero(x)]
        terms = [self._summand(each) for each in summands]
        for each in summands:
            self._faults[node] = (*self._faults.get(node, ()), *self._faults.get(each, ()))
        self._faults[node] = tuple(dict.fromkeys(self._faults.get(node, ())))
        known = [x for x in terms if x and x != PENALTY]
        is_running = node.op is elementwise.add and len(summands) < len(operands)
        is_running = is_running or any(each.is_running for each in known)
        count = sum(each.summands for each in known) if node.op in ADDING else None
        is_penalised = any(
            self._places[x].is_learnt and self._terms[x] == PENALTY for x in summands
        )
        may_loop = node.op in ADDING and known and not (is_penalised and known[0].is_running)
        if may_loop and self._is_loop(node, summands, is_running):
            wider = frozenset().union(*(x.over.widths for x in known if x.over), [1])
            over = Scaled(self._rows | {len(self._places[node].examples) or 1}, wider)
            whole = Term(Reduction(Kind.SUM), over=over, is_running=True, summands=count or 1)
            if node in self._partial:
                return whole
            turns = [x for x in summands_of(node) if self._places[x].is_learnt]
            return self._scaled_each(node, whole, turns)
        term = common(terms)
        if term is None or term == PENALTY:
            return term
        return term._replace(summands=count or term.summands, is_running=is_running)

    def _is_loop(self, node: Node, summands: Sequence[Node], is_running: bool) -> bool:
        """Whether it adds up the losses of single rows."""
        examples = self._places[node].examples
        if not (examples or self._places[node].batch == 1) or node.size > 1:
            return False
        has_all = bool(examples) and all(0 < among <= len(examples) for among, _ in examples)
        if not is_running:
            return has_all and all(among > 1 for among, _ in examples)
        is_plain = has_all or len({self._places[x].examples for x in summands} - {frozenset()}) > 1
        is_first = len(summands) == 1 and node in self.slots
        return (
            bool(self._answer(Recurring(self._slot, is_plain, UNCLEAR_LOOP)))
            if is_plain or is_first
            else False
        )

    def _scaled(self, node: Node, left: Node, right: Node) -> Term | None:
        term, power = self._terms[left], -1 if node.op is elementwise.divide else 1
        if node.op not in SCALING or term == PENALTY:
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
        return scaled if is_alike else self._blame(node, MISSCALED)

    def _within(
        self,
        node: Node,
        body: Program,
        operands: Sequence[Node],
        part: int = 0,
    ) -> Term:
        """An operation, such as a user's own loss, is what its body is, if that is one term."""
        inner = self._entered(node, body, operands)
        for each, (op, *_) in zip(inner, body.instructions, strict=True):
            if op is not INPUT:
                self._read(each)
        out = self._results[node] = inner[body.outputs[part]]
        if self._is_zero(out):
            return PENALTY
        is_ruled = isinstance(node.op, Composite) and node.op.has_own_derivative
        if is_ruled and not self._places[out].is_learnt:
            return self._nonlinear(node)  # As with `det`, the body hides how it depends on weights.
        term = self._summand(out)
        self._faults[node] = (*self._faults.get(node, ()), *self._faults.get(out, ()))
        if term is not None:
            return term
        leaves = [self._summand(x) for x in self._below([out]) if self._places[x].is_learnt]
        return self._as_one(node, [each for each in leaves if each])

    def _as_one(self, node: Node, terms: Sequence[Term]) -> Term:
        """Terms that cannot be weighed apart, and so must be due the same weights."""
        counted = [each for each in terms if each != PENALTY]
        if (term := common(terms)) is not None:
            return term
        name = (node.operands[0] if node.op is pick else node).op.name
        if any(each.growth.degree != 1 for each in counted):
            complaint = f"The loss's `{name}` gives terms that are reduced differently, {APART}"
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
        self._blame(node, HIDDEN_DIVISOR.replace("{op}", name), is_alike)
        return ratios[0]._replace(sizes=sizes)

    def _picked(self, node: Node) -> Term:
        """A result of a branch or of an operation, or what a loop adds up or stacks."""
        (written,), part = node.operands, dict(node.params)["part"]
        whole = as_scan(written)
        params = dict(whole.params)
        if whole.op is cond_op:
            sides = (params["then"], params["otherwise"])
            terms = [self._within(node, side, whole.operands[1:], part) for side in sides]
            return self._as_one(node, [x for x in terms if x != PENALTY])
        if whole.op is recomputed:
            return self._within(node, params["body"], whole.operands, part)
        if whole.op.is_traced_for_shapes and (parted := by_parts(body_of(whole))):
            return self._within(node, parted, whole.operands, part)
        if whole.op is not scan_op:
            return WHOLE if self._places[node].examples else self._nonlinear(node)
        body, carries, sequences = params["body"], params["carries"], params["sequences"]
        places, is_over_rows = step_places(whole, [self._places[x] for x in whole.operands])
        steps = list(map(input_node, body.input_specs[: carries + sequences]))
        self._places.update(zip(steps, places, strict=False))
        for at, each in enumerate(steps):
            if at < carries and not each.shape and each.dtype.kind in "fc":
                # What it starts from is a term like any other.
                steps[at] = as_node(0.0)
                self._places[steps[at]] = Place()
            elif self._is_term(each):
                self._terms[each] = self._terms.get(whole.operands[at]) or WHOLE
        shared, before = whole.operands[len(steps) :], self._faults.get(node, ())
        term = self._within(node, body, [*steps, *shared], part)
        if written.op is while_op and self._is_iterated(whole, places, part, term):
            return self._blame(node, ITERATED, is_firm=not node.shape)
        if is_over_rows:
            self._faults[node] = before
            if node.shape or part >= carries or not adds_to(body, part):
                return WHOLE
            over = Scaled(self._rows | {params["length"]}, term.over.widths if term.over else _ONE)
            whole_sum = Term(
                Reduction(Kind.SUM), over=over, is_running=True, summands=params["length"]
            )
            turns = [x for x in self._results[node].operands if self._places[x].examples]
            return self._scaled_each(node, whole_sum, turns[-1:])._replace(
                summands=1, is_running=False
            )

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
            self._blame(node, HIDDEN_DIVISOR.replace("{op}", written.op.name), is_alike)
            term = term._replace(size=1 if sizes is None else sizes[0])
        term = term if term == PENALTY else term._replace(summands=params["length"])
        start = whole.operands[part]
        if part < carries and not start.shape and self._places[start].is_learnt:
            return self._as_one(node, [term, self._summand(start) or WHOLE])
        return term

    def _is_iterated(self, loop: Node, places: Sequence[Place], part: int, term: Term) -> bool:
        """Whether a `while_loop` does more with a reduction than add it up, or walks the rows."""
        body: Program = dict(loop.params)["body"]
        result = places_in(body, tuple(places))[body.outputs[part]]
        if any(among > 1 for among, _ in result.examples) and not body.output_specs[part].shape:
            return adds_to(body, part)
        given = filter(None, [term, *map(self._terms.get, loop.operands)])
        used = (places[at] for at in carries_used(body, part))
        return any(each.over for each in given) and any(
            place.is_learnt and place.is_data and place.axis is None for place in used
        )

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
            if term.growth not in KINDS:
                self.faults.append(Fault(slot, MISSCALED))
            known = self.found.get(term.reduction)
            self.found[term.reduction] = (known and common([known, term])) or term
            self.leaves[slot] = term.reduction
        self.faults += dict.fromkeys(x for each in self._roots for x in self._faults.get(each, ()))
        host = next((each for each in self.found if each.kind < Kind.SUM), WHOLE.reduction)
        if self.found.pop(PENALTY.reduction, None):
            self.found.setdefault(host, WHOLE)
            penalties = [slot for slot, each in self.leaves.items() if each.kind is Kind.PENALTY]
            self.leaves.update(dict.fromkeys(penalties, host))
