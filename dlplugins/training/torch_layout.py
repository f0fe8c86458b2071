"""A model's tensors as PyTorch's `state_dict` has them, in and out."""

from collections.abc import Container, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from dlplugins.core.errors import CheckpointError
from dlplugins.graph.arrays import Array
from dlplugins.graph.spec import Shape
from dlplugins.nn.members import joined
from dlplugins.nn.model import Model
from dlplugins.nn.parts import BatchNorm
from dlplugins.plugins.weights import Weight
from dlplugins.training.deferred import LazyTensor, Tensor, transposed
from dlplugins.training.journal import Journal
from dlplugins.training.records import Tensors
from dlplugins.training.restoring import Mismatch, listed
from dlplugins.training.routes import Routes, Step
from dlplugins.training.slots import Slot, slots_of
from dlplugins.training.ties import agreed
from dlplugins.training.torch_names import is_norm, place_of


class _Piece(NamedTuple):
    """One of our tensors, as all or part of one of PyTorch's."""

    path: str
    slot: Slot
    is_transposed: bool

    def shape(self) -> Shape | None:
        spec = self.slot.spec()
        return None if spec is None else spec.shape[:: -1 if self.is_transposed else 1]

    def turned(self, tensor: Tensor) -> Tensor:
        return transposed(tensor) if self.is_transposed else tensor

    def view(self) -> Tensor:
        if self.slot.state:  # PyTorch has a buffer before its first use.
            self.slot.state.cell(self.slot.holder)
        value = self.slot.view()
        return self.turned(value if isinstance(value, LazyTensor) else np.asarray(value))


class TorchLayout:
    def __init__(self, model: Model) -> None:
        self._model, routes = model, Routes(model)
        self._counters: dict[str, Model] = {}
        """The norm that each `num_batches_tracked` is of."""
        found: dict[str, dict[int, _Piece]] = {}
        for path, slot in slots_of(model, []).items():
            for route in routes.to(path) if slot.is_models else ():
                name, is_transposed, position = place_of(route)
                piece = _Piece(path, slot, is_transposed)
                if (rival := found.setdefault(name, {}).setdefault(position, piece)).path != path:
                    raise CheckpointError(
                        f"`{rival.path}` and `{path}` are both `{name}` in PyTorch's layout. "
                        "Rename one of them."
                    )
                if is_norm(norm := route[-1].holder) and route[-1].key == "running_mean":
                    counter = (*route[:-1], Step(norm, "num_batches_tracked"))
                    self._counters[place_of(counter).name] = norm
        self._pieces = {name: [each[at] for at in sorted(each)] for name, each in found.items()}

    def tensors(self) -> Tensors:
        """They are the model's own, and no copies, so call it and use them `between_steps`."""
        adapters = dict(_adapters(self._model))
        if active := [path for path, is_idle in adapters.items() if not is_idle]:
            raise CheckpointError(
                f"PyTorch's layout has no place for the adapters {listed(active)}, and the model "
                "would compute something else without them. Call `merge()` on each adapted `Dense` "
                "first, or save the adapters with `trainable_only=True` and no `layout`."
            )
        own = {
            name: _concatenated([piece.view() for piece in pieces])
            for name, pieces in self._pieces.items()
            if pieces[0].path not in adapters
        }
        counts = {name: getattr(x, "batches_tracked", 0) for name, x in self._counters.items()}
        return own | {name: np.array(count, np.int64) for name, count in counts.items()}

    def by_path(self, tensors: Tensors, kept: Container[str]) -> tuple[Tensors, Mismatch]:
        """PyTorch's tensors in our layout, and by its names what does not match."""
        found: dict[str, Tensors] = {}
        for name, pieces in self._pieces.items():
            if name in tensors and pieces[0].path not in kept:
                _require_fit(name, tensors[name], pieces)
                parts = _split(tensors[name], len(pieces))
                for at, (piece, part) in enumerate(zip(pieces, parts, strict=True)):
                    title = f"{name}, part {at}" if len(pieces) > 1 else name
                    found.setdefault(piece.path, {})[title] = piece.turned(part)
        met = {*found, *(path for path, is_idle in _adapters(self._model) if is_idle)}
        missing = [
            name
            for name, pieces in self._pieces.items()
            if not all(piece.path in met or piece.slot.is_constant for piece in pieces)
        ]
        extra = [name for name in tensors if not (name in self._pieces or name in self._counters)]
        return {path: agreed(each) for path, each in found.items()}, Mismatch(missing, extra)

    def load_counts(self, tensors: Tensors, journal: Journal) -> None:
        """Only a plain mean goes on from its count of batches."""
        for name, norm in self._counters.items():
            if name in tensors and isinstance(norm, BatchNorm) and norm.momentum is None:
                count = np.asarray(tensors[name])
                if count.size != 1 or not 0 <= count.item() < 2**63:
                    raise CheckpointError(f"`{name}` is not a count. Nothing was loaded.")
                journal.write_cells([partial(setattr, norm, "batches_tracked", int(count.item()))])


def _adapters(model: Model) -> Iterator[tuple[str, bool]]:
    """The path of each weight in an `adapter_factors`, and whether their product is plainly zero."""
    for path, part in {"": model, **model.models()}.items():
        held = {name: getattr(part, name, None) for name in getattr(part, "adapter_factors", ())}
        factors = {name: x for name, x in held.items() if isinstance(x, Weight)}
        is_idle = not all(weight.data.any() for weight in factors.values())
        yield from ((joined(path, name), is_idle) for name in factors)


def _require_fit(name: str, tensor: Tensor, pieces: list[_Piece]) -> None:
    shape = pieces[0].shape()
    if shape is None or (pieces[0].slot.state and not shape):  # Such `State` takes any shape.
        return
    shape = (len(pieces) * shape[0], *shape[1:]) if shape else shape
    if tensor.shape != shape:
        is_turned = tensor.shape == shape[::-1]
        hint = ' If it is in our layout already, pass `layout="dlplugins"`.' * is_turned
        raise CheckpointError(
            f"`{name}` has the shape {tensor.shape} there, but the model needs {shape} in "
            f"PyTorch's layout. Nothing was loaded.{hint}"
        )


def _concatenated(tensors: list[Tensor]) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    shape = (len(tensors) * tensors[0].shape[0], *tensors[0].shape[1:])
    dtype = np.result_type(*(tensor.dtype for tensor in tensors))
    return LazyTensor(shape, dtype, partial(np.concatenate, tensors), is_fresh=True)


def _split(tensor: Tensor, count: int) -> list[Tensor]:
    """The whole is read once, and held until each part has been."""
    if count == 1:
        return [tensor]
    unread: dict[int, Array] = {}

    def read(at: int) -> Array:
        if at not in unread:
            unread.update(enumerate(np.split(np.asarray(tensor), count)))
        return unread.pop(at)

    shape = (tensor.shape[0] // count, *tensor.shape[1:])
    return [LazyTensor(shape, tensor.dtype, partial(read, at)) for at in range(count)]
