"""What layers and weights have in common: they are nodes that can be trained and evaluated."""

from typing import Any, NoReturn

from dlplugins.core.copying import StaysInContext
from dlplugins.core.errors import ShapeError, UnsupportedError
from dlplugins.graph.node import Node
from dlplugins.runtime.evaluation import evaluate
from dlplugins.runtime.step import NO_AUX


class Differentiable(Node, StaysInContext):
    def train(self, *, only: Any = None, aux: Any = NO_AUX) -> Any:
        """Takes one step: forward, backward and update. Returns the value from before the update.

        `only` limits the update to a model or some weights. With `aux`, a tree of layers, it
        returns `(value, arrays)`, both from the same forward pass.
        """
        return self.hp.train(self, only=only, aux=aux)

    def predict(self, *, training: bool = False) -> Any:
        """The value now, as a NumPy array or scalar."""
        return self.hp.predict(self, training=training)

    def handle_exception(self, error: Exception) -> Any:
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
            " and to index an array by a"
            " layer write `hp.constant(table)[layer]`."
            if target in ("an array", "an index")
            else ""
        )
        raise UnsupportedError(
            f"A layer cannot become {target}: that would cut its gradient. "
            f"For its value now, call `.predict()`.{hint}"
        )
