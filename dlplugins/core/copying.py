"""Deep copies that stay in their context, unless the context is copied with them."""

import copy
from typing import Any, Self, TypeVar

T = TypeVar("T")
Memo = dict[Any, Any]
_STAYING = "dlplugins: within a copy that stays in its context"


def _rebuilt(thing: T, memo: Memo) -> T:
    """What `deepcopy` does for a class with no `__deepcopy__`."""
    return copy._reconstruct(thing, memo, *thing.__reduce_ex__(4))  # type: ignore[attr-defined, no-any-return]


def is_staying(memo: Memo) -> bool:
    return bool(memo.get(_STAYING))


class StaysInContext:
    """A deep copy of it is trained by the same context, with the same settings."""

    def __deepcopy__(self, memo: Memo) -> Self:
        outer, memo[_STAYING] = is_staying(memo), True
        twin = _rebuilt(self, memo)
        memo[_STAYING] = outer
        return twin


class PartOfContext:
    """Copies that stay in their context share it."""

    def __deepcopy__(self, memo: Memo) -> Self:
        return self if is_staying(memo) else _rebuilt(self, memo)


def copy_context(context: T, memo: Memo) -> T:
    """What the same `deepcopy` has already copied within the context moves to the new one."""
    if is_staying(memo):
        return context
    earlier = [each for each in memo.values() if isinstance(each, StaysInContext)]
    twin = _rebuilt(context, memo)
    for each in earlier:
        vars(each).update({name: twin for name, value in vars(each).items() if value is context})
        if vars(type(each)).get("hp") is context:
            object.__setattr__(each, "__class__", getattr(twin, type(each).__name__))
            getattr(each, "_join_context", lambda: None)()
    return twin
