"""Rewrites a program so that a pass shows the input and the delta of each product with a weight.

A body hands the input out as one more result. It also adds a *probe* of zeros to the product, which
comes in as one more operand, and whose delta is the product's.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from dlplugins.graph.node import Node, births
from dlplugins.graph.op import Op, as_node, filled, input_node
from dlplugins.graph.op_types import Composite, unbundled
from dlplugins.graph.program import Instruction, Program, flatten
from dlplugins.graph.spec import Spec, Value
from dlplugins.ops.batching import is_map
from dlplugins.ops.branches import branch, cond_op
from dlplugins.ops.elementwise import stop_gradient
from dlplugins.ops.indexing import gather, scatter_set
from dlplugins.ops.loops import scan_op
from dlplugins.ops.products import contract
from dlplugins.ops.repeats import while_op
from dlplugins.runtime.weight_views import CALLS, Body, View, Views, bodies, of_inputs, views_in

CONVOLUTIONS: dict[Op, Callable[..., Value | None] | None] = {}
"""Each may give its input's windows, as (batch, *space, *kernel.shape[1:])."""
Tags = tuple[int | str, ...]
"""For each axis, the weight's that it meets, or a name if it counts rows."""


class Layout(NamedTuple):
    """Of one use of a weight. The first `depth` axes are those of the loops and maps around it."""

    weight: int
    of_input: Tags
    of_delta: Tags
    depth: int = 0


class _Tap(NamedTuple):
    layout: Layout
    input: Node
    ran: Node
    """1 where the product was computed, with the first `depth` axes."""
    probe: Node
    """Outside any body, it is the product itself."""


class Tapped(NamedTuple):
    program: Program
    """It takes the probes last. After the slots asked for, it gives each use's input, and `ran`."""
    origins: list[int]
    """For each instruction, the slot that it comes from."""
    layouts: list[Layout]
    probes: list[int]
    missed: dict[int, str]
    """The weights with a use that cannot be shown, and what that use is."""


@lru_cache(maxsize=16)
def tapped(program: Program, is_weight: tuple[bool, ...], shown: tuple[int, ...]) -> Tapped:
    inputs, missed, ends = list(map(input_node, program.input_specs)), dict[int, str](), list[int]()
    tapper = _Tapper(missed, is_within=False)
    values = tapper.walk(of_inputs(program, is_weight), inputs, ends)
    roots = [values[slot] for slot in shown]
    taps = tapper.taps
    roots += [node for tap in taps for node in (tap.input, tap.ran)]
    probes = [tap.probe for tap in taps]
    new, nodes, _ = flatten(roots + probes, inputs + [x for x in probes if not x.operands])
    computed = sorted(set(range(len(program))).difference(program.input_slots))
    origins = [computed[bisect_left(ends, node.birth)] if node.operands else 0 for node in nodes]
    layouts, probed = [tap.layout for tap in taps], list(new.outputs[len(roots) :])
    return Tapped(
        Program(new.instructions, new.outputs[: len(roots)]), origins, layouts, probed, missed
    )


class _Tapper:
    """Builds a copy of one program, and gathers its taps."""

    def __init__(self, missed: dict[int, str], is_within: bool = True) -> None:
        self._missed, self._is_within = missed, is_within
        self.taps: list[_Tap] = []

    def walk(self, body: Body, inputs: Sequence[Node], ends: list[int] | None = None) -> list[Node]:
        """The node of each slot. `ends` gains the time at which each operation was done."""
        program, views = body[0], views_in(*body)

        def copy(slot: int, instruction: Instruction, operands: list[Node]) -> Node:
            node = Node(instruction[0], tuple(operands), *instruction[2:])
            if any(given := [views[each] for each in instruction[1]]):
                if node.op is contract:
                    node = self._product(node, given)
                elif node.op in CONVOLUTIONS:
                    node = self._convolution(node, given[1])
                elif inner := bodies(program, instruction, given):
                    node = self._opened(node, inner)
            if ends is not None:
                ends.append(next(births))
            return node

        return program.walk(inputs, copy)

    def _tap(self, node: Node, x: Value, view: View, of_input: Any, of_delta: Any) -> Node:
        around = [f"turn {at}" if axis is None else axis for at, axis in enumerate(view.around)]
        layout = Layout(view.weight, (*around, *of_input), (*around, *of_delta), len(around))
        probe = input_node(node.spec) if self._is_within else node
        self.taps.append(_Tap(layout, as_node(stop_gradient(x)), as_node(np.int64(1)), probe))
        return node + probe if self._is_within else node

    def _usable(self, views: Views, is_applied: bool = True) -> list[View]:
        views = tuple(view for view in views if len(view.axes) > 1)
        for view in (view for view in views if None not in view.axes[-2:]):
            if view.is_complex:
                self._missed[view.weight] = "it is in a product of complex numbers"
            elif view.is_picked and is_applied:
                self._missed[view.weight] = "its matrices are picked by indexing"
        return [view for view in views if view.is_exact and None not in view.axes]

    def _product(self, node: Node, views: Sequence[Views]) -> Node:
        labels, operands = dict(node.params)["labels"], node.operands
        for side in (0, 1):
            for view in self._usable(views[side], is_applied=side == 1):
                axes = dict(zip(labels[side], view.axes, strict=True))
                tags = ([axes.get(x, x) for x in labels[at]] for at in (1 - side, 2))
                node = self._tap(node, operands[1 - side], view, *tags)
        return node

    def _convolution(self, node: Node, views: Views) -> Node:
        windows_of, operands, params = CONVOLUTIONS[node.op], node.operands, dict(node.params)
        batch, *space = map(str, range(node.ndim - 1))
        for view in self._usable(views):
            if windows_of and (windows := windows_of(*operands, **params)) is not None:
                tags = [batch, *space, *view.axes[1:]], [batch, view.axes[0], *space]
                node = self._tap(node, windows, view, *tags)
        return node

    def _opened(self, node: Node, inner: list[Body]) -> Node:
        op = node.op
        is_construct = op in (cond_op, scan_op, while_op) or op in CALLS or is_map(op)
        if not is_construct and isinstance(op, Composite) and not op.has_own_derivative:
            count, values = len(self.taps), self.walk(inner[0], node.operands)
            return values[inner[0][0].outputs[0]] if len(self.taps) > count else node
        traced = [_traced(body, self._missed) for body in inner]
        taps = [tap for each in traced for tap in each.taps]
        if not is_construct:
            reason = f"it is applied within `{op}`, which has a `backward` of its own"
            self._missed |= {tap.layout.weight: reason for tap in taps}
        # With no `max_steps`, no delta comes back through a loop.
        if not (taps and is_construct and dict(node.params).get("max_steps", True)):
            return node
        whole, probes = _REBUILDS.get(op, _call if op in CALLS else _map)(node, *traced)
        first = len(traced[0].outputs)
        parts = list(map(as_node, unbundled(whole, first + 2 * len(taps))[first:]))
        self.taps += map(_Tap, [tap.layout for tap in taps], parts[::2], parts[1::2], probes)
        return as_node(whole)


