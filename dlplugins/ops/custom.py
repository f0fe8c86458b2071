"""`@operation`: users' own operations, fused or opaque."""

import functools
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self, TypeVar, overload

import numpy as np

from dlplugins.core.errors import ArgumentError, DerivativeError, ShapeError, TracingError
from dlplugins.graph.arrays import copy_out, snapshot
from dlplugins.graph.cell import Cell, current, within
from dlplugins.graph.differentiation import carries_delta, conform
from dlplugins.graph.guards.conditions import Guard, Guards
from dlplugins.graph.guards.observing import depend_on_trace, observe_pure
from dlplugins.graph.node import Node, Params
from dlplugins.graph.op import Deltas, Flags, Op, Values, as_node, as_value, filled, holds_node
from dlplugins.graph.op_types import Composite, Hosted, bundle, unbundled
from dlplugins.graph.program import Program, trace
from dlplugins.graph.sizes import sizes_in
from dlplugins.graph.spec import (
    Bundle,
    Delta,
    Named,
    Result,
    Spec,
    Value,
    parts_of,
    spec_of,
)
from dlplugins.graph.tracing import Tracing
from dlplugins.ops.bodies import each_or_zeros, or_zeros

T = TypeVar("T")
Function = Callable[..., Any]


class Keywords:
    """Static arguments, compared by type and content: 1, 1.0 and True are three different ones."""

    def __init__(self, given: Named) -> None:
        for name, value in given.items():
            if holds_node(value):
                raise ArgumentError(f"The keyword `{name}` is static, so pass a layer by position.")
        self.given = {name: _frozen(value) for name, value in given.items()}
        self._key = _key(self.given)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Keywords) and self._key == other._key

    def __repr__(self) -> str:
        return repr(self.given)


def _frozen(value: object) -> object:
    return value.copy() if isinstance(value, np.ndarray | list | dict | set) else value


def _key(value: object) -> object:
    if isinstance(value, dict):
        return tuple((name, _key(each)) for name, each in value.items())
    if isinstance(value, tuple | list):
        return type(value), *map(_key, value)
    return type(value), pickle.dumps(value) if value.__hash__ is None else value


class _Sealed(Tracing):
    """Under it, a body cannot read what changes: its trace is kept."""

    def read(self, cell: Cell) -> Value:
        raise TracingError(
            "An operation's body is traced once, so it cannot read a hyperparameter, `State` or "
            "a weight's data. Pass the value as an operand."
        )


def _require_plain(specs: tuple[Spec, ...]) -> None:
    """The user's Python sees no size that varies."""
    for size in sizes_in(specs):
        size.needs_value()


def _parts(out: Result) -> tuple[Value, ...]:
    return out if isinstance(out, tuple) else tuple(unbundled(out, len(parts_of(spec_of(out)))))


def _apply_rule(
    rule: Function, delta: Delta, out: Result, operands: Values, keywords: Keywords
) -> list[Value | None]:
    """Calls a user's `backward`, and checks what it returns."""
    if isinstance(delta, dict):
        out = _parts(out)
        seed: Result = tuple(each_or_zeros(delta, map(spec_of, out)))
    else:
        seed = delta
    given = rule(seed, out, *operands, **keywords.given)
    deltas = list(given) if isinstance(given, tuple | list) else [given]
    if given is None or len(deltas) != len(operands):
        raise DerivativeError(
            f"A `backward` must return a delta for each of its {len(operands)} operand(s), "
            f"but returned {'None' if given is None else len(deltas)}."
        )
    return [None if d is None else _fitting(d, x) for d, x in zip(deltas, operands, strict=True)]


def _fitting(given: object, operand: Value) -> Value:
    delta, shape = as_value(given), spec_of(operand).shape
    delta = delta if hasattr(delta, "shape") else np.asarray(delta)
    stretched = all(n in (1, m) for n, m in zip(shape[::-1], delta.shape[::-1], strict=False))
    if delta.shape and not (stretched and delta.ndim >= len(shape)):
        raise ShapeError(f"A `backward` gave a delta of {delta.shape} for an operand of {shape}.")
    return delta


def _run_body(*operands: Value, body: Program, **_: object) -> Value:
    return body(*operands)[0]


# A user's operation, once its body and its rule have been traced.
_traced = Composite(_run_body, "traced operation")
_traced_with_rule = Composite(_run_body, "traced operation with a rule")


@_traced_with_rule.derivative
def _(
    delta: Delta,
    out: Value,
    *operands: Value,
    body: Program,
    rule: Program,
    reached: tuple[int, ...],
) -> list[Value | None]:
    outs = _parts(out) if isinstance(delta, dict) else (out,)
    seeds = each_or_zeros(delta if isinstance(delta, dict) else {0: delta}, map(spec_of, outs))
    found = dict(zip(reached, rule(*seeds, *outs, *operands), strict=True))
    return list(map(found.get, range(len(operands))))


