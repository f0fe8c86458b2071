"""What a decoder is made of: attention to a cache, rotary positions and `RMSNorm`."""

from contextlib import nullcontext

import numpy as np
import pytest

from dlplugins import ArgumentError, ShapeError, grad, nn, symbolic
from tests.compiler.guards import guard_pages
from tests.compiler.kernels import on_avx2
from tests.helpers import context, natively
from tests.nn import formulas


def normal(*shape, seed=0):
    return np.random.default_rng([*shape, seed]).normal(size=shape).astype(np.float32)


def assert_near(found, expected):
    np.testing.assert_allclose(found, expected, 2e-5, 2e-5)


# Heads of queries and of keys, queries, keys, the shape of a mask, and whether it is causal.
CACHES = [
    (3, 3, 1, 128, None, True),
    (6, 2, 5, 192, (2, 1, 1, 192), True),
    (4, 1, 33, 64, (1, 4, 33, 64), False),
    (4, 2, 3, 128, (2, 1, 3, 1), True),
    (2, 2, 3, 70, (2, 1, 1, 70), True),
]


@pytest.mark.parametrize(("heads", "shared", "queries", "keys", "masked", "causal"), CACHES)
@pytest.mark.parametrize("how", ["numpy", "native", "guarded on AVX2"])
def test_any_count_of_keys_is_attended_to(heads, shared, queries, keys, masked, causal, how):
    hp, mask = context(machine="numpy"), masked and normal(*masked) > -0.5
    q, k, v = normal(2, heads, queries, 7), normal(2, shared, keys, 7), normal(2, shared, keys, 19)
    is_guarded, predict = "AVX2" in how, hp.predict if how == "numpy" else lambda x: natively(hp, x)
    with (
        on_avx2() if is_guarded else nullcontext(),
        guard_pages(True) if is_guarded else nullcontext(),
    ):
        for count in sorted({min(n, keys) for n in (0, 1, 2, 63, 64, 65, keys - 1, keys)}):
            out = nn.attention(hp.constant(q), k, v, mask, causal, key_count=np.array(count))
            seen = True if mask is None else mask
            assert_near(predict(out), formulas.cached_attention(q, k, v, count, seen, causal))
    assert hp.executor.compilations <= 1


@pytest.mark.parametrize("count", [0, 2, 65, 128])
def test_gradients_are_those_of_plain_attention_to_the_filled_part(count, hp):
    weights = q, k, v = [hp.NDArrayWeight(normal(1, *x, 4)) for x in ((4, 3), (2, 128), (2, 128))]
    added = normal(1, 1, 3, 128)
    cached = nn.attention(q, k, v, added, True, scale=0.3, key_count=np.array(count))
    found = hp.predict(grad(np.sum(np.sin(cached)), weights))
    hp.machine = "numpy"
    plain = nn.attention(q, k[:, :, :count], v[:, :, :count], added[..., :count], True, scale=0.3)
    for ours, theirs in zip(found, hp.predict(grad(np.sum(np.sin(plain)), weights)), strict=True):
        assert_near(ours, theirs)


def test_a_mistaken_count_is_refused(hp):
    q, cache = hp.constant(normal(1, 4)), normal(64, 4)
    for count in (-1, 65):
        with pytest.raises(IndexError, match="key_count"):
            nn.attention(q, cache, cache, key_count=np.array(count)).predict()
    with pytest.raises(ShapeError, match="one integer"):
        nn.attention(q, cache, cache, key_count=np.array([1, 2]))
    with pytest.raises(ArgumentError, match="not both"):
        nn.attention(q, cache, cache, key_count=3, dropout_p=0.1)


def test_rotary_scores_depend_only_on_distances(hp):
    q, k = hp.constant(normal(5, 8)), hp.constant(normal(5, 8, seed=1))
    near, far = (nn.rotary(q, at) @ nn.rotary(k, at).T for at in (None, np.arange(5) + 20))
    assert_near(*hp.predict([near, far]))
    assert abs(near - q @ k.T).max().predict() > 0.1


def test_rotary_positions_follow_a_length_that_varies():
    hp = context()
    turn = symbolic(lambda x: nn.rotary(hp.NDArrayLayer(x), base=100)).compile()
    for length in (1, 3, 4, 9, 17, 40):
        x = normal(2, length, 4)
        assert_near(turn(x), formulas.rotary(x, np.arange(length), [1, 0.1]))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 3), {}, "even width"),
        ((2, 4), {"base": 0}, "base"),
        ((2, 4), {"frequencies": [1]}, "2 frequencies"),
        ((2, 2, 3, 4), {"positions": np.zeros((2, 3), int)}, r"positions\[:, None\]"),
        ((3, 4), {"positions": np.arange(2)}, "positions"),
    ],
)
def test_mistaken_rotary_positions_are_refused(shape, options, message):
    with pytest.raises((ShapeError, ArgumentError), match=message):
        nn.rotary(normal(*shape), **options)


def test_rms_norm_has_a_gain_and_does_not_centre(hp):
    norm, x = hp.RMSNorm(2, eps=3.5), np.float32([[3, 4], [0, 0]])
    norm.gain.data = [2, -1]
    assert list(norm.weights()) == ["gain"]
    assert_near(norm(x).predict(), [[1.5, -1], [0, 0]])
    assert_near(hp.RMSNorm(2, affine=False)(x).predict(), x / 12.5**0.5)
    with pytest.raises(ShapeError):
        hp.RMSNorm(3, affine=False)(x)
