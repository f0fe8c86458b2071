"""A `Size` agrees with plain integers, whatever its variables turn out to be."""

import operator
import random

import pytest

from dlplugins.graph import sizes
from dlplugins.graph.sizes import NeedsValueError, ShapeEnv, evaluator
from dlplugins.graph.spans import length_of, taken

PAIRS = [(operator.add,) * 2, (operator.sub,) * 2, (operator.mul,) * 2]
PAIRS += [(sizes.larger, max), (sizes.smaller, min)]
ORDERINGS = [operator.lt, operator.le, operator.gt, operator.ge]
each_seed = pytest.mark.parametrize("seed", range(3))


class Cases:
    """Random sizes, each with its plain value at a few points. The first point is the hints."""

    def __init__(self, rng):
        self.rng, self.env = rng, ShapeEnv()
        self.points = [[rng.randint(2, top) for _ in range(3)] for top in (30, 2, 3, 5, 9, 30, 999)]
        self.variables = list(map(self.env.variable, self.points[0]))

    def draw(self, depth=3):
        rng, kind = self.rng, self.rng.random()
        if depth == 0 or kind < 0.15:
            at, number = rng.randrange(4), rng.randint(-9, 9)
            return [*self.variables, number][at], [[*point, number][at] for point in self.points]
        a, plain = self.draw(depth - 1)
        if kind < 0.45:
            divide, by = rng.choice([operator.floordiv, operator.mod]), rng.choice([-3, 2, 3, 4, 6])
            return divide(a, by), [divide(x, by) for x in plain]
        (ours, theirs), (b, others) = rng.choice(PAIRS), self.draw(depth - 1)
        return ours(a, b), list(map(theirs, plain, others))

    def values(self, size):
        return [evaluator(point)(size) for point in self.points]

    def guarded(self):
        return [all(evaluator(x)(room) >= 0 for room in self.env.guards) for x in self.points]


def cases(seed, count=150):
    rng = random.Random(seed)
    return (Cases(rng) for _ in range(count))


@each_seed
def test_values_hints_and_floors(seed):
    for case in cases(seed):
        size, plain = case.draw()
        assert (case.values(size), sizes.hint(size)) == (plain, plain[0])
        assert sizes.lowest(size) is None or sizes.lowest(size) <= min(plain)
        assert not case.env.guards


@each_seed
def test_an_ordering_holds_wherever_its_guards_do(seed):
    for case in cases(seed):
        (a, left), (b, right), order = case.draw(2), case.draw(2), case.rng.choice(ORDERINGS)
        answer = order(a, b)
        assert case.guarded() == [order(*pair) == answer for pair in zip(left, right, strict=True)]


@each_seed
def test_long_division_leaves_nothing_out(seed):
    for case in cases(seed):
        (a, _), (b, _) = case.draw(2), case.draw(1)
        if b:
            quotient, rest = sizes.long_division(a, b)
            assert quotient * b + rest == a
            assert sizes.divides(b, a * b)


@each_seed
def test_a_slice_takes_what_pythons_would(seed):
    for case in cases(seed):
        nothing = None, [None] * len(case.points)
        (start, starts), (stop, stops) = (case.rng.choice([nothing, case.draw(1)]) for _ in "ab")
        step = case.rng.choice([None, 1, 2, 3, -1, -2])
        found = taken(case.variables[0], slice(start, stop, step))
        columns = case.values(found.start), case.values(length_of(found)), case.guarded()
        for point, a, b, first, count, holds in zip(
            case.points, starts, stops, *columns, strict=True
        ):
            expected = range(point[0])[a:b:step]
            assert not holds or range(first, first + count * found.step, found.step) == expected
            assert not holds or count == len(expected)
        assert case.guarded()[0]


def test_sizes_are_equal_only_if_they_always_are():
    env = ShapeEnv()
    n, m = env.variable(4), env.variable(4)
    assert (n + m) * (n - m) == n * n - m * m
    assert (n * m // m, (2 * n + 1) // 2, n - n) == (n, n, 0)
    assert n not in (m, 4, n // 2 * 2)


@pytest.mark.parametrize("use", [int, float, range, lambda n: 7 // n])
def test_a_size_is_never_taken_for_its_hint(use):
    with pytest.raises(NeedsValueError):
        use(ShapeEnv().variable(4))
