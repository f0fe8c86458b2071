"""The base of all operations, and the two kinds of leaf."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from dlplugins.core.errors import DLPluginsError, DTypeError, UnsupportedError
from dlplugins.core.origins import current_origin
from dlplugins.graph.arrays import COMMON_DTYPES, input_snapshot, is_on_gpu, snapshot
from dlplugins.graph.dispatch import implements
from dlplugins.graph.node import Node, Params, is_plain
from dlplugins.graph.sizes import NeedsValueError, Size, sizes_in, varies
from dlplugins.graph.spec import (
    PYTHON_NUMBERS,
    Delta,
    HugeInteger,
    Named,
    Operand,
    Result,
    Shape,
    Spec,
    Value,
    is_complex,
    is_numeric,
    spec_of,
)

if TYPE_CHECKING:
    from dlplugins.graph.program import Program

D = TypeVar("D", bound=Delta)
Values = Sequence[Value]
Flags = Sequence[bool]
# In these, None stands for zero.
Deltas = Sequence[Delta | None]
Tangents = Sequence[Value | None]
Dual = tuple[Value, Delta | None]
# A result, and its pullback: that takes the result's delta, and gives one for each operand.
Linearized = tuple[Value, Callable[[D], Deltas]]

OPERATIONS: dict[str, "Op"] = {}


class NeedsPartsError(Exception):
    """An operation was given complex values, so the node is to be made of its `on_parts`."""


class Op:
    """An operation. Called on arrays it computes; called on nodes it builds a node."""

    differentiable = True
    loops = False
    """Whether it may run a body many times."""
    is_users = False
    """Whether it may call the user's own code."""
    is_traced_for_shapes = False
    """Whether its body or its rule is the user's Python, which must see plain extents."""
    linear = 0
    """In how many of its first operands it is linear, each on its own. Forward mode reapplies it."""
    values_part: int | None = None
    """Of a decomposition into vectors and values that may tie, which result is the values."""
    takes_complex = False
    """Whether it is right for complex values as it is, since it only hands them on."""
    on_parts: Callable[[tuple[Node, ...], Params], tuple["Op", Params]] | None = None
    """Gives the composite that stands for it on complex values. With neither, it refuses them."""

    def __init__(self, name: str, listed: bool = True) -> None:
        self.name = name
        self._cached_infer: Callable[..., Spec] = lru_cache(maxsize=1024)(self._inferred)
        if listed:
            OPERATIONS[name] = self

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        if OPERATIONS.get(self.name) is not self:
            raise UnsupportedError(f"A layer built by the operation `{self}` cannot be pickled.")
        return _operation_named, (self.name,)

    def __call__(self, *operands: Operand, **params: object) -> Value:
        symbolic = False
        for operand in operands:
            if isinstance(operand, Node):
                if operand.hp is not None:
                    layer: Node = operand.hp.apply(self, *operands, **params)
                    if layer.origin is None:
                        layer.origin = current_origin()
                    return layer
                symbolic = True
        if not symbolic:
            try:
                # Like a node, a tuple of results is only handed on, until `pick` opens it.
                return self.evaluate(*operands, **params)  # type: ignore[return-value]
            except (NeedsValueError, TypeError):
                if not any(sizes_in(tuple(params.values()))):
                    raise
        nodes = tuple(map(as_node, operands))
        if any(node.hp is not None for node in nodes):  # A list held layers.
            return self(*nodes, **params)
        items = tuple(params.items())
        try:
            return Node(self, nodes, items, self.result(nodes, items))
        except NeedsPartsError:
            pass
        return Node(*self.for_complex(nodes, items))

    def for_complex(
        self, operands: tuple[Node, ...], params: Params
    ) -> tuple["Op", tuple[Node, ...], Params, Spec]:
        """What to make the node of, after a `NeedsPartsError`."""
        assert self.on_parts
        op, params = self.on_parts(operands, params)
        return op, operands, params, op.result(operands, params)

    def _inferred(self, specs: tuple[Spec, ...], params: Params) -> Spec:
        """Its results are kept, so real nodes pay nothing for the search for complex ones."""
        given = [x for _, x in params]
        if any(map(is_complex, specs)) or any(getattr(x, "kind", "") == "c" for x in given):
            if self.on_parts:
                raise NeedsPartsError
            # A body has been traced, so whatever in it refuses complex values has done so.
            has_body = self.is_traced_for_shapes or any(hasattr(x, "instructions") for x in given)
            if not (self.takes_complex or self.is_users or has_body):
                raise DTypeError(
                    f"`{self.name}` is not defined on complex numbers. "
                    "Give it `.real`, `.imag` or `abs(...)` of them."
                )
        spec: Spec = self.infer(*specs, **dict(params))
        return spec

    def result(self, operands: tuple[Node, ...], params: Params) -> Spec:
        """The spec of the result. A mistake raises here, as the node is made."""
        try:
            return self._cached_infer(tuple([node.spec for node in operands]), params)
        except DLPluginsError as error:
            roles = [f"Operand {at + 1}" for at in range(len(operands))]
            roles = ["The left operand", "The right operand"] if len(roles) == 2 else roles
            pairs = zip(roles, [node.describe() for node in operands], strict=True)
            named = [f"\n  {role} is {description}." for role, description in pairs if description]
            raise type(error)(str(error) + "".join(named)) from None

    def infer(self, *specs: Any, **params: Any) -> Any:
        raise NotImplementedError

    def evaluate(self, *operands: Any, **params: Any) -> Result:
        raise NotImplementedError

    def backward(
        self, delta: Any, out: Value, operands: Values, wanted: Flags, **_: object
    ) -> Deltas:
        """A delta for each wanted operand. It may still be broadcast, or of another precision."""
        raise UnsupportedError(f"`{self.name}` has no derivative.")

    def linearize(
        self, operands: Values, wanted: Flags, params: Named, out: Value | None
    ) -> Linearized[Any]:
        """The result, which the caller may have already, and its pullback."""
        out = self(*operands, **params) if out is None else out
        return out, lambda delta: self.backward(delta, out, operands, wanted, **params)

    def push(
        self, operands: Sequence[Node], tangents: Sequence[Any], params: Named, out: Node
    ) -> Dual | None:
        """Forward mode: the result and its tangent. None asks for the pullback to be transposed."""
        if not self.linear:
            return None
        return out, sum_of(
            self(*operands[:at], tangent, *operands[at + 1 :], **params)
            for at, tangent in enumerate(tangents[: self.linear])
            if tangent is not None
        )

    def closed(self, specs: Sequence[Spec], params: Params) -> tuple["Op", Params]:
        """The same work on such operands, as an operation that runs none of the user's tracing."""
        return self, params

    def programs(self, specs: Sequence[Spec], params: Params) -> Iterable[tuple["Program", int]]:
        """The programs that one evaluation runs, and how many times each."""
        return ()


