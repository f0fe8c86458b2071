"""Arrays that bear on a model's results, and that are no parts of its `forward`.

Those in attributes that only other methods read are saved. Such an array may be a constant that the
weights depend on, or the user's data, so it is loaded unasked only where that loses nothing.
Globals are only compared.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dlplugins.core.errors import CheckpointError
from dlplugins.core.origins import warn
from dlplugins.core.trees import children
from dlplugins.nn.buffers import Buffer, buffers_in, is_inert
from dlplugins.nn.model import Model
from dlplugins.nn.ownership import Search
from dlplugins.symbolic.recording import CONSTANTS
from dlplugins.training.dataset import digest
from dlplugins.training.deferred import Tensor
from dlplugins.training.journal import Journal
from dlplugins.training.records import Tensors
from dlplugins.training.variables import UNSET, decoded, read_by

_MOST_ELEMENTS, _MOST_ARRAYS, _RUNS, _DEEPEST = 2**18, 256, 64, 8
_ROUNDING, _ROUNDINGS = 1e-5, 64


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


def _are_equal(own: Any, saved: Any) -> bool:
    """But for rounding. Both are plain data, as `decoded` gives it."""
    if (parts := children(own)) is not None or children(saved) is not None:
        others = children(saved) or {}
        is_alike = type(own) is type(saved) and (parts or {}).keys() == others.keys()
        return is_alike and all(_are_equal(x, others[key]) for key, x in (parts or {}).items())
    own, saved = np.asarray(own), np.asarray(saved)
    if own.shape != saved.shape or not own.dtype.kind == saved.dtype.kind == "f":
        return np.array_equal(own, saved)
    share = min(_ROUNDINGS * max(float(np.finfo(x.dtype).eps) for x in (own, saved)), _ROUNDING)
    sizes = np.abs(np.nan_to_num(_sample(own, _MOST_ELEMENTS), posinf=0, neginf=0), dtype=float)
    slack = share * float(np.median(sizes)) if sizes.size else 0
    pieces = (slice(at, at + _MOST_ELEMENTS) for at in range(0, own.size, _MOST_ELEMENTS))
    return all(np.allclose(own.flat[at], saved.flat[at], share, slack, True) for at in pieces)


def _is_blank(value: Any) -> bool:
    """As what waits for a method to fill it is: nothing, or all zeros, ones, NaN or infinities."""
    if (parts := children(value)) is not None:
        return all(map(_is_blank, parts.values()))
    if value is None or isinstance(value, str):
        return not value
    array = np.asarray(value, float if isinstance(value, int) else None)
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
    unfit: list[str]
    """It has another shape there, which no method changes, so that is its own data."""
    disputed: list[str]
    """Either may be the one that is meant."""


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

    def differences(self, entries: dict[str, Any], tensors: Mapping[str, Tensor]) -> Differences:
        found = Differences([], [], [])
        for path in sorted(entries.keys() & self._places.keys()):
            place, is_free = self._places[path], path in self._free
            if (now := read_by(path, place)) is None:  # It holds a part of the model.
                continue
            own = decoded(*now, np.asarray, np.asarray) if now[0] != UNSET else None
            saved = decoded(entries[path], tensors, np.asarray, np.asarray)
            # A Python number or text, where a method has since put an array, is only a default.
            is_default = not isinstance(now[0], list)
            if not is_free and getattr(saved, "shape", None) != getattr(own, "shape", ()):
                found.unfit.append(path)
            elif not is_default and (
                _are_equal(own, saved) or (is_free and _continues(own, saved))
            ):
                continue
            elif is_free and (is_default or _is_blank(own) or _continues(saved, own)):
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
