"""Values worked out by hand, finite differences, and bad input. None of it needs PyTorch."""

import numpy as np
import pytest

from dlplugins import ArgumentError, DLPluginsError, ShapeError, grad, nn
from dlplugins.testing import check_gradients
from tests.helpers import context
from tests.nn.cases import FAMILIES

INF, LN2 = np.inf, np.log(2)
ones = np.ones

# The function, its input, its value, and the gradient of its sum.
BY_HAND = {
    "sparsemax": (lambda x: nn.sparsemax(x)[0], [1, 0.5, -INF], 0.75, [0.5, -0.5, 0]),
    "elu far out": (nn.elu, [-800, 800], [-1, 800], [0, 1]),
    "gelu far out": (nn.gelu, [-1e200, 1e200], [0, 1e200], [0, 1]),
    "gelu by tanh far out": (lambda x: nn.gelu(x, "tanh"), [-1e200, 1e200], [0, 1e200], [0, 1]),
    "mish far out": (nn.mish, [-800, 800], [0, 800], [0, 1]),
    "huber": (lambda x: nn.huber_loss(x, [0, 0], "none"), [0.5, -3], [0.125, 2.5], [0.5, -1]),
    "logits far out": (
        lambda x: nn.binary_cross_entropy_with_logits(x, [1, 1, 0], reduction="none"),
        *([-800, 0, -INF], [800, LN2, 0], [-1, -0.5, 0]),
    ),
    "a saturated sigmoid": (
        lambda x: nn.binary_cross_entropy(nn.sigmoid(x), [1, 0], reduction="none"),
        *([-800, 800], [800, 800], [-1, 1]),
    ),
    "certain and right": (lambda p: nn.binary_cross_entropy(p, [0, 1]), [0, 1], 0, [0.5, -0.5]),
    "certain and wrong": (
        lambda p: nn.binary_cross_entropy(p, [1, 0]),
        *([0, 1], 100, [-5e11, 5e11]),
    ),
    "a saturated sigmoid, rearranged": (
        lambda x: nn.binary_cross_entropy(nn.sigmoid(x).T[:, 0][[1, 0]], [0, 1], reduction="none"),
        *([[-800, 800]], [800, 800], [[-1, 1]]),
    ),
    "sparsemax of a masked row": (
        lambda x: nn.sparsemax(x)[:, 0],
        *([[-INF, -INF], [1, 0.5]], [0, 0.75], [[0, 0], [0.5, -0.5]]),
    ),
    "kl_div with no share": (
        lambda x: nn.kl_div(x, [0, 1], reduction="sum"),
        *([-INF, -LN2], LN2, [0, -1]),
    ),
    "every label ignored": (lambda x: nn.cross_entropy(x, [-100]), [[1, 2]], 0, [[0, 0]]),
    "an ignored row of -inf": (
        lambda x: nn.cross_entropy(x, [-100, 0]),
        *([[-INF, -INF], [1, 1]], LN2, [[0, 0], [-0.5, 0.5]]),
    ),
    "accuracy": (lambda x: nn.accuracy(x, [1, 1, -100]), [[0, 1], [1, 0], [1, 0]], 0.5, 0),
    "ctc of three paths": (
        lambda x: nn.ctc_loss(x, [[1]], [2], [1]),
        *(np.full((1, 2, 2), -LN2), -np.log(0.75), [[[-1 / 3, -2 / 3]] * 2]),
    ),
    "a tie in a pool": (
        lambda x: nn.max_pool1d(x, 2),
        [[4, 4, 1, 2]],
        [[4, 2]],
        [[1, 0, 0, 1]],
    ),
    "a constant row": (nn.layer_norm, [3, 3], [0, 0], [0, 0]),
    "cosine of zeros": (lambda x: nn.cosine_similarity(x, 0 * x), [[0, 0]], [0], [[0, 0]]),
    "a fully masked row": (
        lambda x: nn.attention(x, x, x, np.array([[False, False], [True, False]])),
        *([[2], [3]], [[0], [2]], [[1], [0]]),
    ),
}


@pytest.mark.parametrize(("function", "x", "value", "gradient"), BY_HAND.values(), ids=BY_HAND)
def test_values_and_gradients_by_hand(hp, function, x, value, gradient):
    x = hp.constant(np.array(x, float))
    found = hp.predict([function(x), grad(function(x).sum(), x, allow_unused=True)])
    np.testing.assert_allclose(found[0], value, atol=1e-12)
    np.testing.assert_allclose(found[1], gradient, atol=1e-12)


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_match_finite_differences_and_float32_stays_float32(family):
    hp = context()
    for name, function, _, arrays in FAMILIES[family]:
        check_gradients(function, *arrays, order=1)
        narrow = [hp.constant(x.astype(np.float32) if x.dtype == float else x) for x in arrays]
        assert function(*narrow).dtype == np.float32, name


