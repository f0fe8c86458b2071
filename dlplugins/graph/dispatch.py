"""The table through which NumPy's functions and Python's operators reach operations."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from dlplugins.core.errors import DLPluginsError, UnsupportedError

F = TypeVar("F", bound=Callable[..., Any])

IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}


def implements(*functions: Any) -> Callable[[F], F]:
    """Registers what NumPy's `functions` do when they are given a node."""

    def register(implementation: F) -> F:
        IMPLEMENTATIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def dispatch(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    implementation = IMPLEMENTATIONS.get(function)
    if implementation is None:
        raise UnsupportedError(
            f"`{function.__name__}` is not supported on layers. Write it with functions that "
            "are, or call it on `layer.predict()` if no gradient should pass through it."
        )
    if keywords.get("out", ...) is None:
        keywords = {name: value for name, value in keywords.items() if name != "out"}
    try:
        return implementation(*arguments, **keywords)
    except TypeError as error:
        if not isinstance(error, DLPluginsError):
            _refuse_unsupported_arguments(function, implementation, arguments, keywords)
        raise


def _refuse_unsupported_arguments(
    function: Any, implementation: Callable[..., Any], arguments: Any, keywords: Any
) -> None:
    try:
        inspect.signature(implementation).bind(*arguments, **keywords)
    except TypeError as mismatch:
        raise UnsupportedError(f"`{function.__name__}` on layers: {mismatch}.") from None
