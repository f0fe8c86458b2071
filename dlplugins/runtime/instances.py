"""A plugin's own `DeepLearning` instance, as one operation of the graph.

The layers and weights that its `forward` passes to `hp.forward` are the operands. A `@fusible` one is
traced into two programs. Any other is called back on arrays, as an opaque operation is.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

import numpy as np

from dlplugins.core.errors import DerivativeError, DTypeError, TracingError, UnsupportedError
from dlplugins.core.fusible import is_fusible
from dlplugins.core.merging import is_builtin
from dlplugins.core.origins import current_origin
from dlplugins.core.trees import Structure, flatten_tree, map_tree, unflatten_tree
from dlplugins.core.typeclass import DeepLearning, Tape
from dlplugins.graph.arrays import copy_out, snapshot
from dlplugins.graph.cell import current, is_tracing, within
from dlplugins.graph.differentiation import carries_delta
from dlplugins.graph.guards.observing import unobserved
from dlplugins.graph.node import Node, is_weight
from dlplugins.graph.op import INPUT, Op, as_input, as_node, filled, input_node, sum_of
from dlplugins.graph.op_types import Composite, Hosted, bundle, unbundled
from dlplugins.graph.program import Program, flatten
from dlplugins.graph.spec import INT64, Bundle, Spec, Value, spec_of
from dlplugins.graph.tracing import Tracing
from dlplugins.ops.bodies import or_zeros
from dlplugins.runtime.evaluation import example_of
from dlplugins.runtime.updates import fitted

Interceptor = Callable[[object, DeepLearning], Tape | None]
interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)
"""While an instance runs as an operation: what answers its calls of `hp.forward`, if it will."""


class HasInstances(Protocol):
    def forward(self, differentiable: object) -> Tape: ...
    def instance_for(self, differentiable: object) -> DeepLearning: ...
    def has_own_instance(self, thing: object) -> bool: ...


def as_layers(hp: HasInstances, tree: object) -> Any:
    """Anything that has an instance, as a tree of nodes with the structure of its data."""
    if isinstance(tree, Node):
        return tree
    leaves, structure = flatten_tree(tree, hp.has_own_instance)
    if all(isinstance(leaf, Node) for leaf in leaves):
        return tree
    return unflatten_tree(structure, [_as_layers(hp, leaf) for leaf in leaves])


def _as_layers(hp: HasInstances, thing: object) -> object:
    if isinstance(thing, Node):
        return thing
    instance = hp.instance_for(thing)
    if not hp.has_own_instance(thing):
        node = as_input(thing)
        return node if node.dtype.kind in "fc" else node.astype(float)
    return (_traced if is_fusible(instance.forward) else _called_back)(hp, thing)


class _Operands:
    """Gives an instance a tape for each operand, and gathers the deltas that it passes back."""

    def __init__(self, value_of: Callable[[int, Node], Value]) -> None:
        self._value_of = value_of
        self.nodes: list[Node] = []
        self.values: list[Value] = []
        self._deltas: list[list[Value]] = []

    def tape(self, node: Node) -> Tape:
        own: list[Value] = []
        self.values.append(value := self._value_of(len(self.nodes), node))
        self.nodes.append(node)
        self._deltas.append(own)
        return Tape(value if isinstance(value, Node) else copy_out(value), own.append)

    def deltas(self, backward: Callable[[object], None], delta: object) -> list[Value | None]:
        """None for an operand that none reaches."""
        for own in self._deltas:
            own.clear()
        backward(delta)
        pairs = zip(self._deltas, self.nodes, strict=True)
        return [sum_of(fitted(each, node.spec, "A delta") for each in own) for own, node in pairs]


def _results(op: Op, operands: Sequence[Node], structure: Structure, **params: object) -> object:
    items = tuple(params.items())
    spec = op.result(tuple(operands), items)
    assert isinstance(spec, Bundle)
    whole = Node(op, tuple(operands), items, spec, current_origin())
    return unflatten_tree(structure, unbundled(whole, len(spec.parts)))


@Composite
def _fused_instance(*operands: Value, forward: Program, backward: Program) -> Value:
    return bundle(*forward(*operands))


@_fused_instance.derivative
def _(deltas: Any, _: Value, *operands: Value, forward: Program, backward: Program) -> list[Value]:
    seeds = (or_zeros(deltas.get(at), spec) for at, spec in enumerate(forward.output_specs))
    return backward(*operands, *seeds)


def _traced(hp: HasInstances, thing: object) -> object:
    operands, transaction = _Operands(lambda at, node: input_node(node.spec)), current.get()

    def intercept(inner: object, instance: DeepLearning) -> Tape | None:
        if is_fusible(instance.forward):
            return None
        leaves, structure = flatten_tree(within(current, transaction, as_layers, hp, inner))
        tapes = list(map(operands.tape, leaves))

        def backward(delta: object) -> None:
            for tape, part in zip(tapes, flatten_tree(delta)[0], strict=True):
                tape.backward(part)

        return Tape(unflatten_tree(structure, [tape.data for tape in tapes]), backward)

    def trace() -> object:
        tape = within(interceptor, intercept, hp.forward, thing)
        leaves, structure = flatten_tree(tape.data)
        outputs = [as_node(leaf).astype(spec_of(leaf).dtype) for leaf in leaves]
        seeds = [input_node(output.spec) for output in outputs]
        deltas = operands.deltas(tape.backward, unflatten_tree(structure, seeds))
        pulled = list(map(as_node, map(or_zeros, deltas, map(spec_of, operands.values))))
        inputs = list(map(as_node, operands.values))
        given = inputs + seeds
        others = flatten(outputs + pulled, given).inputs[len(given) :]
        if any(map(is_weight, others)):
            name = type(thing).__name__
            raise TracingError(f"The instance for {name} must pass weights to `hp.forward`.")
        inputs += others
        pulled += [as_node(filled(each.spec, 0)) for each in others]
        forward, backward = flatten(outputs, inputs), flatten(pulled, inputs + seeds)
        programs = {"forward": forward.program, "backward": backward.program}
        return _results(_fused_instance, operands.nodes + others, structure, **programs)

    return trace() if is_tracing() else within(current, Tracing(), trace)


_numbers = itertools.count()
_calls: dict[int, "weakref.ref[_Call]"] = {}


class _Call(Node):
    """An instance's run, as an input that holds its number. So the program is the same each time."""

    def __init__(self, hp: HasInstances, thing: object) -> None:
        super().__init__(INPUT, (), (), Spec((), INT64, weak=True))
        self.__setstate__({"_context": hp, "_thing": thing})

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_last": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, source=next(_numbers))
        _calls[self.source] = weakref.ref(self, partial(_calls.pop, self.source))

    _context: HasInstances
    _thing: object
    _last: tuple[_Operands, Tape] | None = None
    expected: list[tuple[Op, Spec, object]]

    def run(self, value_of: Callable[[int, Node], Value]) -> tuple[_Operands, Tape]:
        operands = _Operands(value_of)

        def intercept(inner: object, instance: DeepLearning) -> Tape | None:
            if isinstance(inner, Node) and is_builtin(type(instance)):
                return operands.tape(inner)
            return None

        self._last = operands, within(interceptor, intercept, self._context.forward, self._thing)
        return self._last

    def run_on(self, values: Sequence[Value], may_reuse: bool) -> tuple[_Operands, Tape]:
        if may_reuse and self._last and all(map(np.array_equal, self._last[0].values, values)):
            return self._last

        def value_of(at: int, node: Node) -> Value:
            if self.expected[at : at + 1] != [_identity_of(node)]:
                raise UnsupportedError(
                    f"The instance for {type(self._thing).__name__} used other layers than when its "
                    "own was built. Build that layer anew for each step."
                )
            return copy_out(values[at])

        return self.run(value_of)


