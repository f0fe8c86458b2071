"""A `Dataset`'s transform: how it is called, and what trying it on one batch shows."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from dlplugins.core.annotations import signature_of
from dlplugins.core.errors import ArgumentError, DataError
from dlplugins.core.trees import flatten_tree
from dlplugins.graph.arrays import is_array, snapshot

Transform = Callable[..., Sequence[Any]]
Parts = tuple[Any, ...]


def takes(function: Callable[..., object], count: int) -> bool:
    """Whether it may be called with that many arguments, for all that its signature tells."""
    try:
        signature_of(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # It has no signature.
        pass
    return True


def require_transform(transform: object, arrays: int) -> None:
    if not callable(transform):
        raise ArgumentError(f"`transform` must be a function, not {type(transform).__name__}.")
    if not takes(transform, arrays + 1):
        raise ArgumentError(
            f"`transform` is called as `transform(rng, *batch)`, here with {arrays + 1} arguments, "
            "which this one does not take."
        )


def generator_for(entropy: list[int] | None, number: int) -> np.random.Generator:
    """Each batch has a stream of its own, apart from the one that shuffles."""
    return np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=(number,)))


def transformed(transform: Transform, rng: np.random.Generator | None, batch: Parts) -> Parts:
    try:
        result = transform(rng, *batch)
    except AttributeError as error:
        if rng is None and error.obj is None and hasattr(np.random.Generator, error.name or ""):
            raise DataError(
                "`transform` draws from `rng`, which is None in validation, evaluation and "
                "prediction. Augment only `if rng is not None`, or use a `Dataset` without it there."
            ) from error
        raise
    if not isinstance(result, tuple | list) or not result:
        kind = "an empty one" if isinstance(result, tuple | list) else type(result).__name__
        raise DataError(f"`transform` must return the batch, as a tuple, not {kind}.")
    return tuple(result)


def repeats(transform: Transform, batch: Parts, is_training: bool) -> bool:
    """Whether `rng` is all of its randomness."""
    generators = [generator_for([0], 0) if is_training else None for _ in range(2)]
    one, other = (_bits(transformed(transform, rng, deepcopy(batch))) for rng in generators)
    return one == other


def preprocesses(transform: Transform, batch: Parts) -> bool:
    """Whether it changes the inputs outside training too."""
    try:
        result = transformed(transform, None, deepcopy(batch))
    except Exception:  # It is written for training alone.
        return False
    return _bits(result[:-1]) != _bits(batch[:-1])


def _bits(batch: Parts) -> list[object]:
    leaves = flatten_tree(batch)[0]
    arrays = (
        np.asarray(snapshot(x) if hasattr(x, "detach") else x) for x in filter(is_array, leaves)
    )
    numbers = [leaf for leaf in leaves if isinstance(leaf, int | float | str)]
    return [ascii(numbers), *((x.shape, x.tobytes()) for x in arrays if not x.dtype.hasobject)]
