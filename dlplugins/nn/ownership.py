"""What a model owns: every weight, model, shared variable and constant that it can reach.

Attributes and containers are searched whole. From a function, only what its code looks up is
followed, so a lambda that calls `self.head` does not own the rest of `self`.
"""

import inspect
import types
from collections import ChainMap, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
from toolz import mapcat

from dlplugins.core.context import Context
from dlplugins.core.trees import children
from dlplugins.graph.arrays import GpuArray
from dlplugins.graph.cell import Cell
from dlplugins.graph.guards.accesses import (
    UNKNOWN,
    Access,
    Lookup,
    accesses_of,
    assigned_in,
    nested_code,
    variables_of,
)
from dlplugins.graph.guards.contents import LAYOUT, MUTATORS, is_immutable
from dlplugins.graph.guards.observing import depend_on_attributes
from dlplugins.graph.guards.packages import TRUST, Trust, is_users
from dlplugins.graph.node import Node, is_weight
from dlplugins.graph.program import flatten
from dlplugins.graph.state import State
from dlplugins.nn.buffers import Buffer, buffers_in, in_arguments, in_closure, in_defaults, is_inert

UNLISTED = "(unlisted)"
"""In the path of something that `forward` was seen to use, and that no search finds."""

Paths = Iterator[tuple[str, Any]]
_ABSENT = object()
_ASSIGNED = {"write", "cached"}
_CHANGERS = {*MUTATORS, "setdefault", "pop", "popleft", "popitem"}


def is_model(thing: object) -> bool:
    return hasattr(type(thing), "is_model")


def is_constant(node: object) -> bool:
    return isinstance(node, Node) and isinstance(node.source, np.ndarray | GpuArray)


def is_changing(node: Node) -> bool:
    """Whether it is a weight, a shared variable or a running statistic."""
    return type(node.source) is Cell


def _joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


