"""Notes where a number that scales a layer was written, which a body's program does not keep."""

from collections.abc import Sequence

from dlplugins.core.origins import Origin, is_ours, user_frame
from dlplugins.graph.node import Node
from dlplugins.ops.elementwise import divide, multiply

_NOTE, _MOST_CALLERS = "written_at", 3


class _Written(tuple[Origin, ...]):
    def __reduce__(self) -> tuple[object, ...]:
        return tuple, ()  # Code cannot be pickled.


def note_numbers(layer: Node, operands: Sequence[object]) -> None:
    """`layer` has just been built from `operands`."""
    if layer.op is not divide and layer.op is not multiply:
        return
    for given, leaf in zip(operands, layer.operands, strict=False):
        if given is not leaf and not leaf.operands and not leaf.shape:
            frames = [user_frame()]
            while len(frames) <= _MOST_CALLERS and (up := frames[-1].f_back) and not is_ours(up):
                frames.append(up)
            vars(leaf)[_NOTE] = _Written((each.f_code, each.f_lasti) for each in frames)


def written_at(leaf: Node) -> tuple[Origin, ...]:
    """The operator that took the number, and then the calls that led there."""
    found: tuple[Origin, ...] = getattr(leaf, _NOTE, ())
    return found
