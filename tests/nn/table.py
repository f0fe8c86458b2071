"""The table of operations, with a row added for each operation of `nn`."""

import math

import numpy as np

from dlplugins import nn
from tests.helpers import context
from tests.ops.table import ROWS, between, flags, row, whole

__all__ = ["ROWS"]


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def windowed(x, w):
    padded = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)))
    patches = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], (2, 3))[:, :, ::2, ::2]
    return np.einsum("nchwrq,ocrq->nohw", patches, w)


row("relu", nn.relu, (3, 5), reference=lambda x: np.maximum(x, 0))
row("sigmoid", nn.sigmoid, (3, 5), reference=lambda x: 1 / (1 + np.exp(-x)))
row("softplus", nn.softplus, (3, 5), reference=lambda x: np.log1p(np.exp(x)))
row("erf", nn.erf, (3, 5), reference=lambda x: np.vectorize(math.erf)(x).astype(x.dtype))
row("softmax", lambda x: nn.softmax(x, 0), (3, 5), reference=lambda x: softmax(x, 0))
row("log_softmax", nn.log_softmax, (3, 5), reference=lambda x: np.log(softmax(x, -1)))
row("logsumexp", lambda x: nn.logsumexp(x, 1), (3, 5), reference=lambda x: np.log(np.exp(x).sum(1)))
row("one_hot", lambda y: nn.one_hot(y, 4), whole(0, 4), reference=lambda y: np.eye(4, dtype=int)[y])
row(
    "cross_entropy",
    nn.cross_entropy,
    (3, 5),
    whole(0, 5, 3),
    reference=lambda x, y: -np.log(softmax(x, 1))[np.arange(3), y].mean(),
)
row(
    "conv2d",
    lambda x, w: nn.conv2d(x, w, None, 2, 1),
    (2, 3, 5, 6),
    (4, 3, 3, 2),
    reference=windowed,
)


def holding(model, weights):
    """The model, with a row's operands in place of its weights."""
    owners = model.models() | {"": model}
    for path, weight in zip(list(model.weights()), weights, strict=True):
        owner, _, name = path.rpartition(".")
        setattr(owners[owner], name, weight)
    return model


row("gelu", lambda x: (nn.gelu(x), nn.gelu(x, "tanh")), (3, 5))
row("sparsemax", lambda x: nn.sparsemax(x, 0), (4, 3))
row("nll_loss", nn.nll_loss, (3, 5), whole(0, 5, 3), between(1, 2, 5))
row(
    "cross_entropy of shares",
    lambda x, y, gains: nn.cross_entropy(x, y, gains, label_smoothing=0.1),
    (3, 4),
    between(0, 1, (3, 4)),
    between(1, 2, 4),
)
row("accuracy", nn.accuracy, (9, 2), whole(0, 2, 9), smooth=False)
row("binary_cross_entropy", nn.binary_cross_entropy, between(0.1, 0.9), between(0.1, 0.9))
row("ctc_loss", lambda x: nn.ctc_loss(x, [[1, 1], [2, 0]], [4, 2], [2, 1]), (2, 4, 3))
row("conv_transpose2d", lambda x, w: nn.conv_transpose2d(x, w, None, 2), (1, 2, 2, 3), (2, 1, 3, 2))
row("pooling", lambda x: (nn.max_pool2d(x, 2), nn.avg_pool2d(x, 3, 2, 1, True)), (1, 2, 4, 5))
row("interpolate", lambda x: nn.interpolate(x, 5, mode="linear"), (1, 2, 3))
row("layer_norm", nn.layer_norm, (3, 5), (5,), (5,))
row(
    "batch_norm",
    lambda *operands: (
        nn.batch_norm(*operands, momentum=0),
        nn.batch_norm(*operands, training=True, momentum=0),
    ),
    (4, 3),
    (3,),
    between(1, 2, 3),
    reference=lambda x, mean, variance: (
        (x - mean) / np.sqrt(variance + 1e-5),
        (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5),
    ),
)
row("dropout in inference", nn.dropout, (3, 5), reference=lambda x: x)
row("attention", nn.attention, (3, 2), (4, 2), (4, 2), flags((3, 4)))
row(
    "Embedding",
    lambda table, tokens: holding(context().Embedding(4, 2), [table])(tokens),
    (4, 2),
    whole(0, 4),
    reference=lambda table, tokens: table[tokens],
)
row(
    "GRU",
    lambda x, *weights: holding(context().GRU(2, 2, bias=False), weights)(x, lengths=[3, 1]),
    *((2, 3, 2), (2, 6), (2, 6)),
)
row(
    "MultiHeadAttention",
    lambda x, w: holding(context().MultiHeadAttention(4, 2, bias=False), [w / 2] * 4)(x),
    (1, 3, 4),
    (4, 4),
)
