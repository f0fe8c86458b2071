"""What a loss's program leaves open, and the answers that a batch's values give."""

import zlib
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from dlplugins.core.errors import UnsupportedError
from dlplugins.core.origins import Origin, describe_origin
from dlplugins.graph.arrays import on_host
from dlplugins.graph.cell import Cell
from dlplugins.graph.node import Node, Params
from dlplugins.graph.op import CONSTANT
from dlplugins.training.factors import FIXED, Growth, Scaled, Seen, growth_of, in_view_of
from dlplugins.training.spelling import HIDDEN, Spelling, spelling_at

Shares = Literal["no", "equal", "unequal", "unknown"]
UNCLEAR_NUMBER = (
    "The loss is scaled by a number that could be either a count of the batch or a constant. Spell "
    "a count where it is used, as `len(y)`, `mask.sum()` or `np.sum(count)`, and put a constant "
    "inside the reduction, as in `np.sum(errors / constant)`"
)
_UNCLEAR_DATA = (
    "The loss has a sum over arrays that could be either data of the batch or fixed. Keep a fixed "
    "array in a shared variable, and write a sum over data as `np.mean(errors) * len(errors)`"
)
_UNCLEAR_LOOP = (
    "The loss is added up over examples, but another part of the batch had only one, and so was not "
    "taken for a sum. Give the model the examples as the rows of one array"
)
_MOST_SITES = 4096


class Number(NamedTuple):
    """How does this factor grow? The numbers in these questions are slots of the program."""

    leaf: int | Params
    """For a constant, its parameters."""
    user: int
    is_right: bool | None
    """Which side of the `user`'s operator it was written on, unless it is within its body."""
    power: float
    scaled: Scaled


class Equals(NamedTuple):
    """Is this the number?"""

    leaf: int
    number: int


class Weights(NamedTuple):
    """Do these weights of the rows add up to 1?"""

    leaf: int


class Apart(NamedTuple):
    """Are these arrays, which one sum alone uses, fixed?"""

    user: int
    own: tuple[int, ...]
    others: tuple[int, ...]
    is_likely: bool


class Loop(NamedTuple):
    """Does this addition belong to a loop over examples? One turn alone does not show it."""

    user: int
    is_plain: bool
    kind: str = "loop"
    """Keeps it unequal to an `Equals`."""


Question = Number | Equals | Loop | Weights | Apart


class Claim(NamedTuple):
    """What another part of the same large batch could show to be misread."""

    is_fixed: bool
    value: float
    others: float
    """If it is not fixed: something with which it must change."""
    complaint: str

    def contradicts(self, other: "Claim") -> bool:
        if self.is_fixed or other.is_fixed:
            return self.is_fixed != other.is_fixed or self.value != other.value
        return self.value == other.value and self.others != other.others


Site = tuple[Origin | None, Hashable]
History = dict[Site, Seen]


class Memory:
    """What the last batch of one model showed."""

    def __init__(self) -> None:
        self.history: History = {}
        self.claims: dict[Site, Claim] = {}


class Memories(dict[int, Memory]):
    def of(self, weights: Sequence[Any]) -> Memory:
        if (key := weights[0].birth if weights else 0) not in self:
            if len(self) >= _MOST_SITES:
                self.clear()
            self[key] = Memory()
        return self[key]


def refusal(complaint: str, origin: Origin | None, cure: str = "") -> UnsupportedError:
    place = f"\n  It was built at {describe_origin(origin)}" if origin else ""
    return UnsupportedError(f"{complaint}{cure}.{place}")


