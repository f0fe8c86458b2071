"""Each row of the tables of operations exports with the right values, or is refused by name."""

import math

import numpy as np
import pytest

from dlplugins import nn
from dlplugins.graph.op import OPERATIONS
from dlplugins.graph.op_types import Elementwise
from dlplugins.onnx import ExportError
from dlplugins.onnx.operators import RULES
from tests.nn.cases import FAMILIES
from tests.nn.table import ROWS
from tests.onnx.support import PLAIN, assert_same, leaves, normal
from tests.ops.table import LAPACK_ROWS
from tests.ops.test_table import operands

# Each row, and what its refusal says.
REFUSED = {
    **{f"nextafter{form}": "`nextafter`" for form in ("", " broadcast", " of a number")},
    **{
        f"{name} of uint64": f"`{name}`.*uint64"
        for name in (
            "maximum",
            "minimum",
            "remainder",
            "fmod",
            "floor_divide",
            "right_shift",
            "less",
        )
    },
    "equal of uint64": "`equal`.*uint64",
    **dict.fromkeys(LAPACK_ROWS, "LAPACK"),
    # These rows make their model at each call. The models themselves are in test_models.py.
    **dict.fromkeys(("Embedding", "GRU", "MultiHeadAttention"), "holds no Python"),
}
CALLS = [(row.name, row.function, operands(row, np.float64)) for row in ROWS]
CALLS += [(case.name, case.ours, case.arrays) for cases in FAMILIES.values() for case in cases]
EXPORTED = [call for call in CALLS if call[0] not in REFUSED]
CALLS_IN_A_FILE = 25


def in_dtype(arrays, dtype):
    return tuple(x.astype(dtype) if x.dtype.kind == "f" else x for x in arrays)


def predicted(function, arrays):
    with np.errstate(all="ignore"):
        return PLAIN.predict(leaves(function(*map(PLAIN.constant, arrays))))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("start", range(0, len(EXPORTED), CALLS_IN_A_FILE))
def test_rows_give_the_values_of_predict(exported, start, dtype):
    names, functions, arrays = zip(*EXPORTED[start : start + CALLS_IN_A_FILE], strict=True)
    inputs = tuple(in_dtype(each, dtype) for each in arrays)

    def together(*inputs):
        return [function(*each) for function, each in zip(functions, inputs, strict=True)]

    found = iter(exported(together, inputs, batch_axes=None).run(inputs))
    for name, function, each in zip(names, functions, inputs, strict=True):
        expected = predicted(function, each)
        assert_same([next(found) for _ in expected], expected, name=name)


@pytest.mark.parametrize("name", REFUSED)
def test_the_other_rows_are_refused_by_name(exported, name):
    function, arrays = next(call[1:] for call in CALLS if call[0] == name)
    with pytest.raises(ExportError, match=REFUSED[name]):
        exported(function, tuple(arrays), batch_axes=None)


def test_every_elementwise_operation_but_two_has_a_rule():
    """`keyed_bits` is a random draw, which export refuses."""
    missing = [op for op in OPERATIONS.values() if isinstance(op, Elementwise) and op not in RULES]
    taken_apart = {"real", "imag", "complex"}
    assert {op.name for op in missing} - taken_apart == {"nextafter", "keyed_bits"}


def on_pairs(exported, names, values):
    pairs = tuple(each.ravel() for each in np.meshgrid(values, values))
    functions = [getattr(np, name) for name in names.split()]
    file = exported(lambda *xs: [f(*xs[: f.nin]) for f in functions], pairs, batch_axes=None)
    file.check(pairs)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_formulas_hold_at_the_edges_of_floats(exported, dtype):
    values = np.array([0, -0.0, 1, -1, 0.5, -2.5, 30, 1e30, math.inf, -math.inf, math.nan], dtype)
    names = """sign trunc rint expm1 log1p cbrt arcsinh arccosh arctanh arcsin arccos arctan2
    logaddexp remainder fmod floor_divide maximum isfinite"""
    on_pairs(exported, names, values)


def test_formulas_hold_at_the_edges_of_integers(exported):
    values = np.array([0, 1, -1, -3, 63, 64, 2**32 + 5, 2**53 + 1, 2**63 - 1, -(2**63)])
    on_pairs(exported, "remainder fmod floor_divide left_shift right_shift maximum less", values)
    exported(lambda x: (x.sum(0), x**3, x.max(0)), values).check(values[:-1])


def test_small_results_keep_their_digits(exported):
    x = np.float32([1e-20, -1e-9, 1e-4])
    found = exported(lambda x: (np.expm1(x), np.log1p(x)), x).run(x)
    np.testing.assert_allclose(found, [np.expm1(x), np.log1p(x)], rtol=1e-5)


def test_reductions_and_sorting_keep_nan(exported):
    x = normal(4, 20)
    x[1, 3], x[1, 7], x[2, 0] = math.nan, math.inf, math.nan
    exported(lambda x: (x.max(1), x.argmax(1), np.sort(x), np.argsort(x, stable=True)), x).check(x)


def test_long_sums_do_not_drift(exported):
    x = normal(300_000, 3) + 1
    file = exported(lambda x: (x.sum(0), x.mean(0), x.mean()), x[:2])
    assert_same(file.run(x), predicted(file.model, [x]), 1e-6)


def test_a_row_that_is_all_masked_is_not_nan(exported):
    x = np.float32([[-math.inf, -math.inf], [0, -math.inf]])
    exported(lambda x: (nn.softmax(x), nn.log_softmax(x), nn.logsumexp(x, 1)), x).check(x)


def test_narrow_integers_compare_with_numbers_beyond_them(exported):
    x = np.uint8([0, 44, 255])
    exported(lambda x: (x < 300, x == -1, x + 200, x / 255), x).check(x)
