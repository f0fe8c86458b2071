"""Programs: graphs in topological order, with their data taken out."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dlplugins.core.errors import TracingError
from dlplugins.graph.inspection import inspecting
from dlplugins.graph.node import Node, Params
from dlplugins.graph.op import CONSTANT, INPUT, Op, as_node, input_node
from dlplugins.graph.spec import Spec, Value

T = TypeVar("T")
# The operation, the slots of its operands, its parameters, and the spec of its result.
Instruction = tuple[Op, tuple[int, ...], Params, Spec]
# Pairs of positions: an output, and the input whose memory it takes over.
Aliases = tuple[tuple[int, int], ...]

GROWING_INTEGERS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "absolute": abs,
    "power": pow,
    "left_shift": operator.lshift,
}
"""The operations whose result may not fit, though their operands do."""
_STABLE = {"power": (-1, 0, 1), "left_shift": (0,)}
_WIRING = operator.itemgetter(0, 1)


class Program:
    """Immutable, and equal to another only if it computes the same thing in the same way."""

    __slots__ = ("_hash", "instructions", "outputs")

    def __init__(self, instructions: tuple[Instruction, ...], outputs: tuple[int, ...]) -> None:
        self.instructions = instructions
        self.outputs = outputs
        self._hash = hash((instructions, outputs))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Program):
            return False
        return self.outputs == other.outputs and self.instructions == other.instructions

    def __reduce__(self) -> tuple[object, ...]:
        return Program, (self.instructions, self.outputs)

    def __len__(self) -> int:
        return len(self.instructions)

    @property
    def wiring(self) -> int:
        """A hash of its operations and their operands alone."""
        return hash(tuple(map(_WIRING, self.instructions)))

    @property
    def input_slots(self) -> list[int]:
        return [slot for slot, each in enumerate(self.instructions) if each[0] is INPUT]

    @property
    def input_specs(self) -> list[Spec]:
        return [spec for op, _, _, spec in self.instructions if op is INPUT]

    @property
    def output_specs(self) -> list[Spec]:
        return list(self.specs_at(self.outputs))

    def specs_at(self, slots: Iterable[int]) -> tuple[Spec, ...]:
        return tuple([self.instructions[slot][3] for slot in slots])

    def __call__(self, *inputs: Value) -> list[Value]:
        """Runs on arrays, or builds a copy of itself on nodes."""
        values = self.values(inputs)
        return [values[slot] for slot in self.outputs]

    def values(self, inputs: Iterable[Value]) -> list[Value]:
        """The value of every instruction."""
        return self.walk(inputs, lambda slot, each, operands: execute(each[0], operands, *each[2:]))

    def walk(self, inputs: Iterable[T], rule: Callable[[int, Instruction, list[T]], T]) -> list[T]:
        """The interpreter's loop, on values of any kind: `rule` gives each from its operands'."""
        given, inspector = iter(inputs), inspecting.get()
        values: list[T] = []
        for slot, instruction in enumerate(self.instructions):
            if instruction[0] is INPUT:
                values.append(next(given))
                continue
            operands = [values[each] for each in instruction[1]]
            if inspector:
                inspector.enter(self, slot)
            values.append(rule(slot, instruction, operands))
            if inspector and operands:
                inspector.value(instruction[0].name, operands, values[-1])
        return values


def execute(op: Op, operands: Sequence[Value], params: Params, spec: Spec) -> Value:
    value = op(*operands, **dict(params))
    if not (isinstance(value, np.generic) and spec.weak):
        return value
    if spec.dtype.kind == "i" and op.name in GROWING_INTEGERS:
        _require_exact(op.name, operands, int(value))
    # NumPy answers arithmetic on Python numbers with a scalar of its own, which is not weak.
    return value.item()


def _require_exact(name: str, operands: Sequence[Any], result: int) -> None:
    """Python's integers never wrap around, so neither may those that stand for them."""
    is_vast = (
        name in ("power", "left_shift") and operands[1] > 64 and operands[0] not in _STABLE[name]
    )
    if is_vast or GROWING_INTEGERS[name](*map(int, operands)) != result:
        raise OverflowError(
            f"`{name}` of the Python integers {' and '.join(map(str, operands))} needs more than "
            "64 bits, which traced code does not have. Compute it outside, or in floats."
        )


