"""The one node type: an immutable, lazy expression that NumPy treats as an array."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar, cast

import numpy as np

from dlplugins.core.errors import TracingError, UnsupportedError
from dlplugins.core.origins import Origin, current_origin, describe_origin
from dlplugins.graph.cell import Cell, current
from dlplugins.graph.dispatch import IMPLEMENTATIONS, dispatch
from dlplugins.graph.scipy_names import scipy_advice
from dlplugins.graph.spec import PYTHON_NUMBERS, Arguments, DType, Named, Shape, Spec

if TYPE_CHECKING:
    from dlplugins.graph.op import Op

# Numbers nodes as they are made, which tells those that a traced function made from the rest.
births = itertools.count()

Params = tuple[tuple[str, Any], ...]
Built = TypeVar("Built", bound="Node", covariant=True)


class Builds(Protocol[Built]):
    """To a type checker, a node's operators and methods give whatever its `T` is declared as."""

    @property
    def T(self) -> Built: ...


class _Method(Protocol):
    def __get__(self, node: Builds[Built], owner: object, /) -> Callable[..., Built]: ...


def _binary(ufunc: np.ufunc, reflected: bool = False) -> Callable[[Builds[Built], object], Built]:
    if reflected:
        return lambda self, other: IMPLEMENTATIONS[ufunc](other, self)
    return lambda self, other: IMPLEMENTATIONS[ufunc](self, other)


def _equality(ufunc: np.ufunc) -> Callable[[object, object], Any]:
    def compare(self: object, other: object) -> object:
        if other is None or isinstance(other, str):
            return NotImplemented
        return IMPLEMENTATIONS[ufunc](self, other)

    return compare


def _method(function: Callable[..., object]) -> _Method:
    return cast(_Method, lambda *arguments, **keywords: dispatch(function, arguments, keywords))


def _packed(arguments: Arguments) -> object:
    """`reshape(2, 3)` and `reshape((2, 3))` mean the same."""
    return arguments[0] if len(arguments) == 1 else arguments


