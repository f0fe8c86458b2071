"""Arrays that bear on a model's results, and that are no parts of its `forward`.

Those in attributes that only other methods read are saved. Such an array may be a constant that the
weights depend on, or the user's data, so it is loaded unasked only where that loses nothing.
Globals are only compared.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dlplugins.core.trees import children
from dlplugins.nn.buffers import Buffer, buffers_in, is_inert
from dlplugins.nn.model import Model
from dlplugins.nn.ownership import Search
from dlplugins.symbolic.recording import CONSTANTS
from dlplugins.training.dataset import digest
from dlplugins.training.deferred import Tensor, pieces_of
from dlplugins.training.journal import Journal
from dlplugins.training.records import Tensors
from dlplugins.training.variables import KEPT_PREFIX, UNSET, decoded, read_by

_BLOCK, _DEEPEST = 256, 8
_ROUNDING, _ROUNDINGS = 1e-5, 64
_WAVES = np.stack([wave(np.arange(1.0, _BLOCK + 1) ** 2) for wave in (np.sin, np.cos)], axis=1)

KEPT_BY_LOAD = "_kept_by_load"
"""A model's attribute, for the paths that its last `load` was told to `keep`. `fit` keeps them too."""


def _arrays_in(value: object, depth: int = 0) -> list[Any]:
    if isinstance(value, np.ndarray | np.generic):
        reals = (value.real, value.imag) if value.dtype.kind == "c" else (value,)
        return [np.asarray(part) for part in reals if part.dtype.kind in "fiub"]
    if not isinstance(value, list | tuple | dict) or depth > _DEEPEST or is_inert(value):
        return []
    parts = children(value) or {}
    keys = sorted(parts, key=str) if isinstance(value, dict) else parts
    return [array for key in keys for array in _arrays_in(parts[key], depth + 1)]


def _share_of_rounding(arrays: list[Any]) -> float:
    steps = (float(np.finfo(x.dtype).eps) for x in arrays if x.dtype.kind == "f")
    return min(_ROUNDINGS * max(steps, default=0), _ROUNDING)


def _in_blocks(piece: Any) -> Any:
    return np.pad(piece.astype(float), (0, -piece.size % _BLOCK)).reshape(-1, _BLOCK)


class _Checksum(NamedTuple):
    shapes: int
    exact: int
    share: float
    sums: Any
    """Two for each block of floats, since another machine rounds the same seeded `qr` otherwise."""
    sizes: Any
    """For each block, what `share` is of."""

    def matches(self, saved: list[Any], tensors: Mapping[str, Tensor]) -> bool:
        if not isinstance(saved[-1], str):  # An older file has a sample's sums, in the record.
            return bool(saved[0] == self.shapes)
        shapes, exact, share, name = saved
        if (shapes, exact, tensors[name].shape) != (self.shapes, self.exact, self.sums.shape):
            return False
        slack = max(share, self.share) * self.sizes[:, None]
        return bool(np.all(np.abs(np.asarray(tensors[name]) - self.sums) <= slack))


def _checksum(value: object) -> _Checksum | None:
    if not (arrays := _arrays_in(value)):
        return None
    exact, sums, sizes = 0, [np.zeros((0, 2))], [np.zeros(0)]
    for array in arrays:
        unrepeated = array[(*(slice(None if step else 1) for step in array.strides), ...)]
        for piece in pieces_of(unrepeated):
            if piece.dtype.kind != "f":
                exact = digest([piece.astype(np.int64)], exact)
                continue
            # So that a mask's -inf or -1e9 does not hide its neighbours.
            blocks = np.arcsinh(np.nan_to_num(_in_blocks(piece), nan=1e30))
            sums.append(blocks @ _WAVES)
            sizes.append(np.linalg.norm(blocks.clip(-1, 1), axis=1))
    shapes = digest(np.array(array.shape, np.int64) for array in arrays)
    share = _share_of_rounding(arrays)
    return _Checksum(shapes, exact, share, np.concatenate(sums), np.concatenate(sizes))


def _are_equal(own: Any, saved: Any) -> bool:
    """But for rounding. Both are plain data, as `decoded` gives it."""
    if (parts := children(own)) is not None or children(saved) is not None:
        others = children(saved) or {}
        is_alike = type(own) is type(saved) and (parts or {}).keys() == others.keys()
        return is_alike and all(_are_equal(x, others[key]) for key, x in (parts or {}).items())
    own, saved = np.asarray(own), np.asarray(saved)
    if own.shape != saved.shape or not own.dtype.kind == saved.dtype.kind == "f":
        return np.array_equal(own, saved)
    share = _share_of_rounding([own, saved])
    for mine, its in zip(pieces_of(own), pieces_of(saved), strict=True):
        if np.array_equal(mine, its):
            continue
        sizes = np.abs(np.nan_to_num(mine, posinf=0, neginf=0), dtype=float)
        # Of each block, with the last one filled up from itself.
        sizes = np.pad(sizes, (0, -sizes.size % _BLOCK), "wrap").reshape(-1, _BLOCK)
        slack = share * np.median(sizes, axis=1, keepdims=True)
        if not np.allclose(_in_blocks(mine), _in_blocks(its), share, slack, equal_nan=True):
            return False
    return True


