"""3x3 convolution by Winograd's F(4x4, 3x3), which takes a quarter of the multiplications.

A tile of 6x6 inputs and a kernel are each evaluated at 6x6 points, multiplied there, and
interpolated to 4x4 outputs (Lavin and Gray, 2016). The transformed values are several times larger
than the originals, so each block makes and uses up its own, in cache.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from dlplugins.graph.op import filled
from dlplugins.graph.op_types import Composite
from dlplugins.graph.sizes import ceil_div, hint, varies
from dlplugins.graph.spec import FLOAT32, Shape, Spec, Value
from dlplugins.ops.blocks import fold_blocks, map_blocks
from dlplugins.ops.checks import guarded
from dlplugins.ops.convolution import Slides, as_stored, framed
from dlplugins.ops.ordering import contiguous
from dlplugins.ops.products import Matrix, contract, mix
from dlplugins.ops.shapes import windows

_SIDE, _REACH = 4, 6
# With infinity. These round about a third as much as the usual 0, 1, -1, 2 and -2 do.
_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])
_TILES_IN_BLOCK = 56
_OUTPUTS_IN_BLOCK = (32, 48, 16)
_MOST_CHUNKS = 8
# In multiply-adds: transforming one channel of a tile, and one 3x3 kernel.
_TILE_COST, _KERNEL_COST = 400, 600


def _powers(count: int) -> np.ndarray:
    """Evaluates a polynomial of `count` coefficients at each point."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


def _matrices() -> list[Matrix]:
    others = [np.delete(_POINTS, at) for at in range(len(_POINTS))]
    of_input = [np.pad(np.poly(roots)[::-1], (0, 1)) for roots in others] + [np.poly(_POINTS)[::-1]]
    scales = [*(np.prod(point - roots) for point, roots in zip(_POINTS, others, strict=True)), 1]
    of_kernel = _powers(3) / np.array(scales)[:, None]
    each = np.array(of_input), of_kernel, of_kernel.T, _powers(_SIDE), _powers(_SIDE).T
    return [tuple(map(tuple, matrix.tolist())) for matrix in each]


_FROM_INPUT, _FROM_KERNEL, _TO_KERNEL, _FROM_OUTPUT, _TO_OUTPUT = _matrices()


def _from_image(x: Value, matrix: Matrix) -> Value:
    """From (images, height, width, channels) to (6, 6, images, rows, columns, channels)."""
    for axis in (1, 3):
        tiles = windows(x, windows=((axis, len(matrix[0]), _SIDE, 1),))
        x = mix(tiles, matrix=matrix, axis=x.ndim)
    return x


def _from_kernel(kernel: Value) -> Value:
    """From (inputs, 3, 3, outputs) to (6, 6, inputs, outputs)."""
    return mix(mix(contiguous(kernel), matrix=_FROM_KERNEL, axis=1), matrix=_FROM_KERNEL, axis=2)


def _interpolated(points: Value, matrix: Matrix) -> Value:
    return mix(mix(points, matrix=matrix, axis=0), matrix=matrix, axis=1)


def _flat(tiles: Value) -> Value:
    return tiles.reshape(_REACH, _REACH, -1, tiles.shape[-1])


def _image(tiles: Value, kernel: Value) -> Value:
    images, rows, columns = tiles.shape[2:-1]
    points = contract(_flat(tiles), kernel, labels=("abti", "abio", "abto"))
    out = _interpolated(points, _TO_OUTPUT).reshape(_SIDE, _SIDE, images, rows, columns, -1)
    return out.transpose(2, 3, 0, 4, 1, 5)


def _summed(tiles: Value, delta: Value) -> Value:
    deltas = _flat(_from_image(delta, _FROM_OUTPUT))
    return contract(_flat(tiles), deltas, labels=("abti", "abto", "abio"))


def _kernel(points: Value) -> Value:
    """From (6, 6, inputs, outputs) to (inputs, 3, 3, outputs)."""
    return _interpolated(points, _TO_KERNEL).transpose(2, 0, 1, 3)


def _divisors(extent: int) -> list[int]:
    return [1] if varies(extent) else [n for n in range(1, extent + 1) if extent % n == 0]


