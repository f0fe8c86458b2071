"""Takes complex values out of a program, so that no backend meets one.

Work on them is on their parts already. What is left lies at the borders: inputs, outputs, and what
loops and branches hand on. There each becomes the pairs of floats that it is in memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dlplugins.graph.node import Node
from dlplugins.graph.op import CONSTANT, Op, as_node, input_node
from dlplugins.graph.op_types import Hosted
from dlplugins.graph.program import Program, as_built, flatten_in_order
from dlplugins.graph.spec import Bundle, Result, Spec, Value, is_complex, paired, parts_of
from dlplugins.ops import shapes
from dlplugins.ops.complex_parts import as_pairs, from_pairs, imag, joined, real, real_view
from dlplugins.ops.dft import dft
from dlplugins.ops.elementwise import cast

KEPT_WHOLE = frozenset([dft, as_pairs, from_pairs])
"""The composites that are inlined only after `pruned` and `on_pairs` have seen them."""


def is_involved(node: Node) -> bool:
    return node.op in KEPT_WHOLE or any(map(is_complex, parts_of(node.spec)))


def _stretched(part: Value, spec: Spec) -> Value:
    return part if spec.weak else shapes.broadcast(cast(part, spec.dtype), shape=spec.shape)


def _known_part(at: int, node: Node, z: Node) -> Value | None:
    if z.op is CONSTANT:
        params = dict(z.params)
        data = np.frombuffer(params["data"], node.dtype)[at::2].tobytes()
        own = (("data", data), ("stored", params["stored"]), ("spec", node.spec))
        return Node(CONSTANT, (), own, node.spec)
    return _stretched(z.operands[at], node.spec) if z.op is joined else None


def _rejoined(node: Node, re: Node, im: Node) -> Node | None:
    is_whole = re.op is real and im.op is imag and re.operands[0] is im.operands[0]
    return re.operands[0] if is_whole else None


REWRITES: dict[Op, Callable[..., Value | None]] = {
    real: partial(_known_part, 0),
    imag: partial(_known_part, 1),
    joined: _rejoined,
}


def on_pairs(outputs: list[Node], inputs: list[Node]) -> Program:
    """The bodies of its loops and branches have been through this already."""
    new = {node: input_node(paired(node.spec)) for node in inputs}
    for node in as_built(outputs, inputs):
        if node not in new:
            new[node] = as_node(_on_pairs(node, *(new[operand] for operand in node.operands)))
    roots, given = [new[node] for node in outputs], [new[node] for node in inputs]
    return flatten_in_order(as_built(roots, given), roots, given).program


def _on_pairs(node: Node, *operands: Node) -> Value:
    op, spec = node.op, node.spec
    if op is as_pairs or op is from_pairs:
        return operands[0]
    if op is real or op is imag:
        part = as_node(shapes.sliced(operands[0], node.ndim, slice(op is imag, 1 + (op is imag))))
        return Node(shapes.reshape, (part,), (("shape", spec.shape),), spec)  # It may be weak.
    if op is joined:
        each = Spec(spec.shape, paired(spec).dtype)
        return np.stack([_stretched(part, each) for part in operands], -1)
    if op is CONSTANT and is_complex(spec):
        (_, data), (_, stored), _ = node.params
        params = (("data", data), ("stored", (*stored, 2)), ("spec", paired(spec)))
        return Node(CONSTANT, (), params, paired(spec))
    if isinstance(op, Hosted) and any(map(is_involved, (node, *node.operands))):
        op = _hosted_on_pairs(op, [each.spec for each in node.operands])
    new = Bundle(tuple(map(paired, spec.parts))) if isinstance(spec, Bundle) else paired(spec)
    return Node(op, operands, node.params, new)


def _hosted_on_pairs(op: Hosted, specs: list[Spec]) -> Hosted:
    """The user's Python is still given complex arrays."""

    def restored(value: Value, spec: Spec) -> Any:
        value = from_pairs(value) if is_complex(spec) else value
        return complex(value) if is_complex(spec) and spec.weak else value

    def evaluate(*given: Value, **params: object) -> Result:
        result = op.evaluate(*map(restored, given, specs), **params)
        return tuple(map(real_view, result)) if isinstance(result, tuple) else real_view(result)

    hosted = Hosted(op.name, evaluate, None, listed=False)
    hosted.is_users = op.is_users
    return hosted
