"""Models: plain objects whose weights are found through their attributes."""

import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, Self, TypeVar

import numpy as np

from dlplugins.core.copying import Memo, StaysInContext, is_staying
from dlplugins.core.errors import ArgumentError, UnsupportedError
from dlplugins.core.markup import card, table
from dlplugins.graph.cell import Setting, assigned, current, within
from dlplugins.graph.columns import matched_inputs, names_of
from dlplugins.graph.guards.contents import is_immutable
from dlplugins.graph.guards.packages import is_users
from dlplugins.graph.node import Node, births
from dlplugins.nn.copying import copy_model
from dlplugins.nn.ownership import Search
from dlplugins.nn.sharing import other_users
from dlplugins.nn.strays import Call, Seen, audit_step, nodes_in, note_strays
from dlplugins.plugins.differentiable import Output
from dlplugins.plugins.training import auditor
from dlplugins.plugins.weights import Weight
from dlplugins.runtime.computation import forced_mode

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)

VARIABLE = "variable"
"""The entry of `vars(cell)` that refers, weakly, to the model's shared variable that has it."""


class _HasForward(Protocol[P, R_co]):
    def forward(self, *arguments: P.args, **keywords: P.kwargs) -> R_co: ...


@dataclass
class _Notes:
    """What a model keeps about itself, apart from its user's attributes."""

    calls: int = 0
    strays: list[Node] = field(default_factory=list)
    """What `forward` was seen to use, and no search finds."""
    watched: bool = True
    """Whether it runs any code of the user's, which might use a stray."""
    sizes: set[int] = field(default_factory=set)
    """How many nodes its calls have built."""
    cells: Seen = field(default_factory=Seen)
    """Those that its calls have used, and that are accounted for."""
    originals: Seen = field(default_factory=Seen)
    """The model that it is a deep copy of, if any."""
    trainable: Setting[bool] = field(default_factory=lambda: Setting(True))
    """As it was last assigned, for a model that has no weights to say."""
    identity: object = field(default_factory=object)

    def __getstate__(self) -> dict[str, object]:
        """A copy has cells of its own to find."""
        return vars(self) | {"calls": 0, "watched": True}


