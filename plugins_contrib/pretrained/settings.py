"""A model's config.json. A setting is checked as it is read, and refused if it is not implemented."""

import json
import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np

from dlplugins import CheckpointError, UnsupportedError, Value, nn

T = TypeVar("T")

_tanh_gelu = partial(nn.gelu, approximate="tanh")
ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "gelu": nn.gelu,
    "gelu_python": nn.gelu,
    "gelu_new": _tanh_gelu,
    "gelu_fast": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
    "relu": nn.relu,
    "silu": nn.silu,
    "swish": nn.silu,
    "mish": nn.mish,
    "tanh": np.tanh,
}


class Settings:
    """A setting that is absent or null has its default. One with no default is required."""

    def __init__(self, values: Mapping[str, Any], dropout: float | None = None) -> None:
        self.values, self.given_dropout = values, dropout

    def get(self, name: str, default: Any = None) -> Any:
        return default if self.values.get(name) is None else self.values[name]

    def count(self, name: str, default: int | None = None) -> int:
        return int(self._checked(name, default, "a positive integer", _is_count))

    def counts(self, name: str, default: list[int] | None = None) -> list[int]:
        def are_counts(value: Any) -> bool:
            return type(value) is list and bool(value) and all(map(_is_count, value))

        return list(self._checked(name, default, "a list of positive integers", are_counts))

    def pair(self, name: str, default: int) -> tuple[int, int]:
        """A height and a width, which may be given as one number."""
        is_one = type(self.get(name)) is not list
        sizes = [self.count(name, default)] if is_one else self.counts(name)
        return sizes[0], sizes[-1]

    def number(self, name: str, default: float | None = None) -> float:
        return float(self._checked(name, default, "a number that is not negative", _is_amount))

    def flag(self, name: str, default: bool) -> bool:
        return bool(self._checked(name, default, "true or false", lambda x: x in (True, False)))

    def token(self, name: str, default: int | None) -> int | None:
        token = self.values.get(name, default)
        return token if type(token) is int and token >= 0 else None

    def dropout(self, name: str, default: float) -> float:
        return self.number(name, default) if self.given_dropout is None else self.given_dropout

    def activation(self, name: str, default: str) -> str:
        return self.choice(name, ACTIVATIONS, default)

    def within(self, name: str) -> "Settings":
        return Settings(self._checked(name, {}, "an object", lambda x: type(x) is dict))

    def choice(self, name: str, implemented: Collection[T], default: T) -> T:
        value: T = self.get(name, default)
        if value not in list(implemented):
            raise UnsupportedError(
                f"The model sets `{name}` to {json.dumps(value)[:200]}, which is not implemented. "
                f"It can be {', '.join(map(json.dumps, implemented))}."
            )
        return value

    def require(self, **only: object) -> None:
        """Of these settings, just the default is implemented."""
        for name, value in only.items():
            self.choice(name, [value], value)

    def _checked(self, name: str, default: Any, kind: str, test: Callable[[Any], bool]) -> Any:
        if not test(value := self.get(name, default)):
            raise CheckpointError(f"In config.json, `{name}` must be {kind}, and not {value!r}.")
        return value


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf
