import numpy as np
import pytest
import scipy.stats

from dlplugins import Builtins, Factory, ShapeError, UnsupportedError, grad, scan, symbolic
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
