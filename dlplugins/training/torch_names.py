"""What PyTorch calls each tensor of the shipped models, and how it lays it out.

Anything that no rule names keeps its path and its layout, as a convolution's `weight` does.
"""

from typing import NamedTuple

from dlplugins.nn.attending import MultiHeadAttention, TransformerBlock
from dlplugins.nn.model import Model
from dlplugins.nn.parts import Dense
from dlplugins.nn.recurrent import Recurrent, RecurrentCell
from dlplugins.training.routes import Route, transposes

_PROJECTIONS = ("query", "key", "value")
_OF_BLOCK = {
    "attention": "self_attn",
    "attention_norm": "norm1",
    "feed_norm": "norm2",
    "expand": "linear1",
    "contract": "linear2",
}
_OF_CELL = {
    "input_weight": "weight_ih",
    "hidden_weight": "weight_hh",
    "input_bias": "bias_ih",
    "hidden_bias": "bias_hh",
}


class Place(NamedTuple):
    name: str
    is_transposed: bool
    position: int = 0
    """Among the tensors that PyTorch joins into one, along the first axis."""


def place_of(route: Route) -> Place:
    """From the innermost model outwards, each renames what lies within it."""
    place = Place("", transposes(route))
    for holder, key, _ in reversed(route):
        place = _within(holder, place._replace(name=f"{key}.{place.name}" if place.name else key))
    return place


def is_norm(model: Model) -> bool:
    """Whether it extends a shipped one. The `gain` of a user's own model keeps its name."""
    shipped = (kind for kind in type(model).__mro__ if kind.__module__.startswith("dlplugins.nn."))
    return any(kind.__name__.endswith("Norm") for kind in shipped)


def _within(model: Model, place: Place) -> Place:
    name, is_transposed, position = place
    first, dot, rest = name.partition(".")
    if isinstance(model, Dense) and name == "weight":
        is_transposed = not is_transposed
    elif is_norm(model) and name == "gain":
        name = "weight"
    elif isinstance(model, RecurrentCell) and name in _OF_CELL:
        name, is_transposed = _OF_CELL[name], name.endswith("weight")
    elif isinstance(model, Recurrent) and first == "cells":
        number, _, own = rest.partition(".")
        if own in _OF_CELL.values():
            layer, is_reverse = divmod(int(number), model.directions)
            name = f"{own}_l{layer}{'_reverse' * is_reverse}"
    elif isinstance(model, TransformerBlock):
        name = _OF_BLOCK.get(first, first) + dot + rest
    elif isinstance(model, MultiHeadAttention) and first == "output":
        name = f"out_proj{dot}{rest}"
    elif isinstance(model, MultiHeadAttention) and first in _PROJECTIONS:
        name, position = _projection(model, first, rest) or (name, position)
    return Place(name, is_transposed, position)


def _projection(model: MultiHeadAttention, role: str, own: str) -> tuple[str, int] | None:
    """PyTorch joins the three, unless keys or values come in another width."""
    three = [getattr(getattr(model, each), own, None) for each in _PROJECTIONS]
    shapes = {getattr(each, "shape", None) for each in three}
    if own not in ("weight", "bias") or None in shapes:
        return None
    if len(shapes) == 1:
        return f"in_proj_{own}", _PROJECTIONS.index(role)
    return f"{role[0]}_proj_{own}", 0
