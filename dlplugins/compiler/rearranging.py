"""Rewrites that depend on all the uses of a value, and the order in which a program is lowered."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

from toolz import groupby

from dlplugins.compiler.signs import hides_signs
from dlplugins.graph.node import Node
from dlplugins.graph.op import Op, as_node, input_node
from dlplugins.graph.op_types import bundle, pick, unbundled
from dlplugins.graph.program import Program, as_built, flatten, flatten_in_order
from dlplugins.graph.sizes import hint
from dlplugins.graph.spans import whole
from dlplugins.ops import shapes
from dlplugins.ops.indexing import ROW_UPDATES, gather
from dlplugins.ops.linalg.spectra import VALUES_ALONE, eigh, eigh_of_any_signs
from dlplugins.ops.loops import scan_op
from dlplugins.ops.products import contract

_STORED_ONCE_FROM = 1 << 18
"""In elements. A smaller value is quicker to read where it has no gaps."""


def rearranged(outputs: list[Node], inputs: list[Node]) -> Program:
    """The program of a graph of primitives."""
    nodes = as_built(outputs, inputs)
    uses = Counter([*outputs, *(operand for node in nodes for operand in node.operands)])
    scans = groupby(_loop_of, (node for node in nodes if node.op is scan_op))
    alike = {group[0]: group for group in scans.values() if len(group) > 1}
    new: dict[Node, Node] = {}
    merged: set[Node] = set()
    for node in (each for each in nodes if each not in merged):
        operands = tuple([new.get(operand, operand) for operand in node.operands])
        if node in alike:
            new.update(zip(alike[node], _as_one_scan(alike[node], operands), strict=True))
            merged.update(alike[node])
        elif (
            node.op is shapes.select and operands[0].op is contract and uses[node.operands[0]] == 1
        ):
            new[node] = _narrowed(operands[0], dict(node.params)["region"])
        elif operands and operands[0].op is bundle and node.operands[0] in merged:
            new[node] = operands[0].operands[dict(node.params)["part"]]
        elif node.op is pick and uses[node.operands[0]] == 1 and (alone := _alone(node)):
            new[node] = as_node(alone(*operands[0].operands))
        elif node.op is eigh and hides_signs(node, nodes, outputs):
            new[node] = as_node(eigh_of_any_signs(*operands))
        elif new:
            new[node] = Node(node.op, operands, node.params, node.spec) if operands else node
        if node.op is shapes.embed and hint(node.size) >= _STORED_ONCE_FROM:
            new.update(_read_from_padded(node, new.get(node, node), uses))
    if new:
        outputs = [new.get(output, output) for output in outputs]
        nodes = as_built(outputs, inputs)
    return flatten_in_order(_reads_before_updates(nodes), outputs, inputs).program


def _alone(part: Node) -> Op | None:
    return VALUES_ALONE.get((part.operands[0].op, dict(part.params)["part"]))


def _narrowed(product: Node, region: shapes.Region) -> Node:
    """Where only part of a product is used, computes that."""
    labels, factors = dict(product.params)["labels"], []
    spans = dict(zip(labels[2], region, strict=True))
    for factor, own in zip(product.operands, labels, strict=False):
        part = tuple(map(spans.get, own, map(whole, factor.shape)))
        factors.append(shapes.select(factor, region=part))
    return as_node(contract(*factors, labels=labels))


def _read_from_padded(embed: Node, padded: Node, uses: Counter[Node]) -> dict[Node, Node]:
    """Once a computed value has been padded, later uses read it from there, and it is stored once."""
    region, source = dict(embed.params)["region"], embed.operands[0]
    chain = [source]
    while _can_undo(chain[-1], embed):
        chain.append(chain[-1].operands[0])
    is_reused = any(uses[each] > 1 for each in chain)
    if not (is_reused and chain[-1].operands and all(span.step == 1 for span in region)):
        return {}
    views = {source: as_node(shapes.select(padded, region=region))}
    for view, operand in pairwise(chain):
        (undone,) = view.op.backward(views[view], view, [operand], [True], **dict(view.params))
        views[operand] = as_node(undone)
    return views


def _can_undo(view: Node, embed: Node) -> bool:
    """A reshape that joined padded axes would need a copy."""
    if view.op is not shapes.reshape or view is not embed.operands[0]:
        return view.op is shapes.transpose
    padded = [axis for axis, extent in enumerate(view.shape) if extent != embed.shape[axis]]
    leading = max(padded, default=0) + 1
    return view.shape[:leading] == view.operands[0].shape[:leading]


def _loop_of(scan: Node) -> tuple[object, ...]:
    """All that decides a scan's carries. A derivative's copy differs only in what it stacks."""
    params = dict(scan.params)
    body = params.pop("body")
    inputs = list(map(input_node, body.input_specs))
    carried = flatten(list(map(as_node, body(*inputs)[: params["carries"]])), inputs).program
    return *map(id, scan.operands), carried, *params.items()


def _as_one_scan(scans: Sequence[Node], operands: Sequence[Node]) -> Iterator[Node]:
    """For each scan a bundle of its results, from one loop that stacks what any of them does."""
    params = dict(scans[0].params)
    carries, inputs = params["carries"], list(map(input_node, params["body"].input_specs))
    made: dict[tuple[object, ...], Node] = {}

    def results(body: Program) -> list[Node]:
        nodes = body.walk(
            inputs,
            lambda _, at, given: made.setdefault(
                (at[0], *map(id, given), at[2]), Node(at[0], tuple(given), *at[2:])
            ),
        )
        return [nodes[slot] for slot in body.outputs]

    each = [results(dict(scan.params)["body"]) for scan in scans]
    stacked = list(dict.fromkeys(node for own in each for node in own[carries:]))
    body = flatten([*each[0][:carries], *stacked], inputs).program
    parts = unbundled(scan_op(*operands, **params | {"body": body}), len(body.outputs))
    stacks = dict(zip(stacked, parts[carries:], strict=True))
    return (as_node(bundle(*parts[:carries], *map(stacks.__getitem__, x[carries:]))) for x in each)


def _viewed(node: Node) -> Node:
    while node.op in shapes.VIEWS:
        node = node.operands[0]
    return node


def _reads_before_updates(nodes: Sequence[Node]) -> Iterator[Node]:
    """Rows are taken from an array before any are changed, so that it can be changed in place."""
    lookups = groupby(lambda x: _viewed(x.operands[0]), (x for x in nodes if x.op is gather))
    for node in nodes:
        if node.op in ROW_UPDATES:
            yield from lookups.get(_viewed(node.operands[0]), ())
        yield node
