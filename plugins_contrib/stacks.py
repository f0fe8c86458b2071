"""For optimizers that take a weight as a whole, and so must tell a stack from one weight."""

from typing import Any

import numpy as np

from dlplugins import ShapeError, UnsupportedError, Value, Weights


class Stacks(Weights):
    """Each member of a stack is updated as it would be alone. A weight is a stack along the axes that
    `vmap` or `scan` maps in the loss, that batch a matrix product, or that indexing picks a matrix
    from. Where that is in doubt, a step raises, and `member_axes` must say: `(0,)`, or `()` for none.
    """

    member_axes: tuple[int, ...] | None = None


def member_axes(weight: Any) -> tuple[int, ...]:
    rank = weight.ndim - (weight.is_complex and weight.dtype.kind != "c")
    given = weight.group_settings.get("member_axes", weight.hp.member_axes)
    if given is not None:
        axes = {axis % rank for axis in given if -rank <= axis < rank}
        if len(axes) != len(given):
            raise ShapeError(
                f"`{weight.name}` has {rank} axes, and `member_axes={given}` does not fit."
            )
        return tuple(sorted(axes))
    role = weight.hp.role_of(weight)
    if role.doubt and rank > 1:
        raise UnsupportedError(
            f"The optimizer cannot tell whether `{weight.name}` is a stack of separate weights: "
            f"{role.doubt}. Write `hp.group(weight, member_axes=(0,))` if it is one along its first "
            "axis, or `member_axes=()` if it is not."
        )
    found: tuple[int, ...] = role.member_axes if rank > 1 else ()
    return found


class Stack:
    """A weight during its update, as (*members, *shape). A plain one has no such axes."""

    def __init__(self, weight: Any) -> None:
        self._axes = axes = member_axes(weight)
        self.members = tuple(weight.shape[axis] for axis in axes)
        self.shape = tuple(n for axis, n in enumerate(weight.shape) if axis not in axes)
        self.ndim = len(self.shape) - weight.is_complex

    def in_front(self, x: Any) -> Value:
        moved: Value = (
            np.moveaxis(x, self._axes, tuple(range(len(self._axes)))) if self._axes else x
        )
        return moved

    def as_matrices(self, x: Value) -> Value:
        """Each member as (first axis, the rest)."""
        return self.in_front(x).reshape(*self.members, self.shape[0], -1)

    def as_weight(self, x: Value) -> Value:
        y: Any = x.reshape(self.members + self.shape)
        moved: Value = (
            np.moveaxis(y, tuple(range(len(self._axes))), self._axes) if self._axes else y
        )
        return moved


def norms(x: Value) -> Value:
    """Of each matrix. In float64, where the squares of a large gradient do not overflow."""
    found: Value = np.sqrt(np.sum(np.square(x.astype(float)), (-2, -1), keepdims=True))
    return found