class Model(StaysInContext):
    """Subclass it and define `forward`. There is no need to call `super().__init__()`."""

    is_model = True
    """For the lower layers, which cannot import this class."""
    _training: bool | None = None

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        raise UnsupportedError(f"{type(self).__name__} has no `forward` method to call.")

    def _call(self, *arguments: object, **keywords: object) -> object:
        given: object = keywords  # Arrays are left out, since the result will keep this alive.
        for each in arguments:
            if type(each) is not np.ndarray:
                given = arguments, keywords
                if not isinstance(each, Node) and names_of(each):
                    arguments = tuple(matched_inputs(self, arguments))
                    break
        notes = self._model_notes
        if not notes.watched and self._training is None:
            return self.forward(*arguments, **keywords)
        calls = notes.calls = notes.calls + 1
        if calls == 1:  # Names the weights that were put in containers after `__init__` began.
            self._name_weights(dict(Search(self).everything(self.path_members())))
            notes.watched = self._runs_users_code()
        start = next(births)
        if self._training is None:
            result = self.forward(*arguments, **keywords)
        else:
            forward = partial(self.forward, *arguments, **keywords)
            result = within(forced_mode, self._training, forward)
        if not notes.watched:
            return result
        size, transaction = next(births) - start, current.get()
        if not calls & (calls - 1):  # Ever more rarely: a part may have been taken out since.
            notes.cells.clear()
            notes.sizes.clear()
        if size not in notes.sizes or (transaction is not None and transaction.defers):
            notes.sizes.add(size)
            note_strays(self, given, result)
            return result
        node: Any
        for node in (result,) if isinstance(result, Node) else nodes_in(result):
            if node.birth > start:
                node.returned_by = Call((self, given, getattr(node, "returned_by", None)))
        if auditor.get() is None:
            auditor.set(audit_step)
        return result

    if TYPE_CHECKING:  # A call is checked against the subclass's own `forward`.

        def __call__(self: _HasForward[P, R_co], *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    else:
        __call__ = _call

    def weights(self) -> dict[str, Weight]:
        """Every weight that it holds or that its `forward` reaches, by path. A tied one is once."""
        return self._name_weights(self.parts_by_path())

    def models(self) -> dict[str, "Model"]:
        """Every model within this one, by its path."""
        return {path: x for path, x in self.parts_by_path().items() if isinstance(x, Model)}

    def other_user(self, attribute: str) -> str | None:
        """Names a member of any model that may use this one's weight other than by calling this one."""
        return other_users([self], attribute).get(self)

    @staticmethod
    def other_users(models: Collection["Model"], attribute: str) -> dict["Model", str]:
        """The `other_user` of each that has one, in about the time that one takes."""
        return other_users(models, attribute)

    def __deepcopy__(self, memo: Memo) -> Self:
        copy = super().__deepcopy__
        return copy(memo) if is_staying(memo) else copy_model(self, memo, copy)

    @property
    def trainable(self) -> bool:
        """Whether any weight is. Assigning freezes or thaws them all."""
        weights = self.weights().values()
        return any(w.trainable for w in weights) if weights else self._model_notes.trainable.get()

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        for weight in self.weights().values():
            weight.trainable = trainable
        for model in (self, *self.models().values()):
            if model.model_notes.trainable.value != bool(trainable):
                model.model_notes.trainable.set(bool(trainable), "`trainable`")

    @property
    def training(self) -> bool | None:
        """The mode that it and its parts are held in. None, the default, follows the run."""
        return self._training

    @training.setter
    def training(self, training: bool | None) -> None:
        for model in (self, *self.models().values()):
            model.hold_own_mode(training)

    def hold_own_mode(self, training: bool | None) -> None:
        """Sets `training` for this model, and not for its parts."""
        self._training = None if training is None else bool(training)

    @property
    def model_notes(self) -> _Notes:
        return self._model_notes

    @cached_property
    def _model_notes(self) -> _Notes:
        return _Notes()

    def path_members(self) -> dict[Any, Any]:
        members = (self._members_for(name, value) for name, value in vars(self).items())
        return {key: part for each in members for key, part in each.items()}

    def _members_for(self, name: str, value: object) -> dict[Any, Any]:
        """What an attribute adds to the paths."""
        return {} if name.startswith("_model_") else {name: value}

    def parts_by_path(self) -> dict[str, Any]:
        """Its models, weights, shared variables and constants, by path."""
        parts: dict[str, Any] = {}
        search = Search(self)
        for path, part in search.everything(self.path_members()):
            while path in parts:  # As with the keys 1 and "1", or a global named like an attribute.
                path += "~"
            parts[path] = part
        search.guard()
        return parts

    def _name_weights(self, parts: dict[str, object], anew: bool = True) -> dict[str, Weight]:
        """It may rename what its parts named, but not what another model or the user did."""
        weights = {path: w for path, w in parts.items() if isinstance(w, Weight)}
        models = [*[self] * anew, *(part for part in parts.values() if isinstance(part, Model))]
        namers = {None, *(model.model_notes.identity for model in models)}
        for part in parts.values():
            if isinstance(part, Node) and hasattr(part, "set_value"):
                vars(part.source)[VARIABLE] = weakref.ref(part)
        with assigned(current, None):
            for path, weight in weights.items():
                weight.take_path(path, self._model_notes.identity, namers)
        return weights

    def _runs_users_code(self) -> bool:
        return any(map(is_users, type(self).__mro__))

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
        paths, specs, counts = (max((len(row[n]) for row in rows), default=0) for n in range(3))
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
            if isinstance(value, Node) or not is_immutable(value):
                members = self._members_for(name, value)
                if self._name_weights(dict(Search(self).direct(members)), anew=False):
                    notes = self._model_notes
                    notes.calls, notes.strays, notes.watched = 0, [], True


class Sequential(Model):
    """Calls models and functions one after another. Their paths are their positions."""

    def __init__(self, *parts: Callable[..., object]) -> None:
        for position, part in enumerate(parts):
            if not callable(part):
                is_list = isinstance(part, list | tuple)
                hint = " To pass a list, write `Sequential(*parts)`." * is_list
                raise ArgumentError(
                    f"Part {position} of a Sequential is not callable: {part!r}.{hint}"
                )
        self.parts = parts

    def forward(self, x: object) -> Output:
        for part in self.parts:
            x = part(x)
        return x

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self.parts[index]) if isinstance(index, slice) else self.parts[index]

    def __len__(self) -> int:
        return len(self.parts)

    def _members_for(self, name: str, value: Any) -> dict[Any, Any]:
        return dict(enumerate(value)) if name == "parts" else super()._members_for(name, value)

    def _runs_users_code(self) -> bool:
        return True
