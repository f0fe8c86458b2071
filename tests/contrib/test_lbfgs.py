import math

import numpy as np
import pytest

from dlplugins import UnsupportedError
from plugins_contrib import L2, LBFGS, AdamW, ClipByGlobalNorm
from plugins_contrib.line_search import Trial, strong_wolfe
from tests.helpers import context


def rosenbrock(w):
    return np.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2)


def slope(w):
    gap = w[1:] - w[:-1] ** 2
    return np.r_[-400 * gap * w[:-1] - 2 * (1 - w[:-1]), 0] + np.r_[0, 200 * gap]


def test_each_step_follows_the_bfgs_matrix_and_meets_the_wolfe_conditions(machine):
    weight = context(LBFGS, lbfgs_history=3, machine=machine).NDArrayWeight([-1.2, 1, 0.5, -1])
    loss, pairs, eye = rosenbrock(weight), [], np.eye(4)
    for _ in range(15):
        w, h = weight.data, eye
        for at, (s, y) in enumerate(pairs[-3:]):
            h = h if at else eye * np.dot(*pairs[-1]) / np.sum(pairs[-1][1] ** 2)
            turn = eye - np.outer(s, y) / (s @ y)
            h = turn @ h @ turn.T + np.outer(s, s) / (s @ y)
        assert loss.train() == pytest.approx(rosenbrock(w))
        s, expected = weight.data - w, -h @ slope(w)
        np.testing.assert_allclose(
            s / np.linalg.norm(s), expected / np.linalg.norm(expected), atol=1e-8
        )
        assert rosenbrock(w + s) <= rosenbrock(w) + 1e-4 * slope(w) @ s
        assert abs(slope(w + s) @ s) <= -0.9 * slope(w) @ s
        pairs.append((s, slope(w + s) - slope(w)))


@pytest.mark.parametrize("plugins", [(LBFGS,), (AdamW, LBFGS)])
def test_it_solves_ridge_regression_with_a_groups_decay_and_stays_there(plugins):
    hp = context(*plugins, weight_decay=2.0, machine="numpy")
    w, free = hp.NDArrayWeight(np.zeros(3)), hp.DoubleWeight(0.0)
    hp.group(free, weight_decay=0.0)
    curvatures = np.array([1, 10, 100])
    for _ in range(30):
        hp.train([curvatures * (w - 1) ** 2, (free - 3) ** 2])
    np.testing.assert_allclose([*w.data, free.data], [*curvatures / (curvatures + 1), 3], 1e-6)


def test_it_backs_away_from_where_the_loss_has_no_value(machine):
    w = context(LBFGS, machine=machine).DoubleWeight(0.5)
    for _ in range(12):
        (100 * w - np.log(w)).train()
    assert w.data == pytest.approx(0.01)


def test_clipping_limits_the_step_and_penalties_are_refused():
    w = context(LBFGS, ClipByGlobalNorm, clip_norm=0.25).DoubleWeight(3.0)
    (w * w).train()
    assert w.data == pytest.approx(2.75)
    with pytest.raises(UnsupportedError, match="L2"):
        context(LBFGS, L2, l2=0.1).DoubleWeight(3.0).train()


@pytest.mark.parametrize("first", [1e-4, 1, 1e3])
def test_the_search_recovers_from_any_first_step(first):
    def attempt(t):
        return Trial(t, math.hypot(1, t - 2), (t - 2) / math.hypot(1, t - 2), None)

    found = strong_wolfe(attempt, start := attempt(0), first, 25, 0.0)
    assert found.value < start.value
    assert abs(found.slope) <= -0.9 * start.slope
