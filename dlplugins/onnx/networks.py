"""Rules for the parts of networks that runtimes have quick kernels for.

Most of those kernels are for float32 alone. For another dtype, a rule leaves the body to be used.
"""

import math
from functools import partial

import numpy as np

from dlplugins.graph.node import Node
from dlplugins.graph.sizes import varies
from dlplugins.graph.spec import FLOAT32, Value
from dlplugins.nn.pooling import Geometry
from dlplugins.onnx.operators import operator, rule
from dlplugins.onnx.structure import are_last, reduced
from dlplugins.ops.convolution import Slides, Steps
from dlplugins.ops.elementwise import cast
from dlplugins.ops.reductions import Axes


def _activation(name: str, node: Node, x: Node, **attributes: object) -> Value | None:
    return operator(name, node.spec, x, **attributes) if x.dtype == FLOAT32 else None


for _name in ("relu", "sigmoid", "softplus", "gelu"):
    rule(_name)(partial(_activation, _name.title()))
rule("gelu_tanh")(partial(_activation, "Gelu", approximate="tanh"))


def _normalised(name: str, when_masked: float, node: Node, x: Node, axes: Axes) -> Value | None:
    """ONNX gives NaN for a row that is all -inf, as a padded query's is."""
    if x.dtype != FLOAT32 or len(axes) != 1:
        return None
    is_masked = reduced("ReduceMax", x, axes, keepdims=True) == -math.inf
    return np.where(is_masked, when_masked, operator(name, node.spec, x, axis=axes[0]))


rule("softmax")(partial(_normalised, "Softmax", 0.0))
rule("log_softmax")(partial(_normalised, "LogSoftmax", -math.inf))


@rule("dense")
def _dense(node: Node, x: Node, weight: Node, *bias: Node) -> Value | None:
    if (x.ndim, weight.ndim) != (2, 2) or any(each.dtype != FLOAT32 for each in (weight, *bias)):
        return None
    return operator("Gemm", node.spec, cast(x, FLOAT32), weight, *bias)


@rule("standardize")
def _standardize(node: Node, x: Node, axes: Axes, eps: float) -> Value | None:
    if x.dtype != FLOAT32 or not are_last(axes, x) or varies(*x.shape[axes[0] :]):
        return None
    gain = np.ones(x.shape[axes[0] :], FLOAT32)
    # Some runtimes take the variance from raw moments, which cancel unless the mean is small.
    centred = x - x.mean(axes, keepdims=True)
    return operator("LayerNormalization", node.spec, centred, gain, axis=axes[0], epsilon=eps)


@rule("batch_norm in one mode")
def _batch_norm(node: Node, x: Node, *by_channel: Node, eps: float, training: bool) -> Value | None:
    if training or node.dtype != FLOAT32 or x.dtype != FLOAT32:
        return None
    parts = (np.broadcast_to(cast(each, FLOAT32), x.shape[1:2]) for each in by_channel)
    return operator("BatchNormalization", node.spec, x, *parts, epsilon=eps)


def _end_padding(ceil_mode: bool, out: int, extent: int, window: tuple[int, ...]) -> int:
    size, stride, pad, _ = window
    if varies(extent):
        return pad + (stride - 1) * ceil_mode
    return max((out - 1) * stride + size - extent - pad, pad)


@rule("pool")
def _pool(node: Node, x: Node, geometry: Geometry, ceil_mode: bool, kind: str) -> Value | None:
    sizes, strides, before, dilations = zip(*geometry, strict=True)
    # What `ceil_mode` adds is written as padding, since runtimes differ on its last window.
    after = tuple(map(partial(_end_padding, ceil_mode), node.shape[2:], x.shape[2:], geometry))
    if any(pad >= size for pad, size in zip(after, sizes, strict=True)):
        return None
    counts_padding = kind == "mean with padding"
    if x.dtype != FLOAT32 or max(dilations) > 1 or (counts_padding and after != before):
        return None
    window = {"kernel_shape": sizes, "strides": strides, "pads": before + after}
    if kind == "max":
        return operator("MaxPool", node.spec, x, **window)
    return operator("AveragePool", node.spec, x, count_include_pad=int(counts_padding), **window)


def _sliding(slides: Slides) -> dict[str, Steps]:
    strides, dilations, before, after = zip(*slides, strict=True)
    return {"strides": strides, "dilations": dilations, "pads": before + after}


@rule("convolution")
def _convolution(node: Node, x: Node, weight: Node, slides: Slides, groups: int) -> Value | None:
    if x.dtype != FLOAT32:
        return None
    return operator("Conv", node.spec, x, weight, group=groups, **_sliding(slides))


@rule("transposed_convolution")
def _transposed_convolution(
    node: Node, x: Node, weight: Node, slides: Slides, extras: Steps, groups: int
) -> Value | None:
    if x.dtype != FLOAT32 or any(n >= x.stride for n, x in zip(extras, slides, strict=True)):
        return None
    attributes = {"group": groups, "output_padding": extras, **_sliding(slides)}
    return operator("ConvTranspose", node.spec, x, weight, **attributes)
