"""ONNX Runtime reproduces `predict`, at batch sizes other than the example's."""

import numpy as np
import pytest

from dlplugins import cond, grad, nn, operation, scan, symbolic, watch
from plugins_contrib import LearningRate, LoRA
from tests.helpers import context
from tests.onnx.support import PLAIN, normal

BATCHES = (1, 2, 11)
TIME = 6


def integers(high, *shape):
    return np.random.default_rng(shape).integers(0, high, shape)


def check(exported, model, inputs, example=4, **options):
    """`inputs` makes them for a batch size."""
    file = exported(model, inputs(example), **options)
    for batch in BATCHES:
        file.check(inputs(batch))
    return file


def images(batch):
    return normal(batch, 2, 9, 9)


def convolutional(hp):
    model = nn.Sequential(
        hp.Conv2d(2, 4, 3, padding=1),
        hp.BatchNorm(4),
        nn.relu,
        lambda x: nn.max_pool2d(x, 2, ceil_mode=True),
        hp.Conv2d(4, 6, (2, 3), padding="same", dilation=2, groups=2),
        hp.GroupNorm(2, 6),
        lambda x: nn.avg_pool2d(x, 3, 2, 1),
        lambda x: x.reshape(len(x), -1),
        hp.Dropout(),
        hp.Dense(54, 3),
    )
    nn.cross_entropy(model(images(8) + 1), integers(3, 8)).train()  # Moves the statistics.
    return model


class Transformer(nn.Model):
    def __init__(self, hp, causal):
        self.embed = hp.Embedding(20, 8, padding_idx=0)
        self.places = hp.weight((TIME, 8), nn.init.normal())
        self.blocks = [hp.TransformerBlock(8, 2, dropout=0.3, causal=causal) for _ in range(2)]
        self.head = hp.Dense(8, 20)

    def forward(self, tokens):
        x = self.embed(tokens) + self.places
        for block in self.blocks:
            x = block(x, mask=(tokens != 0)[:, None, None, :])
        return self.head(x)


def tokens(batch):
    """The last row of a larger batch is all padding."""
    lengths = np.linspace(TIME - 1, 0, batch).astype(int)
    return (1 + integers(19, batch, TIME)) * (np.arange(TIME) < lengths[:, None])


@pytest.fixture(params=[np.float32, np.float64])
def either(request):
    return context(LearningRate, learning_rate=0.1, machine="numpy", dtype=request.param)


@pytest.mark.parametrize("example", [0, 1, 5, 7])
def test_dense(exported, hp, example):
    model = nn.Sequential(hp.Dense(5, 7), nn.relu, hp.Dropout(), hp.Dense(7, 3), nn.softmax)
    file = check(exported, model, lambda batch: normal(batch, 5), example)
    assert {"Gemm", "Relu", "Softmax"} <= file.operators
    assert [each.shape for each in file.session.get_inputs()] == [["batch", 5]]
    assert [each.shape for each in file.session.get_outputs()] == [["batch", 3]]


def test_convolutional(exported, either):
    file = check(exported, convolutional(either), images)
    direct = {"Conv", "BatchNormalization", "MaxPool", "AveragePool"}
    assert direct & file.operators == (direct if either.dtype == np.float32 else set())
    assert "If" not in file.operators


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": 2, "padding": 1, "output_padding": 1},
        {"stride": (3, 2), "output_padding": (2, 0), "dilation": 2, "groups": 2},
        {"stride": 2, "padding": 4},
    ],
    ids=str,
)
def test_transposed_convolution(exported, hp, options):
    weight = hp.NDArrayWeight(normal(2, 3, 3, 2))
    file = check(exported, lambda x: nn.conv_transpose2d(x, weight, **options), images)
    assert "ConvTranspose" in file.operators


@pytest.mark.parametrize("causal", [False, True])
def test_transformer(exported, either, causal):
    file = check(exported, Transformer(either, causal), tokens, example=TIME)
    assert ({"LayerNormalization", "Gelu"} <= file.operators) == (either.dtype == np.float32)
    assert "If" not in file.operators


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_recurrent_with_lengths(exported, either, kind):
    rnn = getattr(either, kind)(3, 4, num_layers=2, bidirectional=True, dropout=0.5)

    def inputs(batch):
        return normal(batch, TIME, 3), None, integers(TIME + 1, batch)

    file = check(exported, rnn, inputs)
    assert "Scan" in file.operators
    assert "If" not in file.operators


def test_recurrent_state_goes_in_and_out(exported, hp):
    def inputs(batch):
        return normal(batch, TIME, 3), (normal(2, batch, 4), -normal(2, batch, 4))

    file = check(exported, hp.LSTM(3, 4, num_layers=2), inputs, example=2, batch_axes=(0, 1))
    assert {each.name: each.shape for each in file.session.get_outputs()} == {
        "output_0": ["batch", TIME, 4],
        "output_1_0": [2, "batch", 4],
        "output_1_1": [2, "batch", 4],
    }


