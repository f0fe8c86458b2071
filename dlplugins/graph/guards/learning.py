"""Follows the accesses of traced code through the objects that they name, and guards each step.

Only objects from before the trace are guarded. Each is read as the code that uses it is entered, so
a guard has the value that the code saw, even if the code goes on to change it.
"""

import dataclasses
import gc
import inspect
import keyword
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache, partial
from io import IOBase
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from dlplugins.core.context import Context
from dlplugins.graph.guards.accesses import EVERY_ATTRIBUTE, Lookup, Span, Use, Variable
from dlplugins.graph.guards.conditions import Guard, Guards
from dlplugins.graph.guards.contents import (
    CONTAINERS,
    LAYOUT,
    MAPPINGS,
    guard_on_data,
    guard_on_items,
    is_data,
    is_immutable,
    items_of,
)
from dlplugins.graph.guards.packages import TRUST, Trust, is_users
from dlplugins.graph.guards.unwatchable import global_generators, state_reader
from dlplugins.graph.node import Node
from dlplugins.graph.program import flatten

ABSENT: Any = object()
Lookups = tuple[Lookup, ...]

_CACHED = type(cache(len))
_STORED = (MemberDescriptorType, GetSetDescriptorType, staticmethod, type(Lookup.kind))


def _is_named_freely(value: object) -> bool:
    """Whether its attributes are the user's to choose, and not a library's workings."""
    kind = value if isinstance(value, type) else type(value)
    if isinstance(value, ModuleType):
        return TRUST[value.__name__] is Trust.USER
    is_plain = isinstance(value, SimpleNamespace) or kind.__module__ == "argparse"
    return is_plain or is_users(kind) or hasattr(kind, "is_model")


def _is_inherited(method: object) -> bool:
    """Whether every model has it. Those only keep the books, and a guard would slow each call."""
    return getattr(method, "__qualname__", "").startswith("Model.")


def _holds_data(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_data, value.values()))
    return is_data(value) or TRUST[type(value).__module__] is Trust.NUMERIC


def _is_left_by_a_trace(value: object) -> bool:
    return isinstance(value, Node) and any(x.source is None for x in flatten([value]).inputs)


class Increment(NamedTuple):
    """An attribute that traced code adds to, and its value before."""

    owner: object
    name: str
    start: Any


