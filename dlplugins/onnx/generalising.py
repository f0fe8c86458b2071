"""Makes one graph in `Size`s from traces at several sizes.

Every spec is inferred again from the inputs' free axes. A number that differs between the traces
must be a size that is known by then, since a file has only its inputs' extents to compute it from.
"""

import math
from collections.abc import Sequence
from typing import Any

from dlplugins.core.errors import DLPluginsError
from dlplugins.core.origins import Origin
from dlplugins.graph.node import Node
from dlplugins.graph.op import CONSTANT, INPUT, OPERATIONS, as_node, input_node
from dlplugins.graph.op_types import identity
from dlplugins.graph.program import Program, flatten
from dlplugins.graph.sizes import NeedsValueError, varies
from dlplugins.graph.skeleton import SIZED_PARAMETERS
from dlplugins.graph.spans import length_of, span
from dlplugins.graph.spec import Spec, parts_of
from dlplugins.onnx.axes import FreeAxes, described, distance
from dlplugins.onnx.constants import built, is_same
from dlplugins.onnx.known import KnownSizes
from dlplugins.onnx.replaying import MismatchError, Replay
from dlplugins.onnx.tracing import Trace, array_of
from dlplugins.onnx.watching import Tape
from dlplugins.ops.checks import guarded
from dlplugins.ops.einsum import einsum
from dlplugins.ops.shapes import reshape, select

_WATCH = OPERATIONS["watch"]  # A file logs nothing.


def _needed(program: Program) -> set[int]:
    needed = {*program.outputs, *program.input_slots}
    for slot, (op, slots, _, _) in reversed(list(enumerate(program.instructions))):
        if slot in needed:
            needed.update(slots[:1] if op is _WATCH else slots)
    return needed


def _common(values: Sequence[Any], origin: Origin | None = None) -> Any:
    if not all(each is values[0] or each == values[0] for each in values):
        raise MismatchError(None, origin)
    return values[0]


