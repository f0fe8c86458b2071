"""An order of rows in which each batch holds rows of like length."""

from collections.abc import Iterable

import numpy as np

from dlplugins.core.errors import ArgumentError
from dlplugins.graph.arrays import Array
from dlplugins.training.padding import Ragged

# Lengths are stretched at random by up to this much, so that rows meet new neighbours each epoch.
_STRETCH = 1.1


def lengths_of(arrays: Iterable[object]) -> Array:
    """Each row's, added up over the ragged arrays."""
    ragged = [array.lengths for array in arrays if isinstance(array, Ragged)]
    if not ragged:
        raise ArgumentError(
            "`by_length` needs `pad_value`, and rows that are not yet padded, such as a list of lists."
        )
    total: Array = np.sum(ragged, 0)
    return total


def sorted_by_length(lengths: Array | None, used: int) -> Array | None:
    """The first `used` rows from short to long, or None to leave them as they are."""
    return None if lengths is None else np.argsort(lengths[:used], kind="stable")


def shuffled_by_length(lengths: Array, size: int, used: int, entropy: list[int] | None) -> Array:
    """`used` of the rows, to be cut into batches of `size`.

    Neither the rows left out nor those of a short last batch are always the longest.
    """
    rng = np.random.default_rng(entropy)
    rows = rng.permutation(len(lengths))[:used]
    rows = rows[np.argsort(lengths[rows] * rng.uniform(1, _STRETCH, used), kind="stable")]
    whole, rest = divmod(used, size)
    start = int(rng.integers(whole + 1)) * size
    short = slice(start, start + rest)
    batches = np.delete(rows, short).reshape(whole, size)
    return np.concatenate([rng.permutation(batches).ravel(), rows[short]])
