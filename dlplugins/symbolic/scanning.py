"""`f.scan`: Theano's way to write a loop, on the one `scan`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_value
from dlplugins.ops import scanning
from dlplugins.ops.shapes import integers, shape_of


def _listed(given: object) -> list[object]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def scan(
    step: Callable[..., object],
    sequences: object = None,
    outputs_info: object = None,
    non_sequences: object = None,
    n_steps: int | None = None,
    go_backwards: bool = False,
) -> Any:
    """Calls the function at each step, and stacks what it returns.

    It takes an item of each sequence, then each output that has a start in `outputs_info` as the
    last step left it, then the `non_sequences`. A variable that it updates is carried.
    """
    if any(isinstance(each, dict) for each in _listed(sequences) + _listed(outputs_info)):
        raise ArgumentError("`scan` has no taps. Carry each earlier value as an output of its own.")
    walked, starts = [as_value(each) for each in _listed(sequences)], _listed(outputs_info)
    lengths = [shape_of(each)[:1] for each in walked]
    if () in lengths or (n_steps is None and not walked):
        raise ShapeError("`scan` needs sequences that have an axis to walk along, or `n_steps`.")
    count = min(lengths)[0] if n_steps is None else integers(n_steps, "`n_steps`")[0]
    if count < 0 or (walked and count > min(lengths)[0]):
        raise ShapeError(
            f"`n_steps` is {count}, but must be from 0 to the shortest sequence's length."
        )
    recurrent = [at for at, start in enumerate(starts) if start is not None]

    @wraps(step, updated=())  # So that it counts as the user's code.
    def body(carried: tuple[Node, ...], items: tuple[Node, ...]) -> tuple[object, object]:
        returned = step(*items, *carried, *_listed(non_sequences))
        outputs = list(returned.values()) if isinstance(returned, dict) else _listed(returned)
        if starts and len(outputs) != len(starts):
            counts = f"{len(starts)} entries, for {len(outputs)} outputs"
            raise ShapeError(f"`outputs_info` has {counts}.")
        stacked = tuple(outputs) if isinstance(returned, list) else returned
        return tuple(outputs[at] for at in recurrent), stacked

    taken = tuple((each[::-1] if go_backwards else each)[:count] for each in walked)
    firsts = tuple(as_value(starts[at]) for at in recurrent)
    return scanning.scan(body, firsts, taken, length=count)[1]