def sum_of(terms: Iterable[Value]) -> Value | None:
    """None if there are no terms."""
    total: Value | None = None
    for term in terms:
        total = term if total is None else total + term
    return total


def _operation_named(name: str) -> Op:
    return OPERATIONS[name]


class _Constant(Op):
    """A literal in a rule. It is part of the program, compared by its bytes."""

    def infer(self, data: bytes, stored: Shape, spec: Spec) -> Spec:
        return spec

    def evaluate(self, data: bytes, stored: Shape, spec: Spec) -> np.ndarray:
        array = np.frombuffer(data, spec.dtype).reshape(stored)
        if not spec.shape:
            return array.item() if spec.weak else array[()]
        return np.broadcast_to(array, spec.shape)


class _SizeValue(Op):
    """A size that varies, as a number to compute with."""

    def infer(self, size: int) -> Spec:
        return PYTHON_NUMBERS[int]

    def evaluate(self, size: int) -> np.ndarray:
        return np.asarray(size).item()  # type: ignore[no-any-return]


INPUT = Op("input")
CONSTANT = _Constant("constant")
SIZE = _SizeValue("size")
implements(Size)(lambda size: SIZE(size=size))


def input_node(spec: Spec, source: object = None) -> Node:
    """A leaf whose value is given at each run. With no source, it is a placeholder."""
    node = Node(INPUT, (), (), spec)
    node.source = source
    return node


def constant_node(value: Operand) -> Node:
    spec = spec_of(value)
    array = np.asarray(value, spec.dtype)
    if not spec.shape:
        return Node(CONSTANT, (), (("data", array.tobytes()), ("stored", ()), ("spec", spec)), spec)
    # A repeated axis is stored once.
    stored = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    params = (("data", stored.tobytes()), ("stored", stored.shape), ("spec", spec))
    return Node(CONSTANT, (), params, spec)


def filled(spec: Spec, number: float) -> Value:
    """One repeated number, which takes no memory. It is a node only if its shape varies."""
    scalar = spec.dtype.type(number)
    if varies(*spec.shape):
        return CONSTANT(data=scalar.tobytes(), stored=(1,) * len(spec.shape), spec=spec)
    return np.broadcast_to(scalar, spec.shape) if spec.shape else scalar


def constant_value(node: Node) -> np.ndarray:
    return CONSTANT.evaluate(**dict(node.params))


def written_number(node: Node) -> object:
    """The number that a leaf was written as, or None."""
    if node.op is CONSTANT and not node.shape:
        return constant_value(node)
    return node.source if node.op is INPUT and type(node.source) in PYTHON_NUMBERS else None


def as_value(data: object) -> Value:
    """Users' data as a node, an array or a number. A list that holds nodes is stacked."""
    if isinstance(data, Node) or (type(data) is np.ndarray and data.dtype in COMMON_DTYPES):
        return data
    if isinstance(data, (list, tuple)) and holds_node(data):
        return np.stack([as_value(item) for item in data])
    if type(data) is np.ndarray and is_numeric(data.dtype) and data.dtype.isnative:
        return data
    return SIZE(size=data) if type(data) is Size else snapshot(data)


def as_operand(data: object) -> Value:
    """As `as_value`, for data that is sure to meet a node, and so need not leave a GPU."""
    if type(data) is np.ndarray or isinstance(data, Node) or not is_on_gpu(data):
        return as_value(data)
    return as_input(data)


def holds_node(data: object) -> bool:
    if isinstance(data, (list, tuple)):
        return any(holds_node(item) for item in data if not is_plain(item))
    return isinstance(data, Node)


def as_node(data: object) -> Node:
    """A node in which plain data is a constant."""
    if isinstance(data, Node):
        return data
    value = as_value(data)
    return value if isinstance(value, Node) else constant_node(value)


def as_input(data: object) -> Node:
    """A node in which plain data is an input, so that changing it compiles nothing."""
    if type(data) is np.ndarray and data.dtype in COMMON_DTYPES:
        node = Node(INPUT, (), (), spec_of(data))
        node.source = data.copy()
        return node
    value: Operand = as_value(data) if holds_node(data) else input_snapshot(data)
    if isinstance(value, Node):
        return value
    return input_node(spec_of(value), float(value) if type(value) is HugeInteger else value)