class _Traced(NamedTuple):
    """A body on placeholders."""

    inputs: list[Node]
    outputs: list[Node]
    taps: list[_Tap]

    @property
    def shown(self) -> list[Node]:
        return [node for tap in self.taps for node in (tap.input, tap.ran)]

    @property
    def probes(self) -> list[Node]:
        return [tap.probe for tap in self.taps]

    def program(self, probes_at: int | None = None) -> Program:
        at = len(self.inputs) if probes_at is None else probes_at
        inputs = [*self.inputs[:at], *self.probes, *self.inputs[at:]]
        return flatten(self.outputs + self.shown, inputs).program


def _traced(body: Body, missed: dict[int, str]) -> _Traced:
    inputs, tapper = list(map(input_node, body[0].input_specs)), _Tapper(missed)
    values = tapper.walk(body, inputs)
    return _Traced(inputs, [values[slot] for slot in body[0].outputs], tapper.taps)


# Each of these gives the construct with its taps' results last, and its probes.
_Rebuilt = tuple[Value, list[Node]]


def _stacks(nodes: Sequence[Node], length: int) -> list[Node]:
    return [input_node(Spec((length, *node.shape), node.dtype)) for node in nodes]


def _zeros(nodes: Sequence[Node]) -> list[Node]:
    return [as_node(filled(node.spec, 0)) for node in nodes]


def _call(node: Node, body: _Traced) -> _Rebuilt:
    return node.op(*node.operands, *body.probes, body=body.program()), body.probes


def _map(node: Node, body: _Traced) -> _Rebuilt:
    params = dict(node.params)
    probes = _stacks(body.probes, params["size"])
    params |= {"body": body.program(), "mapped": (*params["mapped"], *[True] * len(probes))}
    return node.op(*node.operands, *probes, **params), probes


def _scan(node: Node, body: _Traced) -> _Rebuilt:
    params = dict(node.params)
    at, probes = params["carries"], _stacks(body.probes, params["length"])
    params |= {"body": body.program(at), "sequences": params["sequences"] + len(probes)}
    return scan_op(*node.operands[:at], *probes, *node.operands[at:], **params), probes


def _cond(node: Node, then: _Traced, otherwise: _Traced) -> _Rebuilt:
    probes, (test, *operands) = then.probes + otherwise.probes, node.operands
    outputs = (
        then.outputs + then.shown + _zeros(otherwise.shown),
        otherwise.outputs + _zeros(then.shown) + otherwise.shown,
    )
    inputs = [side.inputs + probes for side in (then, otherwise)]
    return branch(test, operands + probes, inputs, outputs), probes


def _while(node: Node, body: _Traced) -> _Rebuilt:
    most, at, turn = dict(node.params)["max_steps"], len(body.outputs), body.inputs[1]
    probes, stacks = _stacks(body.probes, most), _stacks(body.shown, most)
    results = body.program()(*body.inputs, *(gather(probe, turn) for probe in probes))
    results[at:] = [
        scatter_set(stack, as_node(row)[None], turn[None], is_distinct=True)
        for stack, row in zip(stacks, results[at:], strict=True)
    ]
    inputs = [*body.inputs[:at], *stacks, *body.inputs[at:], *probes]
    program = flatten(list(map(as_node, results)), inputs).program
    operands = [*node.operands[:at], *_zeros(stacks), *node.operands[at:], *probes]
    return while_op(*operands, body=program, max_steps=most), probes


_REBUILDS: dict[Op, Callable[..., _Rebuilt]] = {scan_op: _scan, cond_op: _cond, while_op: _while}
