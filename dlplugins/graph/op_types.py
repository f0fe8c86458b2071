"""The kinds of operation. Rules are plain NumPy, so each runs on arrays and on nodes alike."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np

from dlplugins.core.errors import DTypeError, ShapeError
from dlplugins.graph.differentiation import chosen_inputs, linearize, push_forward
from dlplugins.graph.inference import GenericInference
from dlplugins.graph.node import Node, Params
from dlplugins.graph.op import (
    OPERATIONS,
    Deltas,
    Dual,
    Flags,
    Linearized,
    Op,
    Tangents,
    Values,
    sum_of,
)
from dlplugins.graph.program import Program, trace
from dlplugins.graph.spec import (
    BOOL,
    HUGE_INTEGER,
    Bundle,
    Delta,
    DType,
    Named,
    Parts,
    Result,
    Shape,
    Spec,
    Value,
    broadcast_shapes,
    spec_of,
)

Rule = Callable[..., Value]
DeltaRule = Callable[..., Delta | None]
Infer = Callable[..., Spec | Bundle]
# A composite's deltas. One may be a function, to be called only if it is wanted.
LazyDeltas = Sequence[Value | Callable[[], Value] | None]


class Primitive(Op):
    """An operation that each machine implements.

    `rules` has one function for each operand, `(delta, out, *operands, **params)`, which gives
    that operand's delta. An operand that no delta reaches has None, or is left off the end.
    """

    def __init__(
        self,
        name: str,
        evaluate: Callable[..., Result],
        infer: Infer | None,
        rules: Sequence[DeltaRule | None] = (),
        linear: int = 0,
        listed: bool = True,
    ) -> None:
        super().__init__(name, listed)
        vars(self).update(evaluate=evaluate, **({"infer": infer} if infer else {}))
        self.rules, self.linear = rules, linear
        self.differentiable = any(rules)

    def backward(
        self, delta: Any, out: Value, operands: Values, wanted: Flags, **params: object
    ) -> Deltas:
        return [
            rule(delta, out, *operands, **params) if rule and needed else None
            for rule, needed in zip_longest(self.rules, wanted)
        ]


class Hosted(Primitive):
    """An operation that native code calls back into Python for, such as one of LAPACK's."""


def calls_users_code(program: Program) -> bool:
    """Whether running it may, at any depth. That code may do anything, such as train."""
    return any(
        op.is_users
        or any(calls_users_code(body) for _, body in params if isinstance(body, Program))
        for op, _, params, _ in program.instructions
    )


class Elementwise(Primitive):
    """Applies a function at each position of its broadcast operands.

    Each rule multiplies by one partial derivative, and so serves either mode. `dtypes` gives the
    types that the operands are computed in, then that of the result; a ufunc knows its own.
    """

    def __init__(
        self,
        function: Rule,
        *rules: Rule | None,
        name: str | None = None,
        dtypes: Callable[..., Sequence[DType]] | None = None,
        is_weak: Callable[..., bool] | None = None,
    ) -> None:
        super().__init__(name or function.__name__, function, None, rules)
        self._function, self._slopes = function, rules
        self._dtypes, self._is_weak = dtypes, is_weak

    def dtypes(self, *specs: Spec, **params: object) -> Sequence[DType]:
        if self._dtypes:
            return self._dtypes(*specs, **params)
        assert isinstance(self._function, np.ufunc)
        kinds = list(map(operand_type, specs))
        if all(spec.weak for spec in specs):
            kinds = [np.dtype(kind) for kind in kinds]
        try:
            return self._function.resolve_dtypes((*kinds, None))
        except TypeError:
            given = " and ".join(str(spec.dtype) for spec in specs)
            raise DTypeError(f"{self.name} is not defined on {given}.") from None

    def push(self, operands: Values, tangents: Tangents, params: Named, out: Node) -> Dual:
        return out, sum_of(
            rule(tangent, out, *operands, **params)
            for rule, tangent in zip(self._slopes, tangents, strict=False)
            if rule and tangent is not None
        )

    def infer(self, *specs: Spec, **params: object) -> Spec:
        shape = broadcast_shape(self.name, [spec.shape for spec in specs])
        if HUGE_INTEGER in specs:
            self._refuse_as_integer(specs, params)
        weak = self._dtypes is None and all(spec.weak for spec in specs)
        weak = self._is_weak(*specs) if self._is_weak else weak
        return Spec(shape, self.dtypes(*specs, **params)[-1], weak)

    def _refuse_as_integer(self, specs: Sequence[Spec], params: Named) -> None:
        integers = [spec_of(0) if spec == HUGE_INTEGER else spec for spec in specs]
        for spec, dtype in zip(specs, self.dtypes(*integers, **params), strict=False):
            if spec == HUGE_INTEGER and dtype.kind in "iu":
                raise OverflowError(
                    f"A Python integer of over 64 bits is out of bounds for {dtype}, in {self.name}."
                )


def broadcast_shape(name: str, shapes: Sequence[Shape]) -> Shape:
    shape = broadcast_shapes(*shapes)
    if shape is None:
        raise ShapeError(f"{name} cannot broadcast {' with '.join(map(str, shapes))}.")
    return shape


def operand_type(spec: Spec) -> DType | type:
    """What a ufunc resolves its loop from: a dtype, or the type of a Python number."""
    return type(spec.dtype.type(0).item()) if spec.weak and spec.dtype != BOOL else spec.dtype


def promoted(*specs: Spec) -> DType:
    """NumPy's result type, in which Python numbers give way to arrays."""
    return np.result_type(*(s.dtype.type(0).item() if s.weak else s.dtype for s in specs))


