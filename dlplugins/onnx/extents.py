"""Writes the operators that compute sizes from the extents of a file's inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dlplugins.graph.sizes import Size, evaluator
from dlplugins.onnx.axes import FreeAxes
from dlplugins.onnx.signature import Signature

# Takes an operator, its operands and its attributes, and gives its result's name.
Emit = Callable[..., str]


@dataclass
class _Integer:
    """A tensor of one int64, with the arithmetic that `evaluator` asks for."""

    name: str
    sizes: "SizeWriter"

    def apply(self, kind: str, *others: "_Integer | int") -> "_Integer":
        return _Integer(self.sizes.emit(kind, *map(self.sizes.name, (self, *others))), self.sizes)

    def __add__(self, other: "_Integer | int") -> "_Integer":
        return self.apply("Add", other)

    def __mul__(self, other: "_Integer | int") -> "_Integer":
        return self.apply("Mul", other)

    def __floordiv__(self, other: int) -> "_Integer":
        """`Div` rounds towards zero."""
        return self.apply("Sub", self.apply("Mod", other)).apply("Div", other)

    __radd__, __rmul__ = __add__, __mul__


class SizeWriter:
    def __init__(self, signature: Signature, emit: Emit, constant: Callable[[int], str]) -> None:
        self._signature, self.emit, self._constant = signature, emit, constant

    def name(self, value: _Integer | int) -> str:
        return value.name if isinstance(value, _Integer) else self._constant(value)

    def extent(self, axis_name: str) -> str:
        name, axis = self._signature.places[axis_name]
        return self.emit("Shape", name, start=axis, end=axis + 1)

    def vector(self, sizes: Sequence[int | str]) -> str:
        """A name stands for the extent of that free axis."""
        parts = [self.extent(x) if isinstance(x, str) else self._one(x) for x in sizes]
        return parts[0] if len(parts) == 1 else self.emit("Concat", *parts, axis=0)

    def _one(self, size: int) -> str:
        if not isinstance(size, Size):
            return self._constant(size)
        assert isinstance(size.env, FreeAxes)
        values: list[_Integer | int] = [0] * len(size.env.axes)
        for at in sorted(size.variables):
            name, step, _ = size.env.axes[at]
            extent = _Integer(self.extent(name), self)
            values[at] = extent if step == 1 else extent.apply("Div", step)
        return self.name(evaluator(values, self._larger)(size))

    def _larger(self, a: _Integer | int, b: _Integer | int) -> _Integer:
        names = self.name(a), self.name(b)
        return _Integer(self.emit("Where", self.emit("Greater", *names), *names), self)
