import numpy as np
import pytest

from dlplugins import ArgumentError, ShapeError, nn


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def finite_differences(function, array):
    steps = 1e-6 * np.eye(array.size).reshape(-1, *array.shape)
    slopes = [(function(array + step) - function(array - step)) / 2e-6 for step in steps]
    return np.reshape(slopes, array.shape)


def assert_matches(hp, function, reference, *arrays):
    """On plain arrays and on layers, in value and in every gradient."""
    expected = reference(*arrays)
    np.testing.assert_allclose(function(*arrays), expected, atol=1e-12, strict=True)
    weights, mix = [hp.NDArrayWeight(array) for array in arrays], normal(*expected.shape)
    layer = function(*weights)
    np.testing.assert_allclose(np.sum(layer * mix).train(aux=layer)[1], expected, atol=1e-12)
    for at, (weight, array) in enumerate(zip(weights, arrays, strict=True)):
        slopes = finite_differences(
            lambda moved, at=at: np.sum(reference(*arrays[:at], moved, *arrays[at + 1 :]) * mix),
            array,
        )
        np.testing.assert_allclose((array - weight.data) / hp.learning_rate, slopes, atol=1e-6)


def looped_conv2d(x, kernel, bias, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1):
    x = np.pad(x, [(0, 0), (0, 0), *((each, each) for each in padding)])
    outputs, inputs, *sizes = kernel.shape
    spans = (np.array(sizes) - 1) * dilation + 1
    out = np.empty((len(x), outputs, *((x.shape[2:] - spans) // stride + 1)))
    for channel, row, column in np.ndindex(out.shape[1:]):
        first = channel // (outputs // groups) * inputs
        window = x[:, first : first + inputs, row * stride[0] :, column * stride[1] :]
        window = window[..., : spans[0] : dilation[0], : spans[1] : dilation[1]]
        out[:, channel, row, column] = (window * kernel[channel]).sum((1, 2, 3)) + bias[channel]
    return out


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": (2, 3)},
        {"padding": (1, 2)},
        {"dilation": (2, 1)},
        {"groups": 2},
        {"stride": (2, 1), "padding": (2, 1), "dilation": (1, 2), "groups": 2},
    ],
    ids=str,
)
def test_conv2d_matches_loops(hp, options):
    assert_matches(
        hp,
        lambda *operands: nn.conv2d(*operands, **options),
        lambda *operands: looped_conv2d(*operands, **options),
        normal(2, 2, 4, 5),
        normal(4, 2 // options.get("groups", 1), 2, 3),
        normal(4),
    )


def test_conv2d_takes_named_padding_and_an_image_with_no_batch():
    x, kernel = normal(2, 4, 5), normal(3, 2, 3, 3)
    expected = looped_conv2d(x[None], kernel, np.zeros(3), padding=(1, 1))[0]
    np.testing.assert_allclose(nn.conv2d(x, kernel, padding="same"), expected)
    np.testing.assert_allclose(nn.conv2d(x, kernel, padding="valid"), expected[:, 1:-1, 1:-1])


@pytest.mark.parametrize(
    ("kernel", "options", "error"),
    [
        ((3, 1, 2, 2), {}, ShapeError),
        ((3, 2, 5, 5), {}, ShapeError),
        ((3, 1, 2, 2), {"groups": 2}, ShapeError),
        ((3, 2, 2, 2), {"bias": np.ones(2)}, ShapeError),
        ((3, 2, 2, 2), {"stride": 0}, ArgumentError),
        ((3, 2, 2, 2), {"stride": 2, "padding": "same"}, ArgumentError),
    ],
)
def test_conv2d_refuses_what_does_not_fit(kernel, options, error):
    with pytest.raises(error):
        nn.conv2d(normal(1, 2, 4, 4), normal(*kernel), **options)


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (nn.softmax, softmax),
        (lambda x: nn.softmax(x, axis=0), lambda x: softmax(x, 0)),
        (nn.log_softmax, lambda x: np.log(softmax(x))),
        (nn.relu, lambda x: np.maximum(x, 0)),
        (nn.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    ],
)
def test_activations_match_their_formulas(hp, function, reference):
    assert_matches(hp, function, reference, normal(3, 4))


@pytest.mark.parametrize(
    ("reduction", "reduce"), [("mean", np.mean), ("sum", np.sum), ("none", np.asarray)]
)
def test_losses_match_their_formulas(hp, reduction, reduce):
    labels = np.array([[0, 3, 1], [2, 2, 0]])
    assert_matches(
        hp,
        lambda x: nn.cross_entropy(x, labels, reduction=reduction),
        lambda x: reduce(-np.log(np.take_along_axis(softmax(x), labels[..., None], -1)[..., 0])),
        normal(2, 3, 4),
    )
    assert_matches(
        hp,
        lambda x, y: nn.mse_loss(x, y, reduction=reduction),
        lambda x, y: reduce((x - y) ** 2),
        normal(2, 3),
        normal(3, 2).T,
    )


def test_extreme_logits_stay_finite(hp):
    assert nn.softmax(hp.constant([800.0, -800.0])).predict().tolist() == [1, 0]
    w = hp.NDArrayWeight(np.ones(3))
    mask = np.array([0, -np.inf, 0])
    assert nn.cross_entropy(w + mask, 0).train() == pytest.approx(np.log(2))
    assert (1 - w.data) / hp.learning_rate == pytest.approx([-0.5, 0, 0.5])


def test_a_loss_never_broadcasts():
    with pytest.raises(ShapeError, match=r"\(2, 1\) and \(2,\)"):
        nn.mse_loss([[2], [6]], [2, 6])
