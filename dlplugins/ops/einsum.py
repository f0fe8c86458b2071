"""`einsum`, and NumPy's other products, as a chain of contractions."""

import itertools
import math
import re
from typing import Any, NamedTuple

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError, UnsupportedError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.op import as_value
from dlplugins.graph.op_types import Composite, promoted
from dlplugins.graph.spec import Value, spec_of
from dlplugins.ops.elementwise import cast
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
    pending = [
        _Labelled(cast(each, dtype), labels) for each, labels in zip(operands, terms, strict=True)
    ]

    def kept(pair: tuple[int, int]) -> str:
        elsewhere = result + "".join(
            each.labels for at, each in enumerate(pending) if at not in pair
        )
        own = pending[pair[0]].labels + pending[pair[1]].labels
        return "".join(label for label in dict.fromkeys(elsewhere) if label in own)

    while len(pending) > 1:
        pairs = itertools.combinations(range(len(pending)), 2)
        pair = min(pairs, key=lambda pair: math.prod(extents[label] for label in kept(pair)))
        needed, (left, right) = kept(pair), (pending[at] for at in pair)
        left, right = left.summed(needed + right.labels), right.summed(needed + left.labels)
        # A summed axis that one side only broadcasts along is summed on the other side alone.
        for label in set(left.labels) & set(right.labels) - set(needed):
            if (
                left.value.shape[left.labels.index(label)]
                != right.value.shape[right.labels.index(label)]
            ):
                left, right = (
                    side.summed(side.labels.replace(label, "")) for side in (left, right)
                )
        merged = _Labelled(
            product(left.value, right.value, left.labels, right.labels, needed), needed
        )
        pending = [each for at, each in enumerate(pending) if at not in pair] + [merged]
    x, labels = pending[0].summed(result)
    return transpose(x, axes=tuple(map(labels.index, result)))


@implements(np.einsum)
def _einsum(subscripts: Any, *operands: Any, optimize: Any = False, dtype: Any = None) -> Value:
    """The order of contraction is always chosen, so `optimize` changes nothing but speed in NumPy."""
    if not isinstance(subscripts, str):
        raise UnsupportedError("`einsum` on layers takes its subscripts as a string.")
    values = [as_value(each) if dtype is None else cast(as_value(each), dtype) for each in operands]
    given, arrow, result = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(values) or not all(map(_TERM.fullmatch, [*terms, result])):
        raise ArgumentError(f"{subscripts!r} are not subscripts for {len(values)} operand(s).")
    spares = [
        len(shape_of(x)) - len(term.replace("...", ""))
        for x, term in zip(values, terms, strict=True)
    ]
    if any(
        spare < 0 or (spare and "..." not in term)
        for spare, term in zip(spares, terms, strict=True)
    ):
        raise ShapeError(f"{subscripts!r} do not fit the shapes {[shape_of(x) for x in values]}.")
    batch = letters(max(spares))
    if not arrow:
        result = "..." + "".join(
            sorted(each for each in given if each.isalpha() and given.count(each) == 1)
        )
    named = result.replace("...", "")
    if len(set(named)) < len(named) or not set(named) <= set(given) or (batch and named == result):
        raise ArgumentError(f"The result of {subscripts!r} repeats, invents or leaves out an axis.")
    expanded = (
        term.replace("...", batch[len(batch) - spare :])
        for term, spare in zip(terms, spares, strict=True)
    )
    return einsum(*values, terms=tuple(expanded), result=result.replace("...", batch))


@implements(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Value:
    a, b = as_value(a), as_value(b)
    left, right = len(shape_of(a)), len(shape_of(b))
    if isinstance(axes, int | np.integer):
        axes = (range(-int(axes), 0), range(int(axes)))
    mine, theirs = (
        normal_axes(integers(each, "`axes`"), n)
        for each, n in zip(axes, (left, right), strict=True)
    )
    if [shape_of(a)[axis] for axis in mine] != [shape_of(b)[axis] for axis in theirs]:
        raise ShapeError(
            f"Cannot contract axes {mine} of {shape_of(a)} with {theirs} of {shape_of(b)}."
        )
    of_a, of_b = letters(left), list(letters(right, start=left))
    for one, other in zip(mine, theirs, strict=True):
        of_b[other] = of_a[one]
    result = "".join(label for label in [*of_a, *of_b] if (label in of_a) != (label in of_b))
    return einsum(a, b, terms=(of_a, "".join(of_b)), result=result)


def _flat(x: Any) -> Value:
    return np.ravel(as_value(x))


def _over_last(a: Any, b: Any, axis_of_b: int) -> Value:
    a, b = as_value(a), as_value(b)
    rank = min(len(shape_of(a)), len(shape_of(b)))
    return _tensordot(a, b, (-1, max(axis_of_b, -len(shape_of(b)))) if rank else 0)


implements(np.dot)(lambda a, b: _over_last(a, b, -2))
implements(np.inner)(lambda a, b, /: _over_last(a, b, -1))
implements(np.outer, np.linalg.outer)(lambda a, b: _tensordot(_flat(a), _flat(b), 0))
implements(np.vdot)(lambda a, b, /: _tensordot(_flat(a), _flat(b), 1))


@implements(np.vecdot)
def _vecdot(a: Any, b: Any, /) -> Value:
    a, b = as_value(a), as_value(b)
    if shape_of(a)[-1:] != shape_of(b)[-1:]:
        raise ShapeError(f"vecdot cannot pair the last axes of {shape_of(a)} and {shape_of(b)}.")
    return _einsum("...i,...i", a, b)


@implements(np.kron)
def _kron(a: Any, b: Any) -> Value:
    a, b = as_value(a), as_value(b)
    pairs = list(itertools.zip_longest(np.shape(a)[::-1], np.shape(b)[::-1], fillvalue=1))[::-1]
    left = np.reshape(a, [extent for n, _ in pairs for extent in (n, 1)])
    right = np.reshape(b, [extent for _, m in pairs for extent in (1, m)])
    return (left * right).reshape([n * m for n, m in pairs])
