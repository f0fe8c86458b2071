"""Errors as values."""

from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from dlplugins.core.errors import DLPluginsError

if TYPE_CHECKING:
    from returns.result import Result

P = ParamSpec("P")
T = TypeVar("T")


def attempt(
    fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
) -> "Result[T, DLPluginsError]":
    """`Success(fn(...))`, or `Failure(error)` for one of our errors. Any other is raised."""
    from returns.result import safe  # Slow to import, and seldom needed.

    return safe((DLPluginsError,))(fn)(*args, **kwargs)
