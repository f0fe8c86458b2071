"""The table of operations, with a row added for each operation of `nn`."""

import numpy as np

from dlplugins import nn, recompute
from tests.helpers import context
from tests.nn import formulas
from tests.nn.formulas import softmax
from tests.ops import table
from tests.ops.more_rows import ROWS
from tests.ops.table import between, flags, whole

__all__ = ["KERNEL_ROWS", "NN_ROWS", "ROWS"]

NN_ROWS = []
KERNEL_ROWS = []
"""Those that a CPU computes in another way than the interpreter does."""


def row(name, function, *operands, reference, **options):
    """The reference is required, since on arrays an `nn` function would only agree with itself."""
    table.row(name, function, *operands, reference=reference, **options)
    NN_ROWS.append(ROWS[-1])


row("relu", nn.relu, (3, 5), reference=lambda x: np.maximum(x, 0))
row("sigmoid", nn.sigmoid, (3, 5), reference=formulas.sigmoid)
row("silu", nn.silu, (3, 5), reference=lambda x: x * formulas.sigmoid(x))
row("softplus", nn.softplus, (3, 5), reference=lambda x: np.log1p(np.exp(x)))
row("erf", nn.erf, (3, 5), reference=formulas.erf)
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
    reference=lambda x, w: formulas.conv2d(x, w, 2, 1),
)


def holding(model, weights):
    """The model, with a row's operands in place of its weights."""
    owners = model.models() | {"": model}
    for path, weight in zip(list(model.weights()), weights, strict=True):
        owner, _, name = path.rpartition(".")
        setattr(owners[owner], name, weight)
    return model


row("gelu", lambda x: (nn.gelu(x), nn.gelu(x, "tanh")), (3, 5), reference=formulas.gelus)
row("sparsemax", lambda x: nn.sparsemax(x, 0), (4, 3), reference=formulas.sparsemax)
row("nll_loss", nn.nll_loss, (3, 5), whole(0, 5, 3), between(1, 2, 5), reference=formulas.nll_loss)
row(
    "cross_entropy of shares",
    lambda x, y, gains: nn.cross_entropy(x, y, gains, label_smoothing=0.1),
    (3, 4),
    between(0, 1, (3, 4)),
    between(1, 2, 4),
    reference=lambda *operands: formulas.smoothed_cross_entropy(*operands, 0.1),
)
row(
    "accuracy",
    nn.accuracy,
    (9, 2),
    whole(0, 2, 9),
    smooth=False,
    reference=lambda x, y: np.mean(x.argmax(1) == y),
)
row(
    "binary_cross_entropy",
    nn.binary_cross_entropy,
    between(0.1, 0.9),
    between(0.1, 0.9),
    reference=lambda p, y: -np.mean(y * np.log(p) + (1 - y) * np.log(1 - p)),
)
row(
    "ctc_loss",
    lambda x: nn.ctc_loss(x, [[1, 1], [2, 0]], [4, 2], [2, 1]),
    (2, 4, 3),
    reference=lambda x: formulas.ctc_loss(x, [[1, 1], [2]], [4, 2]),
)
row(
    "conv_transpose2d",
    lambda x, w: nn.conv_transpose2d(x, w, None, 2),
    (1, 2, 2, 3),
    (2, 1, 3, 2),
    reference=lambda x, w: formulas.conv_transpose2d(x, w, 2),
)
row(
    "pooling",
    lambda x: (nn.max_pool2d(x, 2), nn.avg_pool2d(x, 3, 2, 1, True)),
    (1, 2, 4, 5),
    reference=lambda x: (
        formulas.windows(x, (2, 2), 2).max((4, 5)),
        formulas.avg_pool2d_rounding_up(x, 3, 2, 1),
    ),
)
row(
    "interpolate",
    lambda x: nn.interpolate(x, 5, mode="linear"),
    (1, 2, 3),
    reference=lambda x: formulas.resized_linearly(x, 5),
)
row("layer_norm", nn.layer_norm, (3, 5), (5,), (5,), reference=formulas.layer_norm)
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
row("attention", nn.attention, (3, 2), (4, 2), (4, 2), flags((3, 4)), reference=formulas.attention)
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
    reference=lambda *operands: formulas.gru(*operands, [3, 1]),
)
row(
    "MultiHeadAttention",
    lambda x, w: holding(context().MultiHeadAttention(4, 2, bias=False), [w / 2] * 4)(x),
    (1, 3, 4),
    (4, 4),
    reference=lambda x, w: formulas.self_attention(x, *[w / 2] * 4, heads=2),
)
row(
    "attention of grouped queries",
    nn.attention,
    *((1, 4, 3, 2), (1, 2, 5, 2), (1, 2, 5, 3)),
    reference=lambda q, k, v: formulas.attention(q, k.repeat(2, 1), v.repeat(2, 1)),
)
row(
    "attention to a cache",
    lambda q, k, v, count: nn.attention(q, k, v, key_count=count),
    *((1, 3, 2), (1, 5, 2), (1, 5, 3), whole(2, 5, ())),
    reference=formulas.cached_attention,
)
row(
    "rotary",
    lambda x: nn.rotary(x, base=100),
    (2, 3, 4),
    reference=lambda x: formulas.rotary(x, np.arange(3), [1, 0.1]),
)
row(
    "rotary at given positions",
    lambda x, at: nn.rotary(x, at, frequencies=[0.5, 0.25, 0]),
    *((2, 2, 3, 6), whole(0, 9, (2, 1, 3))),
    reference=lambda x, at: formulas.rotary(x, at, [0.5, 0.25, 0]),
)
row(
    "attention's dropout in inference",
    lambda *qkv: nn.attention(*qkv, dropout_p=0.5),
    *((3, 2), (4, 2), (4, 2)),
    reference=formulas.attention,
)
row(
    "recompute",
    recompute(lambda x, w: (np.tanh(x @ w), np.sin(x))),
    *((3, 5), (5, 2)),
    reference=lambda x, w: (np.tanh(x @ w), np.sin(x)),
)
row(
    "adaptive pooling",
    lambda x: (nn.adaptive_avg_pool1d(x, 3), nn.adaptive_max_pool1d(x, 3)),
    (2, 5),
    reference=lambda x: tuple(
        np.stack([pool(x[:, a:b], 1) for a, b in [(0, 2), (1, 4), (3, 5)]], 1)
        for pool in (np.mean, np.max)
    ),
)
row(
    "unfold and topk",
    lambda x: (nn.unfold(x, 2), *nn.topk(x, 2)),
    (1, 1, 2, 3),
    reference=lambda x: (
        formulas.windows(x, (2, 2), 1).reshape(1, 2, 4).mT,
        np.sort(x)[..., :0:-1],
        np.argsort(-x)[..., :2],
    ),
)
row(
    "grid_sample",
    lambda x, grid: nn.grid_sample(x, grid, align_corners=True),
    (1, 1, 2, 3),
    between(-1.3, 1.3, (1, 1, 3, 2)),
    reference=formulas.sampled_by_tents,
)
row(
    "embedding_bag",
    lambda table, tokens: (
        nn.embedding_bag(tokens[None], table),
        nn.embedding_bag(tokens, table, [0, 1], mode="sum"),
    ),
    (3, 2),
    whole(0, 3, 4),
    reference=lambda table, tokens: (
        table[tokens].mean(0, keepdims=True),
        np.add.reduceat(table[tokens], [0, 1]),
    ),
)
row(
    "instance_norm and dropout2d in inference",
    lambda x, mean, variance: nn.dropout2d(
        nn.instance_norm(x, mean, variance, use_input_stats=None, momentum=0)
    ),
    *((1, 2, 3), (2,), between(1, 2, 2)),
    reference=lambda x, mean, variance: (x - mean[:, None]) / np.sqrt(variance[:, None] + 1e-5),
)


