"""A model's inputs and outputs: their names, and where each input has its batch axis."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.core.trees import Structure, children, flatten_tree, unflatten_tree
from dlplugins.graph.arrays import snapshot
from dlplugins.graph.node import Node
from dlplugins.graph.spec import Spec, spec_of
from dlplugins.ops.shapes import normal_axis

T = TypeVar("T")
Names = str | Sequence[str] | None


class Input(NamedTuple):
    spec: Spec
    batch_axis: int | None

    def shape_for(self, batch: T) -> tuple[T | int, ...]:
        return tuple(batch if at == self.batch_axis else n for at, n in enumerate(self.spec.shape))


def _is_setting(leaf: object) -> bool:
    """As in a compiled function, these reach the model as they are."""
    return isinstance(leaf, bool | str)


def leaf_names(name: str, structure: Structure) -> Iterator[str]:
    """Each leaf's path, as in `output_1_0`."""
    if structure is None:
        yield name
    else:
        for key, child in zip(structure.keys, structure.children, strict=True):
            yield from leaf_names(f"{name}_{key}", child)


def chosen_names(keyword: str, given: Names, defaults: list[str]) -> list[str]:
    names = defaults if given is None else [given] if isinstance(given, str) else list(given)
    if len(names) != len(defaults) or not all(name and isinstance(name, str) for name in names):
        raise ArgumentError(f"`{keyword}` needs a name for each of {defaults}, not {given!r}.")
    return names


def _axes(given: object, structure: Structure) -> list[object]:
    """One for each leaf. An axis or None stands for all the leaves under it."""
    parts = None if given is None else children(given)
    if parts is None:
        return [given for _ in leaf_names("", structure)]
    if structure is None or parts.keys() != set(structure.keys):
        raise ArgumentError(f"`batch_axes` must follow `example`, but {given!r} does not.")
    pairs = zip(structure.keys, structure.children, strict=True)
    return [axis for key, child in pairs for axis in _axes(parts[key], child)]


def _input(example: object, axis: Any) -> Input:
    spec = example.spec if isinstance(example, Node) else spec_of(snapshot(example))
    is_batched = axis is not None and spec.shape
    return Input(spec, normal_axis(axis, len(spec.shape)) if is_batched else None)


class Signature:
    def __init__(self, example: object, batch_axes: object, names: Names) -> None:
        self._is_spread = isinstance(example, tuple)
        self._leaves, self._structure = flatten_tree(example, lambda x: isinstance(x, list))
        paths, axes = leaf_names("input", self._structure), _axes(batch_axes, self._structure)
        arrays = zip(self._leaves, paths, axes, strict=True)
        found = [(path, _input(x, axis)) for x, path, axis in arrays if not _is_setting(x)]
        self.names = chosen_names("input_names", names, [path for path, _ in found])
        self.inputs = [each for _, each in found]
        named = zip(self.names, self.inputs, strict=True)
        sizes = {name: spec.shape[axis] for name, (spec, axis) in named if axis is not None}
        if len(set(sizes.values())) > 1:
            raise ShapeError(
                f"The inputs must have one batch size, not {sizes}. In `batch_axes`, give each "
                "input's batch axis, or None if it has none."
            )
        self.batch = next(iter(sizes.values()), None)
        """The example's batch size. None if no input has a batch axis."""

    def arguments(self, placeholders: Sequence[Node]) -> tuple[object, ...]:
        given = iter(placeholders)
        leaves = [leaf if _is_setting(leaf) else next(given) for leaf in self._leaves]
        tree = unflatten_tree(self._structure, leaves)
        return tree if self._is_spread else (tree,)
