"""Published formulas in plain NumPy, written to be plainly right and never to be quick."""

import itertools
import math

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def erf(x):
    return np.vectorize(math.erf)(x).astype(x.dtype)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def gelus(x):
    """Exact, and by tanh (Hendrycks and Gimpel, 2016)."""
    approximate = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x * (1 + erf(x / math.sqrt(2))) / 2, x * (1 + approximate) / 2


def sparsemax(x):
    """Down each column. Bisection finds the threshold above which the excess sums to 1."""
    low, high = x.max(0) - 1, x.max(0)
    for _ in range(60):
        middle = (low + high) / 2
        is_low = np.maximum(x - middle, 0).sum(0) > 1
        low, high = np.where(is_low, middle, low), np.where(is_low, high, middle)
    return np.maximum(x - low, 0)


def nll_loss(x, labels, gains):
    return -np.average(x[np.arange(len(x)), labels], weights=gains[labels])


def smoothed_cross_entropy(x, shares, gains, smoothing):
    smoothed = (1 - smoothing) * shares + smoothing / x.shape[1]
    return -(gains * smoothed * np.log(softmax(x, 1))).sum(1).mean()


def ctc_loss(log_probs, targets, lengths):
    """The sum over every path that spells the target, with 0 as the blank (Graves et al., 2006)."""
    losses = []
    for frames, target, length in zip(log_probs, targets, lengths, strict=True):
        likelihood = sum(
            np.exp(frames[np.arange(length), path].sum())
            for path in itertools.product(range(frames.shape[1]), repeat=length)
            if [label for label, _ in itertools.groupby(path) if label] == target
        )
        losses.append(-np.log(likelihood) / len(target))
    return np.mean(losses)


def windows(x, size, stride):
    return np.lib.stride_tricks.sliding_window_view(x, size, (2, 3))[:, :, ::stride, ::stride]


def padded(x, width):
    return np.pad(x, ((0, 0), (0, 0), (width, width), (width, width)))


def conv2d(x, kernel, stride, padding):
    patches = windows(padded(x, padding), kernel.shape[2:], stride)
    return np.einsum("nchwrq,ocrq->nohw", patches, kernel)


def conv_transpose2d(x, kernel, stride):
    """Each pixel adds its multiple of the kernel to the output."""
    height, width = kernel.shape[2:]
    space = (np.array(x.shape[2:]) - 1) * stride + (height, width)
    out = np.zeros((len(x), kernel.shape[1], *space), x.dtype)
    for row, column in np.ndindex(x.shape[2:]):
        stamp = np.einsum("nc,cohw->nohw", x[:, :, row, column], kernel)
        out[:, :, row * stride :, column * stride :][:, :, :height, :width] += stamp
    return out


def avg_pool2d_rounding_up(x, size, stride, padding):
    """A window may hang over the padding's end, and then averages what it does cover."""
    x = padded(x, padding)
    rows, columns = (range(0, length - size + stride, stride) for length in x.shape[2:])
    means = [[x[:, :, i : i + size, j : j + size].mean((2, 3)) for j in columns] for i in rows]
    return np.moveaxis(np.array(means), (0, 1), (2, 3))


def resized_linearly(x, size):
    """Samples lie at the centres of cells."""
    length = x.shape[-1]
    places = (np.arange(size) + 0.5) * length / size - 0.5
    lines = np.apply_along_axis(lambda line: np.interp(places, np.arange(length), line), -1, x)
    return lines.astype(x.dtype)


def layer_norm(x, gain, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias


def attention(q, k, v, mask=True):
    """Vaswani et al., 2017. A query that may see no key gives zeros."""
    shares = np.exp(q @ k.mT / math.sqrt(q.shape[-1])) * mask
    totals = shares.sum(-1, keepdims=True)
    return shares / np.where(totals > 0, totals, 1) @ v


def cached_attention(q, k, v, count, mask=True, causal=False):
    """Each head of keys serves a run of the queries' heads."""
    k, v = (x.repeat(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    queries, keys = q.shape[-2], k.shape[-2]
    seen = np.tri(queries, keys, count - queries, bool) if causal else np.arange(keys) < count
    return attention(q, k, v, mask & seen)


def rotary(x, positions, frequencies):
    """Su et al., 2021, with the two halves as the real and imaginary parts."""
    real, imaginary = np.split(x, 2, -1)
    turned = (real + 1j * imaginary) * np.exp(1j * positions[..., None] * np.array(frequencies))
    return np.concatenate([turned.real, turned.imag], -1).astype(x.dtype)


def self_attention(x, query, key, value, output, heads):
    parts = (np.split(x @ projection, heads, -1) for projection in (query, key, value))
    return np.concatenate([attention(*qkv) for qkv in zip(*parts, strict=True)], -1) @ output


def gru(x, of_input, of_hidden, lengths):
    """Cho et al., 2014, with the reset gate after the hidden product, as in cuDNN and PyTorch."""
    (w_r, w_z, w_n), (u_r, u_z, u_n) = np.split(of_input, 3, 1), np.split(of_hidden, 3, 1)
    outputs = np.zeros((*x.shape[:2], len(of_hidden)), x.dtype)
    for row, length in enumerate(lengths):
        h = np.zeros(len(of_hidden), x.dtype)
        for time, seen in enumerate(x[row, :length]):
            r, z = sigmoid(seen @ w_r + h @ u_r), sigmoid(seen @ w_z + h @ u_z)
            outputs[row, time] = h = (1 - z) * np.tanh(seen @ w_n + r * (h @ u_n)) + z * h
    return outputs, outputs[np.arange(len(x)), np.subtract(lengths, 1)][None]


def sampled_by_tents(x, grid):
    """Each pixel counts by how near it is, along each axis. The corners are aligned."""
    across, down = (
        np.maximum(1 - abs((grid[..., [at]] + 1) / 2 * (n - 1) - np.arange(n, dtype=x.dtype)), 0)
        for at, n in enumerate(x.shape[:1:-1])
    )
    return np.einsum("bchw,bijh,bijw->bcij", x, down, across)
