"""What a loss's program leaves open, and the answers that a batch's values give."""

import math
import zlib
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from dlplugins.core.errors import UnsupportedError
from dlplugins.core.origins import Origin, describe_origin
from dlplugins.graph.arrays import on_host
from dlplugins.graph.cell import Cell
from dlplugins.graph.node import Node, Params
from dlplugins.graph.op import CONSTANT
from dlplugins.training.alignment import Alignment
from dlplugins.training.factors import (
    FIXED,
    Growth,
    Scaled,
    Seen,
    growth_of,
    in_view_of,
    is_reciprocal,
)
from dlplugins.training.noting import written_at
from dlplugins.training.spelling import HIDDEN, SHIPPED, Spelling, passes_a_length, spelling_at
from dlplugins.training.tallies import is_empty, is_near, total_that

Within = Literal["ours", "user's"] | None
Shares = Literal["no", "equal", "unequal", "unknown"]
UNCLEAR_NUMBER = (
    "The loss is scaled by a number that could be either a count of the batch or a constant. Spell "
    "a count where it is used, as `len(y)` or `hp.constant(count).sum()`, and put a constant "
    "inside the reduction, as in `np.sum(errors / constant)`, or in a shared variable"
)
UNCLEAR_SUM = (
    "The loss is divided by the sum of an array that could be either data of the batch or fixed. "
    "Write a count as `hp.constant(mask.sum()).sum()`, and keep a constant in a shared variable, "
    "made once by `create_shared_variable(weights.sum())`"
)
_UNCLEAR_DATA = (
    "The loss has a sum over arrays that could be either data of the batch or fixed. Keep a fixed "
    "array in a shared variable, and write a sum over data as `np.mean(errors) * len(errors)`"
)
UNCLEAR_LOOP = (
    "The loss is added up over examples, but another part of the batch had only one, and so was not "
    "taken for a sum. Give the model the examples as the rows of one array"
)
_MOST_SITES = 4096


class Number(NamedTuple):
    """How does this factor grow? The numbers in these questions are slots of the program."""

    leaf: int | Params
    """For a constant, its parameters."""
    user: int
    is_right: bool
    """Which side of its operator it was written on."""
    within: Within
    """Whose body that operator is in, if it is not the `user`'s own."""
    power: float
    scaled: Scaled
    arrays: Alignment


class Empty(NamedTuple):
    """Could this be a count of 1 that stands for none?"""

    leaf: int
    arrays: Alignment


class Shared(NamedTuple):
    """Are these one number, which is too large to count the entries of one example, or is `turns`?"""

    leaves: tuple[int, ...]
    turns: int
    entries: int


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


class Recurring(NamedTuple):
    """Has this been plain, now or before? One row alone does not show a loop over rows, for one."""

    user: int
    is_plain: bool
    complaint: str


Question = Number | Empty | Shared | Equals | Recurring | Weights | Apart


