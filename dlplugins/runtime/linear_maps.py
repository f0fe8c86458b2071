"""What each linear layer takes in a pass, and the delta that comes back to it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dlplugins.graph.spec import Value
from dlplugins.ops.elementwise import cast
from dlplugins.runtime.tapping import Layout, Tags


@dataclass(frozen=True)
class LinearMap:
    """One use of a weight, which is taken as the matrix (first axis, the rest). It adds
    `inputs.mT @ deltas` to that matrix's delta. For a stack, each array starts with its members.
    """

    weight: Any
    inputs: Value = field(repr=False)
    """A row for each example, token, window or turn."""
    deltas: Value = field(repr=False)
    """The derivative of the loss by the outputs of those rows."""
    count: Value = field(repr=False)
    """How many of the rows were computed. Those of a turn or a branch not taken are zeros."""
    is_transposed: bool
    """Whether the outputs are the first axis, as in a kernel. It then adds the transpose."""


class LinearMaps(list[LinearMap]):
    """The uses of the trained weights in one pass."""

    def __init__(self, member_axes: Callable[[Any], Sequence[int]]) -> None:
        self._member_axes = member_axes
        self.missed: dict[Any, str] = {}
        """The weights that have a use which cannot be listed, each with the reason."""

    def restart(self, missed: dict[Any, str]) -> None:
        self[:], self.missed = [], missed

    def add(self, weight: Any, layout: Layout, x: Value, ran: Value, delta: Value) -> None:
        """Unless it is no layer's product: one that takes an axis, and gives the others."""
        members, around = list(self._member_axes(weight)), layout.of_input[: layout.depth]
        if any(isinstance(tag, int) and tag not in members for tag in around):
            self.missed[weight] = "it is mapped along an axis that is not its members'"
            return
        own = [axis for axis in range(weight.ndim) if axis not in members]
        taken, given = ([axis for axis in own if axis in tags] for tags in layout[1:3])
        if not (taken and given) or [own[:1], own[1:]] not in ([taken, given], [given, taken]):
            return
        rows = [tag for tag in layout.of_delta if isinstance(tag, str)]
        stack = tuple(weight.shape[axis] for axis in members)
        inputs, deltas = (
            cast(_grouped(value, tags, stack, members, rows, features), weight.dtype)
            for value, tags, features in (
                (x, layout.of_input, taken),
                (delta, layout.of_delta, given),
            )
        )
        turns = _grouped(ran, around, stack, members, [tag for tag in rows if tag in around], [])
        count = turns.sum((-2, -1)) * (inputs.shape[-2] // max(turns.shape[-2], 1))
        self.append(LinearMap(weight, inputs, deltas, count, given == own[:1]))


def _grouped(x: Value, tags: Tags, stack: tuple[int, ...], *groups: Sequence[int | str]) -> Value:
    """As (*members, rows, features), from those three groups of tags. Members may share it."""
    extents = dict(zip(tags, np.shape(x), strict=True))
    x = np.transpose(x, [tags.index(tag) for group in groups for tag in group if tag in tags])
    sides = [math.prod(extents[tag] for tag in group) for group in groups[1:]]
    x = x.reshape((*(extents.get(tag, 1) for tag in groups[0]), *sides))
    return np.broadcast_to(x, (*stack, *sides)) if stack else x
