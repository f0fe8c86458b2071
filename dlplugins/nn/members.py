"""What kind of thing a search has met, and what attributes and methods it has."""

import types
from collections import ChainMap
from functools import cached_property
from typing import Any

import numpy as np

from dlplugins.core.context import Context
from dlplugins.graph.arrays import GpuArray
from dlplugins.graph.cell import Cell
from dlplugins.graph.guards.packages import TRUST, Trust, is_users
from dlplugins.graph.node import Node


def is_model(thing: object) -> bool:
    return hasattr(type(thing), "is_model")


def is_constant(node: object) -> bool:
    return isinstance(node, Node) and isinstance(node.source, np.ndarray | GpuArray)


def is_changing(node: Node) -> bool:
    """Whether it is a weight, a shared variable or a running statistic."""
    return type(node.source) is Cell


def joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def function_of(member: Any) -> Any:
    if isinstance(member, property):
        return member.fget
    if isinstance(member, cached_property):
        return member.func
    return (
        member if isinstance(member, types.FunctionType) or hasattr(member, "__wrapped__") else None
    )


def has_forward(model: object) -> bool:
    return sum("forward" in vars(owner) for owner in type(model).__mro__) > 1


def is_library(value: object) -> bool:
    return isinstance(value, types.ModuleType) and TRUST[value.__name__] is not Trust.USER


def is_plain_object(thing: object) -> bool:
    return isinstance(thing, types.SimpleNamespace) or (
        is_users(type(thing)) and not isinstance(thing, type | Context)
    )


def with_classes(owner: object) -> Any:
    """What is loaded over a class's array goes in the object, and so leaves the others alone."""
    classes: list[Any] = [vars(each) for each in type(owner).__mro__ if is_users(each)]
    return ChainMap(vars(owner), *classes) if classes else vars(owner)


def attributes_of(thing: object) -> dict[str, Any]:
    slots = (
        name
        for owner in type(thing).__mro__
        for name, member in vars(owner).items()
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
    )
    return {name: getattr(thing, name, None) for name in slots} | getattr(thing, "__dict__", {})
