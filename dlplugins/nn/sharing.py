"""Finds the models that use another model's weight directly, and not by calling that model."""

import gc
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dlplugins.nn.members import is_model
from dlplugins.nn.ownership import Search

if TYPE_CHECKING:
    from dlplugins.nn.model import Model


def other_user(holder: "Model", name: str) -> str | None:
    """A weight does not know who holds it, and a loaded model was never called, so all are read."""
    if not any(_users(holder, name)):
        return None
    gc.collect()  # A model that was dropped may linger in a cycle.
    return next(_users(holder, name), None)


def live_models() -> list["Model"]:
    return [each for each in gc.get_objects() if is_model(each)]


def _users(holder: "Model", name: str) -> Iterator[str]:
    weight, own = getattr(holder, name), set(map(id, holder.weights().values()))
    for model in [each for each in live_models() if each is not holder]:
        for title in [*(key for key in vars(model) if not key.startswith("_model_")), "forward"]:
            search = Search(model if title == "forward" else None, enters_models=False)
            members = {} if title == "forward" else {title: vars(model)[title]}
            found = {id(part) for _, part in search.everything(members)}
            # What holds all of the holder's weights is its output, or its `weights()`.
            is_used = id(weight) in found and (search.functions or not own <= found)
            may_be_used = not search.loose_names.isdisjoint([name, "weights"]) and (
                id(holder) in found or any(part is holder for part in model.models().values())
            )
            if is_used or may_be_used:
                yield f"{type(model).__name__}.{title}"
