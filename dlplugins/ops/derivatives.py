"""Derivatives as layers."""

from typing import Any

from dlplugins.core.trees import flatten_tree, unflatten_tree
from dlplugins.graph.op import as_value
from dlplugins.ops import elementwise
from dlplugins.ops.loops import is_data


def stop_gradient(x: Any) -> Any:
    """The value of `x`, which may be a tree, with no derivative."""
    leaves, structure = flatten_tree(x, is_data)
    return unflatten_tree(structure, [elementwise.stop_gradient(as_value(leaf)) for leaf in leaves])
