"""Translates between a model's paths and the tensors in its family's files."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dlplugins import CheckpointError, LazyTensor, Models, UnsupportedError, Weight, nn

_POSITION = re.compile(r"(?<=\.)\d+(?=\.|$)")
_LEAVES = {"gain": "weight"} | {x: x for x in ("weight", "bias", "running_mean", "running_var")}
_OLD_LEAVES = {"gamma": "weight", "beta": "bias"}
_DERIVED = ("*.position_ids", "*.token_type_ids", "*.inv_freq", "*.num_batches_tracked")
_MOST_LISTED = 4

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Layout:
    """How a family's files name the parts of a model."""

    names: Mapping[str, str]
    """From the path of a model or a weight, with `{}` for each position, to its name.

    Models of one name are joined along their outputs, in the order in which they were made.
    """
    prefix: str = ""
    """It starts the names outside the head. A file without a head lacks it."""
    tied: Mapping[str, str] = field(default_factory=dict)
    """Other names for a tensor."""
    stand_ins: Mapping[str, str] = field(default_factory=dict)
    """For a tensor, the one that serves if it is missing."""
    spare: tuple[str, ...] = ()
    """Patterns for weights that this head does not use. They are written back as they came."""
    derived: tuple[str, ...] = ()
    """Patterns for tensors that follow from the config."""
    inputs_first: tuple[str, ...] = ()
    """Patterns for matrices that are (inputs, outputs), as ours are and `nn.Linear`'s are not."""


