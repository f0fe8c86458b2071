"""Models: plain objects whose weights are found through their attributes."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from dlplugins.core.errors import ArgumentError, UnsupportedError
from dlplugins.core.markup import card, table
from dlplugins.core.trees import children
from dlplugins.graph.cell import assigned, current, within
from dlplugins.graph.node import Node
from dlplugins.graph.program import flatten
from dlplugins.plugins.formulas import forced_mode
from dlplugins.plugins.updating import is_weight


class Model:
    """Subclass it and define `forward`. There is no need to call `super().__init__()`."""

    is_model = True
    """Tells compiled functions to watch all of its attributes."""
    _training: bool | None = None
    _trainable = True

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        raise UnsupportedError(f"{type(self).__name__} has no `forward` method to call.")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if "_model_was_called" not in vars(self):
            vars(self)["_model_was_called"] = True
            self.weights()  # Names the weights that were put in containers after `__init__` began.
        transaction: Any = current.get()
        if transaction is not None and transaction.defers:
            transaction.models[id(self)] = self
        if self._training is None:
            return self.forward(*arguments, **keywords)
        return within(forced_mode, self._training, lambda: self.forward(*arguments, **keywords))

    def weights(self) -> dict[str, Any]:
        """Every weight by its path, through attributes, containers and layers. A tied one is once."""
        parts = dict(self._parts())
        weights = {path: part for path, part in parts.items() if isinstance(part, Node)}
        # A model may rename what its parts named, but not what another model or the user did.
        owners = {
            None,
            *(part._identity() for part in (self, *parts.values()) if isinstance(part, Model)),
        }
        with assigned(current, None):
            for path, weight in weights.items():
                if weight._named_by in owners:  # type: ignore[attr-defined]
                    _rename(weight, path, self._identity())
        return weights

    def models(self) -> dict[str, "Model"]:
        """Every model within this one, by its path."""
        return {path: part for path, part in self._parts() if isinstance(part, Model)}

    @property
    def trainable(self) -> bool:
        """Whether any weight is. Assigning freezes or thaws them all."""
        weights = self.weights().values()
        return any(weight.trainable for weight in weights) if weights else self._trainable

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        for weight in self.weights().values():
            weight.trainable = trainable
        for model in (self, *self.models().values()):
            model._trainable = bool(trainable)

    @property
    def training(self) -> bool | None:
        """The mode that it and its parts are held in. None, the default, follows the run."""
        return self._training

    @training.setter
    def training(self, training: bool | None) -> None:
        for model in (self, *self.models().values()):
            model._training = None if training is None else bool(training)

    def _identity(self) -> object:
        return vars(self).setdefault("_model_identity", object())

    def _members(self) -> dict[Any, Any]:
        return vars(self)

    def _parts(self) -> Iterator[tuple[str, Any]]:
        """Weights and models, depth first. Weights that only layers hold come last."""
        seen = {id(self)}
        pending = deque((str(key), part) for key, part in self._members().items())
        layers: list[tuple[str, Node]] = []
        while pending:
            path, part = pending.popleft()
            if id(part) in seen:
                continue
            seen.add(id(part))
            if isinstance(part, Node) and not is_weight(part):
                layers.append((path, part))
            elif isinstance(part, Node | Model):
                yield path, part
            inner = part._members() if isinstance(part, Model) else children(part) or {}
            pending.extendleft((f"{path}.{key}", each) for key, each in reversed(inner.items()))
        for path, layer in layers:
            hidden = [
                leaf for leaf in flatten([layer]).inputs if is_weight(leaf) and id(leaf) not in seen
            ]
            seen.update(map(id, hidden))
            yield from ((f"{path}.{position}", weight) for position, weight in enumerate(hidden))

    def _summary(self) -> tuple[str, list[tuple[str, str, str, str]]]:
        weights = self.weights()
        total = sum(weight.size for weight in weights.values())
        trainable = sum(weight.size for weight in weights.values() if weight.trainable)
        return f"{total:,} parameters, {trainable:,} trainable", [
            (path, str(w.spec), f"{w.size:,}", "" if w.trainable else "frozen")
            for path, w in weights.items()
        ]

    def __repr__(self) -> str:
        totals, rows = self._summary()
        paths, specs, counts = (
            max((len(row[column]) for row in rows), default=0) for column in range(3)
        )
        lines = [
            f"  {path:{paths}}  {spec:{specs}}  {count:>{counts}}  {note}".rstrip()
            for path, spec, count, note in rows
        ]
        return "\n".join([f"{type(self).__name__}: {totals}", *lines])

    def _repr_html_(self) -> str:
        totals, rows = self._summary()
        return card(type(self).__name__, totals, table(("weight", "shape", "count", ""), rows))

    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            if _holds_parts(value):
                self.weights()


def _holds_parts(value: object) -> bool:
    if isinstance(value, Node):
        return is_weight(value)
    return isinstance(value, Model) or any(map(_holds_parts, (children(value) or {}).values()))


def _rename(weight: Any, path: str, owner: object) -> None:
    if weight._name.value != path:
        weight._name.set(path, "a weight's name")
    weight._named_by = owner


class Sequential(Model):
    """Calls models and functions one after another. Their paths are their positions."""

    def __init__(self, *parts: Callable[..., Any]) -> None:
        for position, part in enumerate(parts):
            if not callable(part):
                hint = " To pass a list, write `Sequential(*parts)`." * isinstance(
                    part, list | tuple
                )
                raise ArgumentError(
                    f"Part {position} of a Sequential is not callable: {part!r}.{hint}"
                )
        self.parts = parts

    def forward(self, x: Any) -> Any:
        for part in self.parts:
            x = part(x)
        return x

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self.parts[index]) if isinstance(index, slice) else self.parts[index]

    def __len__(self) -> int:
        return len(self.parts)

    def _members(self) -> dict[Any, Any]:
        others = {key: value for key, value in vars(self).items() if key != "parts"}
        return dict(enumerate(vars(self).get("parts", ()))) | others
