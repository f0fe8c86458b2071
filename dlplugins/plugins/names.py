"""Readable names for layers."""

from pathlib import Path

from dlplugins.core.origins import file_of, line_of
from dlplugins.plugins.differentiable import Unknown
from dlplugins.plugins.layers import Layers


class Names(Layers):
    class Layer(Layers.Layer[Unknown]):
        _name: str | None = None

        @property
        def name(self) -> str:
            """What it was named, or else its operation and the line that built it."""
            if self._name is not None or self.origin is None:
                return self._name or self.op.name
            return f"{self.op.name}@{Path(file_of(self.origin[0])).name}:{line_of(self.origin)}"

        @name.setter
        def name(self, name: str) -> None:
            self._name = str(name)

        def describe(self) -> str | None:
            return None if self._name is None else f"the layer `{self._name}`"

        def __repr__(self) -> str:
            return f"<{type(self).__name__} {self.name} {self.spec}>"
