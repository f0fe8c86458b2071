"""Derivatives as layers, in both modes and to any order."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

from dlplugins.core.errors import DerivativeError, DTypeError, ShapeError
from dlplugins.core.trees import Structure, flatten_tree, map_tree, unflatten_tree
from dlplugins.graph.differentiation import Sweep, active_slots, push_forward
from dlplugins.graph.node import Node
from dlplugins.graph.op import Tangents, Values, as_input, as_node, filled
from dlplugins.graph.op_types import bare, identity
from dlplugins.graph.program import flatten, rebuilt
from dlplugins.graph.spec import Value, is_complex, parts_of, spec_of
from dlplugins.ops import elementwise
from dlplugins.ops.bodies import (
    enclosing_bodies,
    first_layer,
    maker,
    or_zeros,
    values_like,
    values_of,
)
from dlplugins.ops.modes import Running, moving
from dlplugins.ops.scanning import scan
from dlplugins.ops.shapes import broadcast, moveaxis, positions
from dlplugins.transforms.mapping import vmap

_MOST_AT_ONCE = 1 << 22
"""In elements of one value of a batch of passes."""

# For each copy of a node, the one with the same value that the user built.
_Twins = dict[Node, Node]


def _nodes(tree: object, role: str) -> tuple[list[Node], Structure]:
    """A model stands for the dict of its weights."""
    opened = map_tree(lambda x: x.weights() if callable(getattr(x, "weights", None)) else x, tree)
    leaves, structure = flatten_tree(opened)
    for leaf in leaves:
        if not isinstance(leaf, Node):
            raise DerivativeError(
                f"{role} must be made of weights and layers, not {type(leaf).__name__}. "
                "Wrap an array in `hp.constant`, and build with that layer."
            )
    return leaves, structure


def _as_written(roots: list[Node], targets: list[Node]) -> tuple[list[Node], list[Node], _Twins]:
    """Undoes each stabilising rewrite, and each `recompute`, that skipped one of `targets`."""
    originals: _Twins = {}
    while True:
        wanted, nodes = set(targets), flatten(roots).nodes
        _require_not_passed_over(nodes, wanted)
        rewrites = [
            (node, node.written_as[0])
            for node in nodes
            if node.written_as and not wanted.isdisjoint(node.written_as[1])
        ]
        if not rewrites:
            return roots, targets, originals
        # The latest first: what lies above it is copied, and a copy forgets how it was written.
        stable, naive = rewrites[-1]
        if stable.hp is not None:
            naive = stable.hp.make_layer(naive.op, naive.operands, naive.params, naive.spec)
        copies = rebuilt(roots + targets, {stable: naive})
        originals |= {copy: originals.get(node, node) for node, copy in copies.items()}
        roots, targets = ([copies.get(node, node) for node in nodes] for nodes in (roots, targets))


def _require_not_passed_over(nodes: Iterable[Node], targets: set[Node]) -> None:
    for skipped in {id(each): each for node in nodes for each in node.passed_over}.values():
        for node in filter(targets.__contains__, skipped):
            raise DerivativeError(
                f"{node.describe() or repr(node)} lies within `recompute` or a stabilised spelling, "
                "so a derivative that was taken through that has no use of it to follow. "
                "Add it to the `wrt` of that first derivative."
            )


def _require_used(roots: Sequence[Node], targets: Iterable[Node], verb: str) -> None:
    """A derivative's result counts as built from whatever was differentiated."""
    missing, seen, pending = dict.fromkeys(targets), set(), list(roots)
    while pending and missing:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            missing.pop(node, None)
            pending += [*node.operands, *node.derived_from]
    if missing:
        name = (node := next(iter(missing))).describe() or repr(node)
        raise DerivativeError(f"The layer was not built from {name}. {verb}")


