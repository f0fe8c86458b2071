import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import dlplugins.tf1 as tf
from dlplugins import ArgumentError, NonFiniteError, ShapeError

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 2))
LABELS = (X @ [1.0, -2.0] + RNG.normal(size=60) > 0).astype(float)
both_modes = pytest.mark.parametrize("mode", ["forward", "reverse"])


def descend(cost, rate, steps, mode=None, feeds=None, then=()):
    step = tf.train.GradientDescentOptimizer(rate).minimize(cost, mode=mode)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for _ in range(steps):
            session.run(step, feeds)
        return session.run(*then or (cost, feeds))


def test_a_session_gives_values_and_gradients():
    x = tf.Variable(3.0)
    cost = x**2
    step = tf.train.GradientDescentOptimizer(learning_rate=0.25).minimize(cost)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(cost)
        assert (cost.value, cost.gradient) == (9, 6)
        assert session.run([step, cost]) == [None, 9]
        assert (x.value, cost.value, cost.gradient) == (1.5, 9, 6)


def test_every_function_and_a_gradient_by_variable():
    a, b = tf.Variable([1, 2]), tf.Variable(0.5)
    inner = tf.add(tf.sin(b), tf.divide(tf.cos(b), tf.exp(b)))
    out = tf.subtract(tf.reduce_sum(tf.multiply(tf.pow(a, 2), inner)), tf.log(tf.constant(1.0)))
    assert descend(out, 0, 0) == pytest.approx(5 * (np.sin(0.5) + np.cos(0.5) / np.exp(0.5)))
    assert out.gradient[a] == pytest.approx(2 * np.array([1, 2]) * inner.value)
    assert out.gradient[b] == pytest.approx(5 * inner.gradient)


@both_modes
def test_a_cost_in_one_variable(mode):
    x = tf.Variable(5.0)
    descend(x**2 - 10 * tf.log(x), 0.1, 100, mode)
    assert x.value == pytest.approx(np.sqrt(5))


@both_modes
def test_a_cost_in_two_variables(mode):
    x, y = tf.Variable(0), tf.Variable(0)
    descend((x + y - 3) ** 2 + (x - 2 * y) ** 2, 0.1, 200, mode)
    assert (x.value, y.value) == pytest.approx((2, 1))


@both_modes
def test_linear_regression(mode):
    x, w = tf.placeholder(tf.float64, [None, 2]), tf.Variable(np.zeros(2, int))
    descend(tf.reduce_mean((tf.matmul(x, w) - LABELS) ** 2), 0.3, 200, mode, {x: X})
    assert w.value == pytest.approx(np.linalg.lstsq(X, LABELS)[0])


@both_modes
@pytest.mark.filterwarnings("ignore:'C' was deprecated")  # Older scikit-learn has no other name.
def test_logistic_regression(mode):
    w, b = tf.Variable(np.zeros(2)), tf.Variable(0.0)
    p = tf.sigmoid(X @ w + b)
    descend(-tf.reduce_mean(LABELS * tf.log(p) + (1 - LABELS) * tf.log(1 - p)), 2.0, 2000, mode)
    known = LogisticRegression(C=1e12, tol=1e-10).fit(X, LABELS)
    assert [*w.value, b.value] == pytest.approx([*known.coef_[0], *known.intercept_], rel=1e-3)


def network(inputs, hidden, outputs):
    rng = np.random.default_rng(1)
    first = tf.Variable(rng.normal(size=(inputs, hidden)) / np.sqrt(inputs))
    second = tf.Variable(rng.normal(size=(hidden, outputs)) / np.sqrt(hidden))
    x, y = tf.placeholder(shape=[None, inputs]), tf.placeholder(shape=[None, outputs])
    p = tf.sigmoid(
        tf.sigmoid(x @ first + tf.Variable(np.zeros(hidden))) @ second
        + tf.Variable(np.zeros(outputs))
    )
    return x, y, p, -tf.reduce_mean(y * tf.log(p) + (1 - y) * tf.log(1 - p))


@both_modes
def test_a_one_output_network_learns_exclusive_or(mode):
    x, y, p, cost = network(2, 6, 1)
    feeds = {x: [[0, 0], [0, 1], [1, 0], [1, 1]], y: [[0], [1], [1], [0]]}
    assert descend(cost, 3.0, 2000, mode, feeds, (p, feeds)).ravel() == pytest.approx(
        [0, 1, 1, 0], abs=0.02
    )


def test_a_digit_classifier_learns_and_both_modes_take_the_same_steps():
    images, labels = load_digits(return_X_y=True)
    images, targets = images / 8 - 1, np.eye(10)[labels]
    x, y, p, cost = network(64, 24, 10)
    held_out = np.arange(len(labels)) % 5 == 0
    feeds = {x: images[~held_out], y: targets[~held_out]}
    guesses = descend(cost, 8.0, 800, None, feeds, (p, {x: images[held_out]})).argmax(1)
    assert np.mean(guesses == labels[held_out]) > 0.95
    few = {x: images[:20], y: targets[:20]}
    assert descend(cost, 8.0, 3, "forward", few) == pytest.approx(
        descend(cost, 8.0, 3, "reverse", few)
    )


def test_the_default_mode_follows_the_number_of_parameters():
    optimizer = tf.train.GradientDescentOptimizer(0.1)
    modes = [optimizer.minimize(tf.reduce_sum(tf.Variable(np.ones(n)))).mode for n in (1, 100)]
    assert modes == ["forward", "reverse"]


def test_mistakes_are_named_and_change_nothing():
    x, w = tf.placeholder(shape=[None, 2], name="batch"), tf.Variable([1.0, 2.0], name="w")
    cost = tf.reduce_sum(x @ w)
    step = tf.train.GradientDescentOptimizer(0.1).minimize(cost)
    with tf.Session() as session:
        with pytest.raises(ArgumentError, match="`w` is not initialised"):
            session.run(cost, {x: X})
        session.run(tf.global_variables_initializer())
        with pytest.raises(ArgumentError, match="`batch` needs a value"):
            session.run(cost)
        with pytest.raises(ShapeError, match=r"\(None, 2\), not \(2, 60\)"):
            session.run(cost, {x: X.T})
        with pytest.raises(NonFiniteError, match="`w`"):
            session.run(step, {x: [[np.nan, 0]]})
    assert w.value.tolist() == [1, 2]
