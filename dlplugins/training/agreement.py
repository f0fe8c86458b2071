"""Checks that the ranks of a job have the same data and the same model."""

from collections.abc import Sequence

import numpy as np

from dlplugins.core.errors import DataError, RankError
from dlplugins.core.trees import flatten_tree
from dlplugins.graph.spec import Shape
from dlplugins.ops.bodies import is_data
from dlplugins.runtime.protocols import Trainable
from dlplugins.training.batches import Batch
from dlplugins.training.dataset import as_numbers, digest

Layout = list[tuple[str, Shape]]
Sample = list[tuple[float, ...]]

_CURE = "Load, assign and retry on every rank alike."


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


def sample_of(weights: Sequence[Trainable]) -> Sample:
    """A few values of each weight: enough to tell that one was replaced, and quick to send."""
    arrays = (np.asarray(weight.source.read()) for weight in weights)
    return [(x.item(0), x.item(x.size // 2), x.item(-1)) if x.size else () for x in arrays]


def require_same_progress(
    weights: Sequence[Trainable], steps: Sequence[int], samples: Sequence[Sample]
) -> None:
    for rank, (step, sample) in enumerate(zip(steps, samples, strict=True)):
        if step != steps[0]:
            raise RankError(f"Rank 0 is at step {steps[0]}, but rank {rank} is at {step}. {_CURE}")
        for weight, ours, theirs in zip(weights, samples[0], sample, strict=True):
            # Ranks may round their updates differently.
            if ours != theirs and not np.allclose(theirs, ours, 1e-3, 1e-5, equal_nan=True):
                fault = f"Ranks 0 and {rank} have different values of `{weight.name}`."
                raise RankError(f"{fault} {_CURE}")