def test_padding_of_nan_reaches_neither_outputs_nor_weights(hp):
    model, x = hp.RNN(1, 2), np.array([[[1], [np.nan]], [[np.nan], [np.nan]]])
    alone = model(x[:1, :1])[0].predict()
    outputs, state = hp.train(model(x, lengths=[1, 0]))
    np.testing.assert_allclose(outputs, np.pad(alone, [(0, 1), (0, 1), (0, 0)]), 1e-5)
    np.testing.assert_allclose(state[0], outputs[:, 0])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda hp: hp.Dense(0, 2), ArgumentError, "`inputs`"),
        (lambda hp: hp.Dense(2.5, 2), DLPluginsError, "`inputs`"),
        (lambda hp: hp.Dense(3, 2)(ones((5, 4))), ShapeError, r"\(5, 4\)"),
        (lambda hp: hp.Conv2d(3, 4, 3, groups=2), ArgumentError, "2 groups"),
        (lambda hp: hp.Conv2d(3, 4, 3)(ones((1, 8, 8, 3))), ShapeError, "8 channels"),
        (lambda hp: hp.Embedding(3, 2)([0, 3]).predict(), IndexError, "token 3"),
        (lambda hp: hp.Embedding(3, 2)([-1]).predict(), IndexError, "token -1"),
        (lambda hp: hp.Embedding(3, 2, padding_idx=3), IndexError, "padding_idx 3"),
        (lambda hp: hp.Dropout(1.5), ArgumentError, "1.5"),
        (lambda hp: hp.BatchNorm(3)(ones((2, 4))), ShapeError, r"3 channels.*\(2, 4\)"),
        (lambda hp: hp.GroupNorm(2, 4, affine=False)(ones((2, 6))), ShapeError, "4 channels"),
        (lambda hp: hp.LayerNorm(3)(ones((2, 4))), ShapeError, r"\(4,\).*\(3,\)"),
        (lambda hp: hp.LSTM(2, 3)(ones((4, 2))), ShapeError, "batch, time, inputs"),
        (lambda hp: hp.LSTM(2, 3)(ones((1, 4, 5))), ShapeError, r"\(1, 4, 5\)"),
        (lambda hp: hp.LSTM(2, 3)(ones((1, 4, 2)), ones((1, 1, 3))), ShapeError, "state"),
        (lambda hp: hp.LSTM(2, 3, dropout=2), ArgumentError, "from 0 to 1"),
        (lambda hp: hp.GRU(2, 3)(ones((1, 4, 2)), None, [5])[0].predict(), IndexError, "length 5"),
        (lambda hp: hp.MultiHeadAttention(4, 3), ArgumentError, "3 heads"),
        (lambda hp: nn.attention(*ones((3, 2, 2, 2)), ones((2, 2), bool)), ShapeError, "rank"),
        (lambda hp: nn.attention(*ones((3, 2, 2)), ones((2, 2), int)), ArgumentError, "boolean"),
        (lambda hp: nn.cross_entropy(ones((2, 3)), [[0], [1]]), ShapeError, "one label"),
        (lambda hp: nn.cross_entropy(ones((2, 3)), [0, 1], ones(2)), ShapeError, "3 classes"),
        (lambda hp: nn.cross_entropy(ones((2, 3)), [0, 1.5]), IndexError, "label 1.5"),
        (
            lambda hp: nn.accuracy(hp.constant(ones((2, 3))), [0, 3]).predict(),
            IndexError,
            "label 3",
        ),
        (lambda hp: nn.one_hot([0, 1], -1), ArgumentError, "num_classes"),
        (lambda hp: nn.l1_loss([1], [1], reduction="avg"), ArgumentError, "avg"),
        (lambda hp: nn.binary_cross_entropy([2.0], [1]), ArgumentError, "logits"),
        (lambda hp: nn.binary_cross_entropy([0.5], [1], ones(2)), ShapeError, r"\(2,\)"),
        (lambda hp: nn.binary_cross_entropy_with_logits([2.0], [-1]), ArgumentError, "target"),
        (lambda hp: nn.huber_loss([1], [1], delta=-1), ArgumentError, "`delta`"),
        (lambda hp: nn.ctc_loss(ones((1, 2, 3)), [[1]], [3], [1]), IndexError, "input length 3"),
        (lambda hp: nn.ctc_loss(ones((1, 2, 3)), [[1]], [2], [1], 3), IndexError, "blank 3"),
        (lambda hp: nn.max_pool2d(ones((1, 4, 4)), 2, padding=2), ArgumentError, "half"),
        (lambda hp: nn.max_pool2d(ones((1, 4, 4)), 5), ShapeError, "5"),
        (lambda hp: nn.interpolate(ones((1, 1, 4))), ArgumentError, "scale_factor"),
        (lambda hp: nn.interpolate(ones((1, 1, 4)), None, (2, 2)), ArgumentError, "scale_factor"),
        (lambda hp: nn.interpolate(ones((1, 1, 4)), None, 0.1), ArgumentError, "scale_factor"),
        (lambda hp: nn.conv_transpose2d(*ones((2, 1, 1, 2, 2)), groups=0), ArgumentError, "groups"),
        (lambda hp: nn.conv_transpose2d(*ones((2, 1, 1, 2, 2)), padding=2), ShapeError, "padding"),
        (lambda hp: nn.gelu([1], "erf"), ArgumentError, "approximate"),
    ],
)
def test_bad_input_gets_an_error_that_names_the_cause(hp, call, error, words):
    with pytest.raises(error, match=words) as caught:
        call(hp)
    assert isinstance(caught.value, DLPluginsError)


def test_attention_starts_with_glorots_bound_and_zero_biases(hp):
    model = hp.MultiHeadAttention(96, 2)
    parts = [model.query, model.key, model.value, model.output]
    bounds = [abs(part.weight.data).max() for part in parts]
    np.testing.assert_allclose(bounds, [0.125] * 3 + [96**-0.5], 0.01)
    assert not any(part.bias.data.any() for part in parts)


@pytest.mark.parametrize(
    ("scale", "columns"),
    [(1.2, [0, 1, 2]), (2.2, [0, 0, 1, 1, 2, 2]), (1.6, [0, 0, 1, 1])],
)
def test_nearest_keeps_or_doubles_each_pixel_if_the_size_does(hp, scale, columns):
    image = hp.constant(np.arange(3.0).reshape(1, 1, 1, 3))
    assert nn.interpolate(image, scale_factor=(1, scale)).predict().ravel().tolist() == columns