class Graph(NamedTuple):
    """A program, beside the node behind each of its instructions and of its inputs."""

    program: Program
    nodes: list[Node]
    inputs: list[Node]


def flatten(
    roots: Sequence[Node],
    given: Iterable[Node] = (),
    is_known: Callable[[Node], bool] | None = None,
) -> Graph:
    """Orders a graph. The `given` nodes are its first inputs; leaves and known nodes follow."""
    inputs = list(given)
    slots = {node: slot for slot, node in enumerate(inputs)}
    instructions: list[Instruction] = [(INPUT, (), (), node.spec) for node in inputs]
    # Each entry is a node that waits for its operands, those not yet visited, and the slots so far.
    waiting: list[tuple[Node | None, Iterator[Node], list[int]]] = []
    parent: Node | None = None
    operands = iter(roots)
    found: list[int] = []
    while True:
        for node in operands:
            slot = slots.get(node)
            if slot is None:
                if node.op is not INPUT and not (is_known and is_known(node)):
                    waiting.append((parent, operands, found))
                    parent, operands, found = node, iter(node.operands), []
                    break
                slot = slots[node] = len(instructions)
                inputs.append(node)
                instructions.append((INPUT, (), (), node.spec))
            found.append(slot)
        else:
            if parent is None:
                return Graph(Program(tuple(instructions), tuple(found)), list(slots), inputs)
            slot = slots[parent] = len(instructions)
            instructions.append((parent.op, tuple(found), parent.params, parent.spec))
            parent, operands, found = waiting.pop()
            found.append(slot)


def flatten_in_order(first: Iterable[Node], roots: Sequence[Node], given: Iterable[Node]) -> Graph:
    """As `flatten`, with the nodes in `first` computed in that order, before any other."""
    program, nodes, inputs = flatten([*first, *roots], given)
    outputs = program.outputs[len(program.outputs) - len(roots) :]
    return Graph(Program(program.instructions, outputs), nodes, inputs)


def as_built(roots: Sequence[Node], given: Iterable[Node] = ()) -> list[Node]:
    """The nodes under `roots`, oldest first.

    In that order a backward pass is done with each layer's values before it goes on to the next.
    """
    return sorted(flatten(roots, given).nodes, key=operator.attrgetter("birth"))


def trace(function: Callable[..., Iterable[object]], specs: Iterable[Spec]) -> Program:
    """The program of a pure function that returns a sequence."""
    placeholders = [input_node(spec) for spec in specs]
    roots = [as_node(out) for out in function(*placeholders)]
    graph = flatten_in_order(as_built(roots, placeholders), roots, placeholders)
    if len(graph.inputs) > len(placeholders):
        raise TracingError(
            "An operation's body used a weight or a layer from outside. Pass it as an operand."
        )
    return graph.program


def rebuilt(
    roots: Sequence[Node], replacements: dict[Node, Node], since: int = -1
) -> dict[Node, Node]:
    """Copies whatever under `roots` depends on a replaced node. Maps the old nodes to the new.

    Nodes that were born before `since` stay as they are.
    """
    copies = dict(replacements)
    for node in flatten(roots, replacements).nodes:
        if (
            node not in copies
            and node.birth >= since
            and any(operand in copies for operand in node.operands)
        ):
            copy = copies[node] = object.__new__(type(node))
            operands = tuple(copies.get(operand, operand) for operand in node.operands)
            Node.__init__(copy, node.op, operands, node.params, node.spec, node.origin)
            copy.derived_from, copy.passed_over = node.derived_from, node.passed_over
    return copies


def operation_count(program: Program) -> int:
    """About how many operations the interpreter runs, with loops unrolled."""
    count = len(program)
    for op, slots, params, _ in program.instructions:
        if op.loops:
            bodies = op.programs(program.specs_at(slots), params)
            count += sum(times * operation_count(body) for body, times in bodies)
    return count


def dependents(roots: Sequence[Node], sources: Iterable[Node]) -> tuple[set[Node], list[Node]]:
    """The nodes under `roots` that depend on `sources`, and the other nodes that those use."""
    inside = set(sources)
    used: list[Node] = []
    for node in flatten(roots, inside).nodes:
        if not inside.isdisjoint(node.operands):
            inside.add(node)
            used.extend(node.operands)
    outside = [node for node in (*used, *roots) if node not in inside and node.op is not CONSTANT]
    return inside, list(dict.fromkeys(outside))
