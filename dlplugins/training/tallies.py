"""Finds which of a loss's arrays a plain number, such as `mask.sum()`, is the sum of."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from dlplugins.graph.arrays import on_host
from dlplugins.training.spelling import GUARD


def is_near(number: float, total: float) -> bool:
    return bool(total) and math.isclose(number, total, rel_tol=1e-6, abs_tol=GUARD)


def _totals(sources: Iterable[Any], with_counts: bool) -> Iterator[Any]:
    known = (each for each in sources if each is not None)
    for source in sorted(known, key=lambda each: math.prod(each.shape)):
        array = np.asarray(on_host(source))
        yield float(array.sum(dtype=float))
        if with_counts and array.size:
            yield np.count_nonzero(array)
            yield np.count_nonzero(array == 0)
            if array.dtype.kind in "iu":  # Labels, of which the least may be padding.
                yield np.count_nonzero(array >= 0)
                yield np.count_nonzero(array != array.min())


def total_that(
    fits: Callable[[float], bool], sources: Iterable[Any], with_counts: bool = False
) -> float | None:
    """The sum of one of these arrays, or else how many of its entries count."""
    return next(filter(fits, _totals(sources, with_counts)), None)


def is_empty(sources: Iterable[Any]) -> bool:
    """Whether one is a mask or labels of which none counts, and none is a mask with a single 1."""
    arrays = [np.asarray(on_host(each)) for each in sources if each is not None]
    masks = [x for x in arrays if x.dtype.kind not in "iu"]
    is_blank = any(not x.any() or (x.dtype.kind == "i" and x.max() < 0) for x in arrays)
    return is_blank and not any(mask.sum() == 1 for mask in masks)
