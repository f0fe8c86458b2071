"""Native elementary functions against wider arithmetic, in units in the last place."""

import math

import numpy as np
import pytest

from dlplugins import Builtins, Factory, nn

UNARY = [
    "exp",
    "expm1",
    "exp2",
    "log",
    "log1p",
    "log2",
    "log10",
    "tanh",
    "erf",
    "sinh",
    "cosh",
    "arcsinh",
    "arccosh",
    "arctanh",
    "sin",
    "cos",
    "tan",
    "arcsin",
    "arccos",
    "arctan",
    "cbrt",
    "sqrt",
    "sign",
    "floor",
    "rint",
]
BINARY = [
    "power",
    "hypot",
    "arctan2",
    "remainder",
    "fmod",
    "floor_divide",
    "maximum",
    "minimum",
    "copysign",
]


def samples(dtype, count):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    special = [0, 1, 0.5, 2, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal]
    edges = np.log([limits.max, limits.tiny, limits.smallest_subnormal], dtype=float)
    near = (edges[:, None] + rng.uniform(-1, 1, count // 10)).ravel()
    everywhere = np.exp(rng.uniform(edges[2], edges[0], count))
    turns = np.arange(1, count // 10) * (math.pi / 2)
    ordinary = [rng.uniform(0, high, count) for high in (1, 5, 100)]
    sizes = np.concatenate([special, near, everywhere, turns, *ordinary]).astype(dtype)
    return np.concatenate([sizes, -sizes])


def assert_within_4_ulp(found, exact):
    with np.errstate(all="ignore"):
        rounded = exact.astype(found.dtype)
        ordinary = np.isfinite(rounded) & (abs(rounded) < np.finfo(found.dtype).max)
        errors = abs(found - exact)[ordinary] / np.spacing(abs(rounded[ordinary]))
    np.testing.assert_array_equal(found[~ordinary], rounded[~ordinary])
    assert errors.max() <= 4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", UNARY)
def test_unary_functions_are_within_4_ulp(name, dtype):
    x, hp = samples(dtype, 20_000), Factory(Builtins).new(machine="native")
    function = nn.erf if name == "erf" else getattr(np, name)
    with np.errstate(all="ignore"):
        exact = (
            np.array([math.erf(each) for each in x])
            if name == "erf"
            else function(x.astype(np.longdouble))
        )
    found = function(hp.constant(x)).predict()
    assert_within_4_ulp(found, exact)
    zeros = (x == 0) & (exact == 0)
    np.testing.assert_array_equal(np.signbit(found[zeros]), np.signbit(exact[zeros]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", BINARY)
def test_binary_functions_are_within_4_ulp(name, dtype):
    x, hp = samples(dtype, 30), Factory(Builtins).new(machine="native")
    function = getattr(np, name)
    with np.errstate(all="ignore"):
        exact = function(x[:, None], x, dtype=dtype if name == "floor_divide" else np.longdouble)
    assert_within_4_ulp(function(hp.constant(x)[:, None], x).predict(), exact)


def test_integer_division_never_traps():
    hp, lowest = Factory(Builtins).new(machine="native"), np.iinfo(np.int64).min
    a, b = hp.constant([7, -7, lowest, 0]), np.array([0, 0, -1, 0])
    assert [list(x) for x in hp.predict(divmod(a, b))] == [[0, 0, lowest, 0], [0, 0, 0, 0]]


def test_a_python_integer_is_never_wrapped_to_fit():
    small = Factory(Builtins).new(machine="native").constant(np.array([1, 2], np.int8))
    assert (small < 257).predict().all()
    with pytest.raises(OverflowError):
        (small + 257).predict()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: a * b - b * a,
        lambda a, b: np.sqrt(a * a - abs(a) * abs(a)),
        lambda a, b: a * b + (a - b * b) * b,
        lambda a, b: a * b - np.max(a * b, axis=1, keepdims=True),
    ],
)
def test_arithmetic_rounds_each_operation_as_numpy_does(formula, dtype):
    a, b = np.random.default_rng(0).normal(size=(2, 9, 21)).astype(dtype)
    hp = Factory(Builtins).new(machine="native")
    np.testing.assert_array_equal(formula(hp.constant(a), hp.constant(b)).predict(), formula(a, b))