class _Piece(NamedTuple):
    """A weight or a statistic, and so a tensor in a file or a part of one."""

    path: str
    owner: nn.Model
    attribute: str
    is_transposed: bool
    axis: int
    """Of its outputs, in the file."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.owner, self.attribute).shape[:: -1 if self.is_transposed else 1])

    def read(self) -> np.ndarray:
        held = getattr(self.owner, self.attribute)
        if self.attribute == "weight" and hasattr(self.owner, "merged_weight"):
            array: np.ndarray = self.owner.merged_weight()
        else:
            array = held.data if isinstance(held, Weight) else held
        return array.T if self.is_transposed else array

    def write(self, tensor: Any) -> None:
        if isinstance(held := getattr(self.owner, self.attribute), Weight):
            held.data = tensor
            held.restart()
        else:
            setattr(self.owner, self.attribute, np.array(tensor, held.dtype))


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _name_of(path: str, layout: Layout) -> str | None:
    general = layout.names.get(_POSITION.sub("{}", path))
    return layout.names.get(path) or (general and general.format(*_POSITION.findall(path)))


def _pieces(model: nn.Model, layout: Layout) -> dict[str, list[_Piece]]:
    """By the name of their tensor."""
    found = defaultdict(list)
    for at, part in {"": model, **model.models()}.items():
        if module := _name_of(at, layout):
            names = {ours: f"{module}.{theirs}" for ours, theirs in _LEAVES.items()}
        else:
            names = {x: y for x in vars(part) if (y := _name_of(f"{at}.{x}".lstrip("."), layout))}
        for attribute, name in names.items():
            if hasattr(getattr(part, attribute, None), "dtype"):
                is_matrix = isinstance(part, Models.Dense) and attribute == "weight"
                is_turned = is_matrix and not _matches(name, layout.inputs_first)
                path, axis = f"{at}.{attribute}".lstrip("."), int(is_matrix and not is_turned)
                found[name].append(_Piece(path, part, attribute, is_turned, axis))
    return found


def _joined_shape(pieces: list[_Piece]) -> tuple[int, ...]:
    shape, axis = pieces[0].shape, pieces[0].axis
    return (*shape[:axis], sum(piece.shape[axis] for piece in pieces), *shape[axis + 1 :])


def shapes_of(model: nn.Model, layout: Layout) -> Shapes:
    return {name: _joined_shape(own) for name, own in _pieces(model, layout).items()}


def _body_roots(layout: Layout) -> set[str]:
    """The first words of the names outside the head, after the prefix."""
    names = (name for path, name in layout.names.items() if not path.startswith("head"))
    return {name.removeprefix(layout.prefix).partition(".")[0] for name in names}


def _in_full_names(tensors: Mapping[str, LazyTensor], layout: Layout) -> dict[str, LazyTensor]:
    roots, found = _body_roots(layout) | {"pooler"}, dict[str, LazyTensor]()
    for given, tensor in tensors.items():
        module, dot, leaf = given.rpartition(".")
        name = layout.prefix * (given.partition(".")[0] in roots) + module + dot
        name += _OLD_LEAVES.get(leaf, leaf)
        name = layout.tied.get(name, name)
        if name in found and not np.array_equal(found[name], tensor):
            raise CheckpointError(
                f"The file has two tensors for `{name}`, and they differ. If they are not meant to "
                "be tied, set `tie_word_embeddings` to false in config.json."
            )
        found[name] = tensor
    found = {name: found[x] for name, x in layout.stand_ins.items() if x in found} | found
    return {x: each for x, each in found.items() if not _matches(x, _DERIVED + layout.derived)}


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)
    return ", ".join(f"`{name}`" for name in names[:_MOST_LISTED]) + more


def _require_fit(name: str, tensor: LazyTensor, pieces: list[_Piece]) -> None:
    if tensor.shape != _joined_shape(pieces) or tensor.dtype.kind != "f":
        raise CheckpointError(
            f"`{name}` is {tensor.dtype} of shape {tensor.shape} in the file, but config.json "
            f"makes it floats of shape {_joined_shape(pieces)}."
        )


def _write(tensor: LazyTensor, pieces: list[_Piece]) -> None:
    first, *others = pieces
    if not (others or first.is_transposed):
        first.write(tensor)  # A weight that is stored in few bits reads it a strip at a time.
        return
    ends = np.cumsum([piece.shape[piece.axis] for piece in pieces])
    for piece, array in zip(
        pieces, np.split(np.asarray(tensor), ends[:-1], first.axis), strict=True
    ):
        piece.write(array.T if piece.is_transposed else array)


def load_into(
    model: nn.Model, given: Mapping[str, LazyTensor], layout: Layout, is_head_new: bool
) -> tuple[list[nn.Model], dict[str, np.ndarray]]:
    """Gives the parts that stay as they were made, and the spare tensors."""
    tensors, pieces = _in_full_names(given, layout), _pieces(model, layout)
    new: dict[int, nn.Model] = {}
    if is_head_new:
        for name, (first, *_) in list(pieces.items()):
            is_lacking = first.path.startswith("head.") and name not in tensors
            if is_lacking or first.path.startswith("head.output."):
                new[id(first.owner)] = pieces.pop(name)[0].owner
    if missing := [name for name in pieces if name not in tensors]:
        is_head = all(pieces[name][0].path.startswith("head.") for name in missing)
        raise CheckpointError(
            f"Tensors that the model calls for are missing: {_listed(missing)}."
            + " Pass `classes=` for a new head." * is_head
        )
    body = layout.prefix or tuple(_body_roots(layout))
    left = [x for x in tensors if x not in pieces and (x.startswith(body) or not is_head_new)]
    spare = {name: np.array(tensors[name]) for name in left if _matches(name, layout.spare)}
    if unused := [name for name in left if name not in spare]:
        is_head = not any(name.startswith(body) for name in unused)
        raise CheckpointError(
            f"The file has tensors that are unused by the model of config.json: {_listed(unused)}."
            + ' If they are a head, leave it out by `head="none"` or `classes=`.' * is_head
        )
    for name, own in pieces.items():
        _require_fit(name, tensors[name], own)
        _write(tensors[name], own)
    return list(new.values()), spare


def tensors_of(
    model: nn.Model, layout: Layout, shapes: Shapes, spare: Mapping[str, Any]
) -> dict[str, Any]:
    """What its family's file holds. `shapes` are those that its config stands for."""

    def read(pieces: list[_Piece]) -> np.ndarray:
        return np.concatenate([piece.read() for piece in pieces], pieces[0].axis)

    found, pieces = dict(spare), _pieces(model, layout)
    written = {piece.path for each in pieces.values() for piece in each}
    parts = model.models().items()
    written |= {
        f"{at}.{name}" for at, part in parts for name in getattr(part, "adapter_factors", ())
    }
    if strays := [path for path in model.weights() if path not in written]:
        raise UnsupportedError(
            f"This family's files have no place for {_listed(strays)}, so another library would "
            "compute something else. Use `save`."
        )
    if changed := sorted(dict(shapes.items() ^ shapes_of(model, layout).items())):
        raise UnsupportedError(
            f"The model no longer fits its config.json, in {_listed(changed)}. Use `save`, or get "
            "a new head by `classes=`."
        )
    for name, own in pieces.items():
        dtype = getattr(own[0].owner, own[0].attribute).dtype
        found[name] = LazyTensor(_joined_shape(own), dtype, partial(read, own), is_fresh=True)
        if name.endswith(".running_var"):
            found[name.replace("running_var", "num_batches_tracked")] = np.array(0)
    has_head = any(path.startswith("head") for path in layout.names)
    return found if has_head else {x.removeprefix(layout.prefix): y for x, y in found.items()}
