"""Normalisation and dropout."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError, UnsupportedError
from dlplugins.graph.node import Node, is_plain
from dlplugins.graph.op import as_input, as_value, filled, input_node
from dlplugins.graph.op_types import Composite
from dlplugins.graph.spec import BOOL, Shape, Spec, Value
from dlplugins.ops import draws
from dlplugins.ops.batch_norm import batch_moments, by_batch, normalised, per_channel, rows_of
from dlplugins.ops.bodies import enclosing_bodies, first_layer
from dlplugins.ops.checks import guarded
from dlplugins.ops.elementwise import cast, floating, stop_gradient
from dlplugins.ops.modes import Modal, Running, moving
from dlplugins.ops.reductions import Axes, axes_of, count, total
from dlplugins.ops.shapes import positions, shape_of
from dlplugins.plugins.differentiable import Data, Ints, Output
from dlplugins.plugins.randomness import draw_counters
from dlplugins.runtime.computation import ANY_STREAM, Mode, mode_source

_CANNOT_MOVE = (
    "In training, {} moves its running statistics, and cannot move arrays. Use `hp.{}` "
    "or shared variables; or pass `{}=False` to use them, or `momentum=0` to leave them."
)


def _mode(source: Mode | np.ndarray) -> Value:
    """A node, unless the caller or a model has fixed it."""
    return input_node(Spec((), BOOL), source) if isinstance(source, Mode) else source


@Modal
def _dropout(x: Value, p: Value, *counters: Value, training: bool) -> Value:
    return draws.dropped_at(draws.places_in(x), x, p, *counters) if training else x


def dropout_operands(
    values: Sequence[Value], p: float | Value, training: bool | None
) -> list[Value]:
    """The mode, `p` and the counters of a draw; or nothing, if nothing could be dropped."""
    mode = _mode(mode_source(training))
    if not isinstance(p, Node) and not 0 <= p <= 1:
        raise ArgumentError(f"Dropout's `p` must be from 0 to 1, not {p}.")
    if (is_plain(mode) and not mode) or (not isinstance(p, Node) and p == 0):
        return []
    layer = first_layer(values)
    return [mode, p, *draw_counters(ANY_STREAM if layer is None else layer.hp.random.stream)]  # type: ignore[list-item]


def dropout(input: Data, p: float | Value = 0.5, training: bool | None = None) -> Output:
    """In training, zeroes each element with probability `p`, and scales the rest by `1 / (1 - p)`.

    Even for a plain array the result is a layer, since only a run has a mode.
    """
    x = floating(input)
    dropping = dropout_operands([x], p, training)
    return _dropout(dropping[0], as_input(x), *dropping[1:]) if dropping else x


@Modal
def _dropout_of_channels(x: Value, p: Value, *counters: Value, training: bool) -> Value:
    if not training:
        return x
    places = cast(positions(x, shape=x.shape[:2] + (1,) * (x.ndim - 2)), draws.UINT32)
    return draws.dropped_at(places, x, p, *counters)


def dropout2d(input: Data, p: float | Value = 0.5, training: bool | None = None) -> Output:
    """As `dropout`, but each channel of each row of (batch, channels, ...) goes or stays whole."""
    x = floating(input)
    if x.ndim < 3:
        raise ShapeError(f"dropout2d needs (batch, channels, height, width), not {x.shape}.")
    dropping = dropout_operands([x], p, training)
    return _dropout_of_channels(dropping[0], as_input(x), *dropping[1:]) if dropping else x


def normalize(input: Data, p: float = 2.0, axis: Ints = 1, eps: float = 1e-12) -> Output:
    """`x / max(norm(x), eps)`, by the `p`-norm along `axis`."""
    x = floating(input)
    axes = axes_of(x, axis)
    if len(axes) == 1:
        norm = np.linalg.norm(x, p, axes[0], keepdims=True)
    else:  # Of two axes, NumPy would take a matrix's norm.
        rest = [at for at in range(x.ndim) if at not in axes]
        rows = x.transpose(*rest, *axes).reshape(
            *(x.shape[at] for at in rest), count(x.shape, axes)
        )
        norm = np.expand_dims(np.linalg.norm(rows, p, -1), axes)
    return x / np.maximum(norm, eps)


def _average(x: Value, axes: Axes) -> Value:
    return total(x, axes=axes, keepdims=True) * (1 / max(count(x.shape, axes), 1))


def _moments(x: Value, axes: Axes) -> tuple[Value, Value]:
    mean = _average(x, axes)
    return mean, _average((x - mean) * (x - mean), axes)


@Composite
def standardize(x: Value, axes: Axes, eps: float) -> Value:
    mean, variance = _moments(x, axes)
    return (x - mean) * (1 / np.sqrt(variance + eps))


@standardize.derivative
def _(delta: Value, out: Value, x: Value, axes: Axes, eps: float) -> Sequence[Value]:
    scale = 1 / np.sqrt(_moments(x, axes)[1] + eps)
    return [(delta - _average(delta, axes) - out * _average(delta * out, axes)) * scale]


def _fitting(name: str, role: str, given: object, shape: Shape) -> Value:
    if shape_of(value := floating(given)) != shape:
        raise ShapeError(
            f"The {role} of {name} must have the shape {shape}, not {shape_of(value)}."
        )
    return value


def _affine(
    name: str, x: Value, gain: object, bias: object, shape: Shape, trailing: int = 0
) -> Value:
    for role, given, combine in (("gain", gain, np.multiply), ("bias", bias, np.add)):
        if given is not None:
            value = _fitting(name, role, given, shape)
            x = combine(x, value.reshape(shape + (1,) * trailing) if trailing else value)
    return x


def _last_axes(x: Value, *parameters: object) -> Axes:
    """As many as the gain or the bias has, or else one."""
    rank = next((len(shape_of(as_value(each))) for each in parameters if each is not None), 1)
    if not 0 < rank <= x.ndim:
        raise ShapeError(f"Cannot normalise the last {rank} axes of {x.shape}.")
    return tuple(range(x.ndim - rank, x.ndim))


def layer_norm(
    x: Data, gain: Data | None = None, bias: Data | None = None, eps: float = 1e-5
) -> Output:
    """`(x - mean) / sqrt(variance + eps) * gain + bias`, over the axes that `gain` spans."""
    x = floating(x)
    axes = _last_axes(x, gain, bias)
    out = standardize(x, axes=axes, eps=float(eps))
    return _affine("layer_norm", out, gain, bias, x.shape[axes[0] :])


def rms_norm(x: Data, gain: Data | None = None, eps: float | None = None) -> Output:
    """`x / sqrt(mean(x**2) + eps) * gain`. By default `eps` is the dtype's resolution."""
    x = floating(x)
    axes, eps = _last_axes(x, gain), float(np.finfo(x.dtype).eps) if eps is None else eps
    out = x * (1 / np.sqrt(_average(x * x, axes) + eps))
    return _affine("rms_norm", out, gain, None, x.shape[axes[0] :])


