"""Checks that the ranks of a job have the same data and the same model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dlplugins.core.errors import DataError, RankError
from dlplugins.core.trees import flatten_tree
from dlplugins.graph.arrays import Array
from dlplugins.ops.bodies import is_data
from dlplugins.training.dataset import as_numbers, digest

_SAMPLED = 4
_DRIFT_TOLERATED = {"rtol": 1e-3, "atol": 1e-5}  # Ranks may round their updates differently.
_CURE = "Load, assign and retry on every rank alike."


def target_digest(batch: Sequence[Any], running: int = 0) -> int:
    """Inputs are left out, since each rank may augment its own."""
    return digest(map(as_numbers, flatten_tree(batch[-1], is_data)[0]), running)


def require_same_data(digests: Sequence[int]) -> None:
    if len(set(digests)) > 1:
        raise DataError(
            "The ranks were given different batches. Give each the whole of the data, in the same "
            "order: seed any splitting or shuffling of your own."
        )


def layout_of(weights: Any) -> list[Any]:
    return [(weight.name, weight.shape) for weight in weights]


def require_same_layout(layouts: Sequence[list[Any]]) -> None:
    for rank, layout in enumerate(layouts):
        if layout != layouts[0]:
            odd = sorted(set(layout) ^ set(layouts[0])) or layout
            raise RankError(
                f"Ranks 0 and {rank} train different weights, such as `{odd[0][0]}` of shape "
                f"{odd[0][1]}. Every rank must build the same network at each step."
            )


def sample_of(weights: Sequence[Any]) -> Array:
    """A few values of each weight: enough to tell that one was replaced, and quick to send."""
    sample = np.zeros((len(weights), _SAMPLED))
    for row, weight in zip(sample, weights, strict=True):
        picked = np.ravel(weight.source.read())[:: -(-weight.size // _SAMPLED) or 1]
        row[: len(picked)] = picked
    return sample


def require_same_progress(
    weights: Sequence[Any], steps: Sequence[int], samples: Sequence[Array]
) -> None:
    for rank, (step, sample) in enumerate(zip(steps, samples, strict=True)):
        if step != steps[0]:
            raise RankError(f"Rank 0 is at step {steps[0]}, but rank {rank} is at {step}. {_CURE}")
        alike = np.isclose(sample, samples[0], equal_nan=True, **_DRIFT_TOLERATED).all(1)
        for at in np.flatnonzero(~alike).tolist():
            raise RankError(
                f"Ranks 0 and {rank} have different values of `{weights[at].name}`. {_CURE}"
            )
