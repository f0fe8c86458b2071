"""Tells a count, which makes a sum a mean, from a mere factor such as 2.

Both reach the graph as a number. The evidence is its spelling, its value, and the batch before.
"""

import math
from typing import NamedTuple

from dlplugins.training.spelling import Spelling

_FEW = 2  # So many rows equal too many constants for that to mean anything.


class Growth(NamedTuple):
    """How a number depends on the batch."""

    degree: float = 0
    """The power of the rows that it grows with."""
    uneven: float = 0
    """Its power of anything that also depends on what is in them, as the sum of a mask does."""

    def times(self, other: "Growth", power: float = 1) -> "Growth":
        return Growth(self.degree + power * other.degree, self.uneven + power * other.uneven)


FIXED, BY_ROWS, TALLIED = Growth(), Growth(1), Growth(1, 1)


class Scaled(NamedTuple):
    """What a number multiplies or divides."""

    rows: frozenset[int]
    """How many it was taken over, and how many the batch has."""
    widths: frozenset[int] = frozenset([1])
    """The products of its other axes."""
    others: frozenset[int] = frozenset()
    """What else a length could be of: its summands, or the axes of a penalty's weights."""
    is_sum: bool = False
    is_ratio: bool = False
    is_inside: bool = False
    """Whether the rows are scaled before they are reduced, as they are for many other reasons."""

    def counts(self, number: float) -> bool:
        return any(number == rows * width for rows in self.rows for width in self.widths)


class Seen(NamedTuple):
    """What a batch had at one place in the code."""

    rows: int
    number: float
    growth: Growth


def growth_of(number: object, spelling: Spelling, power: float, scaled: Scaled) -> Growth | None:
    """That of `number`, whose `power` scales a term. None if nothing tells."""
    unknowns, sources = spelling.unknowns, spelling.sources
    # Several lengths, as in `batch * time`, are one count.
    lengths = sum({x.power for x in unknowns if x.source in ("length", "width")})
    tallies, shares = (sum(x.power for x in unknowns if x.source == y) for y in ("tally", "share"))
    if tallies * power < 0 and (scaled.is_sum or lengths):
        return Growth(tallies + lengths, tallies)
    if tallies * power > 0 and scaled.is_ratio:
        return Growth(tallies, tallies)
    if shares * power < 0 and not (scaled.is_ratio or (scaled.is_sum and not lengths)):
        return Growth(lengths, shares)
    degree = lengths or tallies or (unknowns[0].power if unknowns else 1)
    makes_a_mean = scaled.is_sum and degree * power < 0
    if "bent" in sources and makes_a_mean:
        return None
    if number is None:  # An argument of a compiled function.
        return None if makes_a_mean and not scaled.is_inside else FIXED
    if not isinstance(number, int | float) or not number or not math.isfinite(number):
        return FIXED
    is_whole = isinstance(number, int)
    if not unknowns:
        is_rows = is_whole and number > _FEW and number in scaled.rows
        return None if is_rows and makes_a_mean and not scaled.is_inside else FIXED
    plain = round(math.pow(abs(number) / spelling.literal, 1 / degree), 6) if degree else 0
    if lengths or (tallies and not scaled.is_sum):
        return _of_length(plain, spelling, degree, degree * power < 0, scaled)
    if "hidden" in sources:
        return _of_hidden(plain, is_whole, spelling.is_passed_a_length, power, scaled)
    if not scaled.is_sum:
        is_given = sources == {"argument"} and not any(each.is_local for each in unknowns)
        is_rows = is_given and is_whole and plain > _FEW and plain in scaled.rows
        return None if is_rows and power > 0 and not scaled.is_inside else FIXED
    if not makes_a_mean or not scaled.counts(plain):
        return FIXED
    # A whole number's type shows unless it went through a quotient, or met a float.
    is_float = not is_whole and degree > 0 and isinstance(spelling.literal, int)
    may_be_length = spelling.is_passed_a_length or any(each.is_local for each in unknowns)
    if sources == {"argument"} and may_be_length and not is_float and plain in scaled.rows:
        return Growth(degree)
    return FIXED if scaled.is_inside or (is_float and "argument" not in sources) else None


def _of_length(
    plain: float, spelling: Spelling, degree: float, divides: bool, scaled: Scaled
) -> Growth | None:
    """`plain` is the number without its literals. A length may be that of anything."""
    sources, makes_a_mean = spelling.sources, scaled.is_sum and divides
    if makes_a_mean and "length" in sources and {"argument", "outside"} & sources:
        is_local = any(x.is_local for x in spelling.unknowns if x.source == "length")
        return Growth(degree) if is_local else None
    is_width = plain in scaled.widths
    if not scaled.counts(plain):
        is_beyond = plain > max(scaled.rows) * max(scaled.widths)  # As the size of the data set is.
        is_known = is_width or is_beyond or plain in scaled.others or sources == {"width"}
        return FIXED if is_known or scaled.is_inside or not makes_a_mean else None
    if is_width and (sources == {"width"} or (divides and not scaled.is_sum)):
        return FIXED
    if plain in scaled.others:
        return None if scaled.is_sum == divides and plain > _FEW else FIXED
    return FIXED if scaled.is_sum and not divides else Growth(degree)


def _of_hidden(
    plain: float, is_whole: bool, may_be_length: bool, power: float, scaled: Scaled
) -> Growth | None:
    """Within a function whose code cannot be read."""
    if not scaled.is_sum:
        is_rows = is_whole and power > 0 and plain > _FEW and plain in scaled.rows
        return None if is_rows and not scaled.is_inside else FIXED
    if is_whole and power < 0 and scaled.counts(plain):
        if may_be_length:
            return BY_ROWS
        is_width = plain == 1 or (plain in scaled.widths and plain not in scaled.rows)
        return FIXED if is_width or scaled.is_inside else None
    divisor = round(plain**-power, 3) if plain else 0
    is_multiple = any(rows > _FEW and divisor in (rows, 2 * rows) for rows in scaled.rows)
    return None if is_multiple and not scaled.is_inside else FIXED


def is_reciprocal(number: float, scaled: Scaled) -> bool:
    return any(rows > _FEW and math.isclose(number * rows, 1, rel_tol=1e-3) for rows in scaled.rows)


def in_view_of(last: Seen, rows: int, number: float, growth: Growth | None) -> Growth | None:
    """Settles or refutes a reading by the batch before, if that had another number of rows."""
    if last.growth.uneven or (growth and growth.uneven):
        return growth
    if number == last.number:
        if rows == last.rows or last.growth == FIXED:
            return last.growth
        return None if growth == FIXED else growth  # It was taken for a count, but it stays put.
    degree = last.growth.degree or (1 if abs(number) >= 1 else -1)
    if math.isclose(number, last.number * (rows / last.rows) ** degree):
        return None if last.growth == FIXED else last.growth
    return growth