class Witness:
    """Answers for one batch."""

    def __init__(self, nodes: Sequence[Node], history: History) -> None:
        self._nodes, self._history = nodes, history
        self._answers: dict[Question, object] = {}
        self._sites: Counter[object] = Counter()
        self._counts: set[tuple[str, ...]] = set()
        self.claims: dict[Site, Claim] = {}

    def __call__(self, question: Question) -> object:
        if question not in self._answers:
            if isinstance(question, Equals):
                source = self._nodes[question.leaf].source
                self._answers[question] = type(source) in (int, float) and source == question.number
            elif isinstance(question, Loop):
                self._answers[question] = self._is_loop(question)
            elif isinstance(question, Weights):
                self._answers[question] = _shares(self._nodes[question.leaf].source)
            else:
                origin = self._nodes[question.user].origin
                self._sites[origin] += 1
                site = origin, self._sites[origin]
                if isinstance(question, Number):
                    self._answers[question] = self._growth(question, site)
                else:
                    self._answers[question] = self._is_fixed(question, site)
        return self._answers[question]

    def _growth(self, asked: Number, site: Site) -> Growth | None:
        number: Any
        if isinstance(asked.leaf, int):
            number, shape = self._nodes[asked.leaf].source, self._nodes[asked.leaf].shape
        else:
            shape = np.shape(number := CONSTANT.evaluate(**dict(asked.leaf)))
        if isinstance(number, np.generic | np.ndarray) and not number.ndim:
            number = number.item()
        origin, scaled = site[0], asked.scaled
        is_spelt = origin is not None and asked.is_right is not None
        spelling = spelling_at(*origin, asked.is_right) if origin and is_spelt else HIDDEN
        if type(number) is Cell or (shape and "tally" not in spelling.sources):
            return FIXED
        growth = growth_of(number, spelling, asked.power, scaled)
        if growth == FIXED and not scaled.is_sum and not scaled.is_inside:
            growth = self._as_counted(spelling)
        if isinstance(number, int | float):
            rows = max(scaled.rows)
            if last := self._history.get(site):
                growth = in_view_of(last, rows, number, growth)
            if len(self._history) >= _MOST_SITES:
                self._history.clear()
            if growth is not None:
                self._history[site] = Seen(rows, number, growth)
            if growth == FIXED and _must_stay_put(spelling, asked):
                self.claims[site] = Claim(True, number, 0, UNCLEAR_NUMBER)
        if growth and growth.degree and not growth.uneven and len(spelling.unknowns) == 1:
            self._counts.add(spelling.unknowns[0].words)
        return growth

    def _as_counted(self, spelling: Spelling) -> Growth:
        """The `m` of `rate / m * penalty` is the one that has just divided a sum."""
        return Growth(
            sum(x.power for x in spelling.unknowns if x.words and x.words in self._counts)
        )

    def _is_loop(self, asked: Loop) -> bool:
        site = self._nodes[asked.user].origin, 0
        if asked.is_plain:
            self._history[site] = Seen(0, 0, FIXED)
        self.claims[site] = Claim(True, site in self._history, 0, _UNCLEAR_LOOP)
        return site in self._history

    def _is_fixed(self, asked: Apart, site: Site) -> bool:
        own, others = ([self._nodes[x].source for x in xs] for xs in (asked.own, asked.others))
        if any(each is None for each in own):
            return False
        if any(each is None for each in others):  # A compiled function gets its batch as arguments.
            return True
        mine, theirs = list(map(_digest, own)), list(map(_digest, others))
        is_fixed = asked.is_likely and set(mine).isdisjoint(theirs)
        if set(mine).isdisjoint(theirs):
            self.claims[site] = Claim(is_fixed, sum(mine), sum(theirs), _UNCLEAR_DATA)
        return is_fixed


def _must_stay_put(spelling: Spelling, asked: Number) -> bool:
    """A mere factor may follow a schedule, and a length of time may vary."""
    if asked.scaled.is_inside or {"length", "width"} & spelling.sources:
        return False
    divides = any(each.power * asked.power < 0 for each in spelling.unknowns)
    return bool({"tally", "share"} & spelling.sources) or (divides and asked.scaled.is_sum)


def _digest(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(on_host(array)).data)


def _shares(given: np.ndarray | None) -> Shares:
    if given is None:
        return "unknown"
    weights = np.asarray(on_host(given))
    if abs(weights.sum(dtype=float) - 1) > 1e-6 or weights.min() < 0 or weights.max() == 1:
        return "no"
    return "equal" if weights.min() == weights.max() else "unequal"
