"""How a loss on parts of a batch makes up the loss on the whole: which terms are means, and of what.

A window of accumulated batches and the ranks of a parallel job both go by it.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache, partial

import numpy as np

from dlplugins.core.errors import RankError, UnsupportedError
from dlplugins.graph.node import Node, is_weight
from dlplugins.graph.program import Program, flatten
from dlplugins.graph.spec import Operand, Value
from dlplugins.ops.checks import require
from dlplugins.runtime.computation import Computation, Draw, Mode, Stream
from dlplugins.training.coupling import Couplings
from dlplugins.training.evidence import Claim, History, Site, Witness, refusal
from dlplugins.training.examples import Examples
from dlplugins.training.kinds import Fault, Kind, Reduction, Term
from dlplugins.training.reading import Reading
from dlplugins.training.rows import Place, with_rows

__all__ = ["Kind", "Reduction", "Terms"]

ValueOf = Callable[[Node], Value]
Summary = tuple[list[Kind], list[Claim]]
_OUT_OF_PROPORTION = (
    "The loss adds means whose sizes are in another proportion in another part of the batch. To have "
    "each weighed apart, write it as `errors.sum() / np.sum(errors.size)`"
)
_MOST_READINGS = 8
_WEIGHT, _FIXED = Place(is_learnt=True), Place()


class Terms:
    """The reading of one batch's loss."""

    def __init__(
        self,
        roots: Sequence[Node],
        computation: Computation | None = None,
        history: History | None = None,
        ranks: int = 1,
    ) -> None:
        """`computation` saves the work of ordering the roots, if it is of them alone.

        With no `history`, the reading is only for a report, and what is unclear is guessed. If
        each batch is shared out among several `ranks`, a count may be that of all their rows.
        """
        if computation is None or len(computation.roots) != len(roots):
            computation = Computation(roots)
        self._roots, self._nodes = roots, computation.nodes
        may_guess, history = history is None, {} if history is None else history
        ask = Witness(self._nodes, history, may_guess, ranks)
        inputs = tuple(map(_place_of, computation.inputs))
        examples = Examples(computation.program, inputs, self._nodes, history)
        self._are_apart, inputs = examples.inputs is not inputs, examples.inputs
        self.program, self._inputs = computation.program, inputs
        known = _readings(computation.program, inputs)
        for reading in known:
            if all(ask(question) == answer for question, answer in reading.answers.items()):
                break
        else:
            reading = Reading(computation.program, inputs, ask)
            known[:] = [reading, *known[: _MOST_READINGS - 1]]
        self._reading, self.claims = reading, ask.claims | examples.claims
        self.found, self._faults = reading.found, reading.faults + examples.faults
        self._is_guess = bool(examples.unless_mean) and any(x.kind is Kind.SUM for x in self.found)
        if self._is_guess:
            self._faults = [*self._faults, *examples.unless_mean]
        if examples.unless_looped and reading.is_of_one_example:
            self._faults = [*self._faults, *examples.unless_looped]
        self._joined: list[Term] = []
        self._claim_proportions()

    def _claim_proportions(self) -> None:
        for at, term in enumerate(self.found.values()):
            if len(term.sizes) > 1 and term.sizes[0]:
                shares = hash(tuple(size / term.sizes[0] for size in term.sizes))
                site = self._roots[0].origin, ("means", at, len(term.sizes))
                self.claims[site] = Claim(True, shares, 0, _OUT_OF_PROPORTION)

    @property
    def key(self) -> Hashable:
        """With the program, it fixes how sizes are computed and what is checked."""
        return self._reading.key, self._are_apart

    @property
    def is_sum(self) -> bool:
        """Whether the loss grows with its rows."""
        kinds = {each.kind for each in self.found} - {Kind.WHOLE}
        return kinds == {Kind.SUM} and not self._is_guess

    def couplings(self) -> Couplings:
        counts = {self._nodes[slot] for slot in self._reading.factors}
        return Couplings(self.program, self._inputs, self._nodes, counts)

    def size(self, reduction: Reduction, value_of: ValueOf) -> Operand:
        """What the terms of a reduction are means over."""
        size = self.found[reduction].size if reduction.kind in (Kind.MEAN, Kind.RATIO) else 1
        return self._value(size, value_of) if isinstance(size, Node) else float(size)

    def _value(self, node: Node, value_of: ValueOf) -> Value:
        """That of a node which the reading built on its own copy of the program."""
        slots = self._reading.slots
        program, _, inputs = flatten([node], is_known=slots.__contains__)
        return program(*[value_of(self._nodes[slots[each]]) for each in inputs])[0]

    def join(self) -> bool:
        """Makes all one mean, if each is a mean or would be one with no label left out."""
        terms = list(self.found.values())
        ratios = [term for term in terms if not term.sizes or term.growth.uneven]
        if not all(term.entries for term in ratios):
            return False
        self._joined, mean = ratios, Reduction(Kind.MEAN)
        sizes = tuple(size for term in terms for size in term.sizes or [term.entries])
        self.found = {mean: Term(mean, sizes[0], sizes=sizes)}
        self._claim_proportions()
        return True

    def joined(self, value_of: ValueOf) -> list[Value]:
        """For each ratio that `join` took for a mean, whether it is one."""
        return [np.equal(self._value(x.size, value_of), x.entries) for x in self._joined]

    def changed(self, change: Callable[[Node, Reduction], Value]) -> list[Value]:
        """The roots, with each term replaced by what `change` makes of it."""
        leaves, sums = self._reading.leaves, self._reading.sums
        made: dict[Node, Value] = {}
        for slot in sorted([*leaves, *sums]):
            node = self._nodes[slot]
            if slot in leaves:
                made[node] = change(node, leaves[slot])
            else:
                pairs = zip(node.operands, sums[slot], strict=True)
                given = [made[each] if is_summand else each for each, is_summand in pairs]
                made[node] = node.op(*given, **dict(node.params))
        return [made[root] for root in self._roots]

    def _refusal(self, fault: Fault, parts: str, cure: str) -> UnsupportedError:
        return refusal(
            fault.complaint.replace("{parts}", parts), self._nodes[fault.slot].origin, cure
        )

    def require_exact(self, parts: str, cure: str) -> None:
        for fault in self._faults:
            if fault.unless is None:
                raise self._refusal(fault, parts, cure)

    def check(self, value_of: ValueOf, parts: str, cure: str) -> None:
        """Refuses what only the values of a step can show."""
        for fault in self._reading.faults:
            if fault.unless is not None:
                require(
                    self._value(fault.unless, value_of), partial(self._refusal, fault, parts, cure)
                )

    def require_consistent(self, earlier: Mapping[Site, Claim], cure: str) -> None:
        """With another batch of the same window."""
        for site, claim in self.claims.items():
            if site in earlier and claim.contradicts(earlier[site]):
                raise refusal(claim.complaint, site[0], cure)

    @property
    def summary(self) -> Summary:
        return [each.kind for each in self.found], list(self.claims.values())

    def require_agreed(self, summaries: Sequence[Summary]) -> None:
        """With those of all ranks, each of which then raises alike."""
        (kinds, claims), *others = summaries
        for other_kinds, other_claims in others:
            if other_kinds != kinds:
                raise RankError(
                    "The ranks' losses are reduced differently. Each must build the same loss, and "
                    "spell a count where it is used, as `len(y)` or `mask.sum()`."
                )
            for claim, other in zip(claims, other_claims, strict=False):
                if claim.complaint == other.complaint and claim.contradicts(other):
                    raise refusal(claim.complaint, None)


@lru_cache(maxsize=256)
def _readings(program: Program, inputs: tuple[Place, ...]) -> list[Reading]:
    return []


def _place_of(leaf: Node) -> Place:
    if is_weight(leaf):
        return _WEIGHT
    source = leaf.source
    if not leaf.shape or type(source) in (Mode, Stream) or source is Draw:
        return _FIXED
    return _FIXED if hasattr(source, "buffers") else with_rows(leaf.shape[0])
