"""Sessions, which compile each set of fetches as a symbolic function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from numpy.typing import ArrayLike

from dlplugins.core.caches import RecentlyUsed
from dlplugins.core.errors import ArgumentError
from dlplugins.core.trees import flatten_tree, unflatten_tree
from dlplugins.graph.node import Node
from dlplugins.graph.spec import Value
from dlplugins.symbolic.compiled import CompiledFunction
from dlplugins.tf1.tensors import Tensor, Variable, build, in_order
from dlplugins.tf1.train import Descent, gradients

_Maker = Callable[[dict[Tensor, Node]], object]
"""It takes the nodes of its inputs, by tensor."""


class Initializer:
    """Sets the variables that existed when it was made to their initial values."""

    def __init__(self) -> None:
        found = (reference() for reference in list(Variable.everyone))
        self.variables = [variable for variable in found if variable is not None]


def _compiled(make: _Maker, inputs: Sequence[Tensor], at_once: bool = True) -> CompiledFunction:
    return CompiledFunction(lambda *x: make(dict(zip(inputs, x, strict=True))), {}, False, at_once)


class _Plan:
    """What one set of fetches and feeds needs."""

    def __init__(self, fetches: Sequence[Tensor], fed: Sequence[Tensor]) -> None:
        self.tensors = in_order(fetches, fed)
        self.variables = [x for x in self.tensors if isinstance(x, Variable) and x not in fed]
        self.function = _compiled(lambda given: tuple(map(build(fetches, given).get, fetches)), fed)


class Run:
    """The inputs of a run, from which any of its values and gradients can be found when asked."""

    def __init__(self, inputs: dict[Tensor, Value]) -> None:
        self._inputs = inputs

    def _compute(self, make: _Maker) -> Any:
        return _compiled(make, list(self._inputs), at_once=False)(*self._inputs.values())

    def value_of(self, tensor: Tensor) -> Any:
        if isinstance(tensor, Descent):
            return None
        return self._compute(lambda given: build([tensor], given)[tensor])

    def gradients_of(self, tensor: Tensor) -> dict[Variable, Value]:
        fed = [each for each in self._inputs if not isinstance(each, Variable)]
        variables = [each for each in in_order([tensor], fed) if isinstance(each, Variable)]
        if not variables:
            return {}

        def make(given: dict[Tensor, Node]) -> list[Value]:
            cost = build([tensor], given)[tensor]
            return gradients(cost, [given[x] for x in variables], "forward")

        return dict(zip(variables, self._compute(make), strict=True))


class Session:
    def __init__(self) -> None:
        self._plans: RecentlyUsed[_Plan] = RecentlyUsed(capacity=64)
        self._initialised: set[Variable] = set()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True

    def run(self, fetches: object, feed_dict: Mapping[Tensor, ArrayLike] | None = None) -> Any:
        """The value of a tensor, or of each in a list, tuple or dict. An operation gives None.

        All values are those from before any update that the run makes.
        """
        if self._closed:
            raise ArgumentError("The session is closed.")
        leaves, structure = flatten_tree(fetches)
        for leaf in [*leaves, *(feed_dict or ())]:
            if not isinstance(leaf, Tensor | Initializer):
                raise ArgumentError(f"A session runs and feeds tensors, not {leaf!r}.")
        feeds = {tensor: tensor.checked(given) for tensor, given in (feed_dict or {}).items()}
        initializers = [leaf for leaf in leaves if isinstance(leaf, Initializer)]
        for variable in (each for leaf in initializers for each in leaf.variables):
            variable.shared.set_value(variable.initial_value)
            self._initialised.add(variable)
        tensors = tuple(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Tensor)))
        values = dict(zip(tensors, self._evaluate(tensors, feeds) if tensors else (), strict=True))
        return unflatten_tree(structure, map(values.get, leaves))

    def _evaluate(self, tensors: tuple[Tensor, ...], feeds: dict[Tensor, Value]) -> Any:
        plan = self._plans.get((tensors, tuple(feeds)), lambda: _Plan(tensors, list(feeds)))
        for variable in plan.variables:
            if variable not in self._initialised:
                raise ArgumentError(
                    f"The variable `{variable.name}` is not initialised. "
                    "Run `tf.global_variables_initializer()`, made after it."
                )
        run = Run(feeds | {variable: variable.value for variable in plan.variables})
        values = plan.function(*feeds.values())
        for tensor in plan.tensors:
            tensor.last_run = run
        return values
