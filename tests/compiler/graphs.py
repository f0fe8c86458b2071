"""Random graphs: views, broadcasts, reductions, products, loops and shared nodes."""

import math
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np

from dlplugins import Builtins, Factory, cond, grad, nn, scan
from dlplugins.backends.cpu import blocking, packing, schedule, streaming, tiling
from dlplugins.backends.cpu import plan as machine
from dlplugins.backends.cpu.target import host
from tests.compiler.guards import guard_pages
from tests.helpers import natively

EXTENTS = [1, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33]
LARGE_EXTENTS = [1, 3, 6, 24, 64, 65, 130, 257, 1024, 5003]
LARGEST = 400_000


class Builder:
    """Each move takes a node and gives another. Values stay near 1, so that errors stay small."""

    def __init__(self, rng):
        self.rng = rng
        self.hp = Factory(Builtins).new(machine="numpy")
        self.dtype = self.choice([np.float32, np.float64])
        self.extents = (
            LARGE_EXTENTS if rng.random() < 0.15 else EXTENTS + [0] * (rng.random() < 0.1)
        )
        self.weights = []
        self.nodes = [self.leaf(self.shape())]

    def choice(self, options):
        return options[self.rng.integers(len(options))]

    def extent(self, beside=1):
        return self.choice([n for n in self.extents if n * beside <= LARGEST] or [1])

    def shape(self):
        shape = []
        for _ in range(self.rng.integers(5)):
            shape.append(self.extent(math.prod(shape)))
        return tuple(shape)

    def leaf(self, shape):
        dtype = np.float32 if self.rng.random() < 0.1 else self.dtype
        self.weights.append(self.hp.NDArrayWeight(self.rng.normal(size=shape).astype(dtype)))
        return self.weights[-1]

    def partner(self, x):
        """Something that broadcasts with `x`: an old node if there is one."""
        old = [
            y
            for y in self.nodes
            if y.ndim <= x.ndim
            and all(m in (1, n) for m, n in zip(y.shape[::-1], x.shape[::-1], strict=False))
        ]
        if old and self.rng.random() < 0.6:
            return self.choice(old)
        return self.leaf([self.choice([n, n, 1]) for n in x.shape[self.rng.integers(x.ndim + 1) :]])

    def axes(self, x):
        return tuple(axis for axis in range(x.ndim) if self.rng.random() < 0.5)

    def axis(self, x):
        return int(self.rng.integers(x.ndim))

    def move_unary(self, x):
        smooth = [np.tanh, np.sin, nn.sigmoid, np.negative, nn.softplus, np.arctan, np.copy]
        return self.choice([*smooth, lambda x: x * 0.7 + 0.1, lambda x: np.sqrt(x * x + 1)])(x)

    def move_binary(self, x):
        combine = self.choice([np.add, np.subtract, lambda a, b: np.tanh(a) * b, np.logaddexp])
        return combine(x, self.partner(x))

    def move_where(self, x):
        return np.where(self.rng.random(x.shape[1:]) < 0.5, x, self.partner(x))

    def move_kinks(self, x):
        """On a leaf, since rounding would otherwise move a value across a kink."""
        leaf = self.leaf(x.shape)
        peak = leaf.max(self.axes(x), keepdims=True) if x.size else 0
        return x + self.choice([nn.relu, abs])(leaf) - peak

    def move_transpose(self, x):
        return x.transpose(self.rng.permutation(x.ndim))

    def move_reshape(self, x):
        shape, left = [], x.size
        while left > 1 and len(shape) < 3:
            shape.append(self.choice([n for n in range(1, min(left, 70) + 1) if left % n == 0]))
            left //= shape[-1]
        return x.reshape(self.rng.permutation([*shape, left]))

    def move_slice(self, x):
        def item(n):
            start = int(self.rng.integers(max(n, 1)))
            options = [
                slice(None),
                slice(start, None),
                slice(None, None, -1),
                slice(start, None, -2),
            ]
            return self.choice([*options, slice(None, None, 3), *[start] * (n > 0)])

        return x[tuple(map(item, x.shape))]

    def move_broadcast(self, x):
        stretched = np.expand_dims(x, int(self.rng.integers(x.ndim + 1)))
        at = stretched.shape.index(1)
        return np.broadcast_to(
            stretched, (*stretched.shape[:at], self.extent(x.size), *stretched.shape[at + 1 :])
        )

    def move_reduce(self, x):
        axes = self.axes(x)
        count = math.prod(x.shape[axis] for axis in axes)
        return x.sum(axes, keepdims=self.rng.random() < 0.5) / max(count, 1)

    def move_rows(self, x):
        if not (x.ndim and x.size):
            return x
        axis = self.axis(x)
        running = lambda x, axis: x.cumsum(axis) / x.shape[axis]  # noqa: E731
        return self.choice([nn.softmax, nn.log_softmax, nn.logsumexp, np.var, running])(
            np.tanh(x), axis
        )

    def move_product(self, x):
        if not x.ndim:
            return x
        depth = x.shape[-1]
        batch = x.shape[:-2][self.rng.integers(3) :]
        columns = self.extent(max(x.size // max(depth, 1), depth * math.prod(batch)))
        other = self.choice(
            [
                lambda: self.leaf((*batch, depth, columns)),
                lambda: self.leaf((*batch, columns, depth)).mT,
            ]
        )()
        return x @ other / math.sqrt(max(depth, 1))

    def move_gram(self, x):
        if x.ndim != 2 or x.shape[1] ** 2 > LARGEST:
            return x
        return x.T @ np.tanh(x) / max(x.shape[0], 1)

    def move_join(self, x):
        if not x.ndim or x.size > LARGEST // 3:
            return x
        if self.rng.random() < 0.5 and x.ndim < 4:
            return np.pad(x, self.rng.integers(0, 2, (x.ndim, 2)))
        return np.concatenate([x, np.sin(x)[::-1], x], self.axis(x))

    def move_gather(self, x):
        if not (x.ndim and x.size):
            return x
        axis = self.axis(x)
        count = self.extent(x.size // x.shape[axis])
        return np.take(x, self.rng.integers(-x.shape[axis], x.shape[axis], count), axis)

    def move_assign(self, x):
        if not (x.ndim and x.size):
            return x
        rows = self.rng.integers(len(x), size=3)
        return getattr(x.at[rows], self.choice(["set", "add"]))(np.tanh(x[rows[::-1]]))

    def move_convolve(self, x):
        if x.ndim != 4 or not x.size or x.size > 20_000:
            return x
        kernel = self.leaf(
            (self.choice([1, 3, 8]), x.shape[1], self.choice([1, 3]), self.choice([1, 2]))
        )
        return nn.conv2d(x, kernel, None, self.choice([1, 2]), 1) / math.sqrt(kernel.size)

    def move_scan(self, x):
        if not x.ndim or len(x) > 40:
            return x
        gain = self.leaf(x.shape[1:])
        last, stack = scan(
            lambda c, v: (np.tanh(c * gain * 0.3 + v), c - v),
            gain,
            x,
            reverse=self.rng.random() < 0.5,
        )
        return stack + last

    def move_cond(self, x):
        other = self.partner(x)
        return cond(self.leaf(()) > 0, lambda v: np.sin(v) * np.tanh(other), np.tanh, x)

    def build(self):
        """Some of the nodes, a cost made of them, and its gradients."""
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        for _ in range(self.rng.integers(1, 10)):
            start = self.nodes[-1] if self.rng.random() < 0.75 else self.choice(self.nodes)
            made = self.choice(moves)(start)
            self.nodes.append(made if made.ndim <= 5 else made.ravel())
        outputs = [self.nodes[-1], self.choice(self.nodes)]
        cost = sum(
            (each * self.rng.normal(size=each.shape).astype(each.dtype)).sum() for each in outputs
        )
        return [*outputs, *grad(cost, self.weights, allow_unused=True)]


@contextmanager
def varied_compiler(rng):
    """Other vector widths, guard pages, and thresholds so low that small graphs are blocked too."""
    vector_bytes, registers = [(16, 32), (32, 16), (64, 32)][rng.integers(3)]
    target = host()._replace(vector_bytes=vector_bytes, registers=registers)
    low = [
        mock.patch.multiple(
            blocking,
            _LEAST_WORK=0,
            _FEWEST_ROWS=0,
            _SHORTEST_STRIPE=0,
            _BLOCK_BYTES=int(rng.choice([64, 9999])),
        ),
        mock.patch.multiple(tiling, SMALLEST_TASK=10),
        mock.patch.multiple(packing, _BLOCK_BYTES=512, FIRST_LEVEL_BYTES=64),
        mock.patch.multiple(schedule, _LONGEST_PRODUCT=24, _LONGEST_REDUCTION=48),
        mock.patch.multiple(streaming, _STREAMED_FROM=0, CACHE_LINE=int(rng.choice([8, 64]))),
        mock.patch.object(machine, "host", lambda: target),
    ]
    with ExitStack() as patches:
        for patch in low:
            if rng.random() < 0.4:
                patches.enter_context(patch)
        # Half run as users run them, since only then do buffers reuse each other's room.
        if rng.random() < 0.5:
            patches.enter_context(guard_pages(at_end=rng.random() < 0.5))
        yield


def compare_machines(seed, varied=varied_compiler, runs=1):
    builder = Builder(np.random.default_rng(seed))
    layers = builder.build()
    expected = builder.hp.predict(layers)
    with varied(builder.rng):
        found, *repeats = (natively(builder.hp, layers) for _ in range(runs))
    for again in repeats:
        assert [each.tobytes() for each in again] == [each.tobytes() for each in found]
    single = any(weight.dtype == np.float32 for weight in builder.weights)
    # A gradient that cancels to nothing keeps the rounding of its terms, which grows with their count.
    noise = math.sqrt(max(node.size for node in builder.nodes))
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        limit = (2e-5 if single else 1e-12) * (np.abs(theirs).max(initial=1) + noise / 10)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=limit)
