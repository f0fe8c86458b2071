"""`train` and `predict`, and the two methods by which plugins change a whole step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from dlplugins.core.errors import UnsupportedError
from dlplugins.core.fusible import fusible
from dlplugins.core.trees import flatten_tree, unflatten_tree
from dlplugins.graph.cell import assigned, current, within
from dlplugins.graph.node import Node, is_weight
from dlplugins.graph.op import INPUT, input_node
from dlplugins.graph.spec import BOOL, Operand, Spec, Value
from dlplugins.graph.state import State
from dlplugins.ops.complex_parts import real_view
from dlplugins.plugins.differentiable import Layer
from dlplugins.plugins.literals import DoubleLiterals, FloatLiterals, NDArrayLiterals
from dlplugins.plugins.randomness import Random
from dlplugins.plugins.tapes import Tapes
from dlplugins.runtime.computation import Run, active, mode_source
from dlplugins.runtime.evaluation import evaluate, values_within
from dlplugins.runtime.instances import as_layers
from dlplugins.runtime.linear_maps import LinearMaps
from dlplugins.runtime.pairs import unpaired
from dlplugins.runtime.protocols import Deltas, Trainable
from dlplugins.runtime.step import NO_AUX, Step, find_deltas
from dlplugins.runtime.updates import fitted_delta, run_fusible, step_with, unfused_backward
from dlplugins.runtime.weight_roles import WeightRole, role_of
from dlplugins.transforms.derivatives import jvp, vjp

T = TypeVar("T")

# While this thread is in `fit`: what sees each step before it is taken.
auditor: ContextVar[Callable[[Step], None] | None] = ContextVar("auditor", default=None)


class Training(Tapes):
    step = State(0)
    """How many steps this context has taken."""

    @property
    def update_step(self) -> Any:
        """How many updates it has made, which schedules follow. By default, one at each step."""
        return self.step

    def finish_window(self) -> None:
        """Makes any update that `GradientAccumulation` is still gathering batches for."""

    def size_over_ranks(self, size: Operand) -> Operand:
        """The size of a whole batch, from that of this process's share."""
        return size

    def train(self, differentiable: object, *, only: object = None, aux: object = NO_AUX) -> Any:
        """Takes one step on anything that has an instance. See `Layer.train`."""
        step = Step(self, as_layers(self, differentiable), only, aux)
        transaction = current.get()
        if transaction is not None and transaction.traced:
            return transaction.defer(step)
        step.watch_growth()
        if audit := auditor.get():
            audit(step)
        outer = active.get()
        arguments = step.computation.argument_values(dict(outer.bound) if outer else {})
        step.check_promises(arguments)
        return step.run(arguments)

    def predict(self, differentiable: object, *, training: bool = False) -> Any:
        """The value of anything that has an instance, in inference mode unless `training`."""
        if isinstance(differentiable, Node):
            leaves, structure = [differentiable], None
        else:
            leaves, structure = flatten_tree(differentiable, self.has_own_instance)
        if not all(isinstance(leaf, Node) for leaf in leaves):
            outer = active.get()
            run = Run(bool(training), dict(outer.bound) if outer else {})
            data = within(active, run, self.forward, differentiable).data
            run.move_streams()
            return data
        try:
            arrays = evaluate(self, leaves, bool(training))
        except Exception as error:
            if not isinstance(differentiable, Layer) or is_weight(differentiable):
                raise
            return differentiable.handle_exception(error)
        return unflatten_tree(structure, [array if array.ndim else array[()] for array in arrays])

    @fusible
    def deltas(self, loss: object, weights: Sequence[Trainable]) -> tuple[object, dict[Any, Value]]:
        """Returns `(value, {weight: delta})`, and changes nothing. Override it to take two passes."""
        return find_deltas(self, as_layers(self, loss), weights)

    @contextmanager
    def linear_maps(
        self, member_axes: Callable[[Any], Sequence[int]] | None = None
    ) -> Iterator[LinearMaps]:
        """In `deltas`: a list that `super().deltas`, within the block, fills from its own pass.

        It has each use of a trained weight by a matrix product or a convolution of one group.
        `member_axes` gives those of a weight, in place of `role_of`.
        """
        run = _run_of_step("linear_maps")
        found = LinearMaps(member_axes or (lambda weight: self.role_of(weight).member_axes))
        before = run.linear_maps
        run.linear_maps = *before, found
        try:
            yield found
        finally:
            run.linear_maps = before

    def role_of(self, weight: Node) -> WeightRole:
        """What the loss that is being trained shows a weight to be: a stack, a table or neither."""
        return role_of(weight, run.step if (run := active.get()) else None)

    def hessian_product(self, loss: object, vectors: Mapping[Any, Value]) -> dict[Any, Value]:
        """In `deltas`: the Hessian of `loss` by these weights, times a vector with a part for each."""
        run, weights = _run_of_step("hessian_product"), list(vectors)
        if not weights:
            return {}
        given = ((w.spec, fitted_delta(w, vectors[w], "The vector for")) for w in weights)
        bound = {
            input_node(spec): unpaired(vector, spec) if spec.dtype.kind == "c" else vector
            for spec, vector in given
        }
        roots = flatten_tree(as_layers(self, loss))[0]
        slopes = vjp(roots, weights, [1.0] * len(roots), allow_unused=True)
        products = jvp(slopes, weights, list(bound), allow_unused=True)
        found = values_within(products, replace(run, bound=run.bound | bound), is_repeat=True)
        return dict(zip(weights, map(real_view, found), strict=True))

    @fusible
    def update(self, deltas: Deltas) -> None:
        """Gives each weight its delta. Override it to act on a whole step's deltas at once."""
        run = active.get()
        if run is None or run.step is None:
            step_with(self, None, deltas, update=lambda checked: Training.update(self, checked))
            return
        fused = {w: fitted_delta(w, d) for w, d in deltas.items() if not unfused_backward(w)}
        if fused:
            run_fusible(self, "backward", _each_backward, fused)
        _each_backward({weight: delta for weight, delta in deltas.items() if weight not in fused})

    @property
    def training(self) -> Layer:
        """The mode, as a boolean layer: true in `train`, and false in `predict`."""
        layer = self.make_layer(INPUT, (), (), Spec((), BOOL))
        layer.source = mode_source()
        return layer

    @property
    def is_leader(self) -> bool:
        """Whether this process is the one that logs and saves. Only `DataParallel` has others."""
        return True

    def on_leader(self, action: Callable[[], T]) -> T:
        """Calls `action` in the leading process, and gives its result in every one."""
        return action()

    @cached_property
    def random(self) -> Random:
        """Random layers: `normal`, `uniform` and `bernoulli`. They follow `seed`."""
        with assigned(current, None):
            return Random(self)

    def write_hyperparameter(self, name: str, value: Any) -> None:
        super().write_hyperparameter(name, value)
        if name == "seed" and "random" in vars(self):
            self.random.stream.restart(value)


def _run_of_step(method: str) -> Run:
    run = active.get()
    if run is None or run.step is None:
        raise UnsupportedError(f"`hp.{method}` is for a plugin's `deltas` to call, within a step.")
    return run


def _each_backward(deltas: Deltas) -> None:
    for weight, delta in deltas.items():
        weight.backward(delta)


class FloatTraining(Training, FloatLiterals):
    """`train` and `predict` for float32 scalars."""


class DoubleTraining(Training, DoubleLiterals):
    """`train` and `predict` for float64 scalars and Python numbers."""


class NDArrayTraining(Training, NDArrayLiterals):
    """`train` and `predict` for arrays."""
