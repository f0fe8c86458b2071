"""Checks that the ranks of a job have the same data and the same model."""

import zlib
from collections.abc import Sequence

import numpy as np

from dlplugins.core.errors import DataError, RankError
from dlplugins.core.trees import flatten_tree
from dlplugins.graph.arrays import Array
from dlplugins.graph.spec import Shape
from dlplugins.graph.storage import unpacked
from dlplugins.ops.bodies import is_data
from dlplugins.runtime.protocols import Trainable
from dlplugins.training.batches import Batch
from dlplugins.training.dataset import as_numbers, digest
from dlplugins.training.ranks import ranks

Layout = list[tuple[str, Shape]]

_CURE = "Load, assign and retry on every rank alike."
_COLUMNS = 509  # A prime, so that rows which trade places do not stay in their columns.


def target_digest(batch: Batch, running: int = 0) -> int:
    """Inputs are left out, since each rank may augment its own."""
    return digest(map(as_numbers, flatten_tree(batch[-1], is_data)[0]), running)


def require_same_data(digests: Sequence[int]) -> None:
    if len(set(digests)) > 1:
        raise DataError(
            "The ranks were given different batches. Give each the whole of the data, in the same "
            "order: seed any splitting or shuffling of your own."
        )


def layout_of(weights: Sequence[Trainable]) -> Layout:
    return [(weight.name, weight.spec.shape) for weight in weights]


def require_same_layout(layouts: Sequence[Layout]) -> None:
    for rank, layout in enumerate(layouts):
        if layout != layouts[0]:
            odd = sorted(set(layout) ^ set(layouts[0])) or layout
            raise RankError(
                f"Ranks 0 and {rank} train different weights, such as `{odd[0][0]}` of shape "
                f"{odd[0][1]}. Every rank must build the same network at each step."
            )


def checksums_of(weights: Sequence[Trainable]) -> list[int]:
    return [_checksum(np.asarray(weight.source.read())) for weight in weights]


def _checksum(array: Array) -> int:
    """Of every bit. A large array is first added up by columns, at the speed of memory."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    end = data.size - data.size % (8 * _COLUMNS)
    columns = np.add.reduce(data[:end].view(np.uint64).reshape(-1, _COLUMNS)).data if end else b""
    return zlib.crc32(data[end:].data, zlib.crc32(columns))


def require_same_progress(
    weights: Sequence[Trainable], steps: Sequence[int], checksums: Sequence[list[int]]
) -> None:
    for rank, step in enumerate(steps):
        if step != steps[0]:
            raise RankError(f"Rank 0 is at step {steps[0]}, but rank {rank} is at {step}. {_CURE}")
    by_weight = zip(weights, *checksums, strict=True)
    if suspects := [weight for weight, *own in by_weight if len(set(own)) > 1]:
        _require_close(suspects)


def _require_close(weights: Sequence[Trainable]) -> None:
    """Ranks may round their updates differently."""
    own = [np.asarray(unpacked(weight.source.read())) for weight in weights]
    leaders = ranks().from_leader("comparing weights", lambda: own)

    def differing() -> list[str]:
        values = zip(weights, own, leaders, strict=True)
        return [w.name for w, x, y in values if not np.allclose(x, y, 1e-3, 1e-5, equal_nan=True)]

    for rank, names in enumerate(ranks().gather("comparing weights", differing)):
        if names:
            raise RankError(f"Ranks 0 and {rank} have different values of `{names[0]}`. {_CURE}")
