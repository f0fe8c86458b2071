"""Arrays that bear on a model's results, and that are no parts of its `forward`.

Those in attributes that only other methods read are saved. Globals are only compared.
"""

from typing import Any

import numpy as np

from dlplugins.core.errors import CheckpointError
from dlplugins.core.origins import warn
from dlplugins.core.trees import children
from dlplugins.nn.buffers import Buffer, buffers_in, is_inert
from dlplugins.nn.model import Model
from dlplugins.nn.ownership import Search
from dlplugins.symbolic.recording import CONSTANTS
from dlplugins.training.dataset import digest
from dlplugins.training.records import Record, Tensors
from dlplugins.training.variables import decoded, read_by

_MOST_ELEMENTS, _MOST_ARRAYS, _RUNS, _DEEPEST = 2**18, 256, 64, 8
_ROUNDING = 1e-5


class FullRecord(Record, total=False):
    """Older files have neither entry."""

    others: dict[str, Any]
    globals: dict[str, list[Any]]


def _arrays_in(value: object, depth: int = 0) -> list[Any]:
    if isinstance(value, np.ndarray | np.generic):
        return [np.asarray(value)] * (value.dtype.kind in "fiub")
    if not isinstance(value, list | tuple | dict) or depth > _DEEPEST or is_inert(value):
        return []
    parts = children(value) or {}
    keys = sorted(parts, key=str) if isinstance(value, dict) else parts
    return [array for key in keys for array in _arrays_in(parts[key], depth + 1)]


def _sample(array: Any, most: int) -> Any:
    """In runs, so that few pages of a memory map are read."""
    if array.size <= most:
        return array.ravel()
    length = most // _RUNS
    starts = ((array.size - length) * n // (_RUNS - 1) for n in range(_RUNS))
    return np.concatenate([array.flat[start : start + length] for start in starts])


def _checksum(value: object) -> list[Any] | None:
    """Floats are summed, since another machine rounds the same seeded `qr` or `sin` otherwise."""
    if not (arrays := _arrays_in(value)):
        return None
    shapes = digest(np.array(array.shape, np.int64) for array in arrays)
    arrays = arrays[:: 1 + len(arrays) // _MOST_ARRAYS]
    samples = [_sample(array, _MOST_ELEMENTS // len(arrays)) for array in arrays]
    exact = digest(x.astype(np.int64) for x in samples if x.dtype.kind != "f")
    floats = np.concatenate([[], *(x for x in samples if x.dtype.kind == "f")]).astype(float)
    floats = np.arcsinh(np.nan_to_num(floats, nan=1e30))  # A mask's -inf would hide the rest.
    phases = np.arange(1.0, floats.size + 1) ** 2
    sums = [float(np.sum(floats * wave(phases))) for wave in (np.sin, np.cos)]
    return [shapes, exact, float(np.linalg.norm(floats)), *sums]


def _are_alike(then: list[Any], now: list[Any]) -> bool:
    return then[:2] == now[:2] and np.allclose(then[2:], now[2:], rtol=0, atol=_ROUNDING * then[2])


class Outlying:
    def __init__(self, model: Model) -> None:
        self._forward, self._all = Search(model), Search(model, every_method=True)
        for search in (self._forward, self._all):
            list(search.everything(model.path_members()))
        self._places: dict[str, Buffer] = {}
        self._free: set[str] = set()
        """Those that take any shape: a method assigns them, or they have no value yet."""
        for path, place, is_assigned in self._forward.read_only_by(self._all):
            if is_assigned or place.holder.get(place.key) is None:
                self._places[path] = place
                self._free.add(path)
            else:
                self._places.update(buffers_in(path, place))

    def names(self) -> list[str]:
        return [*self._places, *(name for name, _ in self._all.globals_read())]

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

    def unfit(self, entries: dict[str, Any], tensors: Tensors) -> list[str]:
        """Those of another shape, which are likely to be this model's own data."""

        def fits(entry: list[Any], place: Buffer) -> bool:
            is_array = entry[0] in ("array", "scalar")
            return is_array and tensors[entry[1]].shape == place.holder[place.key].shape

        fixed = (path for path in entries if path in self._places and path not in self._free)
        return [path for path in fixed if not fits(entries[path], self._places[path])]

    def write(self, entries: dict[str, Any], tensors: Tensors, hp: Any) -> None:
        """An array is replaced, and not changed, since its user may hold it too."""
        for path in (entries.keys() & self._places.keys()) - {*self.unfit(entries, tensors)}:
            place = self._places[path]
            if (now := read_by(path, place)) is None:  # It holds a part of the model.
                continue
            same = (np.array_equal(x, tensors.get(name, ())) for name, x in now[1].items())
            if now[0] != entries[path] or not all(same):
                constant = hp.constant if hp else np.asarray
                place.holder[place.key] = decoded(entries[path], tensors, constant)
                CONSTANTS.set(CONSTANTS.value + 1, "a constant that was loaded")

    def checksums(self) -> dict[str, list[Any]]:
        """By name alone, since `__main__` may be imported next time. Two modules may share one."""
        found: dict[str, list[Any]] = {}
        for (name, _), value in _globals(self._all).items():
            if checksum := _checksum(value):
                found.setdefault(name, []).append(checksum)
        return found

    def require_same_globals(self, saved: dict[str, list[Any]], strict: bool) -> None:
        def differs(name: str, value: object) -> bool:
            if (now := _checksum(value)) is None:
                return value is None
            if not strict and all(then[0] != now[0] for then in saved[name]):
                return False  # As with a constant of another shape, the model is for other data.
            return not any(_are_alike(then, now) for then in saved[name])

        odd = [k for k, x in _globals(self._all).items() if k[0] in saved and differs(k[0], x)]
        if not odd:
            return
        names, forwards = sorted({name for name, _ in odd}), _globals(self._forward)
        fault = (
            f"The model reads {', '.join(f'`{name}`' for name in names)} from a global variable, "
            "which a checkpoint does not hold, and which is not as it was when this one was saved."
        )
        cure = (
            "If it is random, keep it in an attribute of the model before saving, or draw it from "
            f"a seed. If it is meant to differ, pass `keep={names!r}` to `load`."
        )
        if not forwards.keys().isdisjoint(odd):
            raise CheckpointError(f"{fault} Nothing was loaded. {cure}")
        warn(f"{fault} {cure}")  # What only other methods read is often the training data.


def _globals(search: Search) -> dict[tuple[str, int], object]:
    return {(name, id(value)): value for name, value in search.globals_read()}