class Search:
    """Finds parts by path. Those in attributes and containers come first, depth first."""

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
        pending = deque((_joined(prefix, key), part) for key, part in members.items())
        while pending:
            path, part = pending.popleft()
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

    def everything(self, members: Mapping[Any, Any]) -> Paths:
        yield from self.direct(members)
        constants: list[tuple[str, Node]] = []
        while self._layers or self._others:
            layers, self._layers = self._layers, []
            results = self._results() if layers else ()
            for path, layer in layers:
                if f"{path}.".startswith(results):
                    continue
                leaves = flatten([layer]).inputs
                yield from self._numbered(path, [leaf for leaf in leaves if is_weight(leaf)])
                variables = [leaf for leaf in leaves if hasattr(leaf, "set_value")]
                yield from self._numbered(f"{path}.variables", variables)
                constants.append((path, layer))
            while self._others:
                yield from self._within(*self._others.popleft())
        yield from self._constants(constants)
        for path, model in self._models:
            yield from self._numbered(_joined(path, UNLISTED), model.model_notes.strays)

    def guard(self) -> None:
        """Has any trace that is under way notice when the models' parts change."""
        for _, model in self._models:
            members = vars(model).items()
            depend_on_attributes(model, (name for name, part in members if _may_hold_parts(part)))

    def owners(self) -> list[object]:
        """The models and the other objects that it has looked into."""
        return [owner for _, owner in self._owners()]

    def variables(self) -> dict[str, Buffer]:
        """What `forward` both assigns and reads, even if it has yet to, and its cached properties."""
        found, owners = {}, {id(owner): (path, owner) for path, owner in self._owners()}
        for (key, name), uses in self._used.items():
            is_read = "read" in uses or name in self.loose_names
            path, owner = owners.get(key, ("", None))
            if hasattr(owner, "__dict__") and ("cached" in uses or (is_read and "write" in uses)):
                member = inspect.getattr_static(type(owner), str(name), None)
                if not hasattr(type(member), "__set__"):  # As `State` and properties have.
                    found[_joined(path, name)] = Buffer(vars(owner), name)
        for key, (path, cell) in self._cells.items():
            if key in self._changed_cells:
                found[path + "~" * (path in found)] = in_closure(cell)
        return found

    def values_read(self) -> list[object]:
        """Those that code looks up and does not assign."""
        changed = {key for key, uses in self._used.items() if not uses.isdisjoint(_ASSIGNED)}
        loose = [
            ((id(owner), name), value)
            for owner in self.owners()
            for name, value in _attributes(owner).items()
            if name in self.loose_names
        ]
        changing = {*changed, *self._changed_cells}
        return [value for origin, value in (*self._read, *loose) if origin not in changing]

    def globals_read(self) -> list[tuple[str, object]]:
        """What code reads through globals and does not assign, and no checkpoint holds."""
        owned = {id(owner) for owner in self.owners()}
        return [
            (name, value)
            for origin, name, value in self._globals
            if origin[0] not in owned and self._used.get(origin, set()).isdisjoint(_ASSIGNED)
        ]

    def read_only_by(self, wider: "Search") -> Iterator[tuple[str, Buffer, bool]]:
        """The attributes that only `wider` sees read, and whether code assigns each."""
        names: dict[int, set[object]] = {}
        for key, name in (used := wider._used):  # noqa: SLF001
            names.setdefault(key, set()).add(name)
        for path, owner in self._owners():
            is_global = id(owner) in self._global_names and not is_model(owner)
            if is_global or not hasattr(owner, "__dict__"):
                continue
            attributes = _with_classes(owner)
            for name in sorted(map(str, {*attributes, *names.get(id(owner), ())})):
                own, uses = (each.get((id(owner), name), set()) for each in (self._used, used))
                if own - {"length"} or name in self.loose_names or "cached" in uses:
                    continue
                if "read" in uses or name in wider.loose_names:
                    yield _joined(path, name), Buffer(attributes, name), "write" in uses

    def _owners(self) -> list[tuple[str, object]]:
        return [*(self._objects | {id(m): (p, m) for p, m in self._models}).values()]

    def _numbered(self, path: str, nodes: Any) -> Paths:
        new = [node for node in nodes if id(node) not in self._seen]
        self._seen.update((id(node), node) for node in new)
        return ((f"{path}.{position}", node) for position, node in enumerate(new))

    def _results(self) -> tuple[str, ...]:
        """The paths that `forward` assigns. They hold caches or activations, and no parts."""
        alone = Search(enters_models=False)
        for path, model in self._models:
            deque(alone._within(path, model), maxlen=0)
        return tuple(
            f"{_joined(path, name)}."
            for path, model in self._models
            for name in vars(model)
            if "write" in alone._used.get((id(model), name), ())
        )

    def _constants(self, layers: list[tuple[str, Node]]) -> Paths:
        for path, layer in layers:
            if is_constant(layer):
                yield path, layer
            else:
                leaves = filter(is_constant, flatten([layer]).inputs)
                yield from self._numbered(f"{path}.constants", leaves)
        for path, owner in self._owners():
            if not hasattr(owner, "__dict__"):
                continue
            attributes = _with_classes(owner)
            for name in list(attributes):
                uses = self._used.get((id(owner), name), set())
                if ("value" in uses or name in self.loose_names) and uses.isdisjoint(_ASSIGNED):
                    yield from buffers_in(_joined(path, name), Buffer(attributes, name))
        cells = (each for key, each in self._cells.items() if key not in self._changed_cells)
        for path, place in (*self._bound, *((path, in_closure(cell)) for path, cell in cells)):
            yield from buffers_in(path, place)

    def _within(self, path: str, thing: Any) -> Paths:
        """Looks into what is no container of the usual kinds."""
        if isinstance(thing, types.FunctionType | np.ufunc) and not is_users(thing):
            self._read.append((None, thing))
        if is_model(thing):
            for owner in filter(is_users, type(thing).__mro__):
                is_narrow = _has_forward(thing) and not self._every_method
                for name in ("forward", "__call__") if is_narrow else vars(owner):
                    method = vars(owner).get(name)
                    if self._every_method:
                        method = None if name == "__post_init__" else _function_of(method)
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
            self._bound += [(_joined(path, k), Buffer(keywords, k, thing)) for k in keywords]
            self._bound.append((path, in_arguments(thing)))
            yield from self.direct(parts, path)
            return
        elif isinstance(thing, deque) or (isinstance(thing, np.ndarray) and thing.dtype == object):
            yield from self.direct(dict(enumerate(getattr(thing, "flat", thing))), path)
        elif isinstance(thing, Mapping) and type(thing).__module__ in ("builtins", "collections"):
            yield from self.direct(dict(thing), path)
        elif "__wrapped__" in getattr(thing, "__dict__", ()):
            yield from self.direct({"function": thing.__wrapped__}, path)
        if _is_plain_object(thing) and not is_model(thing):
            self._objects.setdefault(id(thing), (path, thing))
            yield from self.direct(_attributes(thing), path)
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
        inner = map(_from_outside, mapcat(accesses_of, nested_code(code)))
        defaults: list[tuple[str, Buffer]] = []
        for (scope, name), lookups, use, _ in (*accesses_of(code), *inner):
            if name in cells and (_changes(lookups, use) or name in assigned_in(code)):
                self._changed_cells.add(id(cells[name]))
            if owner is not _ABSENT and scope == "parameter" and name == code.co_varnames[0]:
                label = None if is_model(owner) else self._global_names.get(id(owner))
                yield from self._looked_up(owners_path, owner, lookups, use, (id(owner), ""), label)
            elif scope != "global" and name not in variables:
                if not _is_of_layout(lookups):
                    self.loose_names.update(key for _, key in lookups)
            else:
                known = function.__globals__ if scope == "global" else variables
                own = _joined(path, name)
                if use == "value" and not _is_of_layout(lookups) and not _only_changes(lookups):
                    if name in cells:
                        self._cells.setdefault(id(cells[name]), (own, cells[name]))
                    elif scope == "parameter" and (key, name) not in self._seen:
                        self._seen[key, name] = function
                        defaults += [(own, in_defaults(function, name))]
                origin = id(cells[name]) if name in cells else (id(known), name)
                if _changes(lookups, use) or (scope == "global" and name in assigned_in(code)):
                    self._used.setdefault((id(known), name), set()).add("write")
                label = name if scope == "global" else None
                yield from self._looked_up(own, known.get(name), lookups, use, origin, label)
        changed = {
            name for (_, name), lookups, use, _ in accesses_of(code) if _changes(lookups, use)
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
        use = "length" if use == "value" and _is_of_layout(lookups) else use
        if lookups and _changes(lookups, use):
            self._used.setdefault((id(value), lookups[0].key), set()).add("write")
        if use != "value":
            return
        for kind, key in lookups:
            if isinstance(value, Node | Context) or _is_library(value):
                break
            if isinstance(value, np.ndarray) and kind == "attribute" and key in LAYOUT:
                label = None
            if label is not None:
                self._global_names.setdefault(id(value), label + path[start:])
            if kind == "item" and type(key) in (str, int) and type(value) in (dict, list, tuple):
                with suppress(LookupError, TypeError):
                    path, value = _joined(path, key), value[key]
                    continue
            if kind != "attribute" or not isinstance(key, str):
                break
            uses = self._used.setdefault((id(value), key), set())
            uses.update([use] if _only_changes(lookups) else [use, "read"])
            origin = (id(value), key) if hasattr(value, "__dict__") else origin
            if is_model(value):
                self._objects.setdefault(id(value), (path, value))
            if isinstance(
                cached := inspect.getattr_static(type(value), key, None), cached_property
            ):
                uses.add("cached")  # The model has the same parts before and after its first use.
                yield from self._method(_joined(path, key), cached.func, value, path)
            member = inspect.getattr_static(value, key, _ABSENT)
            is_own = key in getattr(value, "__dict__", ()) and not isinstance(member, State)
            if isinstance(member, types.MemberDescriptorType):
                member = getattr(value, key, None)
            elif isinstance(member, staticmethod):
                member = member.__func__
            elif not is_own and (member is _ABSENT or hasattr(type(member), "__get__")):
                function = _function_of(member)
                if function is None:
                    break
                yield from self._method(_joined(path, key), function, value, path)
                for base in filter(is_users, type(value).__mro__):  # What `super()` may find.
                    yield from self._called(_joined(path, key), vars(base).get(key), value, path)
                return
            path, value = _joined(path, key), member
        self._read.append((origin, value))
        if label is not None:
            self._global_names.setdefault(id(value), label + path[start:])
            self._globals.append((origin, label + path[start:], value))
        if isinstance(value, Node) or not is_immutable(value):
            yield from self.direct({path: value})


def _changes(lookups: tuple[Lookup, ...], use: str) -> bool:
    """What code changes is a cache or a log, and no constant."""
    is_called = bool(lookups) and lookups[-1].kind == "attribute" and lookups[-1].key in _CHANGERS
    return is_called or use in ("write", "increment")


def _only_changes(lookups: tuple[Lookup, ...]) -> bool:
    """As `log.append` does, and not `cache.setdefault`."""
    return bool(lookups) and lookups[-1].kind == "attribute" and lookups[-1].key in MUTATORS


def _from_outside(access: Access) -> Access:
    """What an access of a function within another is, to that other."""
    return access if access.root.scope == "global" else access._replace(root=UNKNOWN)


def _is_of_layout(lookups: tuple[Lookup, ...]) -> bool:
    """As `.shape[0]` is, and not `.size.weight`."""
    names = [key for kind, key in lookups if kind != "item"]
    return len(names) > 1 and names[-1] in LAYOUT


def _function_of(member: Any) -> Any:
    if isinstance(member, property):
        return member.fget
    if isinstance(member, cached_property):
        return member.func
    return (
        member if isinstance(member, types.FunctionType) or hasattr(member, "__wrapped__") else None
    )


def _has_forward(model: object) -> bool:
    return sum("forward" in vars(owner) for owner in type(model).__mro__) > 1


def _is_library(value: object) -> bool:
    return isinstance(value, types.ModuleType) and TRUST[value.__name__] is not Trust.USER


def _is_plain_object(thing: object) -> bool:
    return isinstance(thing, types.SimpleNamespace) or (
        is_users(type(thing)) and not isinstance(thing, type | Context)
    )


def _with_classes(owner: object) -> Any:
    """What is loaded over a class's array goes in the object, and so leaves the others alone."""
    classes: list[Any] = [vars(each) for each in type(owner).__mro__ if is_users(each)]
    return ChainMap(vars(owner), *classes) if classes else vars(owner)


def _attributes(thing: object) -> dict[str, Any]:
    slots = (
        name
        for owner in type(thing).__mro__
        for name, member in vars(owner).items()
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
    )
    return {name: getattr(thing, name, None) for name in slots} | getattr(thing, "__dict__", {})


def _may_hold_parts(value: object) -> bool:
    """Whether to watch an attribute for new parts. A log of numbers, say, changes too often."""
    inner = children(value)
    if inner is None:
        return isinstance(value, Node | types.FunctionType) or is_model(value)
    return not inner or any(map(_may_hold_parts, inner.values()))