def _identity_of(node: Node) -> tuple[Op, Spec, object]:
    return node.op, node.spec, node.source if is_weight(node) else None


def _call(number: int) -> _Call:
    call = _calls[number]()
    assert call is not None
    return call


def _forward(number: int, *values: Value, name: str, result: Bundle) -> tuple[Value, ...]:
    call = _call(number)
    leaves = flatten_tree(call.run_on(values, may_reuse=False)[1].data)[0]
    pairs = zip(leaves, result.parts, strict=True)
    return tuple(fitted(leaf, spec, f"The data of a {name}") for leaf, spec in pairs)


def _backward(number: int, *values: Value, count: int) -> tuple[Value, ...]:
    operands, tape = _call(number).run_on(values[count:], may_reuse=True)
    delta = unflatten_tree(flatten_tree(tape.data)[1], map(copy_out, values[:count]))
    deltas = operands.deltas(tape.backward, delta)
    deltas += [None] * (len(values) - count - len(deltas))
    return tuple(map(or_zeros, deltas, map(spec_of, values[count:])))


class _Opaque(Hosted):
    is_users = True

    def backward(
        self, delta: Any, out: Value, operands: Sequence[Value], wanted: object, **params: Any
    ) -> Sequence[Value | None]:
        if self is not opaque_instance:
            raise DerivativeError("Forward mode and higher derivatives need a `@fusible` instance.")
        seeds = [or_zeros(delta.get(at), spec) for at, spec in enumerate(params["result"].parts)]
        whole = _pullback(operands[0], *seeds, *operands[1:], count=len(seeds))
        deltas = unbundled(whole, len(operands) - 1)
        return [None, *(d if carries_delta(spec_of(d)) else None for d in deltas)]


opaque_instance = _Opaque("instance", _forward, lambda *specs, name, result: result)
_pullback = _Opaque(
    "instance.backward",
    _backward,
    lambda _, *specs, count: Bundle(tuple(spec._replace(weak=False) for spec in specs[count:])),
)
opaque_instance.differentiable = _pullback.differentiable = True


def _called_back(hp: HasInstances, thing: object) -> object:
    call, name, transaction = _Call(hp, thing), type(thing).__name__, current.get()
    known = getattr(transaction, "examples", {})

    def first_run() -> tuple[_Operands, Tape]:
        return call.run(lambda at, node: example_of(node, known, training=True, stepping=True))

    untraced = None if is_tracing() else transaction
    operands, tape = unobserved(lambda: within(current, untraced, first_run))
    call.expected = list(map(_identity_of, operands.nodes))
    try:
        leaves, structure = flatten_tree(map_tree(lambda x: np.asarray(snapshot(x)), tape.data))
    except DTypeError as error:
        raise DTypeError(f"The data of a {name} cannot be a layer. {error}") from None
    result = Bundle(tuple(Spec(x.shape, np.result_type(x, 1.0)) for x in leaves))
    return _results(opaque_instance, [call, *operands.nodes], structure, name=name, result=result)
