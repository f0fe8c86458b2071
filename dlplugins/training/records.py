"""What a checkpoint holds: tensors, and a record of them as JSON."""

from typing import Any, TypedDict

from dlplugins.graph.columns import Columns
from dlplugins.training.deferred import Tensor

Tensors = dict[str, Tensor]
Fingerprint = list[float]


class Record(TypedDict, total=False):
    """It is empty for weights that came from elsewhere."""

    format: int
    unused: list[str]
    numbers: list[str]
    constants: list[str]
    kept: dict[str, Any]
    others: dict[str, Any]
    globals: dict[str, list[Any]]
    generators: list[Any]
    defining: dict[str, Any]
    columns: Columns | None
    frozen: dict[str, Fingerprint]
    """What `trainable_only` left out."""
    whole: dict[str, str]
    """The weights that had a storage in few bits chosen, and were held whole all the same."""
    fit: dict[str, Any]
