"""The kinds of term that a loss is made of, and the reasons why parts may not make up the whole."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from dlplugins.graph.node import Node
from dlplugins.training.factors import BY_ROWS, FIXED, TALLIED, Growth, Scaled

APART = "so the gradients of {parts} cannot add up to that of the whole batch"
NONLINEAR = f"The loss takes `{{op}}` of {{what}}, {APART}. Train on the {{cure}}"
COMPARES = (
    f"The loss compares its rows with each other, in `{{op}}`, {APART}. Train on a mean or a sum "
    "over them, about a centre that is a weight or a constant"
)
MISSCALED = (
    f"The loss scales a term by a number that depends on the batch, {APART}. Divide a sum by one "
    "count, and scale a mean or a penalty by a constant"
)
NORMALISED = (
    "The weights of the loss's rows add up to 1, so the share of each of {parts} in the whole is "
    "lost. Divide by their sum in the loss, as in `np.sum(weights * errors) / weights.sum()` with the "
    "weights as they were; or, if they are meant as they are, write `np.mean(weights * errors) * "
    "len(errors)`"
)
HIDDEN_DIVISOR = (
    f"The means in the loss's `{{op}}` are over different numbers of labels, {APART}. Return the "
    'losses from it with `reduction="none"`, or the scores, and take the mean outside'
)
ITERATED = (
    "The loss's `while_loop` takes one row at each turn, or computes with a mean or a sum that it "
    f"carries, {APART}. Keep the rows in its carry, and reduce them outside"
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


PENALTY, WHOLE = Term(Reduction(Kind.PENALTY)), Term(Reduction(Kind.WHOLE))
KINDS = {FIXED: Kind.SUM, BY_ROWS: Kind.MEAN, TALLIED: Kind.RATIO}


def common(terms: Sequence[Term | None]) -> Term | None:
    """The one term that these add up to, if there is one."""
    others = [each for each in terms if each != PENALTY]
    reductions = {each and each.reduction for each in others}
    has_penalty = len(others) < len(terms)
    if len(reductions) > 1 or (has_penalty and Reduction(Kind.SUM) in reductions):
        return None
    if not others:
        return PENALTY
    sizes = tuple(size for each in others if each for size in each.sizes)
    return others[0] and others[0]._replace(sizes=sizes)
