"""What each family of Transformers' models declares."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from dlplugins import Models
from plugins_contrib.pretrained.model import Head, PretrainedModel
from plugins_contrib.pretrained.settings import Settings
from plugins_contrib.pretrained.tensors import Layout

Names = Mapping[str, str]
Plan = tuple[Callable[[Models], PretrainedModel], Layout]


class Task(NamedTuple):
    head: Head
    classes: int
    """0 unless the head has any."""


class Family(NamedTuple):
    title: str
    """It starts the names of its classes."""
    heads: Mapping[Head, Names]
    plan: Callable[[Settings, Task], Plan]


def under(ours: str, theirs: str, names: Names) -> dict[str, str]:
    """Names that are relative to a part, made absolute."""
    return {f"{ours}{path}": f"{theirs}{name}" for path, name in names.items()}
