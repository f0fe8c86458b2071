"""Decorators that also check what a symbolic function takes, returns and updates."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dlplugins.graph.node import Node
from dlplugins.symbolic.functions import SymbolicFunction


def _is_tensor(thing: object) -> bool:
    return isinstance(thing, Node | np.ndarray | np.generic | int | float)


def _described(description: str, predicate: Callable[[Any], bool]) -> Callable[[Any], bool]:
    predicate.__name__ = description
    return predicate


symbolic = SymbolicFunction()
"""Marks a function, a method or a callable class as one that builds layers.

Calling it runs the body as usual. `.compile()` gives a function from arrays to arrays, whose body
runs once for each signature.
"""
symbolic_simple = SymbolicFunction(
    output_format=_described("one tensor", lambda out: _is_tensor(out))
)
symbolic_multi = SymbolicFunction(
    output_format=_described(
        "a tuple of tensors",
        lambda out: isinstance(out, tuple | list) and all(map(_is_tensor, out)),
    )
)
symbolic_named_output = SymbolicFunction(
    output_format=_described(
        "a dict of tensors by name",
        lambda out: (
            isinstance(out, Mapping)
            and all(isinstance(key, str) and _is_tensor(x) for key, x in out.items())
        ),
    )
)
symbolic_stateless = SymbolicFunction(update_format=_described("none", lambda updates: not updates))
symbolic_updater = SymbolicFunction(
    output_format=_described("nothing", lambda out: out is None),
    update_format=_described("at least one", lambda updates: bool(updates)),
)
