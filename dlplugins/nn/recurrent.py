"""Recurrent models, with PyTorch's formulas and order of gates, and the batch first."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.op import as_operand, as_value
from dlplugins.graph.op_types import Composite, Rule, bundle, unbundled
from dlplugins.graph.spec import FLOAT32, Value, spec_of
from dlplugins.nn import init, normalization
from dlplugins.nn.convolution import positive
from dlplugins.nn.model import Model
from dlplugins.ops.activations import relu, sigmoid
from dlplugins.ops.checks import bounded
from dlplugins.ops.elementwise import cast, to_bfloat16
from dlplugins.ops.products import matmul
from dlplugins.ops.rounding import in_bfloat16, variant
from dlplugins.ops.scanning import scan
from dlplugins.ops.shapes import arange, shape_of
from dlplugins.plugins.differentiable import Data, Output

if TYPE_CHECKING:
    from dlplugins.nn.models import Models

States = tuple[Value, ...]


def _lstm(seen: Value, recalled: Value, h: Value, c: Value) -> States:
    admit, keep, candidate, reveal = np.split(seen + recalled, 4, -1)
    c = sigmoid(keep) * c + sigmoid(admit) * np.tanh(candidate)
    return sigmoid(reveal) * np.tanh(c), c


def _gru(seen: Value, recalled: Value, h: Value) -> States:
    x_reset, x_keep, x_new = np.split(seen, 3, -1)
    h_reset, h_keep, h_new = np.split(recalled, 3, -1)
    candidate = np.tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
    return (candidate + sigmoid(x_keep + h_keep) * (h - candidate),)


# Each takes the input's projection, the hidden state's projection, and the states.
_STEPS: dict[str, Callable[..., States]] = {
    "lstm": _lstm,
    "gru": _gru,
    "tanh": lambda seen, recalled, h: (np.tanh(seen + recalled),),
    "relu": lambda seen, recalled, h: (relu(seen + recalled),),
}


def _run(
    times: Rule, x: Value, *rest: Value, kind: str, biased: bool, masked: bool, reverse: bool
) -> Value:
    """`rest` is the two weights, the two biases if any, the lengths if any, and the states."""
    operands = list(rest)
    of_input, of_hidden = operands.pop(0), operands.pop(0)
    seen, hidden_bias = times(x.swapaxes(0, 1), of_input), None
    if biased:
        seen, hidden_bias = seen + operands.pop(0), operands.pop(0)
        if kind != "gru":  # The two only ever add, so the loop need not see either.
            seen, hidden_bias = seen + hidden_bias, None
    size = seen.shape[0] + 1
    lengths = bounded(operands.pop(0), size=size, wraps=False, noun="length") if masked else None

    def step(states: States, item: tuple[Value, Value]) -> tuple[States, Value]:
        recalled = times(states[0], of_hidden)
        recalled = recalled if hidden_bias is None else recalled + hidden_bias
        moved = _STEPS[kind](item[0], recalled, *states)
        if lengths is None:
            return moved, moved[0]
        inside = (item[1] < lengths)[:, None]
        held = tuple(np.where(inside, new, old) for new, old in zip(moved, states, strict=True))
        return held, np.where(inside, moved[0], 0)

    last, outputs = scan(step, tuple(operands), (seen, arange(seen.shape[0])), reverse=reverse)
    return bundle(outputs.swapaxes(0, 1), *last)


def _run_in_bfloat16(
    x: Value, of_input: Value, of_hidden: Value, *rest: Value, **params: Any
) -> Value:
    of_hidden = (
        to_bfloat16(of_hidden) if of_hidden.dtype == FLOAT32 else of_hidden
    )  # Before the loop.
    return _run(lambda *pair: in_bfloat16(matmul, pair), x, of_input, of_hidden, *rest, **params)


def _by_its_body(op: Composite, *arrays: Value, **params: object) -> Value:
    return op.body(tuple(map(spec_of, arrays)), tuple(params.items()))(*arrays)[0]


_recur = Composite(partial(_run, matmul), "recur")
for _op in (_recur, variant(_recur, "bfloat16")(_run_in_bfloat16)):
    _op.interpreted(partial(_by_its_body, _op))


class RecurrentCell(Model):
    """The weights of one layer in one direction. Gates lie side by side on the last axis."""

    def __init__(self, hp: "Models", inputs: int, hidden: int, gates: int, bias: bool) -> None:
        start = init.uniform(-1 / math.sqrt(hidden), 1 / math.sqrt(hidden))
        self.input_weight = hp.weight((inputs, gates * hidden), start)
        self.hidden_weight = hp.weight((hidden, gates * hidden), start)
        self.input_bias = hp.weight(gates * hidden, start) if bias else None
        self.hidden_bias = hp.weight(gates * hidden, start) if bias else None


class Recurrent(Model):
    """From (batch, time, inputs) to `outputs, state`.

    `outputs` is (batch, time, directions * hidden). `state` is (layers * directions, batch, hidden);
    an LSTM has a pair, `(h, c)`. Past a row's entry in `lengths`, its outputs are zero and its
    state stands still. `cells` holds the weights, in the order of `state`.
    """

    hp: "Models"
    kind: str
    gates: ClassVar[int]

    def __init__(
        self,
        inputs: int,
        hidden: int,
        num_layers: int = 1,
        bias: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        normalization.dropout(0.0, dropout, training=False)  # One layer would never check it.
        self.hidden, self.dropout = positive("hidden", hidden), dropout
        self.directions = 2 if bidirectional else 1
        widths = [positive("inputs", inputs)]
        widths += [self.directions * hidden] * (positive("num_layers", num_layers) - 1)
        widths = [width for width in widths for _ in range(self.directions)]
        self.cells = tuple(RecurrentCell(self.hp, n, hidden, self.gates, bias) for n in widths)

    def _starts(self, state: Any, batch: int, dtype: DTypeLike) -> list[list[Value]]:
        """For each cell, its states."""
        count, shape = 2 if self.kind == "lstm" else 1, (len(self.cells), batch, self.hidden)
        if state is None:
            return [[np.zeros(shape[1:], dtype)] * count] * len(self.cells)
        parts = [cast(as_value(each), dtype) for each in (state if count == 2 else [state])]
        if list(map(shape_of, parts)) != [shape] * count:
            raise ShapeError(
                f"The state must be {count} of shape {shape}, not {list(map(shape_of, parts))}."
            )
        return [[part[at] for part in parts] for at in range(len(self.cells))]

    def forward(
        self, x: Data, state: Data | None = None, lengths: Data | None = None
    ) -> tuple[Output, Any]:
        x = cast(as_operand(x), self.cells[0].input_weight.dtype)
        masks = [] if lengths is None else [as_value(lengths)]
        if x.ndim != 3 or any(shape_of(each) != x.shape[:1] for each in masks):
            raise ShapeError(
                f"{type(self).__name__} needs (batch, time, inputs) and a length for each row, "
                f"not {x.shape}{''.join(f' and {shape_of(each)}' for each in masks)}."
            )
        if x.shape[2] != (inputs := len(self.cells[0].input_weight)):
            raise ShapeError(
                f"{type(self).__name__} needs {inputs} inputs on the last axis, not {x.shape}."
            )
        if masks:  # Padding may hold anything, and must not reach a weight's delta.
            x = np.where((np.arange(x.shape[1]) < masks[0][:, None])[..., None], x, 0)
        sides: list[Value] = []
        ends: list[list[Value]] = []
        starts = self._starts(state, len(x), x.dtype)
        for at, (cell, start) in enumerate(zip(self.cells, starts, strict=True)):
            biases = [each for each in (cell.input_bias, cell.hidden_bias) if each is not None]
            operands = (x, cell.input_weight, cell.hidden_weight, *biases, *masks, *start)
            biased, masked, reverse = bool(biases), bool(masks), bool(sides)
            made = _recur(*operands, kind=self.kind, biased=biased, masked=masked, reverse=reverse)
            outputs, *last = unbundled(made, 1 + len(start))
            sides, ends = [*sides, outputs], [*ends, last]
            if len(sides) == self.directions:
                x, sides = (np.concatenate(sides, -1) if len(sides) > 1 else outputs), []
                x = normalization.dropout(x, self.dropout) if at + 1 < len(self.cells) else x
        stacked = tuple(np.stack(parts) for parts in zip(*ends, strict=True))
        return x, stacked if self.kind == "lstm" else stacked[0]


class RNN(Recurrent):
    """`h = tanh(x @ input_weight + h @ hidden_weight + biases)`, or with "relu"."""

    gates = 1

    def __init__(self, *arguments: Any, nonlinearity: str = "tanh", **keywords: Any) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ArgumentError(f'`nonlinearity` must be "tanh" or "relu", not {nonlinearity!r}.')
        self.kind = nonlinearity
        super().__init__(*arguments, **keywords)


class GRU(Recurrent):
    """The gates are reset, update and new."""

    kind, gates = "gru", 3


class LSTM(Recurrent):
    """The gates are input, forget, cell and output."""

    kind, gates = "lstm", 4
