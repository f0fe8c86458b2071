"""What a model owns: every weight, model, shared variable and constant that it can reach."""

import inspect
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from dlplugins.core.trees import children
from dlplugins.graph.guards.observing import depend_on_attributes
from dlplugins.graph.node import Node, is_weight
from dlplugins.graph.program import flatten
from dlplugins.nn.buffers import Buffer, buffers_in, in_closure
from dlplugins.nn.members import (
    attributes_of,
    is_constant,
    is_model,
    joined,
    with_classes,
)
from dlplugins.nn.reach import Paths, Reach

UNLISTED = "(unlisted)"
"""In the path of something that `forward` was seen to use, and that no search finds."""

_ASSIGNED = {"write", "cached"}


class Search(Reach):
    """Finds parts by path. Those in attributes and containers come first, depth first."""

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
            yield from self._numbered(joined(path, UNLISTED), model.model_notes.strays)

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
                    found[joined(path, name)] = Buffer(vars(owner), name)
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
            for name, value in attributes_of(owner).items()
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
            attributes = with_classes(owner)
            for name in sorted(map(str, {*attributes, *names.get(id(owner), ())})):
                own, uses = (each.get((id(owner), name), set()) for each in (self._used, used))
                if own - {"length"} or name in self.loose_names or "cached" in uses:
                    continue
                if "read" in uses or name in wider.loose_names:
                    yield joined(path, name), Buffer(attributes, name), "write" in uses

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
            f"{joined(path, name)}."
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
            attributes = with_classes(owner)
            for name in list(attributes):
                uses = self._used.get((id(owner), name), set())
                if ("value" in uses or name in self.loose_names) and uses.isdisjoint(_ASSIGNED):
                    yield from buffers_in(joined(path, name), Buffer(attributes, name))
        cells = (each for key, each in self._cells.items() if key not in self._changed_cells)
        for path, place in (*self._bound, *((path, in_closure(cell)) for path, cell in cells)):
            yield from buffers_in(path, place)


def _may_hold_parts(value: object) -> bool:
    """Whether to watch an attribute for new parts. A log of numbers, say, changes too often."""
    inner = children(value)
    if inner is None:
        return isinstance(value, Node | types.FunctionType) or is_model(value)
    return not inner or any(map(_may_hold_parts, inner.values()))