def kernel_row(*arguments, **options):
    row(*arguments, **options)
    KERNEL_ROWS.append(ROWS[-1])


kernel_row(
    "long attention",
    lambda q, k, v, mask: nn.attention(q, k, v, mask, causal=True),
    *((193, 3), (201, 3), (201, 2), flags((1, 201))),
    reference=lambda q, k, v, mask: formulas.attention(q, k, v, mask & np.tri(193, 201, 8, bool)),
)
kernel_row(
    "attention to a cache in tiles",
    lambda q, k, v, count, mask: nn.attention(q, k, v, mask, causal=True, key_count=count),
    *((1, 4, 3, 2), (1, 2, 128, 2), (1, 2, 128, 3), whole(66, 99, ()), flags((1, 1, 1, 128))),
    reference=lambda *operands: formulas.cached_attention(*operands, causal=True),
)
for name, *shapes in [
    ("many tiles", (2, 67, 15, 19), (65, 67, 3, 3)),
    ("many outputs", (4, 80, 11, 12), (96, 80, 3, 3)),
]:
    kernel_row(
        f"conv2d by Winograd, of {name}",
        lambda x, w: nn.conv2d(x, w / 99, padding=1),
        *shapes,
        reference=lambda x, w: formulas.conv2d(x, w / 99, 1, 1),
    )
kernel_row(
    "depthwise conv2d",
    lambda x, w: nn.conv2d(x, w, padding=1, groups=19),
    *((2, 19, 5, 7), (19, 1, 3, 3)),
    reference=lambda x, w: np.concatenate(
        [formulas.conv2d(x[:, [at]], w[[at]], 1, 1) for at in range(19)], 1
    ),
)
kernel_row(
    "conv_transpose2d with phases as channels",
    lambda x, w: nn.conv_transpose2d(x, w, None, 3),
    *((2, 3, 3, 2), (3, 5, 6, 4)),
    reference=lambda x, w: formulas.conv_transpose2d(x, w, 3),
)
kernel_row(
    "max_pool2d with overlaps",
    lambda x: nn.max_pool2d(x, 3, 2),
    (2, 19, 7, 8),
    reference=lambda x: formulas.windows(x, (3, 3), 2).max((4, 5)),
)


def _spectrogram(x):
    frames = np.lib.stride_tricks.sliding_window_view(x, 4)[::2]
    return abs(frames @ np.exp(-0.5j * np.pi * np.outer(range(4), range(3)))).T.astype(x.dtype)


def _overlapped(spectra):
    frames = np.fft.irfft(spectra.T)
    shifted = [np.pad(frame, (2 * at, 4 - 2 * at)) for at, frame in enumerate(frames)]
    return (sum(shifted) / [1, 1, 2, 2, 2, 2, 1, 1]).astype(spectra.dtype)


row("stft", lambda x: abs(nn.stft(x, 4, 2, center=False)), (10,), reference=_spectrogram)
row("istft", lambda z: nn.istft(z + 0j, 4, 2, center=False), (3, 3), reference=_overlapped)
