"""A model's inputs and outputs: their names, and which axes of each input are free."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.core.trees import Structure, children, flatten_tree, unflatten_tree
from dlplugins.graph.arrays import snapshot
from dlplugins.graph.node import Node
from dlplugins.graph.spec import Spec, spec_of
from dlplugins.onnx.axes import BATCH, Point
from dlplugins.ops.shapes import normal_axis

Names = str | Sequence[str] | None
DynamicAxes = Mapping[str, Mapping[int, str]] | None


class Input(NamedTuple):
    spec: Spec
    free: dict[int, str]
    """The name of each free axis."""

    def spec_for(self, point: Point) -> Spec:
        extents = enumerate(self.spec.shape)
        return self.spec._replace(
            shape=tuple(point[self.free[at]] if at in self.free else n for at, n in extents)
        )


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
    return Input(spec, {normal_axis(axis, len(spec.shape)): BATCH} if is_batched else {})


def _name_axes(inputs: dict[str, Input], given: object) -> None:
    if not isinstance(given, Mapping) or not all(isinstance(x, Mapping) for x in given.values()):
        raise ArgumentError(
            '`dynamic_axes` names the free axes of inputs, as in {"tokens": {1: "length"}}, '
            f"not {given!r}."
        )
    for name, axes in given.items():
        if name not in inputs:
            raise ArgumentError(
                f"`dynamic_axes` names {name!r}, but the inputs are {list(inputs)}. "
                "The axes of outputs follow from those."
            )
        spec, free = inputs[name]
        for axis, label in axes.items():
            if not (label and isinstance(label, str)):
                raise ArgumentError(f"Axis {axis} of {name!r} needs a name, not {label!r}.")
            try:
                at = normal_axis(axis, len(spec.shape))
            except ShapeError as error:
                raise ShapeError(f"In `dynamic_axes`, for {name!r}: {error}") from None
            if free.setdefault(at, label) != label:
                raise ArgumentError(
                    f"Axis {axis} of {name!r} cannot be both {free[at]!r} and {label!r}. "
                    "If the input has no batch axis, give None for it in `batch_axes`."
                )


class Signature:
    def __init__(
        self, example: object, batch_axes: object, dynamic_axes: DynamicAxes, names: Names
    ) -> None:
        self._is_spread = isinstance(example, tuple)
        self._leaves, self._structure = flatten_tree(example, lambda x: isinstance(x, list))
        paths, axes = leaf_names("input", self._structure), _axes(batch_axes, self._structure)
        arrays = zip(self._leaves, paths, axes, strict=True)
        found = [(path, _input(x, axis)) for x, path, axis in arrays if not _is_setting(x)]
        self.names = chosen_names("input_names", names, [path for path, _ in found])
        self.inputs = [each for _, each in found]
        named = list(zip(self.names, self.inputs, strict=True))
        _name_axes(dict(named), {} if dynamic_axes is None else dynamic_axes)
        self.places: dict[str, tuple[str, int]] = {}
        """For each free axis, an input that has it, and where."""
        extents: dict[str, dict[str, int]] = {}
        for name, (spec, free) in named:
            for axis, label in free.items():
                self.places.setdefault(label, (name, axis))
                extents.setdefault(label, {})[f"{name}.shape[{axis}]"] = spec.shape[axis]
        for label, sizes in extents.items():
            if len(set(sizes.values())) > 1:
                raise ShapeError(
                    f"The inputs must have one batch size, not {sizes}. In `batch_axes`, give each "
                    "input's batch axis, or None if it has none."
                    if label == BATCH
                    else f"The axes named {label!r} must have one extent, not {sizes}."
                )
        self.example: Point = {label: max(*x.values(), 1) for label, x in extents.items()}
        """The example's extent on each free axis."""

    def arguments(self, placeholders: Sequence[Node]) -> tuple[object, ...]:
        given = iter(placeholders)
        leaves = [leaf if _is_setting(leaf) else next(given) for leaf in self._leaves]
        tree = unflatten_tree(self._structure, leaves)
        return tree if self._is_spread else (tree,)
