"""`@symbolic`, and the compiled function that it makes."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import attrgetter
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from dlplugins.core.caches import RecentlyUsed
from dlplugins.core.errors import ArgumentError, suggestion
from dlplugins.core.trees import flatten_tree, unflatten_tree
from dlplugins.graph.cell import LOCK, is_tracing
from dlplugins.graph.dependencies import Dependencies
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_value
from dlplugins.graph.spec import Value, spec_of
from dlplugins.graph.tracing import no_random_draws
from dlplugins.graph.watch import Watch
from dlplugins.machines.tiers import EAGER_COMPILATIONS
from dlplugins.ops.bodies import is_data
from dlplugins.symbolic.recording import Replay

_MOST_SIGNATURES = 256
_LAYOUT = attrgetter("__class__", "shape", "dtype")


def symbolic(function: Any) -> Any:
    """Marks a function, a method or a callable class as one that builds layers.

    Calling it runs the body as usual. `.compile()` gives a function from arrays to arrays, whose
    body runs once for each signature.
    """
    if isinstance(function, type):
        type.__setattr__(
            function, "compile", lambda self, **options: Symbolic(self).compile(**options)
        )
        return function
    return Symbolic(function)


class Symbolic:
    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise ArgumentError(f"`symbolic` takes something callable, not {function!r}.")
        self.__wrapped__ = function
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.__wrapped__(*arguments, **keywords)

    def __get__(self, owner: object, owner_type: type | None = None) -> "Symbolic":
        return self if owner is None else Symbolic(MethodType(self.__wrapped__, owner))

    def compile(
        self, *, fixed_args: Mapping[str, Any] | None = None, training: bool = False
    ) -> "CompiledFunction":
        """Each `train()` in the body is a step. All else runs in inference mode, unless `training`."""
        return CompiledFunction(self.__wrapped__, dict(fixed_args or {}), bool(training))


class _Variant(NamedTuple):
    replay: Replay
    watch: Watch


class _Same:
    """An argument that is not data. The body runs again for each different one."""

    def __init__(self, value: object) -> None:
        self.value = value
        by_value = isinstance(value, bool | str | bytes | np.dtype | range)
        self._key = (type(value), value if by_value else id(value))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._key == other._key


def _is_input(leaf: object) -> bool:
    if isinstance(leaf, Node | bool | type):
        return False
    return isinstance(leaf, int | float | list) or hasattr(leaf, "__array__")


class CompiledFunction:
    def __init__(self, function: Callable[..., Any], fixed: dict[str, Any], training: bool) -> None:
        self._function, self._fixed, self._training = function, fixed, training
        whole = inspect.signature(function)
        takes_any = any(each.kind is each.VAR_KEYWORD for each in whole.parameters.values())
        for name in fixed:
            if name not in whole.parameters and not takes_any:
                raise ArgumentError(
                    f"There is no argument `{name}` to fix.{suggestion(name, whole.parameters)}"
                )
        self._whole = whole
        self.__signature__ = whole.replace(
            parameters=[each for name, each in whole.parameters.items() if name not in fixed]
        )
        self.reset()

    def reset(self) -> None:
        """Forgets every trace, so that the body runs again and reads everything anew."""
        self._variants: RecentlyUsed[list[_Variant]] = RecentlyUsed(_MOST_SIGNATURES)
        self._by_layout: dict[Hashable, _Variant] = {}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if is_tracing():
            return self._call_body(self._bind(arguments, keywords))
        try:
            layout = None if keywords else tuple(map(_LAYOUT, arguments))
            variant = self._by_layout.get(layout)
        except (AttributeError, TypeError):
            layout = variant = None
        if variant is not None and variant.replay.assumptions.hold() and variant.watch.unchanged():
            return variant.replay.run(arguments)
        with LOCK:
            variant, values = self._prepare(self._bind(arguments, keywords))
            # Arrays that are used just as they came can skip all of that next time.
            if layout is not None and list(map(id, values)) == list(map(id, arguments)):
                if len(self._by_layout) >= _MOST_SIGNATURES:
                    self._by_layout.clear()
                self._by_layout[layout] = variant
        return variant.replay.run(values)

    def _bind(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        return dict(self.__signature__.bind(*arguments, **keywords).arguments)

    def _call_body(self, given: Mapping[str, Any]) -> Any:
        named = {
            name: value for name, value in self._fixed.items() if name in self._whole.parameters
        }
        call = self._whole.bind_partial()
        call.arguments.update({**given, **named})
        extra = {name: value for name, value in self._fixed.items() if name not in named}
        return self._function(*call.args, **call.kwargs, **extra)

    def _prepare(self, given: dict[str, Any]) -> tuple[_Variant, list[Value]]:
        leaves, structure = flatten_tree(given, is_data)
        values = [as_value(leaf) for leaf in leaves if _is_input(leaf)]
        specs = iter(map(spec_of, values))
        pattern = tuple(next(specs) if _is_input(leaf) else _Same(leaf) for leaf in leaves)
        slot = self._variants.get((structure, pattern), list)
        if slot and slot[0].replay.assumptions.hold() and slot[0].watch.unchanged():
            return slot[0], values

        def body(*placeholders: Node) -> Any:
            inputs = iter(placeholders)
            filled = [each.value if isinstance(each, _Same) else next(inputs) for each in pattern]
            return self._call_body(unflatten_tree(structure, filled))

        static = [each.value for each in pattern if isinstance(each, _Same)]
        roots = [*self._fixed.values(), *static]
        urgent = len(self._variants) <= EAGER_COMPILATIONS
        with no_random_draws(Dependencies([self._function], given=roots).generators):
            replay = Replay(body, list(map(spec_of, values)), self._training, urgent)
        # Taken after the body, so that what the body itself changes does not count.
        slot[:] = [_Variant(replay, Dependencies([self._function], roots, replay.models).watch)]
        return slot[0], values