class Learner:
    def __init__(self, is_whole_call: bool) -> None:
        self._is_whole_call = is_whole_call
        self.guards = Guards()
        self.old: dict[int, object] = {}
        """The objects reached so far that are from before the trace."""
        self.new: dict[int, object] = {}
        self.old_code: set[CodeType] = set()
        self.iterators: list[str] = []
        self.increments: dict[tuple[int, str], Increment] = {}
        self._generators: dict[int, tuple[Callable[[], object], object]] = {}
        self._escaped: dict[int, tuple[object, str]] = {}
        self._floating: dict[tuple[Lookups, Use], None] = {}
        self._followed: dict[tuple[int, Lookups, Use], object] = {}
        self._afterwards: list[Callable[[], None]] = []

    def finish(self) -> None:
        while self._afterwards:
            self._afterwards.pop()()

    def has_drawn(self) -> bool:
        return any(read() != state for read, state in self._generators.values())

    def note_global_generators(self) -> None:
        for generator in global_generators():
            self._note_generator(generator)

    def _note_generator(self, value: object) -> bool:
        if id(value) not in self._generators and (read := state_reader(value)):
            self._generators[id(value)] = read, read()
        return id(value) in self._generators

    def keep(self, expression: str, holders: tuple[Any, ...], value: object, path: str) -> None:
        """Guards that `expression`, of `holders`, goes on giving `value`."""
        subject = (expression, id(holders[0]), *holders[1:])
        if subject not in self.guards:
            expected = f"{{{len(holders)}}}"
            test = f"{expression} is {expected}"
            if self._is_whole_call and _is_left_by_a_trace(value):
                # Using it would fail, so the code must assign it first, as with an auxiliary loss.
                test, value = f"isinstance({expression}, {expected})", Node
            elif not isinstance(value, Node) and (is_immutable(value) or type(value) is tuple):
                test += f" or is_same({expression}, {expected})"
            # A weight must be free to go, though code that was compiled for it stays.
            first = weakref.proxy(holders[0]) if isinstance(holders[0], Node) else holders[0]
            self.guards.add(subject, Guard(test, (first, *holders[1:], value), f"`{path}`"))

    def reach(self, value: Any) -> None:
        """Notes an object as one from before the trace."""
        if id(value) not in self.old and id(value) not in self.new:
            self.old[id(value)] = value
            self._note_generator(value)
            if isinstance(value, FunctionType):
                self.old_code.add(value.__code__)
                for default in (
                    *(value.__defaults__ or ()),
                    *(value.__kwdefaults__ or {}).values(),
                ):
                    self.reach(default)
            elif isinstance(value, MethodType):
                self.reach(value.__func__)
                self.reach(value.__self__)
            elif isinstance(value, BuiltinFunctionType) and str(value.__module__)[:5] == "torch":
                self.note_global_generators()

    def follow(self, value: Any, lookups: Lookups, use: Use, path: str) -> None:
        """Guards each of `lookups`, from `value` on, and then what `use` makes of the last."""
        if value is ABSENT or is_immutable(value) or (id(value), lookups, use) in self._followed:
            return
        self._followed[id(value), lookups, use] = value
        self.reach(value)
        if not lookups:
            if use == "length" and (isinstance(value, CONTAINERS) or is_data(value)):
                if getattr(value, "shape", None) != ():
                    self.keep("len({0})", (value,), len(value), f"len({path})")
            else:
                self.escape(value, path)
            return
        (kind, key), rest = lookups[0], lookups[1:]
        if not rest and use == "write":
            self._afterwards.append(partial(self._keep_written, value, lookups[0], path))
        elif not rest and use == "increment":
            self._increment(value, lookups[0], path)
        elif kind == "item":
            self._item(value, key, rest, use, path)
        elif kind == "attribute" and isinstance(key, str):
            self._attribute(value, key, rest, use, path)
        else:
            self._every_attribute(value, path)
            self.float(rest, use)

    def _increment(self, owner: object, lookup: Lookup, path: str) -> None:
        """A compiled call can repeat that of a model's number. Any other is a read, which it breaks."""
        is_counted = self._is_whole_call and hasattr(type(owner), "is_model")
        start = inspect.getattr_static(owner, lookup.key or "", None) if is_counted else None
        if isinstance(start, int | float):
            self.increments.setdefault((id(owner), lookup.key), Increment(owner, lookup.key, start))
        else:
            self.follow(owner, (lookup,), "value", path)

    def _keep_written(self, owner: object, lookup: Lookup, path: str) -> None:
        """An assignment of a plain value need not be made again, for as long as that stands."""
        kind, key = lookup
        if (
            kind == "attribute"
            and _is_named_freely(owner)
            and not isinstance(owner, Node | Context)
        ):
            held, path = getattr(owner, "__dict__", None), f"{path}.{key}"
        else:
            held, path = owner if kind == "item" else None, f"{path}[{key!r}]"
        if type(held) is dict and type(key) in (str, int) and id(owner) not in self.new:
            value = held.get(key, ABSENT)
            if value is not ABSENT and is_immutable(value) and not isinstance(value, Node):
                self.keep("{0}.get({1})", (held, key), value, path)

    def float(self, lookups: Lookups, use: Use) -> None:
        """Takes lookups on a value of unknown origin, which may be any that has escaped."""
        while lookups and lookups[0].kind == "item":  # An escaped container is guarded whole.
            lookups = lookups[1:]
        if lookups and (lookups, use) not in self._floating:
            self._floating[lookups, use] = None
            for value, path in list(self._escaped.values()):
                self._try(value, lookups, use, path)

    def _try(self, value: object, lookups: Lookups, use: Use, path: str) -> None:
        kind, name = lookups[0]
        if kind == "attribute" and isinstance(name, str):
            is_there = inspect.getattr_static(value, name, ABSENT) is not ABSENT
            is_there |= hasattr(type(value), "__getattr__") and is_users(type(value))
        else:
            is_there = _is_named_freely(value)
        if is_there:
            self.follow(value, lookups, use, path)

    def escape(self, value: Any, path: str) -> None:
        """Takes a value that is used in a way that cannot be followed: all of it may matter."""
        pending, label = [value], f"the contents of `{path}`"
        while pending:
            value = pending.pop()
            if is_immutable(value) or (id(value), (), "write") in self._followed:
                continue
            self._followed[id(value), (), "write"] = value
            self.reach(value)
            guard = None
            if isinstance(value, CONTAINERS):
                guard = guard_on_items(value, label)
                pending += items_of(value)
            elif is_data(value):
                guard = guard_on_data(value, label)
                pending += (
                    value.flat if isinstance(value, np.ndarray) and value.dtype == object else ()
                )
            else:
                pending += self._parts(value, path)
            if guard is not None:
                self.guards.add((id(value), "contents"), guard)
            if (guard is None and type(value) is not tuple) or is_users(type(value)):
                self._escaped[id(value)] = value, path
                for lookups, use in list(self._floating):
                    self._try(value, lookups, use, path)

    def _parts(self, value: Any, path: str) -> list[Any]:
        """What an object passes on without running any code that can be seen."""
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, BuiltinFunctionType):
            return [] if isinstance(value.__self__, ModuleType) else [value.__self__]
        if isinstance(value, weakref.ref):
            return [value()]
        if isinstance(value, ContextVar):
            self.keep("{0}.get({1})", (value, ABSENT), value.get(ABSENT), path)
            return [value.get(ABSENT)]
        if isinstance(value, type):
            return list(filter(is_users, value.__bases__))
        if type(value) is _CACHED:
            self._afterwards += [partial(self._cached_results, value, path)] * is_users(value)
        elif TRUST[type(value).__module__] is Trust.NUMERIC:
            # Its methods are not watched, and a torch module or a polynomial holds arrays.
            return [each for each in getattr(value, "__dict__", {}).values() if _holds_data(each)]
        elif type(value).__module__ == "operator":
            self.float((EVERY_ATTRIBUTE,), "value")
        elif isinstance(value, Iterator) and not is_users(type(value)):
            self.iterators += [path] * (not isinstance(value, IOBase))
        elif type(value).__name__ in ("dict_keys", "dict_values", "dict_items"):
            return [value.mapping]
        elif dataclasses.is_dataclass(value):  # It may be read as a tree.
            self._every_attribute(value, path)
        return [type(value)] * is_users(type(value))

    def _cached_results(self, function: Any, path: str) -> None:
        """What `functools.cache` gives back, it gives with no code that can be seen."""
        is_unbounded = function.cache_parameters()["maxsize"] is None
        for held in gc.get_referents(function):
            values = [*held.values()] if type(held) is dict else [held]
            is_links = any(type(each).__module__ == "functools" for each in values)
            if not (held is vars(function) or callable(held) or is_links):
                for result in values if is_unbounded else [held]:
                    self.new.pop(id(result), None)
                    self.escape(result, f"{path}()")

    def _item(self, holder: Any, key: Any, rest: Lookups, use: Use, path: str) -> None:
        is_fixed = not isinstance(key, Variable)
        shown = f"{path}[{key!r}]"
        if is_fixed and isinstance(holder, np.ndarray) and not holder.dtype.hasobject:
            try:
                part = holder[slice(*key) if isinstance(key, Span) else (key, ...)]
            except (IndexError, TypeError, ValueError):
                part = None
            if isinstance(part, np.ndarray) and part.base is not None:  # A view, which stays live.
                self.follow(part, rest, use, shown)
                return
        elif is_fixed and not isinstance(key, Span) and not is_users(type(holder)):
            if type(holder) is dict:
                self.keep(
                    "{0}.get({1}, {2})", (holder, key, ABSENT), holder.get(key, ABSENT), shown
                )
                self.follow(holder.get(key, ABSENT), rest, use, shown)
                return
            if isinstance(holder, list | tuple) and key in range(-len(holder), len(holder)):
                if isinstance(holder, list):
                    self.keep("{0}[{1}]", (holder, key), holder[key], shown)
                self.follow(holder[key], rest, use, shown)
                return
        self.escape(holder, path)
        self.float(rest, use)

    def _attribute(self, owner: Any, name: str, rest: Lookups, use: Use, path: str) -> None:
        if name == "_model_notes":
            return
        shown = f"{path}.{name}"
        is_spelt = name.isidentifier() and not keyword.iskeyword(name)
        holders: tuple[Any, ...]
        expression, holders = (
            (f"{{0}}.{name}", (owner,)) if is_spelt else ("getattr({0}, {1})", (owner, name))
        )
        if is_data(owner) and name in LAYOUT and hasattr(owner, name):
            guard = Guard(expression + " == {1}", (owner, getattr(owner, name)), f"`{shown}`")
            self.guards.add((id(owner), name), guard)
            return
        if isinstance(owner, ModuleType) and TRUST[owner.__name__] is not Trust.USER:
            self.follow(getattr(owner, name, ABSENT), rest, use, shown)
            return
        member = inspect.getattr_static(owner, name, ABSENT)
        is_own = not isinstance(owner, type) and name in getattr(owner, "__dict__", ())
        is_computed = hasattr(type(member), "__set__" if is_own else "__get__")
        is_guarded = id(owner) not in self.new and not (
            name == "hp" and not is_own and isinstance(member, Context)
        )
        if member is ABSENT:
            if is_guarded and not is_data(owner):
                self._guard_absence(owner, name, shown)
        elif isinstance(member, FunctionType | classmethod) and is_computed:
            method = getattr(owner, name)
            is_of_a_part = hasattr(type(owner), "is_model") and not _is_inherited(method)
            if is_guarded and (is_users(method) or is_of_a_part):
                unbound = getattr(method, "__func__", method)
                self.keep(
                    expression + ".__func__" * (unbound is not method), holders, unbound, shown
                )
            self.reach(getattr(method, "__func__", method))
            if not (isinstance(owner, CONTAINERS) or is_data(owner)):
                self.float(rest, use)
                return
        elif not is_data(owner) and (not is_computed or isinstance(member, _STORED)):
            value = getattr(owner, name, ABSENT) if is_computed or not is_own else member
            if value is getattr(owner, name, ABSENT) or is_immutable(value):
                if value is ABSENT:  # A slot that is not filled.
                    expression, holders = "getattr({0}, {1}, {2})", (owner, name, ABSENT)
                if is_guarded:
                    self.keep(expression, holders, value, shown)
                if is_guarded or isinstance(value, Node | Context) or id(value) in self.old:
                    self.follow(value, rest, use, shown)
                else:
                    self.float(rest, use)
                return
        elif is_guarded and not is_own and not hasattr(type(member), "__set__"):
            # A `cached_property`, or the like, may leave its value on the object.
            self._afterwards.append(partial(self._if_cached, owner, name, rest, use, path))
        if not (isinstance(owner, Node | Context) or hasattr(type(owner), "is_model")):
            self.escape(owner, path)
        self.float(rest, use)

    def _guard_absence(self, owner: object, name: str, path: str) -> None:
        """Without calling any `__getattr__`, which is watched as any other code is."""
        if isinstance(owner, type | ModuleType):
            self.keep(
                "getattr({0}, {1}, {2})", (owner, name, ABSENT), getattr(owner, name, ABSENT), path
            )
            return
        self.keep("hasattr({0}, {1})", (type(owner), name), False, path)
        if hasattr(owner, "__dict__"):
            self.keep("({1} in {0}.__dict__)", (owner, name), False, path)

    def _if_cached(self, owner: Any, name: str, rest: Lookups, use: Use, path: str) -> None:
        if name in getattr(owner, "__dict__", ()) and not isinstance(owner, type | Context):
            self._attribute(owner, name, rest, use, path)

    def _every_attribute(self, owner: Any, path: str) -> None:
        if isinstance(owner, (Node, Context, *MAPPINGS)) and not is_users(type(owner)):
            return
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        holders = [owner] * hasattr(owner, "__dict__") + list(filter(is_users, classes))
        for name in {name for holder in holders for name in vars(holder)}:
            if isinstance(name, str) and not name.startswith(("_model", "__", "_abc_")):
                self.follow(owner, (Lookup("attribute", name),), "value", path)
        if id(owner) not in self.new:
            self.count_attributes(owner, path)

    def count_attributes(self, owner: object, path: str) -> None:
        """As they are after the trace, in which a model may come to hold its `State`."""
        if hasattr(owner, "__dict__"):
            self._afterwards.append(
                lambda: self.keep("len({0}.__dict__)", (owner,), len(vars(owner)), f"vars({path})")
            )
