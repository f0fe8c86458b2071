"""The walk from a model through attributes, containers and code, and the uses that it notes.

Attributes and containers are searched whole. From a function, only what its code looks up is
followed, so a lambda that calls `self.head` does not own the rest of `self`.
"""

import inspect
import types
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
from toolz import mapcat

from dlplugins.core.context import Context
from dlplugins.core.trees import children
from dlplugins.graph.guards.accesses import (
    Lookup,
    accesses_of,
    assigned_in,
    nested_code,
    variables_of,
)
from dlplugins.graph.guards.contents import LAYOUT, is_immutable
from dlplugins.graph.guards.packages import is_users
from dlplugins.graph.node import Node, is_weight
from dlplugins.graph.state import State
from dlplugins.nn.buffers import Buffer, in_arguments, in_defaults, is_inert
from dlplugins.nn.lookups import changes, from_outside, is_of_layout, only_changes
from dlplugins.nn.members import (
    attributes_of,
    function_of,
    has_forward,
    is_changing,
    is_library,
    is_model,
    is_plain_object,
    joined,
)
from dlplugins.transforms.wrappers import is_wrapper

Paths = Iterator[tuple[str, Any]]
_ABSENT = object()


class Reach:
    """Walks as far as it is asked to. `Search` drives it, and reads what it noted."""

    def __init__(
        self, root: object = None, enters_models: bool = True, every_method: bool = False
    ) -> None:
        self._enters_models, self._every_method = enters_models, every_method
        self.loose_names: set[object] = set()
        """The attributes that code reads of values which only a call would show."""
        self.functions: list[types.FunctionType] = []
        """Those that it has looked into."""
        self._seen: dict[Any, object] = {id(root): root}
        self._layers: list[tuple[str, Node]] = []
        self._others: deque[tuple[str, Any]] = deque([("", root)] * is_model(root))
        self._models: list[tuple[str, Any]] = [("", root)] * is_model(root)
        self._used: dict[tuple[int, str], set[str]] = {}
        """By object and attribute, how `forward` uses it."""
        self._objects: dict[int, tuple[str, object]] = {}
        self._bound: list[tuple[str, Buffer]] = []
        """The arguments of partials, and the defaults of functions."""
        self._cells: dict[int, tuple[str, types.CellType]] = {}
        self._changed_cells: set[int] = set()
        self._read: list[tuple[object, object]] = []
        """The values that code looks up, each after the cell or attribute that it starts from."""
        self._global_names: dict[int, str] = {}
        """Of the objects that code reaches from a global, whose methods may read more."""
        self._globals: list[tuple[Any, str, object]] = []
        """Those of `_read` that come from a global, with their names in the code."""

    def direct(self, members: Mapping[Any, Any], prefix: str = "") -> Paths:
        """The models, weights and shared variables in attributes and containers."""
        pending = deque((joined(prefix, key), part) for key, part in members.items())
        while pending:
            path, part = pending.popleft()
            while is_wrapper(part):  # It adds nothing to a path, so checkpoints fit either way.
                self.functions.append(part)
                part = part.__wrapped__
            is_variable = isinstance(part, Node) and is_changing(part) and not is_weight(part)
            if (id(part) in self._seen and not is_variable) or is_inert(part):
                continue
            self._seen[id(part)] = part
            if is_model(part) and not self._enters_models:
                yield path, part
                continue
            inner = part.path_members() if is_model(part) else children(part)
            if isinstance(part, Node) and not is_changing(part):
                self._layers.append((path, part))
            elif isinstance(part, Node) or is_model(part):
                yield path, part
            if is_model(part):
                self._models.append((path, part))
            if (inner is None and not isinstance(part, Node)) or is_model(part):
                self._others.append((path, part))
            pending.extendleft(
                (f"{path}.{key}", each)
                for key, each in reversed((inner or {}).items())
                if isinstance(each, Node) or not is_immutable(each)
            )

    def _within(self, path: str, thing: Any) -> Paths:
        """Looks into what is no container of the usual kinds."""
        if isinstance(thing, types.FunctionType | np.ufunc) and not is_users(thing):
            self._read.append((None, thing))
        if is_model(thing):
            for owner in filter(is_users, type(thing).__mro__):
                is_narrow = has_forward(thing) and not self._every_method
                for name in ("forward", "__call__") if is_narrow else vars(owner):
                    method = vars(owner).get(name)
                    if self._every_method:
                        method = None if name == "__post_init__" else function_of(method)
                    if getattr(method, "__name__", None) != "__init__":
                        yield from self._called(path, method, thing, path)
        elif isinstance(thing, types.MethodType):
            yield from self._method(path, thing.__func__, thing.__self__, path)
        elif isinstance(thing, types.FunctionType):
            yield from self._called(path, thing)
        elif isinstance(thing, partial):
            parts: dict[Any, Any] = {"function": thing.func, **thing.keywords}
            parts.update(enumerate(thing.args))
            self._read += [(None, each) for each in parts.values()]
            keywords = thing.keywords
            self._bound += [(joined(path, k), Buffer(keywords, k, thing)) for k in keywords]
            self._bound.append((path, in_arguments(thing)))
            yield from self.direct(parts, path)
            return
        elif isinstance(thing, deque) or (isinstance(thing, np.ndarray) and thing.dtype == object):
            yield from self.direct(dict(enumerate(getattr(thing, "flat", thing))), path)
        elif isinstance(thing, Mapping) and type(thing).__module__ in ("builtins", "collections"):
            yield from self.direct(dict(thing), path)
        elif "__wrapped__" in getattr(thing, "__dict__", ()):
            yield from self.direct({"function": thing.__wrapped__}, path)
        if is_plain_object(thing) and not is_model(thing):
            self._objects.setdefault(id(thing), (path, thing))
            yield from self.direct(attributes_of(thing), path)
            yield from self._called(path, getattr(type(thing), "__call__", None), thing, path)  # noqa: B004

    def _method(self, path: str, function: Any, owner: object, owners_path: str) -> Paths:
        if is_users(function):
            yield from self._called(path, function, owner, owners_path)
        else:
            self.loose_names.add(getattr(function, "__name__", None))
            yield from self.direct({owners_path: owner})

    def _called(
        self, path: str, function: Any, owner: object = _ABSENT, owners_path: str = ""
    ) -> Paths:
        """What a function's code reaches. `owner` is its first argument, if it is a method."""
        function = inspect.unwrap(function) if owner is not _ABSENT else function
        key = (id(function), id(owner))
        if (
            not isinstance(function, types.FunctionType)
            or not is_users(function)
            or key in self._seen
        ):
            return
        self._seen[key] = function, owner
        self.functions.append(function)
        code, variables = function.__code__, variables_of(function)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        inner = map(from_outside, mapcat(accesses_of, nested_code(code)))
        defaults: list[tuple[str, Buffer]] = []
        for (scope, name), lookups, use, _ in (*accesses_of(code), *inner):
            if name in cells and (changes(lookups, use) or name in assigned_in(code)):
                self._changed_cells.add(id(cells[name]))
            if owner is not _ABSENT and scope == "parameter" and name == code.co_varnames[0]:
                label = None if is_model(owner) else self._global_names.get(id(owner))
                yield from self._looked_up(owners_path, owner, lookups, use, (id(owner), ""), label)
            elif scope != "global" and name not in variables:
                if not is_of_layout(lookups):
                    self.loose_names.update(key for _, key in lookups)
            else:
                known = function.__globals__ if scope == "global" else variables
                own = joined(path, name)
                if use == "value" and not is_of_layout(lookups) and not only_changes(lookups):
                    if name in cells:
                        self._cells.setdefault(id(cells[name]), (own, cells[name]))
                    elif scope == "parameter" and (key, name) not in self._seen:
                        self._seen[key, name] = function
                        defaults += [(own, in_defaults(function, name))]
                origin = id(cells[name]) if name in cells else (id(known), name)
                if changes(lookups, use) or (scope == "global" and name in assigned_in(code)):
                    self._used.setdefault((id(known), name), set()).add("write")
                label = name if scope == "global" else None
                yield from self._looked_up(own, known.get(name), lookups, use, origin, label)
        changed = {
            name for (_, name), lookups, use, _ in accesses_of(code) if changes(lookups, use)
        }
        self._bound += [each for each in defaults if each[0].rpartition(".")[2] not in changed]

    def _looked_up(
        self,
        path: str,
        value: Any,
        lookups: tuple[Lookup, ...],
        use: str,
        origin: object,
        label: str | None,
    ) -> Paths:
        """`label` is what code calls `value`, if it comes from a global."""
        start = len(path)
        use = "length" if use == "value" and is_of_layout(lookups) else use
        if lookups and changes(lookups, use):
            self._used.setdefault((id(value), lookups[0].key), set()).add("write")
        if use != "value":
            return
        for kind, key in lookups:
            if isinstance(value, Node | Context) or is_library(value):
                break
            if isinstance(value, np.ndarray) and kind == "attribute" and key in LAYOUT:
                label = None
            if label is not None:
                self._global_names.setdefault(id(value), label + path[start:])
            if kind == "item" and type(key) in (str, int) and type(value) in (dict, list, tuple):
                with suppress(LookupError, TypeError):
                    path, value = joined(path, key), value[key]
                    continue
            if kind != "attribute" or not isinstance(key, str):
                break
            uses = self._used.setdefault((id(value), key), set())
            uses.update([use] if only_changes(lookups) else [use, "read"])
            origin = (id(value), key) if hasattr(value, "__dict__") else origin
            if is_model(value):
                self._objects.setdefault(id(value), (path, value))
            if isinstance(
                cached := inspect.getattr_static(type(value), key, None), cached_property
            ):
                uses.add("cached")  # The model has the same parts before and after its first use.
                yield from self._method(joined(path, key), cached.func, value, path)
            member = inspect.getattr_static(value, key, _ABSENT)
            is_own = key in getattr(value, "__dict__", ()) and not isinstance(member, State)
            if isinstance(member, types.MemberDescriptorType):
                member = getattr(value, key, None)
            elif isinstance(member, staticmethod):
                member = member.__func__
            elif not is_own and (member is _ABSENT or hasattr(type(member), "__get__")):
                function = function_of(member)
                if function is None:
                    break
                yield from self._method(joined(path, key), function, value, path)
                for base in filter(is_users, type(value).__mro__):  # What `super()` may find.
                    yield from self._called(joined(path, key), vars(base).get(key), value, path)
                return
            path, value = joined(path, key), member
        self._read.append((origin, value))
        if label is not None:
            self._global_names.setdefault(id(value), label + path[start:])
            self._globals.append((origin, label + path[start:], value))
        if isinstance(value, Node) or not is_immutable(value):
            yield from self.direct({path: value})
