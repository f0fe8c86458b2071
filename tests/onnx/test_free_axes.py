"""Sequence and image axes that are free: ONNX Runtime matches `predict` at sizes never traced."""

import builtins

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from dlplugins import ArgumentError, ShapeError, nn
from dlplugins.graph.node import Node
from dlplugins.onnx import ExportError
from tests.onnx.support import PLAIN, normal
from tests.onnx.test_models import integers

LENGTH = {"input": {1: "length"}}
IMAGE = {"input": {2: "height", 3: "width"}}
PAIRS = [(1, 1), (1, 9), (2, 2), (7, 1), (11, 23)]
STOPS = (Fail, InvalidArgument)


class Transformer(nn.Model):
    def __init__(self, hp, places):
        self.embed, self.places = hp.Embedding(20, 8, padding_idx=0), places
        self.block = hp.TransformerBlock(8, 2, dropout=0.3, causal=True)

    def forward(self, tokens):
        x = self.embed(tokens) + self.places[: tokens.shape[1]]
        return self.block(x, mask=(tokens != 0)[:, None, None, :])


@pytest.mark.parametrize("is_weight", [True, False])
def test_a_transformer_takes_any_length_that_its_table_has(exported, hp, is_weight):
    model = Transformer(hp, hp.NDArrayWeight(normal(40, 8)) if is_weight else normal(40, 8))
    file = exported(model, integers(20, 2, 6), dynamic_axes=LENGTH)
    for shape in (*PAIRS, (3, 40)):
        file.check(integers(20, *shape))
    assert file.session.get_inputs()[0].shape == ["batch", "length"]
    assert file.session.get_outputs()[0].shape == ["batch", "length", 8]
    assert "If" not in file.operators
    with pytest.raises(STOPS):
        file.run(integers(20, 2, 41))


def test_an_lstm_with_lengths(exported, hp):
    def inputs(batch, time):
        return normal(batch, time, 3), None, integers(time + 1, batch)

    lstm = hp.LSTM(3, 4, bidirectional=True)
    file = exported(lstm, inputs(1, 1), dynamic_axes={"input_0": {1: "time"}})
    for pair in PAIRS:
        file.check(inputs(*pair))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_cnn_with_strides_and_pools(exported, hp, dtype):
    kernel = hp.NDArrayWeight(normal(4, 2, 3, 3))

    def model(x):
        x = nn.conv2d(x, kernel, stride=2, padding=1)
        x = nn.max_pool2d(nn.group_norm(x, 2), 2, ceil_mode=True)
        x = nn.avg_pool2d(x, 3, 2, 1, count_include_pad=False)
        return x, nn.global_avg_pool(x), x.reshape(len(x), -1)

    file = exported(model, normal(4, 2, 12, 12, dtype=dtype), dynamic_axes=IMAGE)
    for batch, *space in [(1, 1, 1), (2, 2, 7), (1, 33, 2), (3, 27, 50)]:
        file.check(normal(batch, 2, *space, dtype=dtype), 1e-4)


def test_a_unet_takes_the_sizes_that_it_can_join(exported, hp):
    up = hp.NDArrayWeight(normal(2, 2, 2, 2))

    def model(x):
        low = nn.max_pool2d(x, 2)
        doubled = nn.conv_transpose2d(low, up, stride=2), nn.interpolate(low, scale_factor=2)
        return np.concatenate([x, *doubled], 1)

    file = exported(model, normal(1, 2, 8, 8), batch_axes=None, dynamic_axes=IMAGE)
    for space in [(2, 2), (14, 30)]:
        file.check(normal(1, 2, *space))
    with pytest.raises(STOPS):
        file.run(normal(1, 2, 7, 8))


def test_gathers_and_segment_sums(exported):
    def model(nodes, sources, targets):
        summed = np.zeros_like(nodes).at[targets].add(nodes[sources])
        return summed, nodes.at[targets].set(1.0) / len(sources)

    def inputs(nodes, edges):
        return PLAIN.constant(normal(nodes, 3)), *integers(nodes, 2, edges)

    axes = {"x": {0: "nodes"}, "from": {0: "edges"}, "to": {0: "edges"}}
    file = exported(model, inputs(5, 5), batch_axes=None, input_names=axes, dynamic_axes=axes)
    for pair in PAIRS:
        nodes, *edges = inputs(*pair)
        found = file.run((nodes.predict(), *edges))
        for ours, theirs in zip(found, model(nodes, *edges), strict=True):
            np.testing.assert_allclose(ours, theirs.predict(), 1e-5, 1e-5)


