"""bfloat16, float16 and int8 in native code, against ml_dtypes and NumPy in float64.

Set `DLPLUGINS_GRAPHS` for a longer run than the default.
"""

import os
from contextlib import nullcontext

import numpy as np
import pytest
from ml_dtypes import bfloat16

from dlplugins import explain, grad, nn
from dlplugins.backends.cpu.dots import dots_of
from dlplugins.backends.cpu.target import host
from plugins_contrib import MixedPrecision, Quantized
from tests.compiler import kernels
from tests.compiler.guards import guard_pages
from tests.helpers import context, natively

SEEDS = range(int(os.environ.get("DLPLUGINS_GRAPHS", 6)))
EDGES = [0.0, -0.0, np.inf, -np.inf, np.nan, 65504, 65519.99, 65520, 2.0**-25, 3.4e38, 1e-40]


def processor(seed):
    """This one; one with no dot instructions; and one with only AVX-VNNI, where that can run."""
    has_vnni = "+avxvnni" in host().features
    return [kernels.patched, kernels.on_avx2, lambda: kernels.on_avx2("+avxvnni" * has_vnni)][
        seed % 3
    ]()


def rounded(x):
    return np.asarray(x, np.float32).astype(bfloat16).astype(float)


def rounded_in_groups(x):
    parts = np.split(x, range(32, x.shape[-1], 32), -1)
    steps = [abs(part).max(-1, keepdims=True) * np.float32(1 / 127) for part in parts]
    whole = (np.rint(part * (1 / step)) * step for part, step in zip(parts, steps, strict=True))
    return np.concatenate(list(whole), -1).astype(float)


def assert_near(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, 0, 2e-5 * max(abs(other).max(), 1))


def on_both_machines(hp, layers, expected, seed):
    with guard_pages(at_end=seed % 2):
        assert_near(natively(hp, layers), expected)
    hp.machine = "numpy"
    assert_near(hp.predict(layers), expected)


def extents(rng, count):
    return [int(rng.choice([1, 2, 3, 8, 17, 32, 36, 64, 75, 130])) for _ in range(count)]


@pytest.mark.parametrize("narrow", [np.float16, bfloat16])
@pytest.mark.parametrize("wide", [np.float32, np.float64])
def test_every_number_and_tie_is_rounded_as_numpy_does(narrow, wide):
    with np.errstate(all="ignore"):
        every = np.arange(1 << 16, dtype=np.uint16).view(narrow).astype(wide)
        ties = every[:-1] / 2 + every[1:] / 2
        x = np.concatenate([every, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), EDGES])
        x = x.astype(wide)
        expected = x.astype(np.float32 if narrow is bfloat16 else wide).astype(narrow).astype(wide)
    hp = context()
    layer = hp.NDArrayLayer(x).astype(narrow).astype(wide)
    found = natively(hp, layer)
    np.testing.assert_array_equal(found, expected)
    assert np.array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))
    hp.machine = "numpy"
    np.testing.assert_array_equal(layer.predict(), expected)


def test_float16_is_computed_without_python():
    hp, rng = context(machine="native"), np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype(np.float16) for shape in ((9, 20), (20, 7)))

    def formula(w):
        product = x @ w
        return [np.maximum(w * 0.3 + w / 7, 0), product, product.sum(0), w[[3, 1]].max(1)]

    layers = formula(hp.NDArrayWeight(w))
    for found, expected in zip(natively(hp, layers), formula(w), strict=True):
        assert found.dtype == np.float16
        np.testing.assert_allclose(found, expected, 4e-3, 2e-2 * (expected.ndim == 1))
    assert "in Python" not in explain(sum(each.sum() for each in layers), train=False)