class _Blocking:
    """Blocks share the smaller of the transformed image and kernel, and divide the other."""

    def __init__(self, x: Shape, outputs: int, slides: Slides) -> None:
        self.batch, self._inputs, self._outputs = x[0], x[-1], outputs
        self.space = [each.windows(n, 3) for each, n in zip(slides, x[1:3], strict=True)]
        self._starts = [each.before for each in slides]
        self.rows, self.columns = (ceil_div(n, _SIDE) for n in self.space)
        self._tiles = hint(self.batch * self.rows * self.columns)
        widths = (n for n in _OUTPUTS_IN_BLOCK if outputs % n == 0 and self._tiles <= outputs)
        self.width = next(widths, 0)
        """The outputs in a block, if those are what is divided."""
        choices = [(1, rows) for rows in _divisors(self.rows)]
        choices += [(images, self.rows) for images in _divisors(self.batch)]
        self._images, self._rows = min(choices, key=lambda pair: self._misfit(math.prod(pair)))

    def _misfit(self, rows: int) -> float:
        return abs(math.log(hint(rows * self.columns) / _TILES_IN_BLOCK))

    def repays(self, share: float) -> bool:
        pairs, channels = self._inputs * self._outputs, self._inputs + self._outputs
        direct = 9 * hint(self.batch * math.prod(self.space)) * pairs
        own = self._tiles * (_REACH**2 * pairs + _TILE_COST * channels) + _KERNEL_COST * pairs
        is_thin = not self.width and hint(self._images * self._rows * self.columns) < 16
        return own < share * direct and not is_thin

    def padded(self, x: Value, starts: Sequence[int] | None = None) -> Value:
        space = [n * _SIDE + 2 for n in (self.rows, self.columns)]
        return np.squeeze(framed(x, starts or self._starts, space), -2)

    def by_tiles(self, x: Value, halo: int) -> Value:
        """As (blocks of images, blocks of rows, images, height, width, channels)."""
        if self._rows == self.rows:
            return x.reshape(-1, 1, self._images, *x.shape[1:])
        height = self._rows * _SIDE
        strips = windows(x, windows=((1, height + halo, height, 1),))
        return np.moveaxis(strips, -1, 2)[:, :, None]  # type: ignore[type-var]

    def by_outputs(self, x: Value) -> Value:
        return np.moveaxis(x.reshape(*x.shape[:-1], -1, self.width), -2, 0)  # type: ignore[type-var]


def applies(x: Spec, outputs: int, sizes: Shape, slides: Slides, share: float) -> bool:
    """It must take less than that share of the direct method's multiplications."""
    is_plain = all(each[:2] == (1, 1) and not varies(*each) for each in slides)
    is_wide = min(x.shape[-1], outputs) >= 16 and x.shape[-2] == 1
    if sizes != (3, 3) or x.dtype != FLOAT32 or varies(x.shape[-1], outputs) or not x.size:
        return False
    return is_plain and is_wide and _Blocking(x.shape, outputs, slides).repays(share)


def _if_finite(x: Value) -> Value:
    """NaN or infinity would spread over a whole tile, so the interpreter takes such a case."""
    return guarded(x, np.isfinite(x), error=FloatingPointError, message="")


@partial(Composite, name="winograd", listed=False)
def correlate(x: Value, kernel: Value, slides: Slides) -> Value:
    blocking = _Blocking(x.shape, kernel.shape[-1], slides)
    x, kernel = blocking.padded(x), np.squeeze(kernel, -2)
    if blocking.width:
        tiles = _from_image(x, _FROM_INPUT)
        blocks = [blocking.by_outputs(kernel)]
        (out,) = map_blocks(lambda own: [_image(tiles, _from_kernel(own))], blocks)
        out = _if_finite(np.moveaxis(out, 0, -2))  # type: ignore[type-var]
    else:
        points, blocks = _from_kernel(kernel), [blocking.by_tiles(x, halo=2)]
        (out,) = map_blocks(
            lambda own: [_if_finite(_image(_from_image(own, _FROM_INPUT), points))], blocks, 2
        )
    space = blocking.rows * _SIDE, blocking.columns * _SIDE
    return framed(out.reshape(blocking.batch, *space, 1, kernel.shape[-1]), [0, 0], blocking.space)


@partial(Composite, name="winograd of the kernel", listed=False)
def correlate_kernel(x: Value, delta: Value, slides: Slides, sizes: Shape) -> Value:
    inputs, outputs = x.shape[-1], delta.shape[-1]
    blocking = _Blocking(x.shape, outputs, slides)
    # The delta of the input usually has this canvas made already.
    x, delta = blocking.padded(x), blocking.padded(delta, [1, 1])[:, 1:-1, 1:-1]
    if blocking.width:
        tiles = _from_image(x, _FROM_INPUT)

        def stored(own: Value) -> list[Value]:
            return [contiguous(_kernel(_summed(tiles, own))).transpose(3, 0, 1, 2)]

        (out,) = map_blocks(stored, [blocking.by_outputs(delta)])
        return _if_finite(out).reshape(1, outputs, inputs, 3, 3).transpose(2, 3, 4, 0, 1)

    def added(total: Value, x: Value, delta: Value) -> list[Value]:
        return [total + _summed(_from_image(x, _FROM_INPUT), delta)]

    def over_rows(total: Value, *strips: Value) -> list[Value]:
        return fold_blocks(added, [total], strips, strips[0].shape[0])

    def chunk(*images: Value) -> list[Value]:
        start = filled(Spec((_REACH, _REACH, inputs, outputs), x.dtype), 0)
        return [_kernel(*fold_blocks(over_rows, [start], images, images[0].shape[0]))]

    blocks = [blocking.by_tiles(x, halo=2), blocking.by_tiles(delta, halo=0)]
    (out,) = map_blocks(chunk, list(map(_in_chunks, blocks)))
    return as_stored(_if_finite(out.sum(0))[..., None, :])


def _in_chunks(blocks: Value) -> Value:
    """With a new first axis, along which sums are made apart and can be shared among threads."""
    images, rows = blocks.shape[:2]
    by_image, by_row = (max(n for n in _divisors(x) if n <= _MOST_CHUNKS) for x in (images, rows))
    if by_row > by_image and by_image % 2:
        return blocks.reshape(images, by_row, -1, *blocks.shape[2:]).swapaxes(0, 1)
    by_image = images if by_image == 1 else by_image
    return blocks.reshape(by_image, -1, *blocks.shape[1:])
