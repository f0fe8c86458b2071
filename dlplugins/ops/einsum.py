"""`einsum`, and NumPy's other products, as a chain of contractions."""

import itertools
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from dlplugins.core.errors import ArgumentError, ShapeError, UnsupportedError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.op import as_value
from dlplugins.graph.op_types import Composite, promoted
from dlplugins.graph.spec import Value, spec_of
from dlplugins.ops.elementwise import as_dtype, cast
from dlplugins.ops.products import letters, product
from dlplugins.ops.reductions import total
from dlplugins.ops.shapes import integers, normal_axes, shape_of, transpose

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


class _Labelled(NamedTuple):
    value: Value
    labels: str

    def summed(self, needed: str) -> "_Labelled":
        """With repeated labels made diagonals, and those that are not needed summed away."""
        x, labels = self
        while twice := [label for label in labels if labels.count(label) > 1]:
            first = labels.index(twice[0])
            x = np.diagonal(x, 0, first, labels.index(twice[0], first + 1))
            labels = labels.replace(twice[0], "", 2) + twice[0]
        axes = tuple(axis for axis, label in enumerate(labels) if label not in needed)
        x = cast(total(x, axes=axes, keepdims=False), x.dtype) if axes else x
        return _Labelled(x, "".join(label for label in labels if label in needed))


@Composite
def einsum(*operands: Value, terms: tuple[str, ...], result: str) -> Value:
    extents: dict[str, int] = {}
    for operand, labels in zip(operands, terms, strict=True):
        for label, n in zip(labels, shape_of(operand), strict=True):
            known = extents.setdefault(label, n)
            if n != known and (1 not in (n, known) or labels.count(label) > 1):
                shapes = " and ".join(str(shape_of(each)) for each in operands)
                raise ShapeError(f"The axes of {shapes} do not pair up: {known} is not {n}.")
            extents[label] = known if n == 1 else n
    dtype = promoted(*(spec_of(each)._replace(weak=False) for each in operands))
    pending = list(map(_Labelled, [cast(each, dtype) for each in operands], terms))

    def kept(pair: tuple[int, int]) -> str:
        elsewhere = result + "".join(x.labels for at, x in enumerate(pending) if at not in pair)
        own = pending[pair[0]].labels + pending[pair[1]].labels
        return "".join(label for label in dict.fromkeys(elsewhere) if label in own)

    while len(pending) > 1:
        pairs = itertools.combinations(range(len(pending)), 2)
        pair = min(pairs, key=lambda pair: math.prod(extents[label] for label in kept(pair)))
        needed, (left, right) = kept(pair), (pending[at] for at in pair)
        left, right = left.summed(needed + right.labels), right.summed(needed + left.labels)
        # A summed axis that one side only broadcasts along is summed on the other side alone.
        for label in set(left.labels) & set(right.labels) - set(needed):
            sides = left, right
            if len({side.value.shape[side.labels.index(label)] for side in sides}) > 1:
                left, right = (side.summed(side.labels.replace(label, "")) for side in sides)
        pending = [each for at, each in enumerate(pending) if at not in pair]
        merged = product(left.value, right.value, left.labels, right.labels, needed)
        pending.append(_Labelled(merged, needed))
    x, labels = pending[0].summed(result)
    return transpose(x, axes=tuple(map(labels.index, result)))


@implements(np.einsum)
def _einsum(
    subscripts: object, *operands: object, optimize: object = False, dtype: DTypeLike | None = None
) -> Value:
    """The order of contraction is always chosen, so `optimize` changes nothing but speed in NumPy."""
    if not isinstance(subscripts, str):
        raise UnsupportedError("`einsum` on layers takes its subscripts as a string.")
    values = [as_dtype(each, dtype) for each in operands]
    given, arrow, result = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(values) or not all(map(_TERM.fullmatch, [*terms, result])):
        raise ArgumentError(f"{subscripts!r} are not subscripts for {len(values)} operand(s).")
    shapes = list(map(shape_of, values))
    # Each term, and how many axes its ellipsis stands for.
    spares = [(t, len(s) - len(t.replace("...", ""))) for t, s in zip(terms, shapes, strict=True)]
    if any(spare < 0 or (spare and "..." not in term) for term, spare in spares):
        raise ShapeError(f"{subscripts!r} do not fit the shapes {shapes}.")
    batch = letters(max(spare for _, spare in spares))
    if not arrow:
        result = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    named = result.replace("...", "")
    if len(set(named)) < len(named) or not set(named) <= set(given) or (batch and named == result):
        raise ArgumentError(f"The result of {subscripts!r} repeats, invents or leaves out an axis.")
    expanded = (term.replace("...", batch[len(batch) - spare :]) for term, spare in spares)
    return einsum(*values, terms=tuple(expanded), result=result.replace("...", batch))


@implements(np.tensordot)
def _tensordot(a: object, b: object, axes: int | Iterable[object] = 2) -> Value:
    a, b = as_value(a), as_value(b)
    left, right = shape_of(a), shape_of(b)
    if isinstance(axes, int | np.integer):
        axes = (range(-int(axes), 0), range(int(axes)))
    pairs = zip(axes, (left, right), strict=True)
    mine, theirs = (normal_axes(integers(each, "`axes`"), len(shape)) for each, shape in pairs)
    if [left[axis] for axis in mine] != [right[axis] for axis in theirs]:
        raise ShapeError(f"Cannot contract axes {mine} of {left} with {theirs} of {right}.")
    of_a, of_b = letters(len(left)), list(letters(len(right), start=len(left)))
    for one, other in zip(mine, theirs, strict=True):
        of_b[other] = of_a[one]
    result = "".join(label for label in [*of_a, *of_b] if (label in of_a) != (label in of_b))
    return einsum(a, b, terms=(of_a, "".join(of_b)), result=result)


def _flat(x: object) -> Value:
    return np.ravel(as_value(x))


def _over_last(a: object, b: object, axis_of_b: int) -> Value:
    a, b = as_value(a), as_value(b)
    rank = min(len(shape_of(a)), len(shape_of(b)))
    return _tensordot(a, b, (-1, max(axis_of_b, -len(shape_of(b)))) if rank else 0)


implements(np.dot)(lambda a, b: _over_last(a, b, -2))
implements(np.inner)(lambda a, b, /: _over_last(a, b, -1))
implements(np.outer, np.linalg.outer)(lambda a, b: _tensordot(_flat(a), _flat(b), 0))
implements(np.vdot)(lambda a, b, /: _tensordot(_flat(a), _flat(b), 1))


@implements(np.vecdot)
def _vecdot(a: object, b: object, /) -> Value:
    a, b = as_value(a), as_value(b)
    if shape_of(a)[-1:] != shape_of(b)[-1:]:
        raise ShapeError(f"vecdot cannot pair the last axes of {shape_of(a)} and {shape_of(b)}.")
    return _einsum("...i,...i", a, b)


@implements(np.kron)
def _kron(a: object, b: object) -> Value:
    a, b = as_value(a), as_value(b)
    pairs = list(itertools.zip_longest(np.shape(a)[::-1], np.shape(b)[::-1], fillvalue=1))[::-1]
    left: Value = np.reshape(a, [extent for n, _ in pairs for extent in (n, 1)])
    right = np.reshape(b, [extent for _, m in pairs for extent in (1, m)])
    return (left * right).reshape([n * m for n, m in pairs])