class _Fused(Composite):
    is_traced_for_shapes = True

    def __init__(self, function: Function, rule: Function | None, guards: Guards) -> None:
        super().__init__(function, function.__name__, listed=False)
        self._users_rule, self._guards = rule, guards
        self._rule_traced_for: set[object] = set()
        self._closed = functools.lru_cache(maxsize=256)(self._close)
        if rule:
            self.derivative(self._sealed_rule)

    def _guarded(self, action: Callable[[], T], function: Function, keywords: Keywords) -> T:
        """Traces the body or the rule, and adds what it read to the operation's guards."""
        role, roots = f"The operation `{self.name}`", [function, *keywords.given.values()]
        observed = observe_pure(lambda: within(current, _Sealed(), action), role, roots)
        self._guards.extend(observed.guards)
        return observed.result

    def closed(self, specs: Sequence[Spec], params: Params) -> tuple[Op, Params]:
        return self._closed(tuple(specs), params)

    def _close(self, specs: tuple[Spec, ...], params: Params) -> tuple[Op, Params]:
        body, reached = self.body(specs, params), list[int]()
        if self._users_rule is None:
            return _traced, (("body", body),)
        (spec,) = body.output_specs
        parts = [part._replace(weak=False) for part in parts_of(spec)]

        def rule(*given: Node) -> list[Value]:
            seeds, outs = given[: len(parts)], given[len(parts) : 2 * len(parts)]
            pair = (dict(enumerate(seeds)), outs) if isinstance(spec, Bundle) else (*seeds, *outs)
            deltas = self._sealed_rule(*pair, *given[2 * len(parts) :], **dict(params))
            reached.extend(at for at, delta in enumerate(deltas) if delta is not None)
            return [delta for delta in deltas if delta is not None]

        try:
            traced = trace(rule, [*parts, *parts, *specs])
        except Exception:  # It is reported if a derivative is ever taken.
            return self, params
        return _traced_with_rule, (("body", body), ("rule", traced), ("reached", tuple(reached)))

    def _trace(self, specs: tuple[Spec, ...], params: Params) -> Program:
        _require_plain(specs)

        def body(*operands: Node) -> list[object]:
            keywords = dict(params)["keywords"]
            call = partial(self._function, *operands, **keywords.given)
            out = self._guarded(call, self._function, keywords)
            return [bundle(*map(as_node, out)) if isinstance(out, tuple) else out]

        return trace(body, specs)

    def evaluate(self, *operands: Value, **params: object) -> Value:
        """Through the trace, so that the interpreter sees just what native code does."""
        return self.body_for(operands, params)(*operands)[0]

    def _sealed_rule(
        self, delta: Delta, out: Value, *operands: Value, keywords: Keywords
    ) -> list[Value | None]:
        assert self._users_rule is not None
        apply = partial(_apply_rule, self._users_rule, delta, out, operands, keywords)
        signature = (*map(spec_of, operands), keywords)
        if not holds_node(operands) or signature in self._rule_traced_for:
            return within(current, _Sealed(), apply)
        deltas = self._guarded(apply, self._users_rule, keywords)
        self._rule_traced_for.add(signature)
        return deltas


class _Opaque(Hosted):
    is_users = True

    def __init__(self, function: Function, rule: Function | None, result: Function | None) -> None:
        super().__init__(function.__name__, self._call, self._infer, listed=False)
        self._function, self._result = function, result
        self._backward = rule and _OpaqueBackward(self.name, rule)
        self.differentiable = True

    def _infer(self, *specs: Spec, keywords: Keywords) -> Spec | Bundle:
        first = specs[0]._replace(weak=False)
        if self._result is None:
            return first
        _require_plain(specs)
        zeros = [filled(spec, 0) for spec in specs]
        return _described(self._result(*zeros, **keywords.given), first)

    def _call(self, *operands: Value, keywords: Keywords) -> Result:
        nodes = tuple(Node(self, (), (), spec_of(x)) for x in operands)
        spec: Spec | Bundle = self.result(nodes, (("keywords", keywords),))
        out = self._function(*map(copy_out, operands), **keywords.given)
        if isinstance(out, tuple) != isinstance(spec, Bundle):
            raise ShapeError(f"`{self}` and its `.result` disagree on whether it gives a tuple.")
        parts = parts_of(spec)
        if not isinstance(out, tuple):
            return self._checked(out, parts[0])
        if len(out) != len(parts):
            raise ShapeError(f"`{self.name}` gave {len(out)} results, not {len(parts)}.")
        return tuple(map(self._checked, out, parts))

    def _checked(self, out: object, spec: Spec) -> Value:
        array = np.asarray(snapshot(out))
        if array.shape != spec.shape or not np.can_cast(array.dtype, spec.dtype, "same_kind"):
            raise ShapeError(
                f"`{self.name}` gave {spec_of(array)} where {spec} was expected. "
                f"Say what it gives with `@{self.name}.result`."
            )
        return array.astype(spec.dtype, copy=False)

    def backward(
        self, delta: Delta, out: Value, operands: Values, wanted: Flags, **params: object
    ) -> Deltas:
        if self._backward is None:
            raise DerivativeError(
                f"No derivative can pass through the opaque `{self.name}`. "
                f"Give it one with `@{self.name}.backward`, or use `stop_gradient`."
            )
        several = isinstance(delta, dict)
        outs = _parts(out) if several else (out,)
        seeds = each_or_zeros(delta if isinstance(delta, dict) else {0: delta}, map(spec_of, outs))
        params = {"results": len(outs), "several": several, **params}
        return unbundled(self._backward(*seeds, *outs, *operands, **params), len(operands))