@pytest.mark.parametrize("seed", SEEDS)
def test_products_and_their_deltas_take_bfloat16_factors(seed):
    rng, hp = np.random.default_rng(seed), context(MixedPrecision)
    layers, expected = [], []
    for _ in range(3):
        batch, (rows, depth, columns) = [3] * rng.integers(2), extents(rng, 3)
        shapes = (*batch, rows, depth), (*batch[: rng.integers(2)], depth, columns)
        a, b = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
        weights = [hp.NDArrayWeight(x.mT, trainable=bool(rng.integers(2))) for x in (a, b)]
        weights = [
            w.mT if rng.integers(2) else hp.NDArrayWeight(x)
            for w, x in zip(weights, (a, b), strict=True)
        ]
        delta = rng.normal(size=(a @ b).shape).astype(np.float32)
        out = weights[0] @ weights[1]
        a, b, given = rounded(a), rounded(b), rounded(delta)
        layers += [out, *grad((out * delta).sum(), weights)]
        of_b = a.mT @ given
        expected += [a @ b, given @ b.mT, of_b.sum(0) if of_b.ndim > b.ndim else of_b]
    with processor(seed), kernels.weights_prepared() if seed % 4 < 2 else nullcontext():
        on_both_machines(hp, layers, expected, seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_convolutions_and_their_deltas_take_bfloat16_factors(seed):
    rng = np.random.default_rng(seed)
    groups, size, stride = (int(rng.choice(each)) for each in ([1, 1, 2], [1, 2, 3], [1, 2]))
    inputs, outputs = (groups * int(rng.choice([1, 3, 4, 16])) for _ in range(2))
    x = rng.normal(size=(rng.integers(1, 5), inputs, 9, 8)).astype(np.float32)
    w = rng.normal(size=(outputs, inputs // groups, size, size)).astype(np.float32)

    def results(hp, convert):
        weights = [hp.NDArrayWeight(convert(each)) for each in (x, w)]
        out = nn.conv2d(*weights, stride=stride, padding=size // 2, groups=groups)
        delta = np.random.default_rng(0).normal(size=out.shape).astype(np.float32)
        return [out, *grad((out * convert(delta)).sum(), weights)]

    plain, hp = context(machine="numpy"), context(MixedPrecision)
    with processor(seed % 3 // 2), kernels.winograd_if(seed % 4 == 3):
        on_both_machines(hp, results(hp, np.asarray), plain.predict(results(plain, rounded)), seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_int8_weights_are_read_where_they_lie(seed):
    rng, hp = np.random.default_rng(seed), context(Quantized)
    layers, expected = [], []
    for _ in range(2):
        rows, depth, columns = extents(rng, 3)
        x = rng.normal(size=(*[2] * rng.integers(2), rows, depth)).astype(np.float32)
        dense, table = hp.Dense(depth, columns), hp.Embedding(columns, depth)
        w, entries, picked = dense.weight.data, table.weight.data, rng.integers(columns, size=5)
        out = dense(given := hp.NDArrayLayer(x))
        layers += [out, grad((out * out).sum() / 2, given), table(picked), given @ table.weight.T]
        exact = rounded_in_groups(x) @ w + dense.bias.data
        expected += [exact, exact @ w.T, entries[picked], x.astype(float) @ entries.T]
    with processor(seed), kernels.weights_prepared() if seed % 4 < 2 else nullcontext():
        on_both_machines(hp, layers, expected, seed)


@pytest.mark.parametrize("plugin", [MixedPrecision, Quantized])
def test_one_compilation_serves_odd_and_even_batches(plugin):
    rng, hp = np.random.default_rng(0), context(plugin, machine="native")
    dense, compilations = hp.Dense(64, 48), []
    with guard_pages(at_end=True):
        for rows in (40, 43, 45, 38, 33, 47):
            x, delta = (rng.normal(size=(rows, n)).astype(np.float32) for n in (64, 48))
            out, w = dense(x), dense.weight.data
            if plugin is Quantized:
                layers, expected = [out], [rounded_in_groups(x) @ w + dense.bias.data]
            else:
                layers = [out, grad((out * delta).sum(), dense.weight)]
                expected = [
                    rounded(x) @ rounded(w) + dense.bias.data,
                    rounded(x).T @ rounded(delta),
                ]
            assert_near(natively(hp, layers), expected)
            compilations.append(hp.executor.compilations)
    assert compilations[2] == compilations[-1]


def test_a_long_sum_over_two_sizes_that_vary_keeps_its_odd_term():
    rng, hp = np.random.default_rng(0), context(MixedPrecision, machine="native")
    dense = hp.Dense(6, 18)
    with guard_pages(at_end=True):
        for rows in ((30, 310), (31, 300), (33, 301), (29, 333), (32, 299)):
            x, delta = (rng.normal(size=(*rows, n)).astype(np.float32) for n in (6, 18))
            found = natively(hp, grad((dense(x) * delta).sum(), dense.weight))
            assert_near([found], [np.tensordot(rounded(x), rounded(delta), ([0, 1], [0, 1]))])


def test_two_int8_weights_multiply():
    hp = context(Quantized)
    weights = [hp.Dense(n, 20).weight for n in (24, 200)] + [hp.Embedding(20, 24).weight]
    pairs = [pair for w in weights for pair in ((w.T, w), (w, w.T))] + [weights[::2]]
    expected = [a.predict().astype(float) @ b.predict() for a, b in pairs]
    on_both_machines(hp, [a @ b for a, b in pairs], expected, 0)


@pytest.mark.parametrize(("plugin", "kind"), [(MixedPrecision, "V"), (Quantized, "i")])
def test_a_dot_instruction_is_used_if_there_is_one(plugin, kind):
    layer = context(plugin, machine="native").Dense(64, 48)(np.ones((20, 64), np.float32))
    listing, dots = explain(layer, train=False), dots_of(host())
    assert [name for name in dots.values() if name in listing] == [
        name for dtype, name in dots.items() if dtype.kind == kind
    ]


@pytest.mark.parametrize("plugin", [MixedPrecision, Quantized])
def test_nan_and_infinity_stay_in_their_rows(plugin):
    hp, x = context(plugin), np.ones((6, 64), np.float32)
    x[1, 3], x[2, 40], x[3] = np.nan, np.inf, 0
    dense = hp.Dense(64, 20)
    found = natively(hp, dense(x))
    assert np.isfinite(found).all(1).tolist() == [True, False, False, True, True, True]
    np.testing.assert_array_equal(found[3], dense.bias.data)
