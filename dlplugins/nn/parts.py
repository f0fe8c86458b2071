"""The small models. A weight starts as in PyTorch, unless `init` is given."""

import math
from typing import TYPE_CHECKING

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.core.fusible import fusible
from dlplugins.graph.node import Node
from dlplugins.graph.op_types import Composite, LazyDeltas
from dlplugins.graph.spec import Shape, Value
from dlplugins.graph.state import State
from dlplugins.nn import normalization
from dlplugins.nn.convolution import positive
from dlplugins.nn.init import Initialiser, constant, fans_of, normal, uniform
from dlplugins.nn.model import Model
from dlplugins.nn.piecewise import prelu
from dlplugins.ops.checks import bounded
from dlplugins.ops.elementwise import cast, stop_gradient
from dlplugins.ops.indexing import gather
from dlplugins.ops.modes import Running, moved
from dlplugins.ops.products import contract, letters, matmul
from dlplugins.ops.rounding import in_bfloat16, int8_matmul, variant
from dlplugins.ops.shapes import integers
from dlplugins.plugins.differentiable import Data, Ints, Output
from dlplugins.plugins.weights import Weight
from dlplugins.runtime.computation import Mode, mode_source
from dlplugins.runtime.weight_roles import EMBEDDINGS
from dlplugins.symbolic.shared import create_shared_variable

if TYPE_CHECKING:
    from dlplugins.nn.models import Models


class _Part(Model):
    hp: "Models"

    def _layer(self, x: Data, like: Node | None = None) -> Value:
        """Input as a layer, in the dtype of the weights."""
        x = x if isinstance(x, Node) and x.hp is not None else self.hp.NDArrayLayer(x)
        return cast(x, self.hp.dtype if like is None else like.dtype)


class Affine(_Part):
    def _make_weights(
        self, shape: Shape, outputs: int, bias: bool, init: Initialiser | None
    ) -> None:
        bound = 1 / math.sqrt(fans_of(shape)[0])
        self.weight = self.hp.weight(shape, init or uniform(-bound, bound))
        start = constant() if init else uniform(-bound, bound)
        self.bias = self.hp.weight(outputs, start) if bias else None


@Composite
def dense(x: Value, weight: Value, *bias: Value) -> Value:
    """One node, since a plain training loop pays for each node at every step."""
    out = matmul(cast(x, weight.dtype), weight)
    return out + bias[0] if bias else out


dense.restates_derivative = True


@dense.derivative
def _(delta: Value, out: Value, x: Value, weight: Value, *bias: Value) -> LazyDeltas:
    """The body's own rule, written out, since the interpreter is several times quicker so."""
    rows, flowing = letters(x.ndim - 1), cast(delta, weight.dtype)
    return [
        lambda: contract(flowing, weight, labels=(rows + "j", "kj", rows + "k")),
        lambda: contract(cast(x, weight.dtype), flowing, labels=(rows + "k", rows + "j", "kj")),
        *[delta] * len(bias),
    ]


@dense.interpreted
def _(x: Value, weight: Value, *bias: Value) -> Value:
    x = cast(x, weight.dtype)
    out = x @ weight if x.ndim == 2 else matmul(x, weight)
    return out + bias[0] if bias else out


@variant(dense, "bfloat16")
def _(x: Value, weight: Value, *bias: Value) -> Value:
    x = cast(x, weight.dtype)
    if x.ndim == 1:
        return in_bfloat16(dense, (x[None], weight), *bias)[0]
    return in_bfloat16(dense, (x, weight), *bias)


@variant(dense, "int8")
def _(x: Value, weight: Value, *bias: Value) -> Value:
    if x.shape[-1:] != weight.shape[:1]:
        return dense(x, weight, *bias)  # It names the mistake.
    out = int8_matmul(cast(x, weight.dtype), weight)
    return out + bias[0] if bias else out


class Dense(Affine):
    """`x @ weight + bias`, from (..., inputs) to (..., outputs). `weight` is (inputs, outputs)."""

    def __init__(
        self, inputs: int, outputs: int, bias: bool = True, *, init: Initialiser | None = None
    ) -> None:
        shape = positive("inputs", inputs), positive("outputs", outputs)
        self._make_weights(shape, outputs, bias, init)

    def forward(self, x: Data) -> Output:
        weights = (self.weight,) if self.bias is None else (self.weight, self.bias)
        return dense(x, *weights)  # type: ignore[arg-type]


@Composite
def _embedding(table: Value, tokens: Value, padding_idx: int | None) -> Value:
    rows = bounded(tokens, size=len(table), wraps=False, noun="token")
    out = gather(table, rows)
    if padding_idx is None:
        return out
    return np.where((rows == padding_idx)[..., None], stop_gradient(out), out)


EMBEDDINGS.add(_embedding)


class Embedding(_Part):
    """From integers to their rows of `weight`. The row at `padding_idx` is zero, and gets no delta."""

    def __init__(
        self,
        count: int,
        width: int,
        padding_idx: int | None = None,
        *,
        init: Initialiser | None = None,
    ) -> None:
        shape = positive("count", count), positive("width", width)
        self.weight = self.hp.weight(shape, init or normal())
        self.padding_idx = None
        if padding_idx is not None:
            self.padding_idx = int(bounded(padding_idx, size=count, wraps=True, noun="padding_idx"))
            is_padding = np.arange(count)[:, None] == self.padding_idx
            self.weight.data = np.where(is_padding, 0, self.weight.data)

    def forward(self, tokens: Data) -> Output:
        return _embedding(self.weight, tokens, padding_idx=self.padding_idx)  # type: ignore[arg-type]


