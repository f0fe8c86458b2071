"""The convolution models. Their weights are laid out, and start, as in PyTorch."""

from typing import ClassVar

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.op import as_operand
from dlplugins.graph.spec import Shape, Value
from dlplugins.nn.convolution import convolve, convolve_transposed, padding_of, per_axis, positive
from dlplugins.nn.init import Initialiser
from dlplugins.nn.padding import COPYING_MODES, pad
from dlplugins.nn.parts import Affine
from dlplugins.ops.elementwise import cast
from dlplugins.ops.shapes import integers
from dlplugins.plugins.differentiable import Data, Ints, Output


def _require_groups(inputs: int, outputs: int, groups: int) -> None:
    left_over = positive("inputs", inputs) % positive("groups", groups)
    if left_over or positive("outputs", outputs) % groups:
        raise ArgumentError(
            f"{inputs} inputs and {outputs} outputs do not divide into {groups} groups."
        )


class _Convolution(Affine):
    rank: ClassVar[int]
    padding_mode = "zeros"  # For a model that was pickled without one.

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        init: Initialiser | None = None,
    ) -> None:
        _require_groups(inputs, outputs, groups)
        if padding_mode not in (known := ("zeros", *COPYING_MODES)):
            raise ArgumentError(f"`padding_mode` must be one of {known}, not {padding_mode!r}.")
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self.padding_mode = padding_mode
        shape = (outputs, inputs // groups, *per_axis("kernel_size", kernel_size, self.rank, 1))
        self._make_weights(shape, outputs, bias, init)

    def forward(self, x: Data) -> Output:
        x, padding = cast(as_operand(x), self.weight.dtype), self.padding
        # An input of the wrong rank is left for `convolve` to refuse.
        if self.padding_mode != "zeros" and x.ndim - self.rank in (1, 2):
            strides = per_axis("stride", self.stride, self.rank, 1)
            dilations = per_axis("dilation", self.dilation, self.rank, 1)
            pairs = padding_of(padding, self.weight.shape[2:], strides, dilations)
            x, padding = pad(x, sum(reversed(pairs), ()), self.padding_mode), 0
        settings = self.stride, padding, self.dilation, self.groups
        return convolve(self.rank, x, self.weight, self.bias, settings)


class Conv1d(_Convolution):
    """From (batch, inputs, length) to (batch, outputs, length)."""

    rank = 1


class Conv2d(_Convolution):
    """From (batch, inputs, height, width) to (batch, outputs, height, width)."""

    rank = 2


class Conv3d(_Convolution):
    """From (batch, inputs, depth, height, width) to (batch, outputs, depth, height, width)."""

    rank = 3


class _TransposedConvolution(Affine):
    rank: ClassVar[int]

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        *,
        init: Initialiser | None = None,
    ) -> None:
        _require_groups(inputs, outputs, groups)
        if padding_mode != "zeros":
            raise ArgumentError(
                f'A transposed convolution\'s `padding_mode` must be "zeros", not {padding_mode!r}.'
            )
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self.output_padding = output_padding
        shape = (inputs, outputs // groups, *per_axis("kernel_size", kernel_size, self.rank, 1))
        self._make_weights(shape, outputs, bias, init)

    def forward(self, x: Data, output_size: Ints | None = None) -> Output:
        """A stride leaves a choice of sizes. `output_size` makes it, in place of `output_padding`."""
        x, extra = cast(as_operand(x), self.weight.dtype), self.output_padding
        if output_size is not None and x.ndim - self.rank in (1, 2):
            extra = self._padding_to(integers(output_size, "`output_size`"), x)
        settings = self.stride, self.padding, self.dilation, self.groups
        return convolve_transposed(self.rank, x, self.weight, self.bias, settings, extra)

    def _padding_to(self, wanted: Shape, x: Value) -> Shape:
        rank = self.rank
        if len(wanted) not in (rank, x.ndim):
            raise ShapeError(f"`output_size` must have {rank} or {x.ndim} lengths, not {wanted}.")
        strides = per_axis("stride", self.stride, rank, 1)
        trims = per_axis("padding", self.padding, rank, 0)
        dilations = per_axis("dilation", self.dilation, rank, 1)
        axes = zip(x.shape[-rank:], self.weight.shape[2:], strides, trims, dilations, strict=True)
        least = tuple(
            (n - 1) * step + (k - 1) * gap + 1 - 2 * trim for n, k, step, trim, gap in axes
        )
        extras = tuple(n - low for n, low in zip(wanted[-rank:], least, strict=True))
        if not all(0 <= n < stride for n, stride in zip(extras, strides, strict=True)):
            most = tuple(n + stride - 1 for n, stride in zip(least, strides, strict=True))
            raise ShapeError(
                f"An input of {x.shape} allows an `output_size` from {least} to {most}, not {wanted}."
            )
        return extras


class ConvTranspose1d(_TransposedConvolution):
    """See `nn.conv_transpose1d`. `weight` is (inputs, outputs / groups, size)."""

    rank = 1


class ConvTranspose2d(_TransposedConvolution):
    """See `nn.conv_transpose2d`. `weight` is (inputs, outputs / groups, h, w)."""

    rank = 2
