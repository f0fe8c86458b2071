"""Convolution, as a contraction over windows with the channels last."""

from collections.abc import Sequence

from dlplugins.graph.kinds import Composite
from dlplugins.graph.spec import Value
from dlplugins.ops.products import contract, letters
from dlplugins.ops.shapes import embed, select, transpose, windows

Steps = tuple[int, ...]


@Composite
def correlate(x: Value, kernel: Value, strides: Steps, dilations: Steps) -> Value:
    """Slides a kernel over `x`, with no padding. Both derivatives are correlations too.

    `x` is (batch, *space, groups, inputs), `kernel` is (inputs, *space, groups, outputs), and
    the result is (batch, *space, groups, outputs).
    """
    rank = len(strides)
    space, within = letters(rank), letters(rank, start=rank)
    sliding = zip(range(1, rank + 1), kernel.shape[1:-2], strides, dilations, strict=True)
    labels = (f"n{space}gc{within}", f"c{within}go", f"n{space}go")
    return contract(windows(x, windows=tuple(sliding)), kernel, labels=labels)


correlate.linear = 2


def _swap_ends(x: Value) -> Value:
    return transpose(x, axes=(x.ndim - 1, *range(1, x.ndim - 1), 0))


def _in_space(x: Value, spans: Sequence[range]) -> tuple[range, ...]:
    return (range(x.shape[0]), *spans, *map(range, x.shape[-2:]))


@correlate.derivative
def _(
    delta: Value, out: Value, x: Value, kernel: Value, strides: Steps, dilations: Steps
) -> Sequence[Value]:
    sizes = kernel.shape[1:-2]

    def of_input() -> Value:
        halos = [(size - 1) * dilation for size, dilation in zip(sizes, dilations, strict=True)]
        space = [extent + halo for extent, halo in zip(x.shape[1:-2], halos, strict=True)]
        spans = [
            range(halo, halo + count * stride, stride)
            for halo, count, stride in zip(halos, out.shape[1:-2], strides, strict=True)
        ]
        shape = (delta.shape[0], *space, *delta.shape[-2:])
        padded = embed(delta, shape=shape, region=_in_space(delta, spans))
        flipped = select(kernel, region=_in_space(kernel, [range(n)[::-1] for n in sizes]))
        return correlate(
            padded, _swap_ends(flipped), strides=(1,) * len(sizes), dilations=dilations
        )

    def of_kernel() -> Value:
        full = correlate(_swap_ends(x), delta, strides=dilations, dilations=strides)
        return select(full, region=_in_space(full, list(map(range, sizes))))

    return [of_input, of_kernel]
