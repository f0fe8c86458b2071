"""Random graphs whose sizes differ from run to run."""

import math
from contextlib import nullcontext
from unittest import mock

import numpy as np

from dlplugins import Builtins, Factory, cond, nn, scan
from dlplugins.runtime import job
from dlplugins.runtime.computation import Computation, Run
from dlplugins.runtime.families import SizedCall
from dlplugins.runtime.gradients import Gradient
from tests.compiler.graphs import varied_compiler

FIXED = [1, 2, 3, 5, 8, 16, 17, 33, 64]
RANGES = [(2, 6), (2, 20), (2, 70), (10, 140), (200, 700)]
LARGEST = 60_000
FACTORY = Factory(Builtins)


class Extent(int):
    """A size, with the most that it is in any run. Choices go by that, so that the graph repeats."""

    def __new__(cls, value, most):
        made = super().__new__(cls, value)
        made.most = most
        return made


class Builder:
    """The seed decides the graph, and `sizes` its extents. A value is a layer and its most shape."""

    def __init__(self, hp, seed, sizes, data):
        self.hp, self.rng, self.sizes, self.data = hp, np.random.default_rng(seed), sizes, data
        self.dtype = self.choice([np.float32, np.float64])
        self.leaves = []

    def choice(self, options):
        return options[self.rng.integers(len(options))]

    def extent(self, beside):
        fixed = Extent(*[self.choice(FIXED)] * 2)
        chosen = self.choice([fixed, *self.sizes])
        return chosen if chosen.most * beside <= LARGEST else Extent(1, 1)

    def leaf(self, shape):
        self.leaves.append(self.hp.constant(self.data.normal(size=shape).astype(self.dtype)))
        return self.leaves[-1]

    def start(self):
        shape = []
        for _ in range(self.rng.integers(1, 5)):
            shape.append(self.extent(most(shape)))
        return self.leaf(shape), shape

    def axis(self, shape):
        return int(self.rng.integers(len(shape)))

    def move_unary(self, x, shape):
        return self.choice([np.tanh, np.sin, nn.sigmoid, nn.gelu, lambda x: x * 0.7])(x), shape

    def move_binary(self, x, shape):
        other = [self.choice([n, n, 1]) for n in shape[self.rng.integers(len(shape) + 1) :]]
        combine = self.choice(
            [np.add, lambda a, b: np.tanh(a) * b, lambda a, b: np.where(b > 0, a, b)]
        )
        return combine(x, self.leaf(other)), shape

    def move_transpose(self, x, shape):
        order = self.rng.permutation(len(shape))
        return x.transpose(order), [shape[at] for at in order]

    def move_merge(self, x, shape):
        at = self.axis(shape)
        merged = [
            *shape[:at],
            Extent(math.prod(shape[at : at + 2]), most(shape[at : at + 2])),
            *shape[at + 2 :],
        ]
        flat = np.tanh(x.reshape(merged))
        return (flat, merged) if self.rng.random() < 0.5 else (flat.reshape(shape) + x, shape)

    def move_slice(self, x, shape):
        at, item = (
            self.axis(shape),
            self.choice(
                [
                    slice(1, None),
                    slice(-1),
                    slice(None, None, -1),
                    slice(None, None, 2),
                    slice(-1, None),
                ]
            ),
        )
        if shape[at].most < 2:
            return x, shape
        extent = Extent(*(len(range(n)[item]) for n in (shape[at], shape[at].most)))
        return x[(*[slice(None)] * at, item)], replaced(shape, at, extent)

    def move_broadcast(self, x, shape):
        at = int(self.rng.integers(len(shape) + 1))
        grown = [*shape[:at], self.extent(most(shape)), *shape[at:]]
        return (
            (np.broadcast_to(np.expand_dims(x, at), grown), grown) if len(shape) < 4 else (x, shape)
        )

    def move_reduce(self, x, shape):
        axes = tuple(at for at in range(len(shape)) if self.rng.random() < 0.5)
        kept = [Extent(1, 1) if at in axes else n for at, n in enumerate(shape)]
        count = max(math.prod(shape[at] for at in axes), 1)
        way = self.choice(
            [np.mean, np.var, lambda *given, keepdims: np.sum(*given, keepdims=keepdims) / count]
        )
        return way(x, axes, keepdims=True), kept

    def move_peak(self, x, shape):
        """Of a leaf, since rounding would otherwise move a value across a kink."""
        leaf, at = self.leaf(shape), self.axis(shape)
        return x + leaf.max(at, keepdims=True) + np.argmin(leaf, at, keepdims=True) / shape[
            at
        ], shape

    def move_rows(self, x, shape):
        at = self.axis(shape)
        ways = [
            nn.softmax,
            nn.log_softmax,
            lambda x, at: x.cumsum(at) / x.shape[at],
            lambda x, at: x + (1 + x / x.shape[at]).prod(at, keepdims=True),
        ]
        return self.choice(ways)(np.tanh(x), at), shape

    def move_product(self, x, shape):
        batch, depth = shape[:-2][self.rng.integers(3) :], shape[-1]
        columns = self.extent(max(most(shape[:-1]), most([*batch, depth])))
        other = (
            self.leaf([*batch, depth, columns])
            if self.rng.random() < 0.5
            else self.leaf([*batch, columns, depth]).mT
        )
        return x @ other / math.sqrt(max(depth, 1)), [*shape[:-1], columns]

    def move_attend(self, x, shape):
        if len(shape) < 2 or most([*shape[:-1], shape[-2]]) > LARGEST:
            return x, shape
        x = np.tanh(x)
        return nn.attention(
            x, np.sin(x), x, causal=self.rng.random() < 0.5, scale=1 / shape[-1].most
        ), shape

    def move_join(self, x, shape):
        at = self.axis(shape)
        if self.rng.random() < 0.5:
            padded = np.pad(x, [(1, 2) if each == at else (0, 0) for each in range(len(shape))])
            return padded, replaced(shape, at, Extent(shape[at] + 3, shape[at].most + 3))
        more = self.extent(most(shape) // shape[at].most)
        joined = np.concatenate([x, self.leaf(replaced(shape, at, more))], at)
        return joined, replaced(shape, at, Extent(shape[at] + more, shape[at].most + more.most))

    def move_gather(self, x, shape):
        at = self.axis(shape)
        count = self.extent(most(shape) // shape[at].most)
        return np.take(x, self.data.integers(-shape[at], shape[at], count), at), replaced(
            shape, at, count
        )

    def move_assign(self, x, shape):
        rows = self.data.integers(shape[0], size=self.extent(most(shape[1:])))
        values = np.tanh(x[rows[::-1]]) / (1 + len(rows) / shape[0])
        return getattr(x.at[rows], self.choice(["set", "add"]))(values), shape

    def move_convolve(self, x, shape):
        if len(shape) != 4 or most(shape) > 20_000 or shape[1].most > 33:
            return x, shape
        outputs, stride = self.choice([1, 3, 8]), self.choice([1, 2])
        if self.rng.random() < 0.3:
            outputs, made = (
                shape[1],
                nn.avg_pool2d(x, 3, stride, 1, count_include_pad=self.rng.random() < 0.5),
            )
        else:
            kernel = self.leaf((outputs, shape[1], 3, 3))
            outputs, made = (
                Extent(outputs, outputs),
                nn.conv2d(x, kernel, None, stride, 1) / math.sqrt(kernel.size),
            )
        space = [Extent(-(-n // stride), -(-n.most // stride)) for n in shape[2:]]
        return made, [shape[0], outputs, *space]

    def move_scan(self, x, shape):
        """No turn may amplify its carry, or rounding alone would grow past any tolerance."""
        if shape[0].most > 70:
            return x, shape
        gain = np.tanh(self.leaf(shape[1:]))
        mix = (
            np.tanh(self.leaf([shape[-1]] * 2)) / shape[-1]
            if len(shape) > 1 and shape[-1].most <= 140
            else None
        )

        def step(carry, item):
            return np.tanh(
                (carry * gain * 0.3 if mix is None else carry @ mix) + item
            ), carry - item

        last, stack = scan(step, gain, x, reverse=self.rng.random() < 0.5)
        return stack + last, shape

    def move_cond(self, x, shape):
        return cond(self.leaf(()) > 0, np.sin, lambda v: np.tanh(v) - v.mean(), x), shape

    def move_sort(self, x, shape):
        return x + np.sort(self.leaf(shape), self.axis(shape), stable=True), shape

    def build(self):
        """One of the values, and the last of them weighted at random, whose sum is the cost."""
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        values = [self.start()]
        for _ in range(self.rng.integers(1, 5)):
            values.append(
                self.choice(moves)(
                    *(values[-1] if self.rng.random() < 0.8 else self.choice(values))
                )
            )
        last = values[-1][0]
        return [self.choice(values)[0]], last * self.data.normal(size=last.shape).astype(last.dtype)


def most(shape):
    return math.prod(n.most for n in shape)


def replaced(shape, at, extent):
    return [*shape[:at], extent, *shape[at + 1 :]]


def results(hp, seed, sizes, run):
    """The values of a graph and its derivative by each leaf, all found as a training step would."""
    builder = Builder(hp, seed, sizes, np.random.default_rng([seed, run]))
    outputs, cost = builder.build()
    gradient = Gradient(hp, Computation([cost, *outputs]), 1, builder.leaves)
    values, deltas = gradient.find(Run(training=True), is_hot=False)
    return [*values, *(deltas[leaf] for leaf in builder.leaves if leaf in deltas)], gradient


def compare_over_sizes(seed, runs=4):
    """Gives how many runs were served by code whose sizes vary, and why any could not be."""
    rng = np.random.default_rng([seed, runs])
    ranges = [RANGES[at] for at in rng.integers(len(RANGES), size=rng.integers(1, 4))]
    reference, hp = (FACTORY.new(machine=each) for each in ("numpy", "native"))
    shared, failures = 0, []
    with varied_compiler(rng):
        for run in range(runs):
            sizes = [Extent(rng.integers(low, high + 1), high) for low, high in ranges]
            if rng.random() < 0.1:  # Equal by chance.
                sizes[-1] = Extent(min(sizes[0], sizes[-1].most), sizes[-1].most)
            if run == runs - 1 and rng.random() < 0.15:
                sizes[0] = Extent(rng.integers(2), sizes[0].most)
            try:
                expected, _ = results(reference, seed, sizes, run)
            except (ValueError, IndexError, ZeroDivisionError):
                assert (
                    min(sizes) <= 2
                )  # An axis that has been emptied has no maximum, and no index.
                continue
            # The first run only shows its sizes: other tests compare code for exact ones.
            waits = mock.patch.object(hp.executor.policy, "should_compile", return_value=run > 0)
            forbidden = mock.patch.object(
                job, "atomically", side_effect=AssertionError("interpreted")
            )
            with waits, forbidden if run else nullcontext():
                found, gradient = results(hp, seed, sizes, run)
            shared += isinstance(gradient.job().compiled(), SizedCall)
            family = gradient.job().family()
            failures = (family and family.variants.failures) or failures
            assert_alike(found, expected)
    return shared, failures


def assert_alike(found, expected):
    # A gradient that cancels to nothing keeps the rounding of its terms, which grows with their count.
    noise = math.sqrt(LARGEST)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        single = any(each.dtype == np.float32 for each in expected)
        limit = (2e-5 if single else 1e-12) * (
            np.abs(np.nan_to_num(theirs)).max(initial=1) + noise / 10
        )
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=limit)
