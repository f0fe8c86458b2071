"""Every registered operation against NumPy and finite differences, on both machines."""

import warnings
import zlib
from contextlib import nullcontext

import numpy as np
import pytest

from dlplugins import Builtins, Factory, jvp, vjp
from dlplugins.backends.cpu.substitutes import SUBSTITUTES
from dlplugins.compiler.simplify import simplify
from dlplugins.core.trees import flatten_tree
from dlplugins.graph import dispatch
from dlplugins.graph.op import OPERATIONS
from dlplugins.graph.program import Program, flatten
from dlplugins.graph.sizes import Size
from dlplugins.testing import check_gradients
from tests.compiler.guards import guard_pages
from tests.compiler.kernels import on_avx2
from tests.helpers import natively
from tests.nn.table import KERNEL_ROWS, ROWS
from tests.robustness.support import SOAK

each_row = pytest.mark.parametrize("row", ROWS, ids=[row.name for row in ROWS])

# These take their operands from a context, a step or a model, and are tested with those.
TESTED_ELSEWHERE = {"normal", "uniform", "check", "checks_passed", "dense", "trace", "watch"}
TESTED_ELSEWHERE |= {"instance", "instance.backward", "fused_instance"}
TESTED_ELSEWHERE |= {"choose", "moving", "batch_moment"}
TESTED_ELSEWHERE |= {"random_bits", "integer_between", "category_at", "permutation"}
# See tests/transforms.
TESTED_ELSEWHERE |= {"vmap", "vmap of a custom derivative", "poll", "repeat"}
TESTED_ELSEWHERE |= {"while_loop", "while_loop in Python"}
# Only code whose sizes vary has these: see tests/sizes.
TESTED_ELSEWHERE |= {"size", "traced operation", "traced operation with a rule"}
# See tests/compiler/test_narrow_types.py. What rounds has no finite differences.
TESTED_ELSEWHERE |= {name for name in OPERATIONS if name.endswith(("_bfloat16", "_int8"))}
TESTED_ELSEWHERE |= {"unpack", "dequantize", "rounding_delta"}
# See test_complex.py and test_fft.py.
TESTED_ELSEWHERE |= {name for name in OPERATIONS if name.startswith("complex")}
TESTED_ELSEWHERE |= {"real", "imag", "as_pairs", "from_pairs", "fft", "dft"}
OF_COMPLEX = {np.imag, np.angle, np.iscomplex, np.isreal, np.iscomplexobj, np.isrealobj}
OF_COMPLEX |= {getattr(np.fft, name) for name in np.fft.__all__}


def operands(row, dtype):
    rng = np.random.default_rng(zlib.crc32(row.name.encode()))
    arrays = [
        np.asarray(each(rng) if callable(each) else rng.normal(size=each)) for each in row.operands
    ]
    return [x.astype(dtype) if x.dtype.kind == "f" else x for x in arrays]


def leaves(tree):
    return flatten_tree(tree)[0]


def with_derivatives(row, hp, arrays):
    """The row's outputs, then their derivatives in both modes."""
    inputs = [hp.constant(x) for x in arrays]
    outputs = leaves(row.function(*inputs))
    varying, smooth = ([x for x in group if x.dtype.kind == "f"] for group in (inputs, outputs))
    if not (varying and smooth):
        return outputs, []
    deltas, tangents = (
        [np.cos(np.arange(x.size)).reshape(x.shape) for x in xs] for xs in (smooth, varying)
    )
    backward = vjp(smooth, varying, deltas, allow_unused=True)
    return outputs, backward + jvp(smooth, varying, tangents, allow_unused=True)


def assert_same(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, map(np.asarray, expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.dtype.kind == "f":
            tolerance = 200 * np.finfo(ours.dtype).eps
            np.testing.assert_allclose(
                ours,
                theirs,
                tolerance,
                tolerance * np.abs(theirs[np.isfinite(theirs)]).max(initial=1),
            )
        else:
            np.testing.assert_array_equal(ours, theirs)


@each_row
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_match_numpy_and_the_machines_agree(row, dtype, device):
    arrays, hp = operands(row, dtype), Factory(Builtins).new(machine="numpy")
    outputs, derivatives = with_derivatives(row, hp, arrays)
    # The newest NumPy deprecates a few calls that older ones do not.
    with (
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
    ):
        expected = leaves((row.reference or row.function)(*arrays))
    interpreted = hp.predict(outputs + derivatives)
    assert_same(interpreted[: len(outputs)], expected)
    assert [(x.shape, x.dtype) for x in outputs] == [
        (np.shape(x), np.asarray(x).dtype) for x in expected
    ]
    with guard_pages(at_end=dtype is np.float32) if SOAK and device == "cpu" else nullcontext():
        assert_same(natively(hp, outputs + derivatives), interpreted)


@pytest.mark.parametrize("row", KERNEL_ROWS, ids=[row.name for row in KERNEL_ROWS])
def test_kernels_keep_to_their_buffers_on_avx2(row):
    hp = Factory(Builtins).new(machine="numpy")
    outputs, derivatives = with_derivatives(row, hp, operands(row, np.float32))
    interpreted = hp.predict(outputs + derivatives)
    with on_avx2(), guard_pages(at_end=True):
        assert_same(natively(hp, outputs + derivatives), interpreted)


@each_row
def test_derivatives_match_finite_differences_to_second_order(row):
    arrays, hp = operands(row, np.float64), Factory(Builtins).new()
    _, derivatives = with_derivatives(row, hp, arrays)
    if derivatives and row.smooth:
        check_gradients(row.function, *arrays)
    else:
        assert not any(each.any() for each in hp.predict(derivatives))


def operations_in(program):
    for op, slots, params, _ in program.instructions:
        yield op.name
        bodies = op.programs([program.instructions[slot][3] for slot in slots], params)
        for body in dict(bodies).keys() | {x for _, x in params if isinstance(x, Program)}:
            yield from operations_in(body)


def test_every_operation_and_function_has_a_row(monkeypatch):
    class Watched(dict):
        def __getitem__(self, function):
            called.add(function)
            return super().__getitem__(function)

        def get(self, function):
            called.add(function)
            return super().get(function)

    called, reached, hp = set(), set(), Factory(Builtins).new()
    monkeypatch.setattr(dispatch, "IMPLEMENTATIONS", Watched(dispatch.IMPLEMENTATIONS))
    for row in ROWS:
        outputs, derivatives = with_derivatives(row, hp, operands(row, np.float64))
        reached.update(operations_in(flatten(outputs + derivatives).program))
    for row in KERNEL_ROWS:
        outputs, derivatives = with_derivatives(row, hp, operands(row, np.float32))
        reached.update(operations_in(simplify(flatten(outputs + derivatives).program, SUBSTITUTES)))
    assert set(OPERATIONS) - reached - TESTED_ELSEWHERE == set()
    assert {
        function.__name__
        for function in set(dispatch.IMPLEMENTATIONS) - called - OF_COMPLEX - {np.ufunc, Size}
    } == set()
