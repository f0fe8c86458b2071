"""Weights: the leaves that training changes."""

import itertools
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeVar

import numpy as np

from dlplugins.core.errors import CompositionError, ShapeError, UnsupportedError, closest
from dlplugins.core.fusible import fusible
from dlplugins.core.hyperparameters import unknown_hyperparameter
from dlplugins.core.merging import is_builtin
from dlplugins.graph.arrays import COMMON_DTYPES, copy_out, read_only
from dlplugins.graph.cell import (
    Cell,
    Setting,
    atomically,
    current,
    is_tracing,
    refuse_if_traced,
    within,
)
from dlplugins.graph.display import weight_html
from dlplugins.graph.node import Node
from dlplugins.graph.op import INPUT
from dlplugins.graph.spec import FLOAT32, FLOAT64, DType, Shape, Spec, Value, spec_of
from dlplugins.graph.state import State, standing_in, storable
from dlplugins.graph.storage import is_bfloat16, pack, unpacked
from dlplugins.graph.waiting import holding
from dlplugins.ops.complex_parts import as_pairs, real_view
from dlplugins.ops.elementwise import cast, require_both_parts
from dlplugins.ops.shapes import shape_of
from dlplugins.ops.subnormals import without_subnormals
from dlplugins.plugins.differentiable import Data, Layer, Unknown
from dlplugins.plugins.frozen_storage import FrozenStorage
from dlplugins.plugins.groups import Plugins, names_in_updates, names_to_skip, pieces_of
from dlplugins.plugins.optimizers import BaseOptimizer
from dlplugins.plugins.runtime import Knob, guard_attribute, overrides
from dlplugins.plugins.skipping import gates, start_states, update_pieces
from dlplugins.plugins.training import DoubleTraining, FloatTraining, NDArrayTraining, Training
from dlplugins.runtime import pairs
from dlplugins.runtime.computation import active
from dlplugins.runtime.finiteness import require_finite_writes
from dlplugins.runtime.protocols import Trainable
from dlplugins.runtime.updates import fitted_delta, step_with, weights_in

T = TypeVar("T")

_serial_numbers = itertools.count(1)


def _refuse_typo(name: str) -> None:
    if match := closest(name, ("trainable", "data", "name"), cutoff=0.85):
        raise CompositionError(f"A weight has no attribute `{name}`. Did you mean `{match}`?")


def _given(data: object, target: str, is_copied: bool) -> Value:
    """A weight may be large, so one that `is_copied` in any case needs no snapshot first."""
    is_plain = type(data) is np.ndarray and data.dtype in COMMON_DTYPES
    return np.asarray(data) if is_plain and is_copied else storable(data, target)


def _has_own_handler(kind: type) -> bool:
    if "_handles" not in vars(kind):
        handles = any("handle_exception" in vars(c) for c in kind.__mro__ if not is_builtin(c))
        type.__setattr__(kind, "_handles", handles)
    return bool(vars(kind)["_handles"])


class _WholeUpdate:
    """The outermost piece of every weight: what all overrides of `backward` run inside."""

    @fusible
    def backward(self: Any, delta: Value) -> None:
        run = active.get()
        if run is None or run.step is None:
            step_with(self.hp, None, {self: delta}, lambda deltas: self.backward(deltas[self]))
            return
        start_states(self)
        delta = fitted_delta(self, delta)
        inner = super().backward  # type: ignore[misc]
        token = overrides.set((self.hp, dict(self._overrides.get())))
        try:
            if is_tracing() or isinstance(delta, Node):
                inner(delta)
            else:
                self._update_or_undo(inner, copy_out(delta))
        finally:
            overrides.reset(token)

    def restart(self: Any) -> None:
        self.starting(super().restart)  # type: ignore[misc]

    def _update_or_undo(self: Any, update: Callable[[Value], None], delta: Value) -> None:
        def checked() -> None:
            update(delta)
            states = [x for x in vars(self).values() if type(x) is Cell and x is not self.source]
            require_finite_writes((*states, self.source), f" of {self.describe()}")

        try:
            # Unless a plugin may swallow the error, undoing the whole step undoes this too.
            atomically(checked) if _has_own_handler(type(self)) else checked()
        except Exception as error:
            self.handle_exception(error)


