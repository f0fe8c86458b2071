"""Random networks on images, which train and predict by the kernels that are made for large ones."""

import math
from contextlib import ExitStack, nullcontext
from functools import partial
from unittest import mock

import numpy as np

from dlplugins import grad, nn, recompute, scan, stop_gradient
from plugins_contrib import LearningRate
from tests.compiler import kernels
from tests.compiler.graphs import varied_compiler
from tests.compiler.guards import guard_pages
from tests.helpers import context
from tests.sizes.support import has_shared_code, never_interpreted

CHANNELS = [1, 3, 8, 17, 33]
# Each move, and the paths that the compiler must take for it.
MOVES = {
    "attend": {"attend", "attend_backward"},
    "winograd_by_tiles": {"winograd by tiles", "winograd of the kernel"},
    "winograd_by_outputs": {"winograd by outputs", "winograd of the kernel"},
    "phases_apart": {"phases apart"},
    "phases_as_channels": {"phases as channels"},
    "depthwise": {"lanewise"},
    "tall": {"tall"},
    "vocabulary": {"chunks"},
    "scan_rows": {"one scan"},
    "pool": set(),
    "batch_norm": set(),
}
IN_FLOAT32 = ("winograd_by_tiles", "winograd_by_outputs")


class Builder:
    """The seed decides the graph and its weights, and `data` all else. Channels never vary."""

    def __init__(self, hp, seed, first):
        self.hp, self.seed, self.first, self.weights = hp, seed, first, []

    def choice(self, options):
        return options[self.rng.integers(len(options))]

    def weight(self, *shape, fan=1):
        """Every run starts from the same value, so that errors do not build up."""
        value = np.random.default_rng([self.seed, len(self.starts)]).normal(size=shape)
        self.starts.append((value / math.sqrt(fan)).astype(self.dtype))
        if len(self.starts) > len(self.weights):
            self.weights.append(self.hp.NDArrayWeight(self.starts[-1]))
        weight = self.weights[len(self.starts) - 1]
        weight.data = self.starts[-1]
        return weight

    def noise(self, *shape):
        return self.hp.constant(self.data.normal(size=shape).astype(self.dtype))

    def convolved(self, x, outputs, size=(1, 1), groups=1, **options):
        inputs = x.shape[1] // groups
        kernel = self.weight(outputs, inputs, *size, fan=inputs * math.prod(size))
        bias = self.weight(outputs) if self.rng.random() < 0.5 else None
        return nn.conv2d(x, kernel, bias, groups=groups, **options)

    def dense(self, x, outputs):
        if self.rng.random() < 0.5:
            return x @ self.weight(x.shape[-1], outputs, fan=x.shape[-1])
        return x @ self.weight(outputs, x.shape[-1], fan=x.shape[-1]).T

    def attend(self, x):
        images, channels, *space = x.shape
        tokens = np.tanh(x).reshape(images, channels, -1).mT
        heads, groups = self.choice([(1, 1), (3, 3), (2, 1), (4, 2)])
        width, of_values = self.choice([1, 5, 16]), self.choice([3, 16, 17])

        def split(x, heads, width):
            return self.dense(x, heads * width).reshape(images, -1, heads, width).swapaxes(1, 2)

        seen = self.choice([tokens, tokens, tokens[:, 2:], np.concatenate([tokens, -tokens], 1)])
        mask = self.noise(images, 1, self.choice([1, tokens.shape[1]]), seen.shape[1])
        out = nn.attention(
            split(tokens, heads, width),
            split(seen, groups, width),
            split(seen, groups, of_values),
            self.choice([None, mask, mask > -1, mask > 1.5]),
            causal=self.rng.random() < 0.5,
            dropout_p=self.choice([0, 0.3]),
        )
        return out.mT.reshape(images, heads * of_values, *space)

    def winograd(self, x, outputs):
        x = np.tanh(self.convolved(x, self.choice([16, 17, 24])))
        return self.convolved(x, outputs, (3, 3), padding=self.choice([1, 1, 2, (1, 3)]))

    def winograd_by_tiles(self, x):
        return self.winograd(x, self.choice([17, 21, 40]))

    def winograd_by_outputs(self, x):
        """It needs no more tiles than outputs."""
        return self.winograd(x[:, :, ::3, ::3], self.choice([96, 112, 128]))

    def strided(self, x, size, stride, dilation=1):
        """A convolution's delta and a transposed convolution are the same work."""
        groups, outputs = self.choice([1, 1, 2]), self.choice([1, 3, 9])
        x = self.convolved(x, groups * self.choice([1, 5]))
        options = {"stride": stride, "dilation": dilation, "groups": groups}
        if self.rng.random() < 0.5 or self.has_grown:
            padding = [n * dilation // 2 + self.choice([0, 1]) for n in size]
            return self.convolved(x, groups * outputs, size, padding=padding, **options)
        self.has_grown = True
        kernel = self.weight(x.shape[1], outputs, *size, fan=x.shape[1])
        padding, extra = [self.rng.integers((n + 1) // 2) for n in size], self.choice([0, 1])
        return nn.conv_transpose2d(
            x, kernel, None, padding=padding, output_padding=extra, **options
        )

    def phases_apart(self, x):
        size, stride = self.choice([((3, 3), 2), ((1, 1), 2), ((2, 5), (3, 1)), ((3, 2), (2, 2))])
        return self.strided(x, size, stride, self.choice([1, 1, 2, 3]))

    def phases_as_channels(self, x):
        options = [((4, 2), 2), ((3, 3), 3), ((5, 2), (3, 2)), ((1, 7), (2, 3))]
        return self.strided(x, *self.choice(options))

    def depthwise(self, x):
        channels, size = self.choice([16, 19, 33]), self.choice([3, 5])
        x = np.tanh(self.convolved(x, channels))
        options = {"padding": size // 2, "stride": self.choice([1, 2])}
        return self.convolved(x, channels, (size, size), channels, **options)

    def tall(self, x):
        rows = np.tanh(self.dense(np.moveaxis(x, 1, -1), self.choice([24, 37])))
        rows = np.concatenate([rows, -rows, rows * rows]).reshape(-1, rows.shape[-1])
        out = self.dense(rows, self.choice([16, 33]))
        return np.moveaxis(out.reshape(3, len(x), *x.shape[2:], -1).mean(0), -1, 1)

    def vocabulary(self, x):
        classes, rows = self.choice([257, 300]), np.moveaxis(np.tanh(x), 1, -1)
        rows = np.tanh(self.dense(rows, 7))
        rows = rows.reshape(-1, 7) if self.rng.random() < 0.7 else rows
        logits = self.dense(rows, classes)
        logits = logits + self.weight(classes) if self.rng.random() < 0.5 else logits
        labels = self.hp.constant(self.data.integers(-1, classes, (len(x), *x.shape[2:])))
        options = {"ignore_index": -1, "label_smoothing": self.choice([0, 0.1]), "reduction": "sum"}
        self.losses.append(nn.cross_entropy(logits, labels.reshape(rows.shape[:-1]), **options))
        return x

    def scan_rows(self, x):
        """Each turn looks rows up in a table, and reads and writes rows of its carry."""
        items = np.moveaxis(x, (2, 1), (0, -1))
        table, way = self.weight(29, x.shape[1]), self.choice(["set", "add"])
        tokens = self.data.integers(-29, 29, items.shape[:-1])
        places = self.data.integers(5, size=(len(items), 2))

        def turn(memory, given):
            item, token, place = given
            row = np.tanh(item + table[token] + memory[place[0]] * 0.3)
            return getattr(memory.at[place[1]], way)(row / 2), row

        start = np.stack([items[0] * 0.1] * 5)
        last, rows = scan(turn, start, (items, tokens, places), reverse=self.rng.random() < 0.5)
        self.shown.append(grad(last.sum(), table))
        return np.moveaxis(rows + last.mean(0), (0, -1), (2, 1))

    def pool(self, x):
        """The maxima are of whole numbers: ties are common, and rounding decides none."""
        size, stride = self.choice([(2, 2), (3, 2), (3, 1), ((2, 3), (3, 2))])
        levels = np.round(self.noise(*x.shape)) + (x - stop_gradient(x))
        window = {"kernel_size": size, "stride": stride, "padding": 1}
        return nn.max_pool2d(levels, **window) + nn.avg_pool2d(x, **window)

    def batch_norm(self, x):
        gain, bias = self.weight(x.shape[1]), self.weight(x.shape[1])
        x = x + self.noise(*x.shape)  # Or else the variance could be tiny.
        return np.tanh(nn.batch_norm(x, None, None, gain, bias, training=True, eps=0.1))

    def build(self, sizes, run):
        """An output and a loss."""
        self.rng, self.data = (np.random.default_rng([self.seed, *n]) for n in ([], [run, 1]))
        self.starts, self.losses, self.shown, self.has_grown = [], [], [], False
        moves = [self.first, *(self.choice(list(MOVES)) for _ in range(self.rng.integers(2)))]
        is_single = self.rng.random() < 0.4 or not set(moves).isdisjoint(IN_FLOAT32)
        self.dtype, channels = np.float32 if is_single else np.float64, self.choice(CHANNELS)
        self.has_grown = moves[-1] == "attend"  # The interpreter would store too many scores.
        x = self.noise(sizes[0], channels, *sizes[1:]) * self.weight(channels, 1, 1)
        for name in moves:
            move = getattr(self, name)
            if name == "attend" and name != self.first and self.first == "winograd_by_outputs":
                continue  # It may have too few tokens left.
            x = (recompute(move) if self.rng.random() < 0.2 else move)(x)
        return x, sum(self.losses, (x * self.noise(*x.shape)).sum())

    def results(self, sizes, run):
        """Predictions, the loss and the output of a step, and each weight's delta."""
        output, loss = self.build(sizes, run)
        found = [*self.hp.predict([output, *self.shown]), *loss.train(aux=output)]
        return found + [x - w.data for x, w in zip(self.starts, self.weights, strict=True)]


def lowered_thresholds(rng, first):
    always = [
        kernels.attention_in_tiles(int(rng.choice([8, 16, 64]))),
        kernels.winograd_if(True, int(rng.choice([2, 9, 56]))),
        kernels.cells_in_place(),
        kernels.weights_prepared(),
    ]
    seldom = {
        "tall": kernels.products_by_rows(),
        "vocabulary": kernels.products_in_chunks(int(rng.choice([30_000, 50_000]))),
    }
    chosen = [patch for name, patch in seldom.items() if rng.random() < 0.4 or name == first]
    return always + chosen + [patch for patch in kernels.large_layouts() if rng.random() < 0.6]


def compare_kernels(seed):
    """Seeds take turns through the first move, whether sizes vary, and whether it is on AVX2."""
    turn, at = divmod(seed, len(MOVES))
    first, rng, varies = list(MOVES)[at], np.random.default_rng([seed, 2]), turn % 2
    sizes = [[int(n) for n in rng.integers([2, 7, 7], [4, 15, 15])] for _ in range(1 + 2 * varies)]
    reference, ours = (
        Builder(context(LearningRate, learning_rate=1.0, machine=machine), seed, first)
        for machine in ("numpy", "native")
    )
    with kernels.attention_whole():
        expected = list(map(reference.results, sizes, range(3)))
    with ExitStack() as stack:
        enter = stack.enter_context
        enter(varied_compiler(rng))
        for patch in lowered_thresholds(rng, first):
            enter(patch)
        enter(kernels.on_avx2() if (at + turn + turn // 2) % 2 else nullcontext())
        enter(guard_pages(at_end=rng.random() < 0.7) if turn % 8 < 5 else nullcontext())
        waiting = partial(mock.patch.object, ours.hp.executor.policy, "should_compile")
        # The first of several runs only shows its sizes.
        with waiting(return_value=False):
            found = [ours.results(sizes[0], 0)] if varies else []
        taken = enter(kernels.paths_taken())
        with waiting(return_value=True), never_interpreted():
            found += map(ours.results, sizes[varies:], range(varies, 3))
    for run, wanted in zip(found, expected, strict=True):
        assert_alike(run, wanted)
    return taken, MOVES[first] | {"in place", "prepared"}, has_shared_code(ours.hp) == varies


def assert_alike(found, expected):
    # A delta that cancels to nothing keeps the rounding of its terms, which grows with their count.
    noise = math.sqrt(expected[0].size)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        scale = np.abs(theirs).max() + (noise if theirs.shape != expected[0].shape else 1)
        limit = (2e-5 if theirs.dtype == np.float32 else 1e-12) * scale
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=limit, equal_nan=False)