def _is_blank(value: Any, saved: Any) -> bool:
    """As what waits for a method to fill it is: nothing, or all zeros, ones, NaN or infinities."""
    if (parts := children(value)) is not None:
        others = children(saved) or {}
        return all(_is_blank(part, others.get(key, part)) for key, part in parts.items())
    if value is None or isinstance(value, str):
        return not value
    array = np.asarray(value, float if isinstance(value, int) else None)
    if array.size > 1 and array.shape != getattr(saved, "shape", None):
        return False  # It stands for nothing that was saved, so it is data.
    return not array.any() or bool((array == 1).all()) or not np.isfinite(array).any()


def _continues(log: Any, start: Any) -> bool:
    """Whether both are lists of numbers, or dicts of such, and `log` has all that `start` has."""
    if isinstance(log, dict) and isinstance(start, dict):
        return all(_continues(log.get(key), each) for key, each in start.items())
    are_lists = isinstance(log, list) and isinstance(start, list)
    return are_lists and all(map(_is_entry, log)) and _are_equal(log[: len(start)], start)


def _is_entry(value: object) -> bool:
    return all(array.size == 1 for array in _arrays_in(value))


class Differences(NamedTuple):
    """The paths at which a checkpoint has something that the model has not."""

    vacant: list[str]
    """The model has nothing there to lose."""
    disputed: list[str]
    """Either may be the one that is meant."""


class Outlying:
    def __init__(self, model: Model) -> None:
        forward, self._all = Search(model), Search(model, every_method=True)
        for search in (forward, self._all):
            list(search.everything(model.path_members()))
        self._places: dict[str, Buffer] = {}
        self._free: set[str] = set()
        """Those that take any shape: a method assigns them, or they have no value yet."""
        for path, place, is_assigned in forward.read_only_by(self._all):
            if is_assigned or place.holder.get(place.key) is None:
                self._places[path] = place
                self._free.add(path)
            else:
                self._places.update(buffers_in(path, place))

    def paths(self) -> list[str]:
        return [*self._places]

    def global_names(self) -> list[str]:
        return [name for name, _ in self._all.globals_read()]

    def read(self) -> tuple[dict[str, Any], Tensors]:
        entries, tensors = {}, {}
        for path, place in self._places.items():
            is_free = path in self._free
            if is_free and not _arrays_in(place.holder.get(place.key)):
                continue
            if found := read_by(path, place):
                entries[path] = found[0]
                tensors.update(found[1])
        return entries, tensors

    def digests(self) -> dict[str, int]:
        entries, tensors = self.read()
        values = {path: decoded(x, tensors, np.asarray, np.asarray) for path, x in entries.items()}
        return {path: digest(_arrays_in(value)) for path, value in values.items()}

    def differences(self, entries: dict[str, Any], tensors: Mapping[str, Tensor]) -> Differences:
        found = Differences([], [])
        for path in sorted(entries.keys() & self._places.keys()):
            place, is_free = self._places[path], path in self._free
            if (now := read_by(path, place)) is None:  # It holds a part of the model.
                continue
            own = decoded(*now, np.asarray, np.asarray) if now[0] != UNSET else None
            saved = decoded(entries[path], tensors, np.asarray, np.asarray)
            # A Python number or text, where a method has since put an array, is only a default.
            is_default = not isinstance(now[0], list)
            if not is_default and (_are_equal(own, saved) or (is_free and _continues(own, saved))):
                continue
            if is_free and (is_default or _is_blank(own, saved) or _continues(saved, own)):
                found.vacant.append(path)
            else:
                found.disputed.append(path)
        return found

    def write(
        self, entries: dict[str, Any], tensors: Mapping[str, Tensor], hp: Any, journal: Journal
    ) -> None:
        """An array is replaced, and not changed, since its user may hold it too."""
        for path, entry in entries.items():
            holder, key, _ = self._places[path]
            journal.note_item(holder, key)
            holder[key] = decoded(entry, tensors, hp.constant if hp else np.asarray)
            CONSTANTS.set(CONSTANTS.value + 1, "a constant that was loaded")

    def checksums(self) -> tuple[dict[str, list[Any]], Tensors]:
        """By name alone, since `__main__` may be imported next time. Two modules may share one."""
        found: dict[str, list[Any]] = {}
        tensors: Tensors = {}
        for (name, _), value in _globals(self._all).items():
            if checksum := _checksum(value):
                key = f"{KEPT_PREFIX}@sums/{name}/{len(tensors)}"
                found.setdefault(name, []).append([*checksum[:3], key])
                tensors[key] = checksum.sums
        return found, tensors

    def changed_globals(
        self, saved: dict[str, list[Any]], tensors: Mapping[str, Tensor], strict: bool
    ) -> list[str]:
        def differs(name: str, value: object) -> bool:
            if (now := _checksum(value)) is None:
                return value is None
            if not strict and all(then[0] != now.shapes for then in saved[name]):
                return False  # As with a constant of another shape, the model is for other data.
            return not any(now.matches(then, tensors) for then in saved[name])

        values = _globals(self._all).items()
        return sorted({name for (name, _), x in values if name in saved and differs(name, x)})


def _globals(search: Search) -> dict[tuple[str, int], object]:
    return {(name, id(value)): value for name, value in search.globals_read()}