class _OpaqueBackward(Hosted):
    is_users = True

    def __init__(self, name: str, rule: Function) -> None:
        super().__init__(f"{name}.backward", self._call, self._infer, listed=False)
        self._rule, self.differentiable = rule, True

    def _infer(self, *specs: Spec, results: int, **_: object) -> Bundle:
        return Bundle(tuple(spec._replace(weak=False) for spec in specs[2 * results :]))

    def _call(self, *values: Value, results: int, several: bool, keywords: Keywords) -> Result:
        given: list[Value] = list(map(copy_out, values))
        deltas, outs, operands = given[:results], given[results : 2 * results], given[2 * results :]
        delta, out = (dict(enumerate(deltas)), tuple(outs)) if several else (deltas[0], outs[0])
        found = _apply_rule(self._rule, delta, out, operands, keywords)
        pairs = zip(found, map(spec_of, operands), strict=True)
        return tuple(conform(or_zeros(x if carries_delta(s) else None, s), s) for x, s in pairs)

    def backward(self, *arguments: object, **params: object) -> Deltas:
        raise DerivativeError(
            f"`{self.name}` is opaque, so forward mode and higher derivatives cannot follow it."
        )


def _described(result: object, default: Spec) -> Spec | Bundle:
    """Reads an example array, a shape, a `(shape, dtype)` pair, or a tuple of those."""
    if hasattr(result, "dtype") and hasattr(result, "shape"):
        return Spec(tuple(result.shape), np.dtype(result.dtype))
    if isinstance(result, tuple | list):
        if all(isinstance(extent, int | np.integer) for extent in result):
            return Spec(tuple(map(int, result)), default.dtype)
        if len(result) == 2 and isinstance(result[1], np.dtype | type | str):
            return Spec(tuple(map(int, result[0])), np.dtype(result[1]))
        parts = [_described(each, default) for each in result]
        return Bundle(tuple(part for part in parts if isinstance(part, Spec)))
    raise ArgumentError(
        f"`.result` must return an array, a shape or (shape, dtype), not {result!r}."
    )


class Operation:
    """A function that is one node of the graph. On plain arrays it is the function itself."""

    def __init__(self, function: Function, opaque: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._opaque = function, opaque
        self._rule: Function | None = None
        self._result: Function | None = None
        self._made: tuple[Op, Guards] | None = None

    def backward(self, rule: Function) -> Self:
        """Sets the derivative: `(delta, out, *operands, **keywords)` gives a delta for each operand."""
        self._rule, self._made = rule, None
        return self

    def result(self, describe: Function) -> Self:
        """Says what an opaque operation gives, from zeros like its operands.

        It returns an example array, a shape, `(shape, dtype)`, or a tuple of those.
        """
        self._result, self._made = describe, None
        return self

    def __call__(self, *operands: object, **keywords: object) -> Any:
        static = Keywords(keywords)
        if not holds_node(operands):
            return self._function(*operands, **keywords)
        op, guards = made = self._current()
        out = op(*map(as_value, operands), keywords=static)
        depend_on_trace(guards, Guard("{0}._made is {1}", (self, made), f"`{op.name}`"))
        return _parts(out) if isinstance(spec_of(out), Bundle) else out

    def _current(self) -> tuple[Op, Guards]:
        """A new operation whenever something that its traces read has changed."""
        if self._made is None or not self._made[1].hold():
            guards = Guards()
            if self._opaque:
                self._made = _Opaque(self._function, self._rule, self._result), guards
            else:
                self._made = _Fused(self._function, self._rule, guards), guards
        return self._made


@overload
def operation(function: Function, /) -> Operation: ...
@overload
def operation(*, opaque: bool = False) -> Callable[[Function], Operation]: ...
def operation(function: Function | None = None, /, *, opaque: bool = False) -> object:
    """Makes a function one operation, whose derivative `.backward` can set.

    By default it is written in differentiable NumPy, and fuses. An `opaque` one may be any Python:
    it runs on real arrays, once a run. Keyword arguments are static.
    """
    if function is None:
        return functools.partial(Operation, opaque=opaque)
    return Operation(function, opaque)