class Claim(NamedTuple):
    """What another part of the same large batch could show to be misread."""

    is_fixed: bool
    value: float
    others: float
    """If it is not fixed: something with which it must change, or NaN if it always must."""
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

    def __init__(
        self, nodes: Sequence[Node], history: History, may_guess: bool, ranks: int
    ) -> None:
        self._ranks = ranks
        self._nodes, self._history, self._may_guess = nodes, history, may_guess
        self._answers: dict[Question, object] = {}
        self._sites: Counter[object] = Counter()
        self._counts: set[tuple[str, ...]] = set()
        self.claims: dict[Site, Claim] = {}

    def __call__(self, question: Question) -> object:
        if question not in self._answers:
            if isinstance(question, Equals):
                source = self._nodes[question.leaf].source
                self._answers[question] = type(source) in (int, float) and source == question.number
            elif isinstance(question, Empty):
                count, arrays = self._nodes[question.leaf].source, question.arrays.along
                is_one = isinstance(count, int | float | np.number) and count == 1
                self._answers[question] = is_one and is_empty(self._sources(arrays))
            elif isinstance(question, Shared):
                self._answers[question] = _is_shared(self._sources(question.leaves), question)
            elif isinstance(question, Recurring):
                self._answers[question] = self._has_been_plain(question)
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

    def _sources(self, slots: Sequence[int]) -> list[Any]:
        return [self._nodes[slot].source for slot in slots]

    def _spelling(self, asked: Number, number: object) -> Spelling:
        origin = self._nodes[asked.user].origin
        written = written_at(self._nodes[asked.leaf]) if isinstance(asked.leaf, int) else ()
        calls = written or ((origin,) if origin else ())
        if asked.within == "ours" or not calls:
            return SHIPPED
        spelling = spelling_at(*calls[0], asked.is_right) if written or not asked.within else HIDDEN
        if spelling != HIDDEN and "argument" not in spelling.sources:
            return spelling
        if self._may_guess or any(map(passes_a_length, calls[spelling != HIDDEN :])):
            return spelling._replace(is_passed_a_length=True)
        is_half = spelling == HIDDEN and not isinstance(asked.leaf, int) and number == 2
        return Spelling(2) if is_half else spelling

    def _growth(self, asked: Number, site: Site) -> Growth | None:
        number: Any
        if isinstance(asked.leaf, int):
            number, shape = self._nodes[asked.leaf].source, self._nodes[asked.leaf].shape
        else:
            shape = np.shape(number := CONSTANT.evaluate(**dict(asked.leaf)))
        if isinstance(number, np.generic | np.ndarray) and number.size == 1:
            number = number.item()
        scaled, spelling = asked.scaled, self._spelling(asked, number)
        if type(number) is Cell or (shape and "tally" not in spelling.sources):
            return FIXED
        growth = growth_of(number, spelling, asked.power, scaled)
        tallies = sum(x.power for x in spelling.unknowns if x.source == "tally")
        if (
            growth
            and growth.uneven
            and tallies * asked.power < 0
            and isinstance(number, int | float)
        ):
            return self._of_a_sum(asked, site, spelling, number, growth)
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
            if growth == FIXED and _may_be_kept_count(spelling, asked):
                self._claim_coincidence(asked, site, spelling, number)
        if growth and growth.degree and not growth.uneven and len(spelling.unknowns) == 1:
            self._counts.add(spelling.unknowns[0].words)
        return growth

    def _claim_coincidence(
        self, asked: Number, site: Site, spelling: Spelling, number: float
    ) -> None:
        """A constant may equal a count of one batch. One that does in every batch may be that count."""
        site = site[0], (site[1], "is no count")
        coincides = site not in self._history and self._equals_a_count(asked, spelling, number)
        if not coincides:
            self._history[site] = Seen(0, 0, FIXED)
        # Two claims of 0 contradict each other, and NaN contradicts none.
        self.claims[site] = Claim(False, 0 if coincides else math.nan, math.nan, UNCLEAR_NUMBER)

    def _equals_a_count(self, asked: Number, spelling: Spelling, number: float) -> bool:
        if not number or not math.isfinite(number):
            return False
        power, scaled = spelling.unknowns[0].power, asked.scaled
        count = round(math.pow(abs(number) / spelling.literal, 1 / power), 6)
        if power * asked.power > 0:  # As a factor of a sum, it could only be 1 over the rows.
            return is_reciprocal(count, scaled)
        shares = count // self._ranks, -(-count // self._ranks)
        if count.is_integer() and any(map(scaled.counts, (count, *shares))):
            return True
        arrays = [x for x in self._sources(asked.arrays.along) if x is not None]
        labels, fits = [x for x in arrays if x.dtype.kind != "f"], partial(is_near, count)
        return bool(total_that(fits, arrays) or total_that(fits, labels, with_counts=True))

    def _of_a_sum(
        self, asked: Number, site: Site, spelling: Spelling, number: float, counted: Growth
    ) -> Growth:
        """`mask.sum()` is a count and `class_weights.sum()` is not, and both may stay the same."""
        scaled, last, sources = asked.scaled, self._history.get(site), spelling.sources
        plain = math.pow(abs(number) / spelling.literal, 1 / counted.uneven) if number else 0
        has_varied = last is not None and last.growth.uneven and last.number != plain

        def fits(total: float) -> bool:
            """Beside the sum, it may hold a length."""
            if not total or not {"length", "width"} & sources:
                return is_near(plain, total)
            length = round(plain / total)
            is_length = scaled.counts(length) or length in scaled.widths
            return is_length and is_near(plain, total * length)

        is_count, fixed = bool(has_varied), None
        if not has_varied:
            # A whole number that is a float was added up from floats, and so counts no labels.
            is_cast = any({"float", "len"}.intersection(each.words) for each in spelling.unknowns)
            may_count = is_cast or isinstance(number, int) or not number.is_integer()
            is_count = may_count and scaled.counts(round(plain, 3))
            along, across = map(self._sources, asked.arrays)
            is_count = is_count or total_that(fits, along, may_count) is not None
            fixed = total_that(fits, across)
            was_fixed = last is not None and not last.growth.uneven and last.number == fixed
            if fixed and not was_fixed and (is_count or max(scaled.rows) == 1):
                is_count, fixed = False, None  # With one row, a mask needs no axis for the rows.
        if fixed:
            growth = Growth(counted.degree - counted.uneven)
            growth = growth if scaled.counts(round(plain / fixed)) else FIXED
            self._history[site] = Seen(0, fixed, growth)
            self.claims[site] = Claim(True, fixed, 0, UNCLEAR_SUM)
            return growth
        self._history[site] = Seen(0, math.nan if has_varied else plain, counted)
        self.claims[site] = Claim(
            False, plain, 0 if is_count or not plain else math.nan, UNCLEAR_SUM
        )
        return counted

    def _as_counted(self, spelling: Spelling) -> Growth:
        """The `m` of `rate / m * penalty` is the one that has just divided a sum."""
        return Growth(
            sum(x.power for x in spelling.unknowns if x.words and x.words in self._counts)
        )

    def _has_been_plain(self, asked: Recurring) -> bool:
        site = self._nodes[asked.user].origin, asked.complaint
        if asked.is_plain:
            self._history[site] = Seen(0, 0, FIXED)
        self.claims[site] = Claim(True, site in self._history, 0, asked.complaint)
        return site in self._history

    def _is_fixed(self, asked: Apart, site: Site) -> bool:
        own, others = self._sources(asked.own), self._sources(asked.others)
        if any(each is None for each in own):
            return False
        if any(each is None for each in others):  # A compiled function gets its batch as arguments.
            return True
        mine, theirs = list(map(digest_of, own)), list(map(digest_of, others))
        is_fixed = asked.is_likely and set(mine).isdisjoint(theirs)
        if set(mine).isdisjoint(theirs):
            self.claims[site] = Claim(is_fixed, sum(mine), sum(theirs), _UNCLEAR_DATA)
        return is_fixed


