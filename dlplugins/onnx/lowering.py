"""Rewrites a program into ONNX's operators. Each constant becomes a leaf that holds its array."""

from collections.abc import Iterator, Sequence

import numpy as np

from dlplugins.core.origins import Origin
from dlplugins.graph.node import Node, births
from dlplugins.graph.op import CONSTANT, INPUT, SIZE, Op, as_node, filled, input_node
from dlplugins.graph.op_types import Composite, Elementwise, Hosted, bundle, pick
from dlplugins.graph.program import Program, flatten
from dlplugins.graph.sizes import NeedsValueError, hint, varies
from dlplugins.graph.spec import BOOL, INT64, Bundle, Spec, Value, is_complex
from dlplugins.onnx import arithmetic, networks, structure  # noqa: F401  They register the rules.
from dlplugins.onnx.axes import Axis
from dlplugins.onnx.operators import (
    RULES,
    SIZES,
    ExportError,
    Operator,
    extent_of,
    holds_array,
    int64s,
    operator,
    zero_unless,
)
from dlplugins.ops import draws
from dlplugins.ops.branches import cond_op
from dlplugins.ops.complex_parts import imag, joined, real
from dlplugins.ops.elementwise import astype, cast
from dlplugins.ops.linalg import Lapack
from dlplugins.ops.loops import scan_op
from dlplugins.ops.shapes import broadcast, positions, reshape

# Its operand under another spec, for the same values and shape. ONNX needs no node.
ALIAS = Op("alias", listed=False)
# What cannot be exported. That is an error only if an output turns out to need it.
_REFUSED = Op("refused", listed=False)
_NO_COMPLEX = (
    "ONNX cannot compute with complex tensors, so inputs, outputs, weights and carries must be "
    "real. Join their parts within the model, as in `re + 1j * im`"
)


def refused(name: str, reason: str, spec: Spec, origin: Origin | None) -> Node:
    error = ExportError(f"`{name}` cannot be exported to ONNX: {reason}.", origin)
    return Node(_REFUSED, (), (("error", error),), spec)


def _refusals(program: Program) -> Iterator[ExportError]:
    for op, _, params, _ in program.instructions:
        for _, value in params:
            if op is _REFUSED:
                yield value
            elif isinstance(value, Program):
                yield from _refusals(value)


def lowered(
    program: Program, inputs: list[Node], leaves: list[Node], origins: Sequence[Origin | None]
) -> list[Node]:
    """A whole model's outputs. The file's `inputs` take on the specs that the program has."""
    if any(map(is_complex, [*(x.spec for x in inputs), *program.output_specs])):
        raise ExportError(f"A complex input or output cannot be exported: {_NO_COMPLEX}.")
    given = [
        Node(ALIAS, (x,), (), spec) for x, spec in zip(inputs, program.input_specs, strict=False)
    ]
    # What a rule builds on a weight itself would be a layer, whose numbers are inputs.
    held = [x if x.hp is None else Node(ALIAS, (x,), (), x.spec) for x in leaves]
    roots = _lower(program, given + held, origins)
    if error := next(_refusals(flatten(roots).program), None):
        raise error
    return roots


def checked(roots: list[Node], guards: Sequence[int], axes: Sequence[Axis]) -> list[Node]:
    """Where a guard fails, so does each output."""
    start = next(births)
    failures = [extent_of(name) % step != rest for name, step, rest in axes if step > 1]
    failures += [np.any(int64s(guards) < 0)] if guards else []
    if not failures:
        return roots
    zero = lowered_since(start, zero_unless(np.stack(failures)))

    def waiting(x: Node) -> Node:
        spec = Spec((x.ndim,), INT64)
        shape = operator("Add", spec, operator("Shape", spec, x), zero)
        return operator("Reshape", x.spec, x, shape, allowzero=1)

    return list(map(waiting, roots))


def _lower(
    program: Program, inputs: Sequence[Node], origins: Sequence[Origin | None] | None = None
) -> list[Node]:
    """The outputs, from `inputs` that are lowered already. `origins` has each instruction's."""
    given = iter(inputs)
    nodes: list[Node] = []
    for slot, (op, slots, params, spec) in enumerate(program.instructions):
        if op is INPUT:
            nodes.append(next(given))
            continue
        origin = origins[slot] if origins else None
        made = _lowered(Node(op, tuple(nodes[at] for at in slots), params, spec, origin))
        nodes.append(made if made.spec == spec else _respecified(made, spec))
    return [nodes[slot] for slot in program.outputs]


def _respecified(node: Node, spec: Spec) -> Node:
    """Two formulas for one size may differ, so extents are compared by their hints."""
    assert (node.dtype, *map(hint, node.shape)) == (spec.dtype, *map(hint, spec.shape))
    return input_node(spec, node.source) if holds_array(node) else Node(ALIAS, (node,), (), spec)


def _inlined(body: Program, inputs: Sequence[Node], origin: Origin | None) -> list[Node]:
    return _lower(body, inputs, [origin] * len(body))


def lowered_since(start: int, value: Value, origin: Origin | None = None) -> Node:
    """Lowers the nodes under `value` that were born after `start`."""
    program, _, older = flatten([as_node(value)], is_known=lambda node: node.birth < start)
    return _inlined(program, older, origin)[0]


def _folds(node: Node) -> bool:
    """Tests of the mode do, and so do casts of literals."""
    if not all(holds_array(each) and not each.shape for each in node.operands):
        return False
    if node.op is astype and node.operands[0].spec.weak:
        return True
    is_simple = isinstance(node.op, Elementwise) or node.op is reshape
    return is_simple and all(each.dtype == BOOL for each in node.operands)