class Generalisation:
    """Its `roots` give every trace, and hold for as long as the guards of `env` do."""

    def __init__(
        self,
        traces: Sequence[Trace],
        tapes: Sequence[Tape],
        inputs: list[Node],
        env: FreeAxes,
        ends: bool,
    ) -> None:
        self._env, self._ends = env, ends
        self.known = KnownSizes(env, [each.point for each in traces])
        self.replay = Replay(tapes, self.known)
        self._origin: Origin | None = None
        _common([each.output_names for each in traces])
        _common([len(each.leaves) for each in traces])
        leaves = zip(*(each.leaves for each in traces), strict=True)
        programs = [each.program for each in traces]
        self.roots = self._merged(programs, [*inputs, *leaves], traces[0].origins)
        self.replay.advance(is_last=True)

    def _merged(
        self, programs: Sequence[Program], inputs: Sequence[Any], origins: Sequence[Origin | None]
    ) -> list[Node]:
        """An input is a node, or the leaf of each trace. Those wait for the sizes of their use."""
        given, needed = iter(inputs), _needed(programs[0])
        nodes: dict[int, Any] = {}
        for slot, row in enumerate(zip(*(x.instructions for x in programs), strict=False)):
            self._origin = origin = origins[slot] or self._origin
            steps = [
                (*op.closed(program.specs_at(slots), params), slots)
                for program, (op, slots, params, _) in zip(programs, row, strict=True)
            ]
            op, slots = _common([(op, slots) for op, _, slots in steps], origin)
            if op is INPUT:
                nodes[slot] = next(given)
            elif op is CONSTANT:
                nodes[slot] = tuple(Node(op, (), params, spec) for _, _, params, spec in row)
            elif slot in needed and op is _WATCH:
                nodes[slot] = nodes[slots[0]]
            elif slot in needed:
                operands = [self._leaf(nodes, at) for at in slots]
                nodes[slot] = self._node(op, operands, [dict(params) for _, params, _ in steps])
                self._confirm(nodes[slot], [each[3] for each in row])
        _common([(len(each), each.outputs) for each in programs])
        return [self._leaf(nodes, slot) for slot in programs[0].outputs]

    def _leaf(self, nodes: dict[int, Any], slot: int) -> Node:
        if isinstance(nodes[slot], tuple):
            nodes[slot] = self._held(nodes[slot])
        node: Node = nodes[slot]
        return node

    def _held(self, leaves: Sequence[Node]) -> Node:
        first, arrays = leaves[0], list(map(array_of, leaves))
        if _common([each is None for each in arrays], self._origin):
            _common([leaf.source for leaf in leaves], self._origin)
            return first
        spec = self._sized([leaf.spec for leaf in leaves])
        if all(is_same(arrays[0], each) for each in arrays):
            return first
        self.replay.advance()
        if (value := built(arrays, spec.shape, self.known, self._ends)) is None:
            raise MismatchError(
                f"A constant, {first.spec} for {described(self.known.points[0])}, changes from "
                "call to call, or with a free axis in a way that cannot be exported.",
                self._origin,
            )
        return Node(identity, (as_node(value),), (), spec)

    def _node(self, op: Any, operands: list[Node], params: list[dict[str, Any]]) -> Node:
        origin = self._origin
        for part in (part for each in operands for part in parts_of(each.spec)):
            self.known.add(*part.shape)
        if op is reshape:
            shape, ends = operands[0].shape, range(operands[0].ndim + 1)
            self.known.add(*(math.prod(shape[a:b]) for b in ends for a in range(b - 1)))
        if op is guarded:  # Its message may quote a size, and the file does not hold that.
            params = params[:1]
        merged: dict[str, Any] = {}
        for name in _common([list(each) for each in params], origin):
            values = [each[name] for each in params]
            is_sized = name in SIZED_PARAMETERS or isinstance(values[0], Program)
            merged[name] = self._sized(values) if is_sized else _common(values, origin)
        items, guards = tuple(merged.items()), dict(self._env.guards)
        try:
            spec = op.result(tuple(operands), items)
        except (DLPluginsError, NeedsValueError) as error:
            reason = f"`{op.name}` cannot be exported for every size of a free axis: {error}"
            raise MismatchError(reason, origin) from None
        if op is einsum and len(operands) > 2:  # Its body chose an order, which the file ignores.
            self._env.guards = guards
        return Node(op, tuple(operands), items, spec, origin)

    def _sized(self, values: Sequence[Any]) -> Any:
        first, origin = values[0], self._origin
        if isinstance(first, Program):
            specs = [self._sized(x) for x in zip(*(x.input_specs for x in values), strict=False)]
            inputs = list(map(input_node, specs))
            return flatten(self._merged(values, inputs, [origin] * len(first)), inputs).program
        _common([isinstance(x, int) or type(x) for x in values], origin)
        if isinstance(first, Spec):
            _common([each[1:] for each in values], origin)
            return first._replace(shape=self._sized([each.shape for each in values]))
        if isinstance(first, range):
            start, length = self._sized([(each.start, len(each)) for each in values])
            return span(start, length, _common([each.step for each in values], origin))
        if isinstance(first, tuple):
            _common(list(map(len, values)), origin)
            return tuple(map(self._sized, zip(*values, strict=True)))
        if not isinstance(first, int):
            return _common(values, origin)
        if len(set(values)) > 1:
            self.replay.advance()
        if (size := self.known.find(tuple(values))) is None:
            raise MismatchError(None, origin)
        return size

    def _confirm(self, node: Node, specs: Sequence[Spec]) -> None:
        """Inference must give what each trace had. It also guards what inference takes on trust."""
        for mine, *theirs in zip(*map(parts_of, (node.spec, *specs)), strict=True):
            columns = zip(*(each.shape for each in theirs), strict=False)
            if list(map(self.known.column, mine.shape)) != list(columns):
                raise MismatchError(None, node.origin)
            self.known.add(*mine.shape)
            for extent in filter(varies, mine.shape):
                self._env.require(extent - 1)  # Runtimes often trip over empty arrays.
        if node.op is reshape:
            self._env.require(-distance(node.size, node.operands[0].size))
        if node.op is select:
            for extent, taken in zip(node.operands[0].shape, node.params[0][1], strict=True):
                if length_of(taken):
                    self._env.require(extent - 1 - (taken.stop - taken.step))
