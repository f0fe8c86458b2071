"""A prediction keeps in bfloat16 the large weights that it holds exactly, and only while it does."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
from ml_dtypes import bfloat16

from dlplugins import load, nn, save, symbolic
from dlplugins.runtime import native_call, steady
from dlplugins.runtime.steady import SteadyCells
from plugins_contrib import LearningRate
from tests.compiler.guards import guard_pages
from tests.compiler.kernels import on_avx2
from tests.helpers import context, natively
from tests.nn import formulas


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def short(*shape):
    return (normal(*shape).view(np.uint32) & 0xFFFF0000).view(np.float32)


def assert_near(found, expected):
    """Far nearer than rounding a weight to bfloat16 would leave it."""
    np.testing.assert_allclose(found, expected, 0, 1e-5 * abs(expected).max())


@pytest.fixture
def halved():
    """For each trace, how many weights it may halve."""
    counts = []

    def watched(*arguments):
        counts.append(len((cells := SteadyCells(*arguments)).halved))
        return cells

    with mock.patch.object(native_call, "SteadyCells", watched):
        yield counts


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 256, 256), (1, 257, 263), (3, 2203, 31), (1, 17, 4001), (37, 263, 257), (130, 70001, 1)],
)
def test_products_are_right_at_awkward_sizes(rows, depth, columns, is_turned, is_guarded, halved):
    hp, x, w = context(), normal(rows, depth), short(depth, columns)
    weight = hp.NDArrayWeight(w.T.copy()).T if is_turned else hp.NDArrayWeight(w)
    with (
        on_avx2() if is_guarded else nullcontext(),
        guard_pages(True) if is_guarded else nullcontext(),
    ):
        for _ in range(2):
            assert_near(natively(hp, x @ weight), x.astype(float) @ w)
    assert halved == [1]


@pytest.mark.parametrize(
    ("image", "kernel", "stride"),
    [
        ((2, 83, 13, 12), (97, 83, 3, 3), 1),
        ((1, 83, 7, 9), (97, 83, 3, 3), 2),
        ((1, 263, 5, 3), (257, 263, 1, 1), 1),
    ],
)
def test_convolutions_are_right(image, kernel, stride, halved):
    hp, x, w = context(), normal(*image), short(*kernel)
    out = nn.conv2d(x, hp.NDArrayWeight(w), None, stride, 1)
    assert_near(natively(hp, out), formulas.conv2d(x.astype(float), w, stride, 1))
    assert halved == [1]


@pytest.mark.parametrize("rows", [1, 37])
def test_the_copy_is_what_a_product_reads(rows, monkeypatch):
    monkeypatch.setattr(steady, "_is_widened", lambda array: True)
    hp, x = context(), normal(rows, 263)
    w = normal(263, 257)
    assert_near(natively(hp, x @ hp.NDArrayWeight(w)), x @ w.astype(bfloat16).astype(np.float32))


def test_a_weight_that_is_changed_before_its_product_is_not_rounded():
    hp, x, w = context(), normal(5, 263), short(263, 257)
    weight, other = hp.NDArrayWeight(w), hp.NDArrayWeight(normal(263, 257))
    joined = np.concatenate([weight, other], 1)
    layers = [x @ (weight * 1.001), x @ (weight + other), x @ joined, weight[[3, 1]] @ weight.T]
    expected = [
        x @ (w * 1.001),
        x @ (w + other.data),
        x @ np.hstack([w, other.data]),
        w[[3, 1]] @ w.T,
    ]
    for found, each in zip(natively(hp, layers), expected, strict=True):
        assert_near(found, each)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("change", ["assign", "train", "load", "replace", "last", "short"])
def test_new_values_are_used_in_full(change, is_compiled, halved, tmp_path):
    hp = context(LearningRate, learning_rate=1e-3, machine="native")
    dense, full = hp.Dense(263, 257, bias=False), normal(263, 257)
    predict = (
        symbolic(dense).compile(training=False) if is_compiled else lambda x: dense(x).predict()
    )

    def check():
        for rows in (1, 1, 2, 5, 9, 33, 6):
            assert_near(predict(normal(rows, 263)), normal(rows, 263) @ dense.weight.data)

    save(tmp_path / "full", dense)
    dense.weight.data = short(263, 257)
    check()
    assert any(halved)
    if change == "replace":
        with hp.replaced({dense.weight: full}):
            check()
    elif change == "train":
        dense(normal(4, 263)).sum().train()
    elif change == "load":
        load(tmp_path / "full", dense)
    else:
        last = short(263, 257)
        last[-1, -1] = 257.0
        dense.weight.data = {"assign": full, "last": last, "short": -2 * short(263, 257)}[change]
    check()