def test_loops_and_branches_nest(exported, hp):
    cell = hp.Dense(3, 3)

    def step(carry, x):
        h = cond(x.sum() > 0, lambda: nn.dropout(cell(carry["h"] + x)), lambda: np.tanh(x))
        h, _ = scan(lambda h, _: (np.sin(cell(h)), None), h, length=2)
        return {"h": h, "count": carry["count"] + 1}, (h, x)

    def model(x):
        start = {"h": np.zeros((len(x), 3), np.float32), "count": 0}
        return scan(step, start, x.swapaxes(0, 1), reverse=True)

    check(exported, model, lambda batch: normal(batch, TIME, 3))


@operation
def relu(x):
    """Not ours, whatever its name."""
    return np.maximum(x, 1), -x


TABLE = normal(4, 4)
OWN = {
    "zeros": lambda x: np.concatenate([np.zeros((len(x), 1, 4), x.dtype), x], 1),
    "arange": lambda x: x[np.arange(len(x)), x[:, :, 0].argmax(1)],
    "ramps": lambda x: x + np.arange(x.size).reshape(x.shape)[::-1] / 8,
    "shares": lambda x: x[:, 0, 0] + np.arange(len(x)) / len(x),
    "divided": lambda x: (x.sum(0) / len(x), x * (0.1 / len(x)), x * (0.3 * len(x))),
    "parity": lambda x: x * (len(x) % 2),
    "last": lambda x: x[len(x) - 1] / float(x.shape[0]),
    "halves": lambda x: x[len(x) // 2 :].sum(0),
    "tiled": lambda x: np.tile(TABLE, (len(x), 1, 1)) @ x.mT,
    "stretched": lambda x: np.concatenate([np.broadcast_to(x[0, 0], (len(x), 1, 4)), x], 1),
    "merged": lambda x: np.tanh(x.reshape(-1, 4)).reshape(len(x), -1).T,
    "pairs": lambda x: ((x[:, 0] @ x[:, 1].T).var(), (x[:, 0] @ x[:, 1].T).reshape(-1, 1)),
    "sliced": lambda x: (x[:, ::-2, 1:], x[:, -1], x[::-1], x[1:] - x[:-1], x[-1], x[::2]),
    "joined": lambda x: np.concatenate([x, -x])[len(x) :],
    "reduced": lambda x: (x.max(0), x.std((0, 1)), x.prod(0), x.cumsum(0), x.argmin(0)),
    "einsum": lambda x: np.einsum("btk,kj,ji->bi", x, TABLE, TABLE),
    "picked": lambda x: np.take_along_axis(x, np.argsort(x, 1), 1),
    "assigned": lambda x: PLAIN.constant(x).at[:, 0].set(1.0).at[:, [1, 1]].add(x[:, :2]),
    "over rows": lambda x: scan(lambda total, row: (total + row, total), np.zeros((3, 4)), x),
    "no steps": lambda x: scan(lambda h, item: (h + item, h), x[:, 0], x.swapaxes(0, 1)[:0]),
    "one row apart": lambda x: x if len(x) == 1 else x - x.mean(0),
    "two rows apart": lambda x: np.diff(x, 2, axis=0),
    "operation": relu,
    "unchanged": lambda x: (x, x, TABLE),
}


@pytest.mark.parametrize("name", OWN)
def test_own_numpy(exported, name):
    check(exported, OWN[name], lambda batch: normal(batch, 3, 4))


def test_a_compiled_function_exports(exported, hp):
    compiled = symbolic(hp.Dense(3, 2).forward).compile()
    check(exported, compiled, lambda batch: normal(batch, 3))


def test_derivatives_export(exported, hp):
    model = nn.Sequential(hp.Conv2d(2, 2, 3, stride=2), nn.tanh, lambda x: nn.max_pool2d(x, 2))

    def saliency(x):
        x = hp.constant(x)
        return grad(model(x).sum(), x)

    check(exported, saliency, images)


def test_what_only_training_does_is_left_out(exported, hp):
    def model(x):
        x = np.where(hp.training, x + hp.random.normal(x.shape), watch(hp.constant(x), "x"))
        return cond(~hp.training, lambda: 2 * x, lambda: hp.random.uniform(x.shape))

    assert "If" not in check(exported, model, lambda batch: normal(batch, 3)).operators


def test_a_model_held_in_training_uses_the_batchs_statistics(exported, hp):
    model = hp.BatchNorm(3)
    model.training = True
    check(exported, model, lambda batch: normal(batch, 3))


def test_a_plugins_model_exports(exported):
    model = context(LoRA, machine="numpy").Dense(3, 2)
    model.lora_up.data = normal(4, 2)
    check(exported, model, lambda batch: normal(batch, 3))
