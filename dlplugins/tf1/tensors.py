"""Tensors: calls that are put off until a run, when the shapes of the placeholders are known."""

import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dlplugins.core.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from dlplugins.graph.arrays import snapshot
from dlplugins.graph.node import Node
from dlplugins.graph.spec import Value
from dlplugins.symbolic.shared import SharedVariable

if TYPE_CHECKING:
    from dlplugins.tf1.sessions import Run

_Call = Callable[..., Any]
Extents = Iterable[int | None] | None


def _binary(function: _Call, reflected: bool = False) -> Callable[["Tensor", object], "Tensor"]:
    return lambda self, other: Tensor(function, *((other, self) if reflected else (self, other)))


class Tensor:
    """`function` of `operands`, each a tensor or plain data."""

    __array_ufunc__ = None  # So that `array * tensor` comes here.

    def __init__(self, function: _Call, *operands: object, name: str | None = None) -> None:
        self.function, self.name = function, name or getattr(function, "__name__", "tensor")
        self.operands = [each if isinstance(each, Tensor) else snapshot(each) for each in operands]
        self.last_run: Run | None = None

    @property
    def value(self) -> Any:
        """What it was in the last run that computed it."""
        return self._run().value_of(self)

    @property
    def gradient(self) -> Any:
        """The derivative of its sum in that run, by forward mode. With several variables, a dict."""
        gradients = self._run().gradients_of(self)
        return next(iter(gradients.values())) if len(gradients) == 1 else gradients

    def _run(self) -> "Run":
        if self.last_run is None:
            raise ArgumentError(f"`{self.name}` has no value yet. Pass it to `session.run` first.")
        return self.last_run

    def checked(self, given: ArrayLike) -> Value:
        """What it is fed, as an array."""
        return np.asarray(snapshot(given))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def __bool__(self) -> bool:
        raise UnsupportedError(
            "A tensor has no truth value until it is run. Use `session.run(tensor)`."
        )

    def __getitem__(self, key: object) -> "Tensor":
        return Tensor(operator.itemgetter(key), self, name="index")

    def __iter__(self) -> NoReturn:
        raise UnsupportedError("A tensor cannot be iterated until it is run. Index it instead.")

    def __neg__(self) -> "Tensor":
        return Tensor(operator.neg, self)

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, True)
    __pow__, __rpow__ = _binary(operator.pow), _binary(operator.pow, True)
    __matmul__, __rmatmul__ = _binary(operator.matmul), _binary(operator.matmul, True)


class Variable(Tensor):
    """A tensor that an optimizer changes. Integers become float64, so that they can be trained."""

    # A WeakSet's callbacks would drop a Ctrl-C that fell in them.
    everyone: ClassVar[set["weakref.ref[Variable]"]] = set()

    def __init__(
        self, initial_value: Any, trainable: bool = True, name: str | None = None, dtype: Any = None
    ) -> None:
        if isinstance(initial_value, Tensor):
            initial_value = build([initial_value], {})[initial_value]
            if isinstance(initial_value, Node):
                raise ArgumentError(
                    "A variable cannot start from another variable. Give it an array."
                )
        start = np.asarray(snapshot(initial_value), dtype)
        self.initial_value = start if start.dtype.kind in "fc" else start.astype(np.float64)
        self.shared = SharedVariable(self.initial_value, name)
        self.trainable = trainable
        super().__init__(lambda: self.shared, name=self.shared.name)
        Variable.everyone.add(weakref.ref(self, Variable.everyone.discard))

    @property
    def value(self) -> Any:
        """What it is now."""
        return self.shared.get_value()


class Placeholder(Tensor):
    def __init__(self, dtype: DTypeLike, shape: Extents, name: str | None) -> None:
        super().__init__(self._refuse, name=name or "placeholder")
        self.dtype, self.shape = np.dtype(dtype), None if shape is None else tuple(shape)

    def _refuse(self) -> None:
        raise ArgumentError(f"The placeholder `{self.name}` needs a value in `feed_dict`.")

    def checked(self, given: ArrayLike) -> Value:
        array = super().checked(given)
        fits = self.shape is None or (
            len(self.shape) == array.ndim
            and all(n in (None, m) for n, m in zip(self.shape, array.shape, strict=True))
        )
        if not fits:
            raise ShapeError(
                f"The placeholder `{self.name}` has the shape {self.shape}, not {array.shape}."
            )
        with np.errstate(invalid="ignore"):
            converted = array.astype(self.dtype, copy=False)
        if self.dtype.kind != "f" and np.any(converted != array):
            raise DTypeError(
                f"The placeholder `{self.name}` is {self.dtype}, which cannot hold those values."
            )
        return converted


def in_order(roots: Iterable[Tensor], fed: Iterable[Tensor] = ()) -> list[Tensor]:
    """Every tensor that `roots` need, operands first."""
    order = dict.fromkeys(fed)
    pending = list(roots)[::-1]
    while pending:
        tensor = pending.pop()
        missing = [x for x in tensor.operands if isinstance(x, Tensor) and x not in order]
        if missing and tensor not in order:
            pending += [tensor, *missing[::-1]]
        else:
            order[tensor] = None
    return list(order)


def build(roots: Iterable[Tensor], fed: Mapping[Tensor, Value]) -> dict[Tensor, Value]:
    """Makes the calls, on nodes or on arrays."""
    built = dict(fed)
    for tensor in in_order(roots, fed):
        if tensor not in built:
            operands = [built[x] if isinstance(x, Tensor) else x for x in tensor.operands]
            built[tensor] = tensor.function(*operands)
    return built
