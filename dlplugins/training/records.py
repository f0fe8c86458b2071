"""What a checkpoint holds: tensors, and a record of them as JSON."""

from typing import Any, TypedDict

from dlplugins.graph.arrays import Array
from dlplugins.graph.columns import Columns

Tensors = dict[str, Array]


class Record(TypedDict, total=False):
    """It is empty for weights that came from elsewhere."""

    format: int
    unused: list[str]
    numbers: list[str]
    constants: list[str]
    kept: dict[str, Any]
    generators: list[Any]
    defining: dict[str, Any]
    columns: Columns | None
    fit: dict[str, Any]
