"""Parts a model from what it shares with others, before a load would change that."""

import gc
from collections.abc import Mapping
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

from dlplugins.core.errors import CheckpointError
from dlplugins.graph.node import Node
from dlplugins.nn.buffers import Buffer
from dlplugins.nn.model import Model
from dlplugins.nn.rebinding import bindings_of, rebind
from dlplugins.nn.sharing import live_models
from dlplugins.symbolic.recording import CONSTANTS
from dlplugins.training.slots import contexts_of
from dlplugins.training.statistics import FOLLOWER


def _sharer(model: Model, binding: object) -> Model | None:
    own = {id(each) for each in (model, *model.models().values())}

    def first() -> Model | None:
        others = (each for each in live_models() if id(each) not in own)
        return next((x for x in others if id(binding) in bindings_of(x, False)[0]), None)

    if first() is None:
        return None
    gc.collect()  # A model that was dropped may linger in a cycle.
    return first()


def separate_bindings(
    model: Model, constants: Mapping[str, object], variables: Mapping[str, Buffer]
) -> None:
    """Both are by path. A variable that only this model assigns stays where its user sees it."""
    assigned = {path: x.binding for path, x in variables.items() if x.binding}
    bindings = {**constants, **{p: x for p, x in assigned.items() if _sharer(model, x) is not None}}
    with ExitStack() as undoing:
        for path, binding in {id(x): (path, x) for path, x in bindings.items()}.values():
            if undo := rebind(model, binding):
                undoing.callback(undo)
            elif (other := _sharer(model, binding)) is not None:
                raise CheckpointError(
                    f"Loading `{path}` would also change another {type(other).__name__}, which "
                    "shares that variable through a class or a function. Nothing was loaded. "
                    "Keep it in an attribute of each model."
                )
        undoing.pop_all()


def shared_with_original(model: Model) -> list[Any]:
    """The contexts of a deep copy that the model which it was copied from still uses."""
    used = [hp for original in model.model_notes.originals.alive() for hp in contexts_of(original)]
    return [hp for hp in contexts_of(model) if hp in used]


def is_part(model: Model) -> bool:
    gc.collect()
    inner = {id(each) for each in (model, *model.models().values())}
    others = (each for each in live_models() if id(each) not in inner)
    return any(part is model for other in others for part in other.models().values())


def move_to_own_context(model: Model, hp: Any) -> None:
    """Its trainers go with it."""
    parts = [model, *model.parts_by_path().values()]
    held = [x for each in parts if isinstance(each, Model) for x in vars(each).values()]
    followers = [vars(each).get(FOLLOWER) for each in parts if isinstance(each, Node)]
    moved = [x for x in (*parts, *held, *followers) if isinstance(x, Model | Node)]
    # What a copy of a context finds in the memo joins it.
    twin = deepcopy(hp, {id(each): each for each in moved})
    kind = vars(hp).get("Trainer")
    for each in gc.get_objects() if kind else ():
        if type(each) is kind and vars(each).get("model") is model:
            each.__class__ = twin.Trainer
    CONSTANTS.set(CONSTANTS.value + 1, "the context of a copy that was loaded")