class _Problem:
    """Some outputs, and the nodes to differentiate them by."""

    def __init__(self, out: object, wrt: object, allow_unused: bool) -> None:
        self.given, self.out_structure = _nodes(out, "What is differentiated")
        targets, self.structure = _nodes(wrt, "`wrt`")
        for node in self.given + targets:
            if node.dtype.kind not in "fc":
                raise DTypeError(
                    f"Only floating-point layers have derivatives, and {node!r} is not one."
                )
        self._like = first_layer(self.given + targets)
        self.roots, self.targets, self._originals = _as_written(self.given, targets)
        for body in enclosing_bodies.get():
            body.derivatives.append((self.roots, self.targets))
        self.program, self._graph, _ = flatten(self.roots)
        slot_of = {node: slot for slot, node in enumerate(self._graph)}
        self.slots = [slot_of.get(target) for target in self.targets]
        self._sources = {slot for slot in self.slots if slot is not None}
        passed = compress(self._graph, active_slots(self.program, self._sources))
        self._passed_over = tuple(node.written_as[1] for node in passed if node.written_as)
        if not allow_unused and None in self.slots:
            _require_used(self.roots, self.targets, "If zero is meant, pass `allow_unused=True`.")

    def _existing(self, slot: int) -> Node:
        """Never a copy, so that the derivative can in turn be differentiated by any layer."""
        node = self._graph[slot]
        return bare(self._originals.get(node, node))

    def pullback(self) -> Callable[[Tangents], list[Value]]:
        sweep = Sweep(self.program, (), self._sources, self._existing)

        def pull(deltas: Tangents) -> list[Value]:
            by_slot = sweep.backward(deltas)
            found = [None if slot is None else by_slot.get(slot) for slot in self.slots]
            return list(map(or_zeros, found, map(spec_of, self.targets)))

        return pull

    def push(self, tangents: Tangents) -> list[Value]:
        seeds: dict[int, Value] = {}
        for slot, tangent in zip(self.slots, tangents, strict=True):
            if slot is not None and tangent is not None:
                seeds[slot] = seeds[slot] + tangent if slot in seeds else tangent
        _, found = push_forward(self.program, (), seeds, self._existing)
        return list(map(or_zeros, found, map(spec_of, self.roots)))

    def layers(self, structure: Structure, values: Values, also: Sequence[Node] = ()) -> object:
        def layer(value: Value) -> Node:
            node = as_node(value)
            result = maker(self._like)(identity, (node,), (), node.spec)
            result.derived_from, result.passed_over = (*self.given, *also), self._passed_over
            return result

        return unflatten_tree(structure, map(layer, values))


def _seeds(given: object, structure: Structure, like: Sequence[Node], role: str) -> list[Node]:
    """A delta or a tangent for each of `like`. A single number stands for an array of it."""
    leaves = [given] if structure is None else values_like(given, structure)
    if leaves is None:
        raise ShapeError(f"`{role}` must have the same structure as what it belongs to.")
    seeds = [bare(as_input(leaf)) for leaf in leaves]
    for seed, node in zip(seeds, like, strict=True):
        if seed.shape not in (node.shape, ()):
            raise ShapeError(f"`{role}` must have the shape {node.shape}, not {seed.shape}.")
    pairs = zip(seeds, like, strict=True)
    return [as_node(broadcast(seed.astype(x.dtype), shape=x.shape)) for seed, x in pairs]


def vjp(out: object, wrt: object, delta: object, *, allow_unused: bool = False) -> Any:
    """Reverse mode: `delta`, shaped like `out`, times the Jacobian. It has the structure of `wrt`."""
    problem = _Problem(out, wrt, allow_unused)
    seeds = _seeds(delta, problem.out_structure, problem.roots, "delta")
    return problem.layers(problem.structure, problem.pullback()(seeds), seeds)


def jvp(out: object, wrt: object, tangent: object, *, allow_unused: bool = False) -> Any:
    """Forward mode: the Jacobian times `tangent`, shaped like `wrt`. It has the structure of `out`."""
    problem = _Problem(out, wrt, allow_unused)
    seeds = _seeds(tangent, problem.structure, problem.targets, "tangent")
    return problem.layers(problem.out_structure, problem.push(seeds), seeds)


def grad(cost: object, wrt: object, *, allow_unused: bool = False) -> Any:
    """The derivative of a scalar by `wrt`: a weight or a layer, or a tree or a model of them."""
    problem = _Problem(cost, wrt, allow_unused)
    if problem.out_structure is not None or problem.given[0].shape:
        raise ShapeError(
            f"`grad` needs a scalar, not {cost!r}. Take its `.sum()`, or use `vjp` or `jacobian`."
        )
    if problem.given[0].dtype.kind == "c":
        raise DTypeError(
            "`grad` needs a real scalar, not a complex one. Take `.real`, or use `vjp`."
        )
    return problem.layers(problem.structure, problem.pullback()([filled(problem.given[0].spec, 1)]))


