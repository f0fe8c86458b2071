"""Targets that are mistaken for another kind, and probabilities at the ends of their range."""

import numpy as np
import pytest

from dlplugins import ArgumentError, grad, nn, symbolic
from plugins_contrib import Adam
from tests.helpers import context

NO_PROBABILITIES = {
    "labels": [3, 7],
    "labels as floats": [3.0, 7.0],
    "a label for each step": [[0, 2], [1, 0]],
    "ignored labels": [[0, -100], [1, 0]],
    "signs": [[-1.0, 1.0], [1.0, -1.0]],
    "yes or no for each score": [1, 0, 1],
    "no for each score": [0, 0, 0],
    "booleans with two marks": [[True, True], [True, False]],
}


@pytest.mark.parametrize("target", NO_PROBABILITIES.values(), ids=NO_PROBABILITIES)
def test_labels_shaped_like_the_logits_are_refused(hp, target):
    w = hp.NDArrayWeight(np.zeros(np.shape(target)))
    compiled = symbolic(lambda y: nn.cross_entropy(w, y)).compile()
    for use in (nn.cross_entropy(w, target).train, lambda: compiled(np.array(target))):
        with pytest.raises(ArgumentError, match="cross_entropy that is shaped like"):
            use()
    assert not w.data.any()


@pytest.mark.parametrize("function", [nn.accuracy, nn.kl_div])
@pytest.mark.parametrize("target", [[[0, 2], [1, 0]], [[0.0, -1.0], [1.0, 0.0]]], ids=str)
def test_other_functions_refuse_them_too(hp, function, target):
    with pytest.raises(ArgumentError, match=f"{function.__name__} that is shaped like"):
        function(hp.constant(np.zeros((2, 2))), target).predict()


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_one_hot_rows_of_any_dtype_are_their_labels_and_zeros_are_padding(hp, dtype):
    logits = hp.constant(np.log([[0.25, 0.75], [0.6, 0.4], [0.9, 0.1]]))
    rows = np.array([[0, 1], [0, 1], [0, 0]], dtype)
    losses = nn.cross_entropy(logits, rows, reduction="none").predict()
    np.testing.assert_allclose(losses, -np.log([0.75, 0.4, 1]))
    assert nn.cross_entropy(logits[0], rows[0]).predict() == pytest.approx(-np.log(0.75))
    assert nn.accuracy(logits, rows).predict() == 0.5


def test_a_probability_may_be_off_by_rounding(hp):
    loss = nn.cross_entropy(hp.constant([[0.0, 0.0]]), np.float32([[1 + 1e-7, -1e-7]]))
    assert loss.predict() == pytest.approx(np.log(2))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_probability_that_is_far_wrong_moves_towards_its_target(machine, dtype):
    hp = context(Adam, machine=machine, learning_rate=0.125)
    p = hp.NDArrayWeight(np.array([0, 1e-45, 1e-25, 1e-6, 1], dtype))
    loss = nn.binary_cross_entropy(p, [1, 1, 1, 1, 0], reduction="sum")
    np.testing.assert_allclose(grad(loss, p).predict(), [-1e12, -1e12, -1e12, -1e6, 1e12], 1e-5)
    loss.train()
    np.testing.assert_allclose(p.data, [0.125] * 4 + [0.875], 1e-4)


def test_the_gradient_by_a_sigmoids_result_is_finite_too(hp):
    whole = nn.sigmoid(hp.constant([[-800.0], [0.0]]))
    p = whole.squeeze(1)
    found = hp.predict(grad(nn.binary_cross_entropy(p, [1, 0], reduction="sum"), [whole, p]))
    np.testing.assert_allclose(found[0], [[-1e12], [2]])
    np.testing.assert_allclose(found[1], [-1e12, 2])
