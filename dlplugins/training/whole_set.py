"""A metric of the whole set: what each batch puts by for it, and its value at the end."""

import math
import operator
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dlplugins.core.errors import ArgumentError, DataError
from dlplugins.core.trees import assemble, children, map_tree
from dlplugins.graph.arrays import Array
from dlplugins.training.batches import rows_between, rows_of
from dlplugins.training.joining import Join, RaggedError, by_token, joined, padded

Metric = Callable[[Any, Any], Any]
Pair = tuple[object, ...]
"""An output and its target."""
_Measure = Callable[[Pair], float]
_Reshape = Callable[[list[Array], int], list[Array]]
_Operation = Callable[[float, float], float]
_Changes = tuple[tuple[_Operation, float, bool], ...]
"""Arithmetic that is yet to be done: each operation, its other operand, and whether that is first."""

T = TypeVar("T")

_USUAL_PADDING = (-100, 0, -1)
_RESHAPES: list[_Reshape] = [by_token, *(partial(padded, label=x) for x in _USUAL_PADDING)]


def as_number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise ArgumentError(f"The metric `{name}` must give one number, not {value!r}.") from None


def _arithmetic(operation: _Operation) -> list[Callable[["Pending", float], "Pending | float"]]:
    """An operator's method, and its reflected one."""

    def apply(self: "Pending", other: float, is_reflected: bool) -> "Pending | float":
        change = (operation, other, is_reflected)
        if isinstance(other, Real):
            return Pending(self.name, self.metric, self.pair, (*self.changes, change))
        return _changed(float(self), (change,))

    return [lambda self, x: apply(self, x, False), lambda self, x: apply(self, x, True)]


def _on_its_number(function: Callable[..., T]) -> Callable[..., T]:
    return lambda self, *others: function(float(self), *others)


def _changed(value: float, changes: _Changes) -> float:
    for operation, other, is_reflected in changes:
        value = operation(other, value) if is_reflected else operation(value, other)
    return value


class Pending:
    """A batch's part of a metric of the whole set.

    To an override of `step` it is that batch's number. That is computed only if it is looked at,
    since a metric such as the area under a curve need not exist for one batch.
    """

    def __init__(self, name: str, metric: Any, pair: Pair, changes: _Changes = ()) -> None:
        self.name, self.metric, self.pair, self.changes = name, metric, pair, changes
        self.value: float | None = None

    def __float__(self) -> float:
        if self.value is None:
            self.value = _changed(as_number(self.name, self.metric(*self.pair)), self.changes)
        return float(self.value)

    def __reduce__(self) -> tuple[object, ...]:
        """For another rank, which has the function under the same name."""
        return Pending, (self.name, None, self.pair, self.changes)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(float(self), dtype)

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __lt__, __le__ = _on_its_number(operator.lt), _on_its_number(operator.le)
    __gt__, __ge__ = _on_its_number(operator.gt), _on_its_number(operator.ge)
    __eq__, __bool__ = _on_its_number(operator.eq), _on_its_number(bool)
    __abs__, __round__, __int__ = _on_its_number(abs), _on_its_number(round), _on_its_number(int)
    __format__, __repr__ = _on_its_number(format), _on_its_number(repr)

    def __neg__(self) -> "Pending | float":
        return self * -1


def of_whole_set(parts: Sequence[Pending], metric: Metric) -> float:
    name, changes, pairs = parts[0].name, parts[0].changes, [part.pair for part in parts]
    rows = list(map(rows_of, pairs))
    if any(part.changes != changes for part in parts):  # Each is an override's own number.
        values = [float(Pending(name, metric, part.pair, part.changes)) for part in parts]
        return float(np.average(values, weights=rows))

    def measure(pair: Pair) -> float:
        return as_number(name, metric(*pair))

    try:
        whole = pairs[0] if len(pairs) == 1 else _joined_pair(pairs, rows)
    except RaggedError as error:
        value = _of_ragged(measure, pairs, rows)
        if value is None:
            raise DataError(
                f"The metric `{name}` is of the whole set, but {error}, and joining them would "
                "change it. Pad all batches to one shape or, if it is a mean over rows, pass "
                f"`mean_over_rows({name})`."
            ) from None
    else:
        value = measure(whole)
    return float(_changed(value, changes))


def _joined_pair(pairs: Sequence[Pair], rows: Sequence[int], *ragged: Join) -> Pair:
    return tuple(joined(parts, rows, *ragged) for parts in zip(*pairs, strict=True))


def _of_ragged(measure: _Measure, pairs: list[Pair], rows: list[int]) -> float | None:
    """Joins them in the first way that changes no batch's own value. None if there is no such way."""
    from returns.result import safe  # Slow to import, and seldom needed.

    def tried(pair: Pair) -> float:
        return safe(measure)(pair).value_or(math.nan)

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        own = np.array(list(map(tried, pairs)))
        for reshape in _RESHAPES:
            with suppress(RaggedError, ValueError, OverflowError):
                reshaped, whole = _reshaped(pairs, rows, reshape)
                found = list(map(tried, reshaped))
                if _agree(found, own) and not math.isnan(value := tried(whole)):
                    return value
        is_mean = all(_is_mean_over_rows(tried, pair) for pair in pairs)
    return np.average(list(map(measure, pairs)), weights=rows) if is_mean else None


def _agree(found: ArrayLike, expected: ArrayLike) -> bool:
    return bool(np.allclose(found, expected, rtol=1e-4, atol=1e-9, equal_nan=True))


class _Reshaped:
    """A leaf that stands for one array of each batch."""

    def __init__(self, arrays: list[Array], axis: int) -> None:
        self.arrays, self.joined = arrays, partial(np.concatenate, arrays, axis)


def _reshaped(pairs: list[Pair], rows: list[int], reshape: _Reshape) -> tuple[list[Pair], Pair]:
    """Each batch with its ragged arrays reshaped, and all of those as one batch."""
    tree = _joined_pair(pairs, rows, lambda arrays, axis: _Reshaped(reshape(arrays, axis), axis))

    def with_arrays(own: object, marked: object, number: int) -> Any:
        if isinstance(marked, _Reshaped):
            return marked.arrays[number]
        branches, others = children(own), children(marked)
        if not branches or not others or branches.keys() != others.keys():
            return own
        parts = [with_arrays(each, others[key], number) for key, each in branches.items()]
        return assemble(type(own), branches, parts)

    whole = map_tree(lambda x: x.joined() if isinstance(x, _Reshaped) else x, tree)
    return [with_arrays(pair, tree, number) for number, pair in enumerate(pairs)], whole


def _is_mean_over_rows(measure: _Measure, pair: Pair) -> bool:
    """Tried on a batch's halves, and on a copy with other outputs, since it may have one row."""
    rows = rows_of(pair)
    other = map_tree(lambda x: np.roll(x, 1) if isinstance(x, np.ndarray) else x, pair[0])
    parts = [pair, (other, pair[1])]
    if rows > 1:
        with suppress(DataError):
            parts[:1] = [rows_between(pair, 0, rows // 2), rows_between(pair, rows // 2, rows)]
    counts = list(map(rows_of, parts))
    whole = measure(_joined_pair([pair, parts[-1]], [rows, rows]))
    return _agree(whole, np.average(list(map(measure, parts)), weights=counts))