class Dropout(_Part):
    """See `nn.dropout`. A new `p` compiles nothing."""

    def __init__(self, p: float = 0.5) -> None:
        normalization.dropout(0.0, p, training=False)  # Checks `p` now, and not at the first call.
        self.p = p

    def forward(self, x: Data) -> Output:
        is_layer = isinstance(x, Node) and x.hp is not None
        return normalization.dropout(x if is_layer else self._layer(x), self.p)


class PReLU(_Part):
    """See `nn.prelu`. `weight` holds the slopes, which all start at `init`."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.weight = self.hp.weight(positive("num_parameters", num_parameters), constant(init))

    def forward(self, x: Data) -> Output:
        return prelu(self._layer(x, self.weight), self.weight)


class _Norm(_Part):
    def _make_weights(self, shape: Ints, eps: float, affine: bool) -> None:
        self.shape, self.eps = integers(shape, "A shape"), eps
        self.gain = self.hp.weight(shape, constant(1)) if affine else None
        self.bias = self.hp.weight(shape, constant(0)) if affine else None

    def _with_channels(self, x: Data) -> Value:
        x = self._layer(x, self.gain)
        if x.shape[1:2] != self.shape:
            raise ShapeError(
                f"{type(self).__name__} needs {self.shape[0]} channels on axis 1, not {x.shape}."
            )
        return x


class LayerNorm(_Norm):
    """Normalises over the last axes, whose lengths are `shape`."""

    def __init__(self, shape: Ints, eps: float = 1e-5, affine: bool = True) -> None:
        self._make_weights(shape, eps, affine)

    def forward(self, x: Data) -> Output:
        x = self._layer(x, self.gain)
        gain = np.ones(self.shape, x.dtype) if self.gain is None else self.gain
        return normalization.layer_norm(x, gain, self.bias, self.eps)


class RMSNorm(_Norm):
    """See `nn.rms_norm`. It has a `gain`, and no bias."""

    def __init__(self, shape: Ints, eps: float | None = None, affine: bool = True) -> None:
        self._make_weights(shape, np.finfo(self.hp.dtype).eps.item() if eps is None else eps, False)
        self.gain = self.hp.weight(shape, constant(1)) if affine else None

    def forward(self, x: Data) -> Output:
        x = self._layer(x, self.gain)
        gain = np.ones(self.shape, x.dtype) if self.gain is None else self.gain
        return normalization.rms_norm(x, gain, self.eps)


class GroupNorm(_Norm):
    """See `nn.group_norm`."""

    def __init__(self, groups: int, channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        if positive("channels", channels) % positive("groups", groups):
            raise ArgumentError(f"{channels} channels do not divide into {groups} groups.")
        self.groups = groups
        self._make_weights(channels, eps, affine)

    def forward(self, x: Data) -> Output:
        x = self._with_channels(x)
        return normalization.group_norm(x, self.groups, self.gain, self.bias, self.eps)


class BatchNorm(_Norm):
    """See `nn.batch_norm`. Its statistics move only in a step that updates it.

    While it is frozen it uses them in training too. With `momentum=None` they are plain means.
    """

    running_mean = State(lambda model: np.zeros(model.shape, model.hp.dtype))
    running_var = State(lambda model: np.ones(model.shape, model.hp.dtype))
    batches_tracked = State(0, of_training=True)
    """Counted only with `momentum=None`."""

    def __init__(
        self, channels: int, eps: float = 1e-5, momentum: float | None = 0.1, affine: bool = True
    ) -> None:
        self.momentum = momentum
        self._make_weights(positive("channels", channels), eps, affine)
        for state in (BatchNorm.running_mean, BatchNorm.running_var):
            state.cell(self)

    def forward(self, x: Data) -> Output:
        own = [each for each in (self.gain, self.bias) if isinstance(each, Weight)]
        states = BatchNorm.running_mean, BatchNorm.running_var
        running = [Running(state.cell(self), self, state.name, own) for state in states]
        switches = [weight.trainable_setting for weight in own] or [self._model_notes.trainable]
        mode = mode_source(otherwise=Mode(tuple(switches)))
        x = self._with_channels(x)
        affine = self.gain, self.bias
        return normalization.by_statistics(x, affine, running, mode, self.momentum, self.eps)

    @fusible
    def update_statistic(self, name: str, observed: Value, momentum: float | None) -> None:
        """Moves "running_mean", and then "running_var", towards a batch's. A step calls it."""
        if momentum is None:
            self.batches_tracked += name == "running_mean"
            momentum = 1 / self.batches_tracked
        setattr(self, name, moved(getattr(self, name), observed, momentum))


class InstanceNorm(_Norm):
    """See `nn.instance_norm`. With `track_running_stats`, inference uses running statistics."""

    def __init__(
        self,
        channels: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
    ) -> None:
        self.momentum = momentum
        self._make_weights(positive("channels", channels), eps, affine)
        # Not `State`, which every checkpoint would have to hold, tracked or not.
        self.running_mean, self.running_var = (
            create_shared_variable(np.full(channels, start, self.hp.dtype))
            if track_running_stats
            else None
            for start in (0, 1)
        )

    def forward(self, x: Data) -> Output:
        x, running = self._with_channels(x), (self.running_mean, self.running_var)
        by_input = True if self.running_mean is None else None
        return normalization.instance_norm(
            x, *running, self.gain, self.bias, by_input, self.momentum, self.eps
        )
