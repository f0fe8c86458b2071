"""The promise that lets a plugin's method be compiled into the step."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def fusible(method: F) -> F:
    """Promises that `method` only computes, from its inputs, weights, `State` and hyperparameters.

    It is then traced into the native step. An unmarked method runs in Python at every step.
    """
    vars(method)["__fusible__"] = True
    return method


def is_fusible(method: object) -> bool:
    return getattr(method, "__fusible__", False) is True


def unfused_overrides(cls: type, name: str) -> list[str]:
    """The overrides of a method that make no such promise, as `Plugin.Class.method`."""
    return [
        f"{owner.__qualname__.rpartition('<locals>.')[2]}.{name}"
        for owner in cls.__mro__
        if name in vars(owner) and not is_fusible(vars(owner)[name])
    ]
