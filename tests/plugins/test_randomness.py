import numpy as np
import pytest
import scipy.stats

from dlplugins import (
    ArgumentError,
    Builtins,
    DTypeError,
    Factory,
    ShapeError,
    UnsupportedError,
    Weights,
    explain,
    fusible,
    grad,
    scan,
    symbolic,
)
from dlplugins.ops.discrete_draws import integer_between
from plugins_contrib import LearningRate


def context(**values):
    return Factory(Builtins, LearningRate).new(**{"learning_rate": 0.1, "seed": 0} | values)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_draws_have_their_distributions_and_no_pattern(hp, dtype):
    draws = [hp.random.uniform(50_000, dtype=dtype), hp.random.normal(50_000, dtype=dtype)]
    uniform, normal, again = hp.predict([*draws, hp.random.uniform(50_000, dtype=dtype)])
    assert uniform.dtype == normal.dtype == dtype
    assert scipy.stats.kstest(uniform, "uniform").pvalue > 0.001
    assert scipy.stats.kstest(normal, "norm").pvalue > 0.001
    for other in (again, np.roll(uniform, 1), normal, draws[0].predict()):
        assert abs(np.corrcoef(uniform, other)[0, 1]) < 0.02
    assert hp.random.bernoulli(50_000, 0.2).predict().mean() == pytest.approx(0.2, abs=0.01)


def test_a_layer_has_one_value_in_a_run(hp):
    noise, w = hp.random.normal(3), hp.NDArrayWeight(np.zeros(3, np.float32))
    assert not (noise - noise).predict().any()
    _, drawn = (w * noise).train(aux=noise)
    np.testing.assert_allclose(w.data, -0.25 * drawn)


def test_machines_and_interfaces_draw_the_same():
    def run(machine, compiled):
        hp = context(machine=machine)
        w = hp.FloatWeight(1.0)

        def step(x):
            return (w * x * hp.random.normal(5) + hp.random.uniform(5)).train()

        step = symbolic(step).compile() if compiled else step
        return [step(np.float32(1)) for _ in range(4)]

    expected = run("numpy", False)
    assert len(np.unique(expected)) == 20
    for found in (run("native", False), run("native", True), run("numpy", True)):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_predicting_never_moves_trainings_stream(machine):
    def run(predicts):
        hp = context(machine=machine)
        loss = hp.DoubleWeight(1.0) * hp.random.normal(())
        return [
            ([loss.predict(training=True) for _ in range(predicts)], loss.train())[1]
            for _ in range(3)
        ]

    assert run(0) == run(2)


def test_a_draw_in_a_scan_is_new_at_each_step_and_the_backward_pass_sees_it(hp):
    w, outside = hp.FloatWeight(1.0), hp.random.uniform(())
    _, (inner, outer) = scan(lambda c, _: (c, (c * hp.random.uniform(()), outside)), w, length=4)
    inner, outer, slope = hp.predict([inner, outer, grad(inner.sum(), w)])
    assert (len(set(inner)), len(set(outer))) == (4, 1)
    assert slope == pytest.approx(inner.sum())


def test_another_contexts_draws_move_too(hp):
    loss = hp.DoubleWeight(1.0) * 0 + context().random.uniform(())
    assert len({loss.train() for _ in range(3)}) == 3


def test_the_seed_restarts_the_stream(hp):
    noise = hp.random.normal(())
    first = noise.predict()
    hp.seed = 0
    assert noise.predict() == first != noise.predict()


def test_python_cannot_branch_on_a_draw(hp):
    with pytest.raises(UnsupportedError, match=r"cond.*predict"):
        bool(hp.random.bernoulli(()))


def test_parameters_cannot_stretch_a_draw(hp):
    with pytest.raises(ShapeError, match="do not fit"):
        hp.random.normal(2, mean=np.zeros((3, 2)))
    with pytest.raises(ShapeError, match="cannot broadcast"):
        hp.random.normal(None, np.zeros(2), np.ones(3))


def test_narrow_integer_bounds_do_not_overflow(hp):
    assert abs(hp.random.uniform(100, np.int8(-100), np.int8(100)).predict()).max() <= 100


def is_even(outcomes, count, chances=None):
    found = np.unique(outcomes, return_counts=True, axis=0)[1]
    expected = None if chances is None else np.multiply(chances, len(outcomes))
    return len(found) == count and scipy.stats.chisquare(found, expected).pvalue > 0.001


