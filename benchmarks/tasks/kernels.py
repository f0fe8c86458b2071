"""Single kernels that large models lean on, each written once for all frameworks."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import numpy as np

from benchmarks.contenders import COMPILED, TORCH_EAGER
from benchmarks.harness.calling import CallTask
from benchmarks.tasks.families import Array, Library

Shape = tuple[int, ...]
Outputs = tuple[Array, ...]


@dataclass(frozen=True, kw_only=True)
class Kernel(CallTask):
    """A function's outputs, and the gradient of half their sum of squares by each float input."""

    function: Callable[..., Outputs]
    floats: tuple[Shape, ...]
    indices: tuple[tuple[int, Shape], ...] = ()
    """The inputs after the floats: each one's bound, and its shape."""

    @property
    def contenders(self) -> Mapping[str, str]:
        return {
            TORCH_EAGER: "torch.operations:operation",
            COMPILED: "dlplugins.operations:operation",
        }

    @property
    def differentiated(self) -> int:
        return len(self.floats)

    def inputs(self) -> tuple[np.ndarray, ...]:
        random = np.random.default_rng(0)
        return (
            *(random.standard_normal(shape, dtype=np.float32) for shape in self.floats),
            *(random.integers(bound, size=shape) for bound, shape in self.indices),
        )


@dataclass(frozen=True, kw_only=True)
class CacheWrite(CallTask):
    """Each call writes the next position of a cache that outlives it, and reads the one before."""

    positions: int
    heads: int = 8
    width: int = 64
    checked_calls: int = 3

    @property
    def contenders(self) -> Mapping[str, str]:
        return {TORCH_EAGER: "torch.kernels:write_cache", COMPILED: "dlplugins.kernels:write_cache"}

    def empty_cache(self) -> np.ndarray:
        return np.zeros((self.heads, self.positions, self.width), np.float32)

    def writes(self) -> Iterator[tuple[int, np.ndarray]]:
        rows = np.random.default_rng(0).standard_normal((3, self.heads, self.width), np.float32)
        return zip(cycle(range(1, self.positions)), cycle(rows))


def upsample(xp: Library, x: Array, weight: Array, stride: int) -> Outputs:
    return (xp.conv_transpose2d(x, weight, stride=stride, padding=stride // 2),)


def upsampling(channels: int, side: int, stride: int) -> Kernel:
    """The last layer of a fully convolutional network, whose kernel is twice its stride."""
    return Kernel(
        name=f"{channels} channels, {side}x{side} to {side * stride}x{side * stride}",
        function=partial(upsample, stride=stride),
        floats=((1, channels, side, side), (channels, channels, 2 * stride, 2 * stride)),
    )


def recur(xp: Library, hidden: Array, row: Array) -> tuple[Array, Array]:
    hidden = xp.tanh(hidden / 2 + row)
    return hidden, hidden


def before_the_loop(xp: Library, table: Array, start: Array, tokens: Array) -> Outputs:
    return (xp.scan(partial(recur, xp), start, xp.take_rows(table, tokens))[1],)


def inside_the_loop(xp: Library, table: Array, start: Array, tokens: Array) -> Outputs:
    def step(hidden: Array, rows: Array) -> tuple[Array, Array]:
        return recur(xp, hidden, xp.take_rows(table, rows))

    return (xp.scan(step, start, tokens)[1],)


def lookup(function: Callable[..., Outputs], rows: int = 50_000, length: int = 64) -> Kernel:
    batch_size, width = 32, 64
    return Kernel(
        name=f"{rows:,} rows, {function.__name__.replace('_', ' ')}",
        function=function,
        floats=((rows, width), (batch_size, width)),
        indices=((rows, (length, batch_size)),),
    )


def fill_carry(xp: Library, x: Array, start: Array) -> Outputs:
    def step(carry: tuple[Array, Array], item: tuple[Array, Array]) -> tuple[Outputs, None]:
        (history, hidden), (time, row) = carry, item
        hidden, _ = recur(xp, hidden, row)
        return (xp.set_row(history, time, hidden), hidden), None

    (history, _), _ = xp.scan(step, (xp.zeros_like(x), start), (xp.arange(len(x)), x))
    return (history,)


def filling(length: int) -> Kernel:
    return Kernel(name=f"{length:,} steps", function=fill_carry, floats=((length, 8, 32), (8, 32)))


def gather(xp: Library, nodes: Array, sources: Array) -> Outputs:
    return (xp.take_rows(nodes, sources),)


def segment_sum(xp: Library, messages: Array, targets: Array, nodes: int) -> Outputs:
    return (xp.add_rows(xp.zeros_like(messages[:nodes]), targets, messages),)


def pass_messages(xp: Library, nodes: Array, sources: Array, targets: Array) -> Outputs:
    return (xp.add_rows(xp.zeros_like(nodes), targets, xp.take_rows(nodes, sources)),)


def graph_kernels(nodes: int, edges: int, width: int = 64) -> list[Kernel]:
    size, ends = f"{nodes:,} nodes, {edges:,} edges", (nodes, (edges,))
    of_nodes, of_edges = ((nodes, width),), ((edges, width),)
    summing = partial(segment_sum, nodes=nodes)
    return [
        Kernel(name=f"gather, {size}", function=gather, floats=of_nodes, indices=(ends,)),
        Kernel(name=f"segment sum, {size}", function=summing, floats=of_edges, indices=(ends,)),
        Kernel(name=f"both, {size}", function=pass_messages, floats=of_nodes, indices=(ends, ends)),
    ]
