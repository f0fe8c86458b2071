"""Splits a Program into what stays the same from batch to batch, and the sizes that need not."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import NamedTuple, cast

from dlplugins.graph.node import Params
from dlplugins.graph.op import CONSTANT, INPUT
from dlplugins.graph.program import Program
from dlplugins.graph.sizes import Size
from dlplugins.graph.spans import VaryingRange, length_of, span
from dlplugins.graph.spec import Spec

SIZED_PARAMETERS = frozenset({"shape", "region", "pattern", "length", "size", "spec"})
"""An operation's parameter may vary only if it has one of these names."""


class Split(NamedTuple):
    skeleton: Hashable
    sizes: tuple[int, ...]
    """The extents of inputs, and the integers in sized parameters, in the order of `resized`."""
    constants: tuple[Params, ...]
    """The contents of the constants outside any body, which a batch's Python may have computed."""


def split(program: Program) -> Split:
    skeleton: list[Hashable] = [program.outputs]
    sizes: list[int] = []
    constants: list[Params] = []
    for op, slots, params, spec in program.instructions:
        if op is INPUT or op is CONSTANT:
            constants += [params[:2]] if params else []
            skeleton.append((op, len(spec[0]), spec[1], spec[2]))
            sizes += spec[0]
            continue
        if op.is_traced_for_shapes:
            op, params = op.closed(program.specs_at(slots), params)
        if params:
            params, found = _split_parameters(params)
            sizes += found
        skeleton.append((op, slots, params))
    return Split(tuple(skeleton), tuple(sizes), tuple(constants))


@lru_cache(maxsize=1024)
def _split_parameters(params: Params) -> tuple[Params, list[int]]:
    sizes: list[int] = []

    def blank(value: object) -> object:
        if isinstance(value, Program):
            inner = split(value)
            sizes.extend(inner.sizes)
            return inner.skeleton, inner.constants
        if isinstance(value, range | VaryingRange):
            sizes.extend((value.start, length_of(cast(range, value))))
            return "range", value.step
        if isinstance(value, tuple):
            return tuple(map(blank, value))
        if not isinstance(value, int | Size):
            return value
        sizes.append(value)
        return int

    return tuple((name, blank(x) if _is_sized(name, x) else x) for name, x in params), sizes


def _is_sized(name: str, value: object) -> bool:
    return name in SIZED_PARAMETERS or isinstance(value, Program)


def resized(
    params: Params, take: Callable[[], int], on_body: Callable[[Program], Program]
) -> Params:
    """The parameters, with what `take` gives in place of each of their sizes."""

    def filled_in(value: object) -> object:
        if isinstance(value, Program):
            return on_body(value)
        if isinstance(value, range):
            return span(take(), take(), value.step)
        if isinstance(value, Spec):
            return value._replace(shape=tuple(take() for _ in value.shape))
        if isinstance(value, tuple):
            return tuple(map(filled_in, value))
        return take() if isinstance(value, int) else value

    return tuple((name, filled_in(x) if _is_sized(name, x) else x) for name, x in params)
