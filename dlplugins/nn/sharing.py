"""Finds the models that use another model's weight directly, and not by calling that model."""

import gc
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from dlplugins.nn.members import is_model
from dlplugins.nn.ownership import Search

if TYPE_CHECKING:
    from dlplugins.nn.model import Model


def other_users(holders: Collection["Model"], name: str) -> dict["Model", str]:
    """A weight does not know who holds it, and a loaded model was never called, so all are read."""
    if not any(_users(holders, name)):
        return {}
    gc.collect()  # A model that was dropped may linger in a cycle.
    return dict(reversed(list(_users(holders, name))))


def live_models() -> list["Model"]:
    return [each for each in gc.get_objects() if is_model(each)]


def _users(holders: Collection["Model"], name: str) -> Iterator[tuple["Model", str]]:
    held = [(x, id(getattr(x, name)), set(map(id, x.weights().values()))) for x in holders]
    for model in live_models():
        if not (others := [each for each in held if each[0] is not model]):
            continue
        for title in [*(key for key in vars(model) if not key.startswith("_model_")), "forward"]:
            search = Search(model if title == "forward" else None, enters_models=False)
            members = {} if title == "forward" else {title: vars(model)[title]}
            found = {id(part) for _, part in search.everything(members)}
            is_loose = not search.loose_names.isdisjoint([name, "weights"])
            reached = found | set(map(id, model.models().values())) if is_loose else ()
            for holder, weight, own in others:
                # What holds all of the holder's weights is its output, or its `weights()`.
                is_used = weight in found and (search.functions or not own <= found)
                if is_used or id(holder) in reached:
                    yield holder, f"{type(model).__name__}.{title}"
