"""Shortens each Fourier transform to the frequencies that are used, and to the terms that are not 0.

A spectral layer keeps a few low frequencies, and pads them again with zeros. Its transforms are
then thin matrix products. Both facts are boxes that start at the origin, each held as a shape.
"""

from itertools import accumulate

from dlplugins.graph.node import Node
from dlplugins.graph.op import CONSTANT, as_node
from dlplugins.graph.op_types import Elementwise, pick
from dlplugins.graph.program import as_built
from dlplugins.graph.sizes import varies
from dlplugins.graph.spans import whole
from dlplugins.graph.spec import Shape, Value, parts_of
from dlplugins.ops import elementwise, shapes
from dlplugins.ops.dft import Transform, dft

_Boxes = dict[Node, Shape]


def pruned(outputs: list[Node], inputs: list[Node]) -> list[Node]:
    nodes = as_built(outputs, inputs)
    if not any(node.op is dft for node in nodes):
        return outputs
    filled: _Boxes = {}
    for node in nodes:
        filled[node] = _filled(node, [filled[operand] for operand in node.operands])
    used = {node: _shape(node) for node in outputs}
    reads: dict[Node, list[Shape]] = {}
    for node in reversed([each for each in nodes if each.operands]):
        reads[node] = _read(node, used[node], filled)
        for operand, box in zip(node.operands, reads[node], strict=True):
            used[operand] = _around([box, used.get(operand, box)], _shape(operand))
    new = {node: node for node in nodes}
    for node in (each for each in nodes if each.operands):
        operands = [new[operand] for operand in node.operands]
        new[node] = as_node(_shrunk(node, used[node], operands, reads[node]))
    return [new[node] for node in outputs]


def _shape(node: Node) -> Shape:
    return next((part.shape for part in parts_of(node.spec)), ())


def _around(boxes: list[Shape], shape: Shape) -> Shape:
    """The box that holds them all. An axis whose extent varies is always taken whole."""
    ends = zip(shape, *boxes, strict=True)
    return tuple(n if varies(n, *each) else min(n, max(each)) for n, *each in ends)


def _with(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _transform(node: Node) -> Transform:
    transform: Transform = dict(node.params)["transform"]
    return transform


def _ends(region: shapes.Region, shape: Shape) -> Shape:
    """The box that holds a region."""
    pairs = zip(region, shape, strict=True)
    ends = (max(x[0], x[-1]) + 1 if type(x) is range and x else n for x, n in pairs)
    return _around([tuple(ends)], shape)


def _filled(node: Node, boxes: list[Shape]) -> Shape:
    """The box outside which it is zero."""
    op, shape, params = node.op, _shape(node), dict(node.params)
    is_level = all(_shape(each) == shape for each in node.operands)
    if op is CONSTANT and not any(params["data"]):
        return _around([(0,) * len(shape)], shape)
    if op is shapes.embed:
        return _ends(params["region"], shape)
    if op is pick and node.operands[0].op is dft:
        return boxes[0]
    if op is dft:
        axis = _transform(node).axis
        return _with(_around(boxes, _shape(node.operands[0])), axis, shape[axis])
    if op in (elementwise.add, elementwise.where) and is_level:
        return _around(boxes[-2:], shape)
    if op is elementwise.astype:
        return boxes[0]
    if op is shapes.concatenate and not varies(shape[axis := params["axis"]]):
        starts = accumulate((each.shape[axis] for each in node.operands), initial=0)
        pairs = zip(boxes, starts, strict=False)
        ends = [_with(box, axis, start + box[axis]) for box, start in pairs if 0 not in box]
        return _around(ends, shape) if ends else shape
    return shape


def _is_shrinkable(node: Node) -> bool:
    is_transformed = node.op is dft or (node.op is pick and node.operands[0].op is dft)
    return is_transformed or (isinstance(node.op, Elementwise) and not node.op.takes_complex)


def _read(node: Node, used: Shape, filled: _Boxes) -> list[Shape]:
    """The box that it needs of each operand, if only `used` of it is needed."""
    whole_shapes = [_shape(each) for each in node.operands]
    if node.op is shapes.select:
        return [_ends(dict(node.params)["region"], whole_shapes[0])]
    if node.op is dft:
        axis = _transform(node).axis
        terms = max(1, *(filled[each][axis] for each in node.operands))
        return [_with(used, axis, terms)] * len(whole_shapes)
    if _is_shrinkable(node):
        return [_around([used[len(used) - len(shape) :]], shape) for shape in whole_shapes]
    return whole_shapes


def _cut(node: Node, box: Shape) -> Value:
    if _shape(node) == box:
        return node
    if node.op is shapes.embed:
        region = dict(node.params)["region"]
        if region == tuple(map(whole, box)):
            return node.operands[0]
        if _around([box, _ends(region, node.shape)], node.shape) == box:
            return shapes.embed(*node.operands, shape=box, region=region)
    return shapes.select(node, region=tuple(map(whole, box)))


def _shrunk(node: Node, used: Shape, operands: list[Node], reads: list[Shape]) -> Value:
    """A node that agrees with `node` within `used`, and may be no larger."""
    params = dict(node.params)
    if node.op is dft:
        transform = _transform(node)
        params["transform"] = transform._replace(length=used[transform.axis])
    if node.op is pick and _is_shrinkable(node):
        return pick(*operands, **params)
    if _is_shrinkable(node) and (node.op is dft or used != node.shape):
        return node.op(*map(_cut, operands, reads), **params)
    return Node(node.op, tuple(operands), node.params, node.spec)
