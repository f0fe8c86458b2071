"""Rules for the parts of networks that runtimes have quick kernels for.

Most of those kernels are for float32 alone. For another dtype, a rule leaves the body to be used.
"""

import math
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from dlplugins.graph.node import Node
from dlplugins.graph.op import OPERATIONS, Op
from dlplugins.graph.program import Instruction, Program
from dlplugins.graph.sizes import varies
from dlplugins.graph.spans import length_of, whole
from dlplugins.graph.spec import FLOAT32, Value
from dlplugins.nn.convolution import Padding
from dlplugins.nn.pooling import Geometry
from dlplugins.onnx.operators import RULES, operator, rule
from dlplugins.onnx.structure import are_last, reduced
from dlplugins.ops.convolution import Steps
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
def _batch_norm(node: Node, x: Node, *statistics: Node, eps: float, training: bool) -> Value | None:
    if training or x.dtype != FLOAT32:
        return None
    gain, bias = np.ones(x.shape[1], FLOAT32), np.zeros(x.shape[1], FLOAT32)
    mean, variance = (cast(each, FLOAT32) for each in statistics)
    return operator("BatchNormalization", node.spec, x, gain, bias, mean, variance, epsilon=eps)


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


@rule("convolution")
def _convolution(
    node: Node, x: Node, weight: Node, padding: Padding, groups: int, **steps: Steps
) -> Value | None:
    if x.dtype != FLOAT32:
        return None
    before, after = zip(*padding, strict=True)
    return operator("Conv", node.spec, x, weight, group=groups, pads=before + after, **steps)


def _transposed_convolution(node: Node, x: Node, flipped: Node, **attributes: Any) -> Value:
    outputs, inputs, *sizes = flipped.shape
    weight = flipped.reshape(attributes["group"], -1, inputs, *sizes).swapaxes(1, 2)
    weight = weight.reshape(-1, outputs // attributes["group"], *sizes)[..., ::-1, ::-1]
    return operator("ConvTranspose", node.spec, x, weight, **attributes)


_TRANSPOSED = Op("conv_transpose2d", listed=False)
RULES[_TRANSPOSED] = _transposed_convolution
_SPREADING = itemgetter("convolution", "transpose", "index", "embed", "transpose")(OPERATIONS)


def with_transposed_convolutions(program: Program) -> list[Instruction]:
    """`conv_transpose2d` is not one node: it spreads its input among zeros, and convolves that."""
    return [_as_transposed(program, each) or each for each in program.instructions]


def _as_transposed(program: Program, convolution: Instruction) -> Instruction | None:
    chain: list[Instruction] = []
    for op in _SPREADING:
        chain.append(program.instructions[chain[-1][1][0]] if chain else convolution)
        if chain[-1][0] is not op:
            return None
    sliding, back, crop, spread, forth = (dict(params) for _, _, params, _ in chain)
    spec, kept, placed = convolution[3], crop["pattern"], spread["region"]
    everything = tuple(map(whole, spread["shape"]))
    if not (
        (spec.dtype, forth["axes"], back["axes"]) == (FLOAT32, (0, 2, 3, 1), (0, 3, 1, 2))
        and (sliding["strides"], sliding["padding"]) == ((1, 1), ((0, 0), (0, 0)))
        and crop["shape"] == spread["shape"]
        and kept[::3] == placed[::3] == everything[::3]
        and all(span and length_of(span) and span.step == 1 for span in kept)
        and all(span and length_of(span) and span.step > 0 for span in placed)
    ):
        return None
    weight = convolution[1][1]
    sizes, gaps, axes = program.instructions[weight][3].shape[2:], sliding["dilations"], []
    for size, gap, window, span in zip(sizes, gaps, kept[1:3], placed[1:3], strict=True):
        halo = (size - 1) * gap
        before = halo - (span.start - window.start)
        after = halo - (window.stop - 1 - (span.stop - span.step))
        if varies(before, after) or before < 0 or -after >= span.step:
            return None
        axes.append((span.step, before, max(after, 0), max(-after, 0)))
    strides, starts, ends, extras = zip(*axes, strict=True)
    attributes = {"strides": strides, "pads": starts + ends, "output_padding": extras}
    attributes |= {"dilations": gaps, "group": sliding["groups"]}
    return _TRANSPOSED, (chain[-1][1][0], weight), tuple(attributes.items()), spec