def group_norm(
    input: Data,
    num_groups: int,
    weight: Data | None = None,
    bias: Data | None = None,
    eps: float = 1e-5,
) -> Output:
    """Normalises each group of channels of each row of (batch, channels, ...)."""
    x = floating(input)
    if x.ndim < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise ShapeError(
            f"group_norm cannot divide the channels of {x.shape} into {num_groups} groups."
        )
    grouped = x.reshape(len(x), num_groups, x.shape[1] // num_groups, *x.shape[2:])
    out = standardize(grouped, axes=tuple(range(2, grouped.ndim)), eps=float(eps)).reshape(x.shape)
    return _affine("group_norm", out, weight, bias, x.shape[1:2], x.ndim - 2)


@Modal
def _batch_norm(
    x: Value, gain: Value, bias: Value, mean: Value, variance: Value, eps: float, training: bool
) -> Value:
    if training:
        return by_batch(x, gain, bias, eps=eps)
    mean, variance = (per_channel(cast(each, x.dtype), x) for each in (mean, variance))
    return normalised(x, mean, 1 / np.sqrt(variance + eps), gain, bias)


@Composite
def _batch_moment(x: Value, order: int) -> Value:
    """The mean, or the unbiased variance."""
    rows, moment = rows_of(x), batch_moments(x)[order - 1].ravel()
    return moment if order == 1 else moment * (rows / max(rows - 1, 1))


_batch_moment.differentiable = False
NORM_IN_EITHER_MODE, MOMENT_OF_BATCH = _batch_norm, _batch_moment


def _statistic(name: str, given: object, shape: Shape) -> Value:
    value = _fitting(name, "statistics", given, shape)
    is_shared = hasattr(value, "set_value")
    return Running(value.source) if is_shared and isinstance(value, Node) else value


def batch_norm(
    input: Data,
    running_mean: Data | None = None,
    running_var: Data | None = None,
    weight: Data | None = None,
    bias: Data | None = None,
    training: bool | None = None,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Output:
    """Normalises each channel of (batch, channels, ...): by the batch in training, and else by the
    running statistics. To train, those must be shared variables, which the step moves.

    A batch with one value in each channel has no variance, so it uses the running statistics.
    """
    x = floating(input)
    if x.ndim < 2 or (running_mean is None) != (running_var is None):
        raise ShapeError(
            f"batch_norm needs (batch, channels, ...), not {x.shape}, and both statistics or none."
        )
    if running_mean is None:
        return by_batch(x, *_gain_and_bias(x, weight, bias), eps=float(eps))
    running = [_statistic("batch_norm", each, x.shape[1:2]) for each in (running_mean, running_var)]
    if momentum is None:
        raise ArgumentError("`momentum=None` needs a count of batches, which `hp.BatchNorm` has.")
    return by_statistics(x, (weight, bias), running, mode_source(training), momentum, eps)


def _gain_and_bias(x: Value, *given: object) -> list[Value]:
    return [
        filled(Spec((), x.dtype), unit)
        if each is None
        else _fitting("batch_norm", role, each, x.shape[1:2])
        for each, role, unit in zip(given, ("gain", "bias"), (1, 0), strict=True)
    ]


def by_statistics(
    x: Value,
    affine: Sequence[object],
    running: Sequence[Value],
    source: Mode | np.ndarray,
    momentum: float | None,
    eps: float,
) -> Value:
    """Normalises by the batch or by the `running` mean and variance, as the mode says."""
    mode = _mode(source if rows_of(x) > 1 else np.asarray(False))
    if type(running[0]) is Running and not isinstance(x, Node):
        x = as_input(x)  # Its moments are then found in the step, where ranks can share them.
    out = _batch_norm(mode, x, *_gain_and_bias(x, *affine), *running, eps=float(eps))
    refusal = _CANNOT_MOVE.format("batch_norm", "BatchNorm", "training")
    return _moving(out, mode, running, partial(_batch_moment, x), momentum, refusal)


def _moving(
    out: Value,
    mode: Value,
    running: Sequence[Value],
    moment: Callable[..., Value],
    momentum: float | None,
    refusal: str,
) -> Value:
    """`out`, whose step moves the running mean and variance to the `moment` of each `order`."""
    if (is_plain(mode) and not mode) or momentum == 0:
        return out
    if not all(type(statistic) is Running for statistic in running):
        return guarded(out, ~mode, error=UnsupportedError, message=refusal)
    if enclosing_bodies.get():
        raise UnsupportedError(
            "Running statistics cannot move inside a loop, a cond or a vmap. Use layer_norm "
            "there, or hold the model with `training = False`."
        )
    momentum = None if momentum is None else float(momentum)
    for order, statistic in enumerate(running, 1):
        out = moving(out, statistic, moment(order=order), momentum=momentum)
    return out


@Modal
def _instance_norm(x: Value, mean: Value, variance: Value, eps: float, training: bool) -> Value:
    if training:
        return standardize(x, axes=tuple(range(2, x.ndim)), eps=eps)
    mean, variance = (per_channel(cast(each, x.dtype), x) for each in (mean, variance))
    return (x - mean) * (1 / np.sqrt(variance + eps))


def _instance_moment(x: Value, order: int) -> Value:
    """The mean over the batch of each row's mean, or of its unbiased variance."""
    x, space = stop_gradient(x), tuple(range(2, x.ndim))
    moments: Value = x.mean(space) if order == 1 else x.var(space, ddof=1)
    return moments.mean(0)


def instance_norm(
    input: Data,
    running_mean: Data | None = None,
    running_var: Data | None = None,
    weight: Data | None = None,
    bias: Data | None = None,
    use_input_stats: bool | None = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Output:
    """Normalises each channel of each row of (batch, channels, ...) over the rest.

    Running statistics are as in `batch_norm`, with `use_input_stats` for its `training`.
    """
    x = floating(input)
    if x.ndim < 3:
        raise ShapeError(f"instance_norm needs (batch, channels) and more axes, not {x.shape}.")
    if (running_mean is None) != (running_var is None) or (
        running_mean is None and use_input_stats is False
    ):
        raise ArgumentError("instance_norm needs both running statistics, or `use_input_stats`.")
    space = tuple(range(2, x.ndim))
    mode = np.asarray(True) if running_mean is None else _mode(mode_source(use_input_stats))
    if running_mean is None:
        out = standardize(x, axes=space, eps=float(eps))
    elif momentum is None:
        raise ArgumentError("The `momentum` of instance_norm must be a number, not None.")
    else:
        given = running_mean, running_var
        running = [_statistic("instance_norm", each, x.shape[1:2]) for each in given]
        out = _instance_norm(mode, x, *running, eps=float(eps))
        refusal = _CANNOT_MOVE.format("instance_norm", "InstanceNorm", "use_input_stats")
        out = _moving(out, mode, running, partial(_instance_moment, x), momentum, refusal)
    if count(x.shape, space) == 1:
        message = (
            f"instance_norm cannot find a variance in one value for each channel of {x.shape}."
        )
        out = guarded(out, ~mode, error=ShapeError, message=message)
    return _affine("instance_norm", out, weight, bias, x.shape[1:2], x.ndim - 2)