def _for_each_unit(
    starts: list[Node], at: int, linear: Callable[[Tangents], Values], widest: int
) -> Values:
    """Applies `linear` to each array like `starts[at]` that holds a single 1, and stacks them.

    It takes as many at once as memory allows, where the largest value has `widest` elements.
    """
    like = starts[at]
    place = positions(bare(like), shape=like.shape)

    def along(one: Value) -> tuple[Value, ...]:
        unit = (place == one).astype(like.dtype)
        return tuple(linear([unit if each == at else None for each in range(len(starts))]))

    rounds = -(-like.size * widest // _MOST_AT_ONCE)
    if rounds <= 1:
        stacks = vmap(along)(place.ravel())
    else:
        together = -(-like.size // rounds)
        ones = positions(bare(like), shape=(-(-like.size // together), together))
        _, found = scan(lambda _, some: (None, vmap(along)(some)), None, ones)
        stacks = [x.reshape(ones.size, *x.shape[2:])[: like.size] for x in found]
    return [x.reshape(like.shape + x.shape[1:]) for x in stacks]


def _mode_for(problem: _Problem, asked: str) -> str:
    """Each pass starts from a real unit, so it must start on a side that has no imaginary part."""
    out, wrt = (any(is_complex(x.spec) for x in xs) for xs in (problem.roots, problem.targets))
    if out and wrt:
        raise DTypeError(
            "No one complex matrix is the Jacobian of complex values by complex values. "
            "Take those of `.real` and `.imag`."
        )
    return "forward" if out else "reverse" if wrt else asked


def jacobian(out: object, wrt: object, *, allow_unused: bool = False, mode: str = "reverse") -> Any:
    """Each output's derivative by each input, shaped `out.shape + wrt.shape`.

    It has the structure of `wrt`, within that of `out`. "reverse" mode takes a pass for each
    element of `out`, and "forward" one for each element of `wrt`. Those run as batches.
    """
    if mode not in ("forward", "reverse"):
        raise DerivativeError(f'`mode` must be "forward" or "reverse", not {mode!r}.')
    problem = _Problem(out, wrt, allow_unused)
    mode = _mode_for(problem, mode)
    starts = problem.roots if mode == "reverse" else problem.targets
    linear = problem.pullback() if mode == "reverse" else problem.push
    widest = max(part.size for *_, spec in problem.program.instructions for part in parts_of(spec))
    blocks = [_for_each_unit(starts, at, linear, widest) for at in range(len(starts))]
    if mode == "forward":
        columns = list(zip(blocks, [x.ndim for x in starts], strict=True))
        blocks = [
            [moveaxis(column[row], range(ndim), range(-ndim, 0)) for column, ndim in columns]
            for row in range(len(problem.roots))
        ]
    rows = [problem.layers(problem.structure, row) for row in blocks]
    return unflatten_tree(problem.out_structure, rows)


def hessian(cost: object, wrt: object, *, allow_unused: bool = False) -> Any:
    """The second derivatives of a scalar: the Jacobian of its gradient."""
    return jacobian(grad(cost, wrt, allow_unused=allow_unused), wrt, allow_unused=True)


def stop_gradient(x: object) -> Any:
    """The value of `x`, which may be a tree, with no derivative."""
    leaves, structure = values_of(x)
    return unflatten_tree(structure, map(elementwise.stop_gradient, leaves))


def substitute(layer: object, replacements: Mapping[Any, object]) -> Any:
    """A copy of `layer`, which may be a tree, with some of its weights or layers replaced."""
    roots, structure = _nodes(layer, "What is substituted into")
    roots, targets, _ = _as_written(roots, _nodes(list(replacements), "What is replaced")[0])
    _require_used(roots, targets, "There is nothing to replace.")
    swaps = {}
    for target, value in zip(targets, replacements.values(), strict=True):
        new = as_input(value)
        if new.shape != target.shape:
            raise ShapeError(f"{target!r} cannot be replaced by a value of shape {new.shape}.")
        if new.spec != target.spec:
            new = bare(new).astype(target.dtype)
        swaps[target] = new if target.hp is None else maker(target)(identity, (new,), (), new.spec)
    copies = rebuilt(roots, swaps)
    # The copy of a normalisation is another call of it, and so has leaves of its own.
    leaves = (node.operands[1] for node in copies if node.op is moving and node not in swaps)
    if again := {x: x.again() for x in leaves if type(x) is Running}:
        copies = rebuilt(roots, swaps | again)
    return unflatten_tree(structure, [copies.get(root, root) for root in roots])
