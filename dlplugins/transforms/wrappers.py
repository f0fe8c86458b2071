"""Recognises the functions that transforms make, which stand for the function or model they wrap."""

from types import FunctionType

from dlplugins.transforms.mapping import vmap
from dlplugins.transforms.recomputing import recompute

_CODES = {transform(print).__code__ for transform in (recompute, vmap)}


def is_wrapper(thing: object) -> bool:
    """Whether a transform made it, or it is a copy of such a function."""
    return isinstance(thing, FunctionType) and thing.__code__ in _CODES
