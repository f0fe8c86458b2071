"""A layer's graph, as DOT text and as a picture."""

import html
from collections.abc import Sequence

from dlplugins.core.errors import ArgumentError
from dlplugins.core.extras import import_extra
from dlplugins.core.trees import flatten_tree
from dlplugins.graph.display import number_in
from dlplugins.graph.node import Node
from dlplugins.graph.op import INPUT
from dlplugins.graph.program import flatten
from dlplugins.graph.spec import Spec

_MOST_DRAWN = 1000
_STYLE = (
    "  graph [ranksep=0.22, nodesep=0.2, pad=0.1];",
    '  node [shape=box, style="rounded,filled", color="#8c959f", fillcolor=white, width=0.3,',
    '    height=0.3, margin="0.1,0.04", fontname="Helvetica,Arial,sans-serif", fontsize=10];',
    '  edge [color="#6e7781", arrowsize=0.6];',
)
_NAMED_LEAF, _OTHER_LEAF = ', color="#1f77b4", fillcolor="#dcebf7"', ', fillcolor="#eff1f3"'


class Drawing(str):
    """SVG text, which a notebook shows as a picture."""

    def _repr_svg_(self) -> str:
        return str(self)

    def __repr__(self) -> str:
        return "<Drawing of a graph>"


def draw(layer: object) -> Drawing:
    """The graph of a layer, or of a tree of them, laid out by Graphviz. It computes no value."""
    graph = import_extra("pygraphviz", "Drawing a graph").AGraph(string=to_dot(layer))
    if len(graph) > _MOST_DRAWN:
        raise ArgumentError(
            f"The graph has {len(graph):,} nodes, and `draw` takes at most {_MOST_DRAWN:,}. "
            "Draw a part of it, or give `to_dot(layer)` to Graphviz yourself."
        )
    return Drawing(graph.draw(format="svg", prog="dot").decode())


def to_dot(layer: object) -> str:
    """The graph of a layer, or of a tree of them, in Graphviz's DOT language."""
    roots = flatten_tree(layer)[0]
    if not all(isinstance(root, Node) for root in roots):
        raise ArgumentError(f"`to_dot` takes layers, not {layer!r}.")
    program, nodes, _ = flatten(roots)
    lines = ["digraph {", *_STYLE]
    for slot, (op, operands, _, spec) in enumerate(program.instructions):
        node = nodes[slot]
        name = [node.name] if node.describe() else []  # type: ignore[attr-defined]
        parts = name + [op.name] * (op is not INPUT or not name)
        parts += [str(spec)] * isinstance(spec, Spec)
        if not name and (number := number_in(node)):
            parts = [number]
        style = "" if operands else _NAMED_LEAF if name else _OTHER_LEAF
        lines.append(f'  n{slot} [label="{_label(parts)}"{style}];')
        lines += [f"  n{operand} -> n{slot};" for operand in operands]
    return "\n".join([*lines, "}"]) + "\n"


def _label(parts: Sequence[str]) -> str:
    """Graphviz reads both backslash escapes and HTML entities in a label."""
    escaped = (html.escape(x, quote=False).replace("\\", "\\\\").replace('"', '\\"') for x in parts)
    return "\\n".join(" ".join(part.splitlines()) for part in escaped)
