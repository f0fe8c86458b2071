"""The kinds of operation. Rules are plain NumPy, so each runs on arrays and on nodes alike."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np

from dlplugins.core.errors import DTypeError, ShapeError
from dlplugins.graph.differentiation import linearize
from dlplugins.graph.node import Params
from dlplugins.graph.op import Op, Pullback
from dlplugins.graph.program import Program, trace
from dlplugins.graph.spec import Bundle, DType, Shape, Spec, Value, spec_of

Rule = Callable[..., Value]


class Primitive(Op):
    """An operation that each machine implements.

    `rules` has one function for each operand, `(delta, out, *operands, **params)`, which gives
    that operand's delta. An operand that no delta reaches has None, or is left off the end.
    """

    def __init__(
        self, name: str, evaluate: Rule, infer: Rule | None, rules: Sequence[Rule | None] = ()
    ) -> None:
        super().__init__(name)
        vars(self).update(evaluate=evaluate, **({"infer": infer} if infer else {}))
        self.rules = rules
        self.differentiable = any(rules)

    def backward(
        self,
        delta: Value,
        out: Value,
        operands: Sequence[Value],
        wanted: Sequence[bool],
        **params: Any,
    ) -> Sequence[Value]:
        return [
            rule(delta, out, *operands, **params) if rule and needed else None
            for rule, needed in zip_longest(self.rules, wanted)
        ]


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
    ) -> None:
        super().__init__(name or function.__name__, function, None, rules)
        self._function = function
        self._dtypes = dtypes

    def dtypes(self, *specs: Spec, **params: Any) -> Sequence[DType]:
        if self._dtypes:
            return self._dtypes(*specs, **params)
        assert isinstance(self._function, np.ufunc)
        kinds = [
            {"i": int, "f": float}.get(s.dtype.kind, s.dtype) if s.weak else s.dtype for s in specs
        ]
        if all(spec.weak for spec in specs):
            kinds = [spec.dtype for spec in specs]
        try:
            return self._function.resolve_dtypes((*kinds, None))
        except TypeError:
            given = " and ".join(str(spec.dtype) for spec in specs)
            raise DTypeError(f"{self.name} is not defined on {given}.") from None

    def infer(self, *specs: Spec, **params: Any) -> Spec:
        shape = broadcast_shape(self.name, [spec.shape for spec in specs])
        weak = self._dtypes is None and all(spec.weak for spec in specs)
        return Spec(shape, self.dtypes(*specs, **params)[-1], weak)


def broadcast_shape(name: str, shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        given = " with ".join(map(str, shapes))
        raise ShapeError(f"{name} cannot broadcast {given}.") from None


def promoted(*specs: Spec) -> DType:
    """NumPy's result type, in which Python numbers give way to arrays."""
    return np.result_type(*(s.dtype.type(0).item() if s.weak else s.dtype for s in specs))


class Composite(Op):
    """One node whose body is other operations, so that no machine needs code for it."""

    def __init__(self, function: Rule, name: str | None = None) -> None:
        super().__init__(name or function.__name__.lstrip("_"))
        self._function = function
        self._rule: Rule | None = None
        self.body = lru_cache(maxsize=256)(self._trace)

    def derivative(self, rule: Rule) -> Rule:
        """Sets a stabler or cheaper rule than the body's own.

        It takes `(delta, out, *operands, **params)`, and returns a delta for each operand. A
        delta may be a function of no arguments, to be called only if it is wanted.
        """
        self._rule = rule
        return rule

    def _trace(self, specs: tuple[Spec, ...], params: Params) -> Program:
        return trace(lambda *operands: [self._function(*operands, **dict(params))], specs)

    def infer(self, *specs: Spec, **params: Any) -> Spec:
        return self.body(specs, tuple(params.items())).output_specs[0]

    def evaluate(self, *operands: Value, **params: Any) -> Value:
        return self._function(*operands, **params)

    def linearize(
        self, operands: Sequence[Value], wanted: Sequence[bool], params: dict[str, Any]
    ) -> tuple[Value, Pullback]:
        if rule := self._rule:
            out = self(*operands, **params)
            return out, lambda delta: [
                (part() if callable(part) else part) if needed else None
                for part, needed in zip(rule(delta, out, *operands, **params), wanted, strict=True)
            ]
        body = self.body(tuple(map(spec_of, operands)), tuple(params.items()))
        (out,), pullback = linearize(body, operands, wanted)
        return out, lambda delta: pullback([delta])


def _infer_part(bundle: Bundle, part: int) -> Spec:
    return bundle.parts[part]


pick = Primitive(
    "pick",
    lambda bundle, part: bundle[part],
    _infer_part,
    [lambda delta, out, bundle, part: {part: delta}],
)
