"""Connectionist temporal classification (Graves et al., 2006)."""

import math

import numpy as np

from dlplugins.core.errors import ShapeError
from dlplugins.graph.op import as_value, filled
from dlplugins.graph.op_types import Composite
from dlplugins.graph.spec import INT64, Spec, Value, spec_of
from dlplugins.nn.losses import Reduction, reduced
from dlplugins.ops.activations import logsumexp
from dlplugins.ops.checks import bounded
from dlplugins.ops.elementwise import cast, floating
from dlplugins.ops.scanning import scan
from dlplugins.ops.shapes import arange, broadcast, shape_of
from dlplugins.plugins.differentiable import Data, Output


def _shifted(x: Value, by: int) -> Value:
    return np.concatenate([filled(Spec((x.shape[0], by), x.dtype), -math.inf), x], 1)[
        :, : x.shape[1]
    ]


@Composite
def _ctc(
    log_probs: Value, targets: Value, input_lengths: Value, target_lengths: Value, blank: int
) -> Value:
    shapes = list(map(shape_of, (log_probs, targets, input_lengths, target_lengths)))
    if list(map(len, shapes)) != [3, 2, 1, 1] or len({shape[0] for shape in shapes}) > 1:
        raise ShapeError(
            "ctc_loss needs log_probs of (batch, time, classes), targets of (batch, longest), and "
            f"a length of each for every row, not the shapes {shapes}."
        )
    (batch, time, classes), longest = log_probs.shape, targets.shape[1]
    bounded(blank, size=classes, wraps=False, noun="blank")
    frames = bounded(input_lengths, size=time + 1, wraps=False, noun="input length")
    lengths = bounded(target_lengths, size=longest + 1, wraps=False, noun="target length")
    padded = np.where(arange(longest) < lengths[:, None], targets, blank)
    labels = bounded(padded, size=classes, wraps=False, noun="label")

    # A path moves through the labels with a blank before, between and after them.
    blanks = filled(Spec((batch, longest + 1), INT64), blank)
    pairs = np.stack([blanks, np.concatenate([labels, blanks[:, :1]], 1)], -1)
    states = pairs.reshape(batch, -1)[:, :-1]
    two_back = np.concatenate([states[:, :2], states], 1)[:, : states.shape[1]]
    may_skip = states != two_back
    emitted = np.take_along_axis(log_probs, states[:, None, :], 2)

    def advance(alpha: Value, frame: tuple[Value, Value]) -> tuple[Value, None]:
        at, scores = frame
        ways = [alpha, _shifted(alpha, 1), np.where(may_skip, _shifted(alpha, 2), -math.inf)]
        moved = logsumexp(np.stack(ways), axes=(0,), keepdims=False) + scores
        return np.where((at < frames)[:, None], moved, alpha), None

    place = arange(states.shape[1])
    first = np.where(place == 0, 0, -math.inf).astype(log_probs.dtype)
    start = broadcast(first, shape=states.shape)
    with np.errstate(all="ignore"):
        alpha, _ = scan(advance, start, (arange(time), np.moveaxis(emitted, 1, 0)))
        ends = (place == 2 * lengths[:, None]) | (place == 2 * lengths[:, None] - 1)
        return -logsumexp(np.where(ends, alpha, -math.inf), axes=(1,), keepdims=False)


_ctc.interpreted(
    lambda *arrays, blank: _ctc.body(tuple(map(spec_of, arrays)), (("blank", blank),))(*arrays)[0]
)


def ctc_loss(
    log_probs: Data,
    targets: Data,
    input_lengths: Data,
    target_lengths: Data,
    blank: int = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
) -> Output:
    """`log_probs` is (batch, time, classes), and `targets` is (batch, longest), padded with anything.

    "mean" divides each row's loss by its target's length first.
    """
    lengths = as_value(target_lengths)
    with np.errstate(all="ignore"):
        operands = floating(log_probs), as_value(targets), as_value(input_lengths), lengths
        losses = _ctc(*operands, blank=blank)
    losses = np.where(losses == math.inf, 0, losses) if zero_infinity else losses
    if reduction == "mean":
        losses = losses / cast(np.maximum(lengths, 1), losses.dtype)
    return reduced(losses, reduction)
