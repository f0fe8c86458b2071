"""Decorators that also check what a symbolic function takes, returns and updates."""

import operator
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from dlplugins.graph.node import Node
from dlplugins.symbolic.functions import SymbolicFunction


def _is_tensor(thing: object) -> bool:
    return isinstance(thing, Node | np.ndarray | np.generic | int | float)


def _is_tuple(out: object) -> bool:
    return isinstance(out, tuple | list) and all(map(_is_tensor, out))


def _is_named(out: object) -> bool:
    return isinstance(out, Mapping) and all(isinstance(k, str) and _is_tensor(out[k]) for k in out)


def _called(description: str, predicate: Callable[[object], bool]) -> Callable[[object], bool]:
    """Errors show a predicate's name."""
    named = partial(predicate)
    vars(named)["__name__"] = description
    return named


symbolic = SymbolicFunction()
"""Marks a function, a method or a callable class as one that builds layers.

Calling it runs the body as usual. `.compile()` gives a function from arrays to arrays, whose body
runs once for each signature.
"""
symbolic_simple = SymbolicFunction(None, _called("one tensor", _is_tensor))
symbolic_multi = SymbolicFunction(None, _called("a tuple of tensors", _is_tuple))
symbolic_named_output = SymbolicFunction(None, _called("a dict of tensors by name", _is_named))
symbolic_stateless = SymbolicFunction(update_format=_called("none", operator.not_))
symbolic_updater = SymbolicFunction(
    output_format=_called("nothing", lambda out: out is None),
    update_format=_called("at least one", bool),
)
