"""Rewrites naive spellings, such as `log(sigmoid(x))`, into stable ones as their nodes are built."""

from collections.abc import Callable

import numpy as np

from dlplugins.graph.dispatch import implements
from dlplugins.graph.node import Node
from dlplugins.graph.op import Op, as_input, as_node, written_number
from dlplugins.graph.op_types import pick
from dlplugins.graph.spec import Value
from dlplugins.ops.activations import log_softmax, logsumexp, sigmoid, softmax, softplus
from dlplugins.ops.elementwise import add, exp, expm1, log, log1p, subtract
from dlplugins.ops.linalg.polar import as_polar
from dlplugins.ops.linalg.spectral_functions import as_spectral
from dlplugins.ops.products import matmul
from dlplugins.ops.reductions import total

# The stable form, and the nodes of the naive one that it skips.
Rewrite = tuple[Value, tuple[Node, ...]] | None


def _is_one(x: Value) -> bool:
    """Whether `x` is a literal 1. A weight or an argument that happens to be 1 is not."""
    number = written_number(x) if isinstance(x, Node) else x
    return isinstance(number, int | float | np.number) and number == 1


def _of(x: Value, op: Op) -> Node | None:
    """The first operand of `x`, if `op` made it from floats. Under a layer, it must be a layer too."""
    if isinstance(x, Node) and x.op is op and x.operands[0].spec[1:] == x.spec[1:]:
        return x.operands[0] if x.dtype.kind == "f" and not x.spec.weak else None
    return None


def _stable_log1p(x: Value) -> Rewrite:
    inner = _of(x, exp)
    return None if inner is None else (softplus(inner), (as_node(x),))


def _stable_log(x: Node) -> Rewrite:
    if (inner := _of(x, sigmoid)) is not None:
        return -softplus(-inner), (x,)
    if (inner := _of(x, softmax)) is not None:
        return log_softmax(inner, **dict(x.params)), (x,)
    if (terms := _of(x, total)) is not None and (inner := _of(terms, exp)) is not None:
        return logsumexp(inner, **dict(x.params)), (x, terms)
    if x.op in (add, subtract) and x.dtype.kind == "f":
        one, other = x.operands[::-1] if x.op is add and _is_one(x.operands[1]) else x.operands
        if not _is_one(one) or other.spec != x.spec:
            return None
        if x.op is subtract:
            inner = _of(other, sigmoid)
            return (log1p(-other), (x,)) if inner is None else (-softplus(inner), (x, other))
        stable, skipped = _stable_log1p(other) or (log1p(other), ())
        return stable, (x, *skipped)
    return None


def _stable_difference(a: Value, b: Value) -> Rewrite:
    if (inner := _of(a, exp)) is not None and _is_one(b):
        return expm1(inner), (as_node(a),)
    if (inner := _of(b, exp)) is not None and _is_one(a):
        return 0 - expm1(inner), (as_node(b),)
    return None


def _stable_product(a: Value, b: Value) -> Rewrite:
    if isinstance(a, Node) and a.op is pick and isinstance(b, Node) and b.op is pick:
        stable = as_polar(a, b)
        return None if stable is None else (stable, (a, b))
    return as_spectral(a, b) if isinstance(a, Node) and isinstance(b, Node) else None


def _stabilised(op: Op, rewrite: Callable[..., Rewrite]) -> Callable[..., Value]:
    def build(*operands: Value) -> Value:
        found = rewrite(*operands)
        if found is None:
            return op(*operands)
        stable, skipped = as_node(found[0]), found[1]
        nodes = tuple(map(as_input, operands))
        naive = Node(op, nodes, (), op.result(nodes, ()))
        if stable.spec != naive.spec:
            return op(*operands)
        stable.written_as = (naive, skipped)
        return stable

    return build


implements(np.log)(_stabilised(log, _stable_log))
implements(np.log1p)(_stabilised(log1p, _stable_log1p))
implements(np.subtract)(_stabilised(subtract, _stable_difference))
implements(np.matmul)(_stabilised(matmul, _stable_product))
