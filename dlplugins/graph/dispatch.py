"""The table through which NumPy's functions and Python's operators reach operations."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from dlplugins.core.errors import DLPluginsError, UnsupportedError
from dlplugins.graph.scipy_names import scipy_implementation
from dlplugins.graph.spec import Arguments, Named

F = TypeVar("F", bound=Callable[..., object])

IMPLEMENTATIONS: dict[object, Callable[..., Any]] = {}


def implements(*functions: object) -> Callable[[F], F]:
    """Registers what NumPy's `functions` do when they are given a node."""

    def register(implementation: F) -> F:
        IMPLEMENTATIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def dispatch(function: Callable[..., object], arguments: Arguments, keywords: Named) -> Any:
    implementation = IMPLEMENTATIONS.get(function) or scipy_implementation(function)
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
            try:
                inspect.signature(implementation).bind(*arguments, **keywords)
            except TypeError as mismatch:
                raise UnsupportedError(f"`{function.__name__}` on layers: {mismatch}.") from None
        raise