def _parts_of(z: Node) -> Sequence[Value]:
    """Those of a complex value that is made within the model, or is a constant."""
    while z.op is ALIAS:
        z = z.operands[0]
    if holds_array(z):
        return [as_node(np.asarray(part)) for part in (z.source.real, z.source.imag)]
    return z.operands if z.op is _REFUSED else ()


def _lowered(node: Node) -> Node:
    op, operands, params = node.op, node.operands, dict(node.params)
    if op is pick and operands[0].op is bundle:
        return operands[0].operands[int(params["part"])]
    if isinstance(op, Operator) or op in (pick, bundle, ALIAS, SIZES, _REFUSED):
        return node
    if op in (real, imag) and (parts := _parts_of(operands[0])):
        part = broadcast(cast(parts[op is imag], node.dtype), shape=node.shape)
        return lowered_since(node.birth, part, node.origin)
    if op is joined:
        refusal = refused(op.name, _NO_COMPLEX, node.spec, node.origin)
        return Node(_REFUSED, operands, refusal.params, node.spec)
    if op is SIZE:
        one = operator("Squeeze", node.spec, int64s([params["size"]]), int64s([0]))
        return lowered_since(node.birth, one)
    if op is CONSTANT and varies(*node.shape):
        stored = np.frombuffer(params["data"], node.dtype).reshape(params["stored"])
        return lowered_since(node.birth, operator("Expand", node.spec, stored, int64s(node.shape)))
    if op is CONSTANT or _folds(node):
        with np.errstate(all="ignore"):
            value = op.evaluate(*(each.source for each in operands), **params)
        return input_node(node.spec, np.asarray(value))
    if isinstance(node.spec, Spec) and not node.size:  # Runtimes often trip over empty arrays.
        return _empty(node.spec)
    if op is cond_op:
        return _cond(node, *operands, **params)
    if op is scan_op:
        return _scan(node, **params)
    try:
        return _by_rule(node)
    except NeedsValueError:
        return refused(op.name, "it needs a fixed extent on a free axis", node.spec, node.origin)


def _empty(spec: Spec) -> Node:
    return lowered_since(next(births), filled(spec, 0))


def _by_rule(node: Node) -> Node:
    op, operands, params = node.op, node.operands, dict(node.params)
    try:
        made = RULES[op](node, *operands, **params) if op in RULES else None
    except ExportError as error:
        return refused(op.name, str(error), node.spec, node.origin)
    if made is not None:
        return lowered_since(node.birth, made, node.origin)
    if isinstance(op, Composite) and op not in (draws.uniform, draws.normal):
        body = op.body(tuple(each.spec for each in operands), node.params)
        return _inlined(body, operands, node.origin)[0]
    return refused(op.name, _reason(op, params), node.spec, node.origin)


def _reason(op: Op, params: dict[str, object]) -> str:
    if isinstance(op, Composite) or op in (draws.random_key, draws.bits_at):
        return (
            "it is a random draw that inference uses, as dropout is in a model held with "
            "`training = True`. Pass the noise as an input, or draw only if `hp.training`"
        )
    if op in (real, imag):
        return _NO_COMPLEX
    if op.name == "instance":
        return f"`{params['name']}` has a `DeepLearning` instance that is not `@fusible`"
    if isinstance(op, Lapack):
        return "it calls LAPACK"
    if isinstance(op, Hosted) and "body" not in params:
        return "it is opaque, and so runs in Python"
    return "no operator does its work"


def branch(test: Node, then: list[Node], otherwise: list[Node], start: int) -> Node:
    """An `If`, whose sides hold the nodes born after `start`. What they use follows the test."""
    outside = flatten(then + otherwise, is_known=lambda node: node.birth < start).inputs
    sides = {"then_branch": then, "else_branch": otherwise}
    bodies = {name: flatten(side, outside).program for name, side in sides.items()}
    return operator("If", Bundle(tuple(each.spec for each in then)), test, *outside, **bodies)


def _cond(node: Node, test: Node, *operands: Node, then: Program, otherwise: Program) -> Node:
    if holds_array(test):
        taken = _inlined(then if test.source else otherwise, operands, node.origin)
        return Node(bundle, tuple(taken), (), node.spec)
    first, second = (_inlined(side, operands, node.origin) for side in (then, otherwise))
    return branch(test, first, second, node.birth)


def _scan(
    node: Node, body: Program, carries: int, sequences: int, length: int, reverse: bool
) -> Node:
    moving = list(node.operands[: carries + sequences])
    shared = node.operands[len(moving) :]
    if not length:
        stacks = [Spec((0, *each.shape), each.dtype) for each in body.output_specs[carries:]]
        empty = list(map(_empty, stacks))
        return Node(bundle, (*moving[:carries], *empty), (), node.spec)
    held = [input_node(spec) for spec in body.input_specs[: len(moving)]]
    if not sequences:  # `Scan` learns its length from a sequence.
        moving.append(lowered_since(next(births), positions(as_node(0), shape=(length,))))
    start = next(births)
    results = _inlined(body, [*held, *shared], node.origin)
    held += [input_node(Spec((), each.dtype)) for each in moving[len(held) :]]
    step = flatten(results, held, is_known=lambda each: each.birth < start)
    walked, stacked = len(moving) - carries, len(results) - carries
    directions = {"scan_input_directions": walked, "scan_output_directions": stacked}
    params = {"body": step.program, "num_scan_inputs": walked, "scanned": len(held)}
    params |= {name: (1,) * count for name, count in directions.items() if reverse and count}
    return operator("Scan", node.spec, *moving, *step.inputs[len(held) :], **params)
