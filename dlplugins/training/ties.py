"""Lets a tied weight load by any of its names."""

from collections.abc import Mapping

import numpy as np

from dlplugins.core.errors import CheckpointError
from dlplugins.graph.arrays import Array
from dlplugins.nn.model import Model
from dlplugins.training.deferred import LazyTensor, Tensor, pieces_of, transposed
from dlplugins.training.records import Record, Tensors
from dlplugins.training.routes import Routes, path_of, transposes
from dlplugins.training.slots import slots_of


def under_first_names(tensors: Tensors, record: Record, model: Model) -> tuple[Tensors, Record]:
    """The checkpoint, with each tensor under the name that the model lists it by."""
    slots = slots_of(model, [])
    offered = (*tensors, *record.get("unused", ()), *record.get("frozen", ()))
    if all(name in slots or name.startswith("@") for name in offered):
        return tensors, record
    routes, firsts, turned = Routes(model), {}, set()
    for name in slots:
        path, at, state = name.partition("@")
        for route in routes.to(path):
            other = path_of(route) + at + state
            # An optimizer's `State` need not be laid out as its weight is.
            if other not in slots and not (state and transposes(route)):
                firsts[other] = name
                turned.update([other] * transposes(route))
    found: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        own = transposed(tensor) if name in turned else tensor
        found.setdefault(firsts.get(name, name), {})[name] = own
    renamed = record.copy()
    for key in ("unused", "numbers", "constants"):
        if key in record:
            renamed[key] = [firsts.get(name, name) for name in record[key]]
    if "unused" in record:
        renamed["unused"] = [name for name in renamed["unused"] if name not in found]
    if "frozen" in record:
        frozen = {firsts.get(name, name): x for name, x in record["frozen"].items()}
        renamed["frozen"] = {name: x for name, x in frozen.items() if name not in found}
    return {name: agreed(each) for name, each in found.items()}, renamed


def agreed(tensors: Mapping[str, Tensor]) -> Tensor:
    """The value that all these names of one tensor have. Reading it compares them."""
    (name, first), *others = tensors.items()
    if not others:
        return first

    def read() -> Array:
        array = np.asarray(first)
        for other, tensor in others:
            if tensor.shape != array.shape or not _are_equal(array, np.asarray(tensor)):
                raise CheckpointError(
                    f"`{name}` and `{other}` are tied in the model, but differ in the checkpoint. "
                    "Nothing was loaded. Untie them, or load a dict with only the one that is meant."
                )
        return array

    return LazyTensor(first.shape, first.dtype, read)


def _are_equal(one: Array, other: Array) -> bool:
    pairs = zip(pieces_of(one), pieces_of(other), strict=True)
    return all(np.array_equal(*two) or np.array_equal(*two, equal_nan=True) for two in pairs)