def test_integers_are_even_over_any_range(hp):
    small, signed, huge, rows = hp.predict(
        [
            hp.random.integers(9000, 7),
            hp.random.integers(9000, -128, 128, np.int8),
            hp.random.integers(9000, -(2**63), 2**62),  # A remainder would favour the first third.
            hp.random.integers((500, 2), [0, 10], hp.constant(np.array([2, 13]))),
        ]
    )
    assert (small.dtype, signed.dtype, small.min(), small.max()) == (np.int64, np.int8, 0, 6)
    assert is_even(small, 7) and is_even(signed, 256)
    assert is_even(huge >> 62, 3) and is_even(huge % 6, 6)
    assert is_even(rows, 6) and set(rows.ravel()) == {0, 1, 10, 11, 12}


def test_integers_scale_their_bits_exactly():
    bits = np.random.default_rng(0).integers(2**64, size=(3, 99), dtype=np.uint64)
    found = integer_between(bits[0], bits[1], 0, bits[2], dtype=bits.dtype)
    assert found.tolist() == [((a << 64) + b) * n >> 128 for a, b, n in bits.T.tolist()]


def test_categories_have_their_chances(hp):
    logits = np.float32([[900, -np.inf, 900 + np.log(3)], [-np.inf, 0, -np.inf]])
    p = np.arange(100) % 2 * np.arange(100)
    rows, long = hp.predict(
        [hp.random.categorical((9000, 2), logits=logits), hp.random.categorical(30_000, p)]
    )
    assert is_even(rows, 2, [0.25, 0.75]) and rows.max(0).tolist() == [2, 1]
    assert is_even(long, 50, p[1::2] / p.sum()) and (long % 2).all()
    assert hp.random.categorical(logits=logits).shape == (2,)


def test_every_order_is_as_likely():
    hp = context(machine="native")
    short, long = (
        scan(lambda *_, n=n: (None, hp.random.permutation(n)), None, length=2400)[1].predict()
        for n in (4, 300)
    )
    assert is_even(short, 24) and is_even(np.argsort(long[:, :4]), 24)
    assert is_even(long[:, 0] // 30, 10) and (np.sort(long) == np.arange(300)).all()


def test_a_permutation_moves_values_and_their_derivatives(hp):
    w = hp.NDArrayWeight(np.arange(18.0).reshape(2, 9))
    shuffled = hp.random.permutation(w, axis=1)
    values, slope = hp.predict([shuffled, grad(np.sum(shuffled**2), w)])
    assert (values[1] - values[0] == 9).all() and (values != w.data).any()
    np.testing.assert_array_equal(slope, 2 * w.data)
    assert sorted(hp.random.permutation([5, 7, 6]).predict()) == [5, 6, 7]


def discrete(random):
    return [
        random.integers(5, -3, 2**40),
        random.categorical(5, logits=np.arange(9.0) / 9),
        random.permutation(5),
        random.permutation(np.arange(300))[:5],
    ]


class Jumps(Weights):
    class Optimizer(Weights.Optimizer):
        @fusible
        def delta(self):
            return 0 * super().delta() + np.stack(discrete(self.hp.random))


def test_discrete_draws_agree_between_machines_in_scans_and_optimizers():
    def run(machine):
        hp = Factory(Builtins, Jumps).new(machine=machine, seed=0, dtype=np.float64)
        w = hp.NDArrayWeight(np.zeros((4, 5)))
        _, steps = scan(lambda c, _: (c, np.stack(discrete(hp.random))), w, length=3)
        found = [(w.sum().train(), w.data)[1] for _ in range(3)]
        assert machine == "numpy" or "update: fused" in explain(w.sum())
        return np.concatenate([steps.predict(), np.diff(found, axis=0)])

    expected = run("numpy")
    assert all(len(np.unique(expected[:, at], axis=0)) > 3 for at in range(4))
    np.testing.assert_array_equal(run("native"), expected)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda hp: hp.random.integers(3, 5, 5), ArgumentError),
        (lambda hp: hp.random.integers(3, 257, dtype=np.uint8), ArgumentError),
        (lambda hp: hp.random.integers(3, hp.constant(np.array(0))), ArgumentError),
        (lambda hp: hp.random.integers(3, 2.5), DTypeError),
        (lambda hp: hp.random.categorical([0.5, 0.5]), ArgumentError),
        (lambda hp: hp.random.categorical(p=[0, 0]), ArgumentError),
        (lambda hp: hp.random.categorical(p=[2, -1]), ArgumentError),
        (lambda hp: hp.random.categorical(logits=[0, np.nan]), ArgumentError),
        (lambda hp: hp.random.categorical(3, np.ones((2, 4))), ShapeError),
        (lambda hp: hp.random.permutation(-1), ArgumentError),
        (lambda hp: hp.random.permutation(2.5), ShapeError),
    ],
)
def test_discrete_draws_refuse_bad_parameters(hp, call, error):
    with pytest.raises(error):
        call(hp).predict()