class Weights(Training):
    class Weight(Layer[Unknown], Trainable, FrozenStorage):
        """A value that training changes. It is a layer too: `np.tanh(weight)` builds on it."""

        hp: "Weights"
        scalar_dtype: ClassVar[DType | None] = None

        def __init__(self, data: Data, *, name: str | None = None, trainable: bool = True) -> None:
            refuse_if_traced("make a weight")
            array = np.asarray(_given(data, "a weight", is_copied=True))
            if self.scalar_dtype is not None and array.shape:
                raise ShapeError(
                    f"A {type(self).__name__} is a scalar, not of shape {array.shape}."
                )
            dtype = array.dtype if array.dtype.kind in "fc" else FLOAT64
            dtype = dtype if self.scalar_dtype is None else self.scalar_dtype
            if array.dtype.kind == "c":
                require_both_parts(dtype)
            array = array.astype(dtype, copy=False)
            Node.__init__(self, INPUT, (), (), spec_of(array))
            domain = self.hp.executor.domain
            self.source = Cell(array, domain)
            self._name = Setting(name or f"weight{next(_serial_numbers)}", domain)
            self._named_by: object = "user" if name else None
            self._trainable = Setting(bool(trainable), domain)
            self._overrides: Setting[tuple[tuple[str, Knob], ...]] = Setting((), domain)
            self._join_context()
            is_narrow = is_bfloat16(getattr(data, "dtype", None)) and array.ndim and array.size
            if is_narrow and self.hp.executor.backend.reads_narrow_cells:
                self.store_frozen_as("bfloat16")

        def __setstate__(self, state: dict[str, object]) -> None:
            vars(self).update(state)
            self._join_context()

        def _join_context(self) -> None:
            """Lets the context drop this weight's jobs once the weight has gone.

            The callback is built in, since Python drops a Ctrl-C that falls in a finalizer's code.
            """
            if self.source.owner is None:
                self.source.owner = weakref.ref(self, self.hp.executor.cache.collected.append)

        @property
        def _shown(self) -> Spec:
            return pairs.shown_spec(self.spec) if self.spec.dtype.kind == "c" else self.spec

        @property
        def shape(self) -> Shape:
            return self._shown.shape

        @property
        def dtype(self) -> DType:
            return self._shown.dtype

        @property
        def ndim(self) -> int:
            return len(self._shown.shape)

        @property
        def size(self) -> int:
            return self._shown.size

        @property
        def is_complex(self) -> bool:
            """It stays true during an update, when `shape` and `dtype` are those of real pairs."""
            return self.spec.dtype.kind == "c"

        def starting(self, start: Callable[..., T], *arguments: object) -> T:
            """Calls a plugin's code that gives this weight's `State` its first value."""
            if self.spec.dtype.kind != "c":
                return start(*arguments)
            return within(pairs.updating, True, start, *arguments)

        @property
        def data(self) -> Any:
            """A read-only snapshot. Assigning checks the shape, and keeps the dtype.

            Within a step, a complex one is real, with a last axis for its two parts.
            """
            transaction = current.get()
            if transaction is not None and transaction.defers:
                advice = "use the weight itself, which stays live"
                transaction.refuse(f"read `{self.name}.data`; {advice}")
            value = unpacked(self.source.copy_out())
            is_paired = self.spec.dtype.kind == "c" and pairs.is_data_paired()
            return read_only(as_pairs(value) if is_paired else value)

        @data.setter
        def data(self, data: Data) -> None:
            storage = self._storage_of_assigned()
            tensor: Any = data
            if storage and getattr(tensor, "read_rows", None) and tensor.shape == self.spec.shape:
                self.take_stored(pack(storage, tensor))
                return
            value = _given(data, "a weight's `data`", is_copied=storage is not None)
            if self.spec.dtype.kind == "c":
                value = pairs.unpaired(value, self.spec)
            if shape_of(value) != self.spec.shape:
                raise ShapeError(
                    f"`{self.name}` has the shape {self.shape}, not {shape_of(value)}."
                )
            if type(value) is not np.ndarray or value.dtype != self.spec.dtype:
                with np.errstate(over="ignore"):
                    value = cast(value, self.spec.dtype)
            self.take_stored(pack(storage, value) if storage else value)

        @property
        def name(self) -> str:
            """Its path in its model, or else unique."""
            return self._name.get()

        @name.setter
        def name(self, name: str) -> None:
            self._name.set(str(name), "a weight's name")
            self._named_by = "user"

        def take_path(self, path: str, namer: object, replaceable: Container[object]) -> None:
            """Is named `path`, if whoever named it last is `replaceable`."""
            if self._named_by in replaceable:
                if self._name.value != path:
                    self._name.set(path, "a weight's name")
                self._named_by = namer

        @property
        def trainable(self) -> bool:
            return self._trainable.get()

        @trainable.setter
        def trainable(self, trainable: bool) -> None:
            if bool(trainable) != self._trainable.value:
                refuse_if_traced("set `trainable`")
                self._store_again(None if trainable else self._storage_if_frozen())
                self._trainable.set(bool(trainable), "`trainable`")

        @property
        def trainable_setting(self) -> Setting[bool]:
            """What holds `trainable`, for a graph to read at each run."""
            return self._trainable

        @property
        def group_settings(self) -> dict[str, Any]:
            """The hyperparameters that `hp.group` has overridden for it, and any `without`."""
            return {name: knob.read() for name, knob in self._overrides.get()}

        @property
        def skipped_pieces(self) -> frozenset[type]:
            for name, knob in self._overrides.get():
                if name == "without":
                    return pieces_of(self.hp, knob.read())  # type: ignore[arg-type]
            return frozenset()

        def is_without(self, plugin: type) -> bool:
            """Whether `hp.group` has that plugin pass it by, or its context lacks the plugin."""
            if plugin not in self.hp.plugins:
                return True
            own = update_pieces(plugin, self.hp.nested_classes)
            is_named = plugin.__name__ in self.group_settings.get("without", ())
            return is_named or not own.isdisjoint(self.skipped_pieces)

        def join_group(self, checked: Mapping[str, object]) -> None:
            """For `hp.group`."""
            knobs = dict(self._overrides.value)
            if not checked.keys() <= knobs.keys():
                knobs = {name: Knob(self.hp.executor.domain) for name in checked} | knobs
                self._overrides.set(tuple(knobs.items()), "a group")
            for name, value in checked.items():
                knobs[name].write(name, value)

        @fusible
        def backward(self, delta: Value) -> None:
            """Runs the optimizer on `delta`, and subtracts what it gives."""
            if self.dtype == np.float16:  # Its squares, and the usual epsilons, would vanish.
                delta = cast(delta, FLOAT32)
            change = getattr(self.hp, self.optimizer_name)(self, delta).delta()
            self.data = real_view(unpacked(self.source.read())) - fitted_delta(
                self, change, "The optimizer's delta for"
            )

        def restart(self) -> None:
            """Says that `data` no longer follows from training, as after loading weights alone.

            A plugin that keeps earlier values of the weight overrides it to drop them.
            """

        def describe(self) -> str:
            return f"the weight `{self._name.value}`"

        @staticmethod
        def _arrange(pieces: Sequence[type]) -> list[type]:
            return [_WholeUpdate, *(x for piece in pieces for x in (*gates(piece, pieces), piece))]

        def __repr__(self) -> str:
            return f"<{type(self).__name__} {self._name.value} {self.spec}>"

        def _repr_html_(self) -> str:
            return weight_html(self)

        def _refuse_in_place(self, other: object) -> NoReturn:
            raise UnsupportedError(
                "Changing a weight in place would rebind its name to a layer, and the weight "
                "would stay as it is. Write `weight.data = weight.data - x`."
            )

        __iadd__ = __isub__ = __imul__ = __itruediv__ = _refuse_in_place
        __ipow__ = __imatmul__ = __ifloordiv__ = __imod__ = _refuse_in_place

        if not TYPE_CHECKING:

            def __setattr__(self, name, value):
                if not hasattr(getattr(type(self), name, None), "__set__"):
                    guard_attribute(self, name, "weight")
                    is_known = name in vars(self) or hasattr(type(self), name)
                    if not (is_known or name.startswith("_")):
                        _refuse_typo(name)
                elif isinstance(getattr(type(self), name), State):
                    value = without_subnormals(value)
                super().__setattr__(name, value)

    class Optimizer(BaseOptimizer):
        """Extend it, and refine `delta`."""

    @contextmanager
    def replaced(
        self, values: Mapping[Any, Data] | Iterable[tuple[object, Data]]
    ) -> Iterator[None]:
        """Within the block, and in this thread alone, each weight has the value paired with it.

        `(owner, name)` stands for a `State`. No step of another thread comes between the pairs that
        a generator gives.
        """
        refuse_if_traced("enter `hp.replaced`; assign `weight.data` and restore it instead")
        given = holding(self.executor.domain.mutex, lambda: dict(values))
        with standing_in(given, self.executor.backend.resident):
            yield

    @cached_property
    def _per_weight_cache(self) -> set[str]:
        return names_in_updates(self)

    def group(
        self, weights_or_model: object, /, *, without: Plugins | None = None, **values: object
    ) -> None:
        """Overrides hyperparameters while these weights are updated. Call it again to change them.

        The pieces of the plugins in `without` pass these weights by.
        """
        declared = self.hyperparameters
        for name in values:
            if name not in declared:
                raise CompositionError(unknown_hyperparameter(name, declared))
            if is_builtin(declared[name].plugin):
                raise CompositionError(
                    f"`{name}` belongs to the whole context, and not to a group."
                )
            if name not in self._per_weight_cache:
                raise CompositionError(
                    f"{declared[name]} belongs to the whole context: nothing reads it "
                    "while a weight is updated, so a group's value would be ignored."
                )
        checked = {name: declared[name].checked(value) for name, value in values.items()}
        if without is not None:
            checked["without"] = names_to_skip(self, without)
        weights = weights_in(weights_or_model)
        for weight in weights:
            if weight.hp is not self:
                raise CompositionError(
                    f"`{weight.name}` belongs to another context: use its `hp.group`."
                )
        for weight in weights:
            weight.join_group(checked)


class FloatWeights(Weights, FloatTraining):
    class FloatWeight(Weights.Weight[Unknown]):
        scalar_dtype = FLOAT32
        optimizer_name = "FloatOptimizer"

    class FloatOptimizer(Weights.Optimizer):
        pass


class DoubleWeights(Weights, DoubleTraining):
    class DoubleWeight(Weights.Weight[Unknown]):
        scalar_dtype = FLOAT64
        optimizer_name = "DoubleOptimizer"

    class DoubleOptimizer(Weights.Optimizer):
        pass


class NDArrayWeights(Weights, NDArrayTraining):
    class NDArrayWeight(Weights.Weight[Unknown]):
        optimizer_name = "NDArrayOptimizer"

    class NDArrayOptimizer(Weights.Optimizer):
        pass


Weight = Weights.Weight
"""The type of every weight, in any context."""
