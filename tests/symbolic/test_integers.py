"""Python's integers never wrap around, and neither do those that a compiled function is given."""

import operator

import pytest

from dlplugins import symbolic
from tests.helpers import context

CASES = [
    (operator.add, (2**62, 2**62 - 1), (2**62, 2**62)),
    (operator.sub, (-(2**62), 2**62), (-(2**62), 2**62 + 1)),
    (operator.mul, (2**31, 2**31), (2**32, 2**31)),
    (operator.pow, (3, 39), (3, 40)),
    (operator.pow, (-1, 10**12 + 1), (2, 10**12)),
    (operator.lshift, (3, 61), (3, 62)),
    (lambda a, b: -a + b, (1 - 2**63, 0), (-(2**63), 0)),
]


@pytest.mark.parametrize(("function", "fitting", "overflowing"), CASES)
def test_a_result_is_exact_or_refused(machine, function, fitting, overflowing):
    one = context(machine=machine).constant(1)
    compiled = symbolic(lambda a, b: one * function(a, b)).compile()
    assert compiled(5, 3) == function(5, 3)
    assert compiled(*fitting) == function(*fitting)
    with pytest.raises(OverflowError, match="more than 64 bits"):
        compiled(*overflowing)
