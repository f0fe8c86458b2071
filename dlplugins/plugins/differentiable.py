"""What layers and weights have in common: they are nodes that can be trained and evaluated."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Protocol, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from dlplugins.core.copying import StaysInContext
from dlplugins.core.errors import ShapeError, UnsupportedError
from dlplugins.graph.node import Node
from dlplugins.graph.scipy_names import scipy_advice
from dlplugins.runtime.evaluation import evaluate
from dlplugins.runtime.step import NO_AUX

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    # NumPy's stubs say that `np.mean(layer)` is a float, unless the layer's type has an `Any` in
    # it: a checker then cannot choose among their overloads, and claims nothing.
    Unknown = TypeVar("Unknown", default=Any)

    class _Operable(Node, Generic[Unknown]):
        """Says that what is built on a layer is a layer."""

        @property
        def T(self) -> "Layer": ...
        @property
        def mT(self) -> "Layer": ...
        def __iter__(self) -> Iterator["Layer"]: ...
else:
    Unknown = None

    class _Operable(Node):
        def __class_getitem__(cls, _):  # A real `Generic` could not be merged.
            return cls


class Layer(_Operable[Unknown], StaysInContext):
    """The type of every layer and weight, in any context."""

    def train(self, *, only: object = None, aux: object = NO_AUX) -> Any:
        """Takes one step: forward, backward and update. Returns the value from before the update.

        `only` limits the update to a model or some weights. With `aux`, a tree of layers, it
        returns `(value, arrays)`, both from the same forward pass.
        """
        return self.hp.train(self, only=only, aux=aux)

    def predict(self, *, training: bool = False) -> Any:
        """The value now, as a NumPy array or scalar."""
        return self.hp.predict(self, training=training)

    def handle_exception(self, error: Exception) -> object:
        """Called when a run of this layer, or an update of this weight, fails. It was undone.

        If an override returns, `train` or `predict` returns what it does; for a weight, the rest
        of the step goes on.
        """
        raise error

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ShapeError(
                f"The truth of a layer of shape {self.shape} is ambiguous. "
                "Use `np.any`, `np.all` or `np.where`."
            )
        return bool(evaluate(self.hp, [self], training=None)[0].item())

    def __format__(self, format_spec: str) -> str:
        if format_spec:
            self._refuse_conversion("a number")
        return str(self)

    def _refuse_conversion(self, target: str) -> NoReturn:
        hint = (
            " To join layers write `np.stack`, to multiply write `@` with an array or a layer,"
            " and to index an array by a layer write `hp.constant(table)[layer]`."
        ) * (target in ("an array", "an index"))
        raise UnsupportedError(
            f"A layer cannot become {target}: that would cut its gradient. "
            f"For its value now, call `.predict()`.{scipy_advice() or hint}"
        )


class _Exported(Protocol):
    def __dlpack_device__(self) -> object: ...


Data: TypeAlias = ArrayLike | _Exported | Sequence["Data"]
"""A layer, a number, a table, any library's array, or lists of them."""
Ints: TypeAlias = SupportsIndex | Iterable[SupportsIndex]

if TYPE_CHECKING:

    class LayerOrArray(Layer[Unknown], np.ndarray):  # type: ignore[misc, override]
        """A layer from layers, and an array from arrays, so it must pass as either."""

        @property
        def T(self) -> "LayerOrArray": ...

    # `Unknown` is `Any`. Written out in an alias, mypy would not count that as one.
    Output: TypeAlias = LayerOrArray[Unknown] | Unknown
else:
    Output = Layer
