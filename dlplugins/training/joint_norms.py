"""Batch normalisation by the rows of all ranks, which exchange their moments as each pass goes.

Each exchange takes the one before as an operand, so that every rank makes them in one order, whichever
machine it runs on.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import lru_cache
from operator import is_not
from typing import Any

import numpy as np

from dlplugins.graph.arrays import Array
from dlplugins.graph.node import Node
from dlplugins.graph.op import CONSTANT, Deltas, Flags, Values, as_node, constant_value
from dlplugins.graph.op_types import Composite, Hosted, bundle
from dlplugins.graph.program import Program, flatten
from dlplugins.graph.spec import FLOAT64, DType, Spec, Value
from dlplugins.nn.normalization import MOMENT_OF_BATCH, NORM_IN_EITHER_MODE
from dlplugins.ops.batch_norm import batch_moments, by_batch, normalised, per_channel, rows_of
from dlplugins.ops.elementwise import cast, stop_gradient
from dlplugins.runtime.computation import Mode
from dlplugins.training.ranks import ranks
from dlplugins.training.rows import skeleton
from dlplugins.transforms.recomputing import recomputed


class Exchanges:
    """Those of one pass. `shares` are what each rank's loss counts for."""

    def __init__(self, shares: Sequence[float]) -> None:
        self.shares = np.array(shares)
        self._made: dict[str, Array] = {}

    def stacked(self, doing: str, own: Value) -> Array:
        """A rank that runs its pass again, to name why it failed, does not trouble the others."""
        if doing not in self._made:
            self._made[doing] = np.stack(ranks().gather(doing, lambda: np.asarray(own)))
        return self._made[doing]


exchanges: ContextVar[Exchanges] = ContextVar("exchanges")


def _stacked(own: Value, previous: Value, number: int) -> Value:
    return exchanges.get().stacked(f"in batch normalisation {number}", own)


def _unstacked(delta: Value, out: Value, number: int) -> Value:
    """This rank's part of every rank's delta, in the units of its own loss."""
    state, rank = exchanges.get(), ranks().rank
    deltas = state.stacked(f"going back through batch normalisation {number}", delta)[:, rank]
    return np.tensordot(state.shares / state.shares[rank], deltas, 1)


class _Exchange(Hosted):
    def backward(
        self, delta: Any, out: Value, operands: Values, wanted: Flags, **params: object
    ) -> Deltas:
        own = _going_back(delta, out, **params)
        return [own, np.broadcast_to(_zero_after(own), operands[1].shape) if wanted[1] else None]


def _zero_after(value: Value) -> Value:
    return value.sum() * 0


_going_back = Hosted(
    "moments' deltas", _unstacked, lambda x, _, number: Spec(x.shape[1:], x.dtype), listed=False
)
_exchange = _Exchange(
    "ranks' moments",
    _stacked,
    lambda x, _, number: Spec((ranks().count, *x.shape), x.dtype),
    listed=False,
)
_exchange.differentiable = True


def _own_moments(x: Value) -> Value:
    """The count, the mean and the variance of each channel."""
    mean, variance = (cast(each, FLOAT64).ravel() for each in batch_moments(x))
    return np.stack([np.ones_like(mean) * rows_of(x), mean, variance])


def _joint(moments: Value) -> tuple[Value, Value, Value]:
    """Those of all the rows, from each rank's."""
    counts, means, variances = moments[:, 0], moments[:, 1], moments[:, 2]
    count = counts.sum(0)
    mean = (counts * means).sum(0) / count
    return count, mean, (counts * (variances + (means - mean) * (means - mean))).sum(0) / count


def _normalised(x: Value, gain: Value, bias: Value, moments: Value, eps: float) -> Value:
    mean, variance = (per_channel(cast(each, x.dtype), x) for each in _joint(moments)[1:])
    return normalised(x, mean, 1 / np.sqrt(variance + eps), gain, bias)


def _observed(moments: Value, order: int, dtype: DType) -> Value:
    count, mean, variance = _joint(stop_gradient(moments))
    return cast(mean if order == 1 else variance * count / np.maximum(count - 1, 1), dtype)


_own, _norm, _statistic = (
    Composite(each, listed=False) for each in (_own_moments, _normalised, _observed)
)


@lru_cache(maxsize=1024)
def has_batch_norm(program: Program) -> bool:
    return any(
        op in (by_batch, NORM_IN_EITHER_MODE)
        or (op is recomputed and has_batch_norm(dict(params)["body"]))
        for op, _, params, _ in program.instructions
    )


class JointNorms:
    """Copies of a step's nodes, in which batch normalisation is by the rows of all ranks."""

    def __init__(self) -> None:
        self._copies: dict[Node, Node] = {}
        self._moments: dict[Node, Node] = {}
        self._last = as_node(0.0)

    def of(self, roots: Sequence[Node]) -> list[Node]:
        for node in flatten(roots).nodes:
            self._copy(node)
        first, *others = (self._copies[root] for root in roots)
        if self._moments:  # So that each pass makes every exchange, even one that only `aux` needs.
            first = as_node(first + cast(_zero_after(self._last), first.dtype))
        return [first, *others]

    def _copy(self, node: Node) -> None:
        if node in self._copies:
            return
        op, params = node.op, dict(node.params)
        operands = tuple(self._copies[each] for each in node.operands)
        if op is recomputed and has_batch_norm(body := params["body"]):
            inner = skeleton(body, node.operands)
            for each in inner:
                self._copy(each)
            made = Node(bundle, tuple(self._copies[inner[x]] for x in body.outputs), (), node.spec)
        elif is_by_batch(node, training=True):
            x, gain, bias = operands if op is by_batch else operands[1:4]
            given = x, gain, bias, self._moments_of(x)
            made = Node(_norm, given, (("eps", params["eps"]),), node.spec, node.origin)
        elif op is MOMENT_OF_BATCH and operands[0] in self._moments:
            own = (*node.params, ("dtype", node.dtype))
            made = Node(_statistic, (self._moments[operands[0]],), own, node.spec, node.origin)
        elif any(map(is_not, operands, node.operands)):
            made = object.__new__(type(node))
            Node.__init__(made, op, operands, node.params, node.spec, node.origin)
        else:
            made = node
        self._copies[node] = made

    def _moments_of(self, x: Node) -> Node:
        if x not in self._moments:
            own = Node(_own, (x,), (), _own.result((x,), ()))  # Plugins have seen the layer once.
            self._last = as_node(_exchange(own, self._last, number=len(self._moments) + 1))
            self._moments[x] = self._last
        return self._moments[x]


def is_by_batch(node: Node, training: bool) -> bool:
    """Whether it is a batch normalisation that uses no running statistics in that mode."""
    if node.op is not NORM_IN_EITHER_MODE:
        return node.op is by_batch
    mode = node.operands[0]
    source = constant_value(mode) if mode.op is CONSTANT else mode.source
    return bool(source.value(training=training) if isinstance(source, Mode) else source)