class Composite(Op):
    """One node whose body is other operations, so that no machine needs code for it."""

    restates_derivative = False
    """Whether its rule is only a quicker way to its body's derivative."""

    def __init__(self, function: Rule, name: str | None = None, listed: bool = True) -> None:
        super().__init__(name or function.__name__.lstrip("_"), listed)
        self._function = self._on_arrays = function
        self._rule: Callable[..., LazyDeltas] | None = None
        self.body = lru_cache(maxsize=256)(self._trace)
        self._inference = GenericInference(self)

    def derivative(self, rule: Callable[..., LazyDeltas]) -> Callable[..., LazyDeltas]:
        """Sets a stabler or cheaper rule than the body's own.

        It takes `(delta, out, *operands, **params)`, and returns a delta for each operand.
        """
        self._rule = rule
        return rule

    @property
    def has_own_derivative(self) -> bool:
        """Whether differentiating its body would give another."""
        is_overridden = type(self).linearize is not Composite.linearize
        return not self.restates_derivative and (self._rule is not None or is_overridden)

    def interpreted(self, function: Rule) -> Rule:
        """Sets a quicker way than the body to compute the result from arrays."""
        self._on_arrays = function
        return function

    def _trace(self, specs: tuple[Spec, ...], params: Params) -> Program:
        return trace(lambda *operands: [self._function(*operands, **dict(params))], specs)

    def infer(self, *specs: Spec, **params: object) -> Spec:
        if known := self._inference.spec(specs, tuple(params.items())):
            return known
        body = self.body(specs, tuple(params.items()))
        self.loops = self.loops or any(op.loops for op, *_ in body.instructions)
        self.is_users = self.is_users or calls_users_code(body)
        return body.output_specs[0]

    def evaluate(self, *operands: Value, **params: object) -> Value:
        try:
            return self._on_arrays(*operands, **params)
        except ValueError:  # NumPy's own complaint: tracing the body may give a clearer one.
            self.infer(*map(spec_of, operands), **params)
            raise

    def programs(self, specs: Sequence[Spec], params: Params) -> Iterable[tuple[Program, int]]:
        return [(self.body(tuple(specs), params), 1)]

    def body_for(self, operands: Values, params: Named) -> Program:
        return self.body(tuple(map(spec_of, operands)), tuple(params.items()))

    def linearize(
        self, operands: Values, wanted: Flags, params: Named, out: Value | None
    ) -> Linearized[Delta]:
        if rule := self._rule:
            out = self(*operands, **params) if out is None else out
            return out, lambda delta: [
                (part() if callable(part) else part) if needed else None
                for part, needed in zip(rule(delta, out, *operands, **params), wanted, strict=True)
            ]
        (made,), pullback = linearize(self.body_for(operands, params), operands, wanted)
        return made, lambda delta: pullback([delta])

    def push(
        self, operands: Sequence[Node], tangents: Tangents, params: Named, out: Node
    ) -> Dual | None:
        if self._rule:
            return super().push(operands, tangents, params, out)
        body = self.body_for(operands, params)
        (made,), (tangent,) = push_forward(body, operands, chosen_inputs(body, tangents))
        return made, tangent


class _Pick(Primitive):
    """One of several results."""

    def push(
        self, operands: Values, tangents: Sequence[Parts], params: dict[str, Any], out: Node
    ) -> Dual:
        return out, tangents[0].get(params["part"])


class Bundler(Op):
    """Its results are its operands."""

    takes_complex = True

    def infer(self, *specs: Spec, **params: object) -> Bundle:
        return Bundle(specs)

    def evaluate(self, *operands: Value, **params: object) -> tuple[Value, ...]:
        return operands

    def backward(
        self, delta: Parts, out: Value, operands: Values, wanted: Flags, **_: object
    ) -> Deltas:
        return [delta.get(part) for part in range(len(operands))]

    def push(self, operands: Values, tangents: Tangents, params: Named, out: Node) -> Dual:
        return out, {part: each for part, each in enumerate(tangents) if each is not None}


def passing(name: str, evaluate: Rule) -> Primitive:
    """An operation whose result is its first operand."""
    op = Primitive(name, evaluate, lambda x, *_, **kw: x, [lambda d, *_, **kw: d], linear=1)
    op.takes_complex = True
    return op


bundle = Bundler("bundle")
pick = _Pick(
    "pick",
    lambda whole, part: whole[part],
    lambda whole, part: whole.parts[part],
    [lambda delta, out, whole, part: {part: delta}],
)
identity = passing("identity", lambda x: x)


def unbundled(whole: Value, count: int) -> list[Value]:
    return [pick(whole, part=part) for part in range(count)]


def is_elementwise(node: Node) -> bool:
    """Whether its work is so throughout: it cannot fail, and costs about what a copy does."""
    return _is_elementwise(node.op, tuple(each.spec for each in node.operands), node.params)


def _is_elementwise(op: Op, specs: tuple[Spec, ...], params: Params) -> bool:
    if isinstance(op, Composite):
        body = op.body(specs, params)
        return all(
            _is_elementwise(x, body.specs_at(at), own) for x, at, own, _ in body.instructions
        )
    return not specs or isinstance(op, Elementwise) or op in (identity, OPERATIONS["broadcast_to"])


def bare(node: Node) -> Node:
    """The same value with no context, for rules to build on unseen by plugins."""
    return node if node.hp is None else Node(identity, (node,), (), node.spec)