class Node:
    """An operation on other nodes, or a leaf."""

    hp: Any = None
    """Builds the nodes that are made from this one. A bare node has none."""
    source: Any = None
    """Where an input's value comes from: an array, a number or a cell. A placeholder has none."""
    written_as: "tuple[Node, tuple[Node, ...]] | None" = None
    """For a stabilised or recomputed node: the form that the user wrote, and the nodes it skips."""
    derived_from: tuple["Node", ...] = ()
    """For a derivative: what was differentiated, even if the result no longer uses it."""
    passed_over: tuple[tuple["Node", ...], ...] = ()
    """For a derivative: what was skipped by each node with a `written_as` that it went through."""
    __pandas_priority__ = 5000  # Above a DataFrame's, so that `table * layer` comes here.

    def __init__(
        self,
        op: "Op",
        operands: tuple["Node", ...],
        params: Params,
        spec: Spec,
        origin: Origin | None = None,
    ) -> None:
        self.op = op
        self.operands = operands
        self.params = params
        self.spec = spec
        self.origin = origin
        self.birth = next(births)

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    @property
    def size(self) -> int:
        return self.spec.size

    @property
    def T(self) -> "Node":
        return self.transpose()

    @property
    def mT(self) -> "Node":
        return self.swapaxes(-1, -2)

    @property
    def real(self: Builds[Built]) -> Built:
        made: Built = dispatch(np.real, (self,), {})
        return made

    @property
    def imag(self: Builds[Built]) -> Built:
        made: Built = dispatch(np.imag, (self,), {})
        return made

    @property
    def at(self) -> Any:
        """`x.at[index].set(v)`, `.add(v)`, `.max(v)` or `.min(v)`: a changed copy."""
        return dispatch(operator.setitem, (self,), {})

    @property
    def ival(self) -> Any:
        """In a symbolic function, the value at the first call. It is computed only when asked for."""
        transaction = current.get()
        if transaction is None or not transaction.traced:
            raise TracingError(
                "`ival` belongs to the body of a compiled function. Use `.predict()`."
            )
        return transaction.initial_value(self)

    ishape, indim, idtype = shape, ndim, dtype

    def describe(self) -> str | None:
        """What to call this node in an error, if it has a name."""
        return None

    def __getstate__(self) -> Named:
        return vars(self) | {"origin": None, "birth": -1}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.op.name} {self.spec}>"

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **keywords: Any
    ) -> Any:
        if method == "__call__" and not keywords and self.hp is not None and self.spec.shape:
            return dispatch(ufunc, inputs, keywords)
        if "out" in keywords:
            raise UnsupportedError(
                f"`{ufunc.__name__}` cannot write a layer into an array. "
                "Write `total = total + layer`, not `total += layer` or `out=`."
            )
        if method == "__call__" and (dtype := keywords.pop("dtype", None)) is not None:
            inputs = IMPLEMENTATIONS[np.ufunc](ufunc, inputs, dtype)
        if method != "__call__" or keywords:
            asked = f"keyword `{next(iter(keywords))}`" if method == "__call__" else f"`.{method}`"
            raise UnsupportedError(f"`{ufunc.__name__}` on layers does not support {asked}.")
        result = dispatch(ufunc, inputs, keywords)
        # On Python numbers, operators give a Python number, but NumPy's functions do not.
        is_weak = isinstance(result, Node) and result.spec.weak
        return result.astype(result.dtype) if is_weak else result

    def __array_function__(
        self, function: Callable[..., object], types: object, arguments: Arguments, keywords: Named
    ) -> object:
        return dispatch(function, arguments, keywords)

    __hash__ = object.__hash__
    __eq__, __ne__ = _equality(np.equal), _equality(np.not_equal)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __add__, __radd__ = _binary(np.add), _binary(np.add, True)
    __sub__, __rsub__ = _binary(np.subtract), _binary(np.subtract, True)
    __mul__, __rmul__ = _binary(np.multiply), _binary(np.multiply, True)
    __truediv__, __rtruediv__ = _binary(np.divide), _binary(np.divide, True)
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide), _binary(np.floor_divide, True)
    __mod__, __rmod__ = _binary(np.remainder), _binary(np.remainder, True)
    __pow__, __rpow__ = _binary(np.power), _binary(np.power, True)
    __matmul__, __rmatmul__ = _binary(np.matmul), _binary(np.matmul, True)
    __and__, __rand__ = _binary(np.bitwise_and), _binary(np.bitwise_and, True)
    __or__, __ror__ = _binary(np.bitwise_or), _binary(np.bitwise_or, True)
    __xor__, __rxor__ = _binary(np.bitwise_xor), _binary(np.bitwise_xor, True)
    __lshift__, __rlshift__ = _binary(np.left_shift), _binary(np.left_shift, True)
    __rshift__, __rrshift__ = _binary(np.right_shift), _binary(np.right_shift, True)
    __divmod__, __rdivmod__ = _binary(np.divmod), _binary(np.divmod, True)
    __neg__, __pos__ = _method(np.negative), _method(np.positive)
    __abs__, __invert__ = _method(np.absolute), _method(np.invert)
    __getitem__, __round__ = _method(operator.getitem), _method(np.round)

    all, any = _method(np.all), _method(np.any)
    argmax, argmin = _method(np.argmax), _method(np.argmin)
    max, min = _method(np.max), _method(np.min)
    mean, sum = _method(np.mean), _method(np.sum)
    std, var = _method(np.std), _method(np.var)
    astype, clip, copy = _method(np.astype), _method(np.clip), _method(np.copy)
    dot, take = _method(np.dot), _method(np.take)
    flatten, ravel = _method(np.ravel), _method(np.ravel)
    prod, cumsum, cumprod = _method(np.prod), _method(np.cumsum), _method(np.cumprod)
    argsort, round, repeat = _method(np.argsort), _method(np.round), _method(np.repeat)
    diagonal, trace = _method(np.diagonal), _method(np.trace)
    squeeze, swapaxes = _method(np.squeeze), _method(np.swapaxes)
    conj, conjugate = _method(np.conjugate), _method(np.conjugate)

    def sort(self, *arguments: object, **keywords: object) -> NoReturn:
        raise UnsupportedError("A layer cannot be sorted in place. Write `np.sort(layer)`.")

    def reshape(self: Builds[Built], *shape: object, **keywords: object) -> Built:
        made: Built = dispatch(np.reshape, (self, _packed(shape)), keywords)
        return made

    def transpose(self: Builds[Built], *axes: object) -> Built:
        made: Built = dispatch(np.transpose, (self, _packed(axes) if axes else None), {})
        return made

    def __len__(self) -> int:
        if not self.spec.shape:
            raise UnsupportedError("A scalar layer has no length, and cannot be iterated.")
        return self.spec.shape[0]

    def __iter__(self) -> Iterator["Node"]:
        return (self[index] for index in range(len(self)))

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise UnsupportedError(
            "A layer is immutable. Write `layer = layer.at[index].set(value)`, "
            "or assign a weight whole, with `weight.data = ...`."
        )

    def __bool__(self) -> bool:
        raise TracingError(
            "Traced code cannot branch on a value, since it runs only once. Write "
            "`np.where` or `cond`; or, in a plugin, remove `@fusible` so that it runs at every step."
            f"\n  It branched at {describe_origin(current_origin())}"
        )

    def _refuse_conversion(self, target: str) -> NoReturn:
        raise TracingError(
            f"A traced value cannot become {target}, since it is not known yet. Use NumPy's "
            "functions on it (`np.sqrt`, not `math.sqrt`). A compiled function takes a plain number "
            "through `fixed_args`, and a plugin's method gets real values without `@fusible`."
            + scipy_advice()
        )

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        self._refuse_conversion("an array")

    def __float__(self) -> NoReturn:
        self._refuse_conversion("a float")

    def __int__(self) -> NoReturn:
        self._refuse_conversion("an int")

    def __index__(self) -> NoReturn:
        self._refuse_conversion("an index")

    def item(self) -> NoReturn:
        self._refuse_conversion("a number")


def is_weight(node: Node) -> bool:
    return type(node.source) is Cell and hasattr(type(node), "backward")


def is_plain(value: object) -> bool:
    """Whether `value` is an array or a number, and so holds no node."""
    return isinstance(value, (np.ndarray, np.generic)) or type(value) in PYTHON_NUMBERS
