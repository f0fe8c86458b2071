"""A Python integer of any size meets a layer as it meets an array."""

import operator

import numpy as np
import pytest

from dlplugins import symbolic

GOLDEN = 0x9E3779B97F4A7C15
NUMBERS = [3, -1, 300, 2**63 - 1, GOLDEN, 2**64 - 1, 2**64, -(2**63), -(2**63) - 1]


def assigned(x, n):
    if not isinstance(x, np.ndarray):
        return x.at[0].set(n)
    x = x.copy()
    x[0] = n
    return x


USES = {
    **{name: getattr(operator, name) for name in ("mul", "truediv", "mod", "lt", "eq")},
    "subtracted": lambda x, n: n - x,
    "compared on the left": lambda x, n: np.less_equal(n, x),
    "shift": operator.rshift,
    "fmax": np.fmax,
    "where": lambda x, n: np.where(x > 1, x, n),
    "clip above": lambda x, n: np.clip(x, 1, n),
    "clip below": lambda x, n: np.clip(x, n, None),
    "full_like": np.full_like,
    "set": assigned,
}


def assert_alike(expected, found):
    """NumPy's value and dtype, or its refusal."""
    try:
        with np.errstate(all="ignore"):
            value = expected()
    except (OverflowError, TypeError) as error:
        with pytest.raises(OverflowError if isinstance(error, OverflowError) else TypeError):
            found()
    else:
        np.testing.assert_array_equal(found(), value, strict=True)


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "uint64", "float32"])
def test_as_a_literal_and_as_an_argument(hp, dtype, use):
    ends = [] if dtype == "float32" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    x = np.array([0, 1, 3, *ends], dtype)
    layer = hp.constant(x)
    compiled = symbolic(lambda n: use(layer, n)).compile()
    for n in NUMBERS:
        assert_alike(lambda n=n: use(x, n), lambda n=n: use(layer, n).predict())
        assert_alike(lambda n=n: use(x, n), lambda n=n: compiled(n))


def test_a_hash_is_exact(hp):
    def mix(z):
        z = z + GOLDEN
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
        z = (z ^ (z >> 27)) * 0x94D049BB133111EB
        return z ^ (z >> 31)

    zero = np.zeros(1, np.uint64)
    assert mix(hp.constant(zero)).predict().tolist() == [0xE220A8397B1DCDAF]  # SplitMix64's first.
    assert symbolic(mix).compile()(zero).tolist() == [0xE220A8397B1DCDAF]


def test_one_is_data_of_the_dtype_that_holds_it(hp):
    assert hp.constant(GOLDEN).predict() == np.uint64(GOLDEN)
    assert hp.constant(2**70).predict() == 2.0**70