OWN = {
    "merged": lambda x: np.tanh(x.reshape(-1, 2)).reshape(len(x), x.shape[1], 2),
    "counted": lambda x: x / (len(x) * x.shape[1]) + np.arange(x.shape[1])[:, None],
    "shifted": lambda x: (x[:, 1:] - x[:, :-1], x[:, ::-2], np.pad(x, 1), x[:, -1]),
    "cut": lambda x: (x[:, :3], x[:, -2:], x[:, 3:], np.roll(x, 1, 1)),
    "rounded up": lambda x: np.pad(x, ((0, 0), (0, -x.shape[1] % 8), (0, 0))),
    "along": lambda x: (np.tril(x @ x.mT), x.argmax(1), x.cumsum(1), np.repeat(x, 2, 1)),
    "variance": lambda x: x.var((0, 1)),
    "both small": lambda x: -x if len(x) == 1 and x.shape[1] == 2 else x,
}


@pytest.mark.parametrize("name", OWN)
def test_own_numpy(exported, name):
    file = exported(OWN[name], normal(4, 6, 2), dynamic_axes=LENGTH)
    for pair in (*PAIRS, (1, 2)):
        file.check(normal(*pair, 2))


def test_a_branch_on_two_axes_is_refused(exported):
    with pytest.raises(ExportError, match="another for a batch of"):
        exported(lambda x: -x if len(x) == x.shape[1] else x, normal(4, 40), dynamic_axes=LENGTH)


def test_where_the_search_does_not_reach_the_file_stops(exported):
    def model(x):
        return x if (len(x) - 7) ** 2 + (x.shape[1] - 11) ** 2 else -x

    file = exported(model, normal(4, 4), dynamic_axes=LENGTH)
    file.check(normal(7, 10))
    with pytest.raises(STOPS):
        file.run(normal(7, 11))


def test_a_model_may_check_its_sizes(exported):
    def model(x):
        assert isinstance(len(x), int)
        if x.shape[1] > 30:
            raise ValueError(f"{x.shape[1]:d} is too long")
        return -x

    before = builtins.len, Node.shape
    file = exported(model, normal(4, 4), dynamic_axes=LENGTH)
    assert (builtins.len, Node.shape) == before
    file.check(normal(1, 30))
    with pytest.raises(STOPS):
        file.run(normal(1, 31))


@pytest.mark.parametrize(
    ("axes", "error", "message"),
    [
        ([1], ArgumentError, "as in"),
        ({"input_0": [1]}, ArgumentError, "as in"),
        ({"x": {1: "n"}}, ArgumentError, "the inputs are"),
        ({"input_0": {1: ""}}, ArgumentError, "needs a name"),
        ({"input_0": {2: "n"}}, ShapeError, "'input_0'.*out of range"),
        ({"input_0": {0: "n"}}, ArgumentError, "both 'batch' and 'n'"),
        ({"input_0": {1: "n"}, "input_1": {-1: "n"}}, ShapeError, "'n' must have one extent"),
        ({"input_0": {1: "n"}}, ExportError, "but not a batch of 4 and n=4"),
    ],
)
def test_the_keyword_is_checked(exported, axes, error, message):
    with pytest.raises(error, match=message):
        exported(lambda a, b: a @ normal(5, 3) + b, (normal(4, 5), normal(4, 3)), dynamic_axes=axes)


def test_adaptive_pooling_padding_and_topk_take_free_axes(exported):
    norm = PLAIN.InstanceNorm(2, track_running_stats=True)

    def model(x):
        x = nn.pad(norm(x), (1, 1), "replicate")
        return nn.adaptive_avg_pool1d(x, 3), nn.adaptive_max_pool1d(x, 2), *nn.topk(x, 2)

    file = exported(model, normal(2, 2, 7), dynamic_axes={"input": {2: "length"}})
    file.check(normal(3, 2, 20))
