"""Every way from a model to each of its parts. `weights()` lists only the first to a tied one."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from dlplugins.core.trees import children
from dlplugins.graph.node import Node, is_weight
from dlplugins.nn.buffers import is_inert
from dlplugins.nn.members import attributes_of, is_constant, is_plain_object, joined
from dlplugins.nn.model import Model
from dlplugins.ops.shapes import transpose


class Step(NamedTuple):
    holder: Model
    key: str
    """The path from it to the next model, or to the part."""
    is_transposed: bool = False
    """Whether it holds `part.T`, as after `head.weight = table.weight.T`."""


Route = tuple[Step, ...]


def path_of(route: Route) -> str:
    return ".".join(step.key for step in route)


def transposes(route: Route) -> bool:
    return bool(route) and route[-1].is_transposed


class Routes:
    def __init__(self, model: Model) -> None:
        self._parts: dict[str, Any] = {"": model, **model.parts_by_path()}
        self._paths = {id(part): path for path, part in self._parts.items()}
        self._steps: dict[int, list[Step]] = {}
        """The last steps to each part."""
        models = [part for part in self._parts.values() if isinstance(part, Model)]
        for holder in models:
            for step, part in _held_by(holder):
                self._steps.setdefault(id(part), []).append(step)
        for inner in models[1:]:
            steps = self._steps.setdefault(id(inner), [])
            if not any(self._is_first(step, inner) for step in steps):  # A function holds it.
                steps.insert(0, self._nearest(self._paths[id(inner)]))

    def to(self, path: str) -> list[Route]:
        """`path` is of a part, or of a model's `State`."""
        if not path:
            return [()]
        part = self._parts.get(path)
        return [
            (*start, step)
            for step in self._steps.get(id(part)) or [self._nearest(path)]
            if self._is_first(step, part) or not self._leads_back(step, part)
            for start in self.to(self._paths[id(step.holder)])
        ]

    def _nearest(self, path: str) -> Step:
        outer = path.rpartition(".")[0]
        while not isinstance(self._parts.get(outer), Model):
            outer = outer.rpartition(".")[0]
        return Step(self._parts[outer], path.removeprefix(f"{outer}."))

    def _is_first(self, step: Step, part: object) -> bool:
        return joined(self._paths[id(step.holder)], step.key) == self._paths.get(id(part))

    def _leads_back(self, step: Step, part: object) -> bool:
        """As a reference to a parent does. Such names would never end."""
        pending, above = [step.holder] * isinstance(part, Model), set()
        while pending:
            if id(holder := pending.pop()) not in above:
                above.add(id(holder))
                pending += [each.holder for each in self._steps.get(id(holder), ())]
        return id(part) in above


def _held_by(holder: Model) -> Iterator[tuple[Step, object]]:
    for name, member in holder.path_members().items():
        if name == "weight" and _is_transposition(member):
            yield Step(holder, name, True), member.operands[0]
        pending, seen = [(str(name), member)], set()
        while pending:
            key, thing = pending.pop()
            if isinstance(thing, Model | Node):
                if isinstance(thing, Model) or is_weight(thing) or is_constant(thing):
                    yield Step(holder, key), thing
            elif id(thing) not in seen and not is_inert(thing):
                seen.add(id(thing))
                inner = attributes_of(thing) if is_plain_object(thing) else {}
                inner = children(thing) or inner
                pending += [(joined(key, at), each) for at, each in reversed(inner.items())]


def _is_transposition(thing: object) -> bool:
    if not isinstance(thing, Node) or thing.op is not transpose:
        return False
    return dict(thing.params)["axes"] == (1, 0) and is_weight(thing.operands[0])