def _must_stay_put(spelling: Spelling, asked: Number) -> bool:
    """A mere factor may follow a schedule, and a length of time may vary."""
    if asked.scaled.is_inside or {"length", "width"} & spelling.sources:
        return False
    divides = any(each.power * asked.power < 0 for each in spelling.unknowns)
    return bool({"tally", "bent", "share"} & spelling.sources) or (divides and asked.scaled.is_sum)


def _may_be_kept_count(spelling: Spelling, asked: Number) -> bool:
    """Whether a sum is scaled by a variable, whose spelling does not show how it was computed."""
    is_variable = bool(spelling.unknowns) and spelling.sources <= {"outside", "argument"}
    is_plain = is_variable and bool(spelling.unknowns[0].power)
    return is_plain and asked.scaled.is_sum and not asked.scaled.is_inside


def _is_shared(numbers: Sequence[Any], asked: Shared) -> bool:
    if not all(isinstance(x, int | float | np.number) and x == numbers[0] for x in numbers):
        return False
    size = abs(float(numbers[0]))
    size = round(max(size, 1 / size), 6) if size else 0
    return size > asked.entries or size in (asked.turns, 2 * asked.turns)


def digest_of(array: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(on_host(array)).data)


def _shares(given: np.ndarray | None) -> Shares:
    if given is None:
        return "unknown"
    weights = np.asarray(on_host(given))
    if abs(weights.sum(dtype=float) - 1) > 1e-6 or weights.min() < 0 or weights.max() == 1:
        return "no"
    return "equal" if weights.min() == weights.max() else "unequal"
