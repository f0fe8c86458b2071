"""Generalises a Program over the sizes that have differed between its runs.

Sizes that were equal in every run are taken to be one, and so are the two sides of a reshape.
Nothing rests on that guess: a run is served only if every one of its sizes is as predicted.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from operator import itemgetter
from typing import cast

import numpy as np
from toolz import unique

from dlplugins.graph.node import Node
from dlplugins.graph.op import CONSTANT, INPUT, OPERATIONS
from dlplugins.graph.program import Instruction, Program
from dlplugins.graph.sizes import (
    SMALLEST_VARIABLE,
    NeedsValueError,
    ShapeEnv,
    Size,
    evaluator,
    lowest,
)
from dlplugins.graph.skeleton import Split, resized
from dlplugins.graph.spec import Bundle, Spec, parts_of

# Sees an instruction and its operands' specs.
_Observer = Callable[[Instruction, list[Spec]], None]
# A variable's number, and what it equals.
_Solution = tuple[int, int]


def _with_sizes(program: Program, sizes: Iterator[int], observe: _Observer) -> Program:
    """Infers every spec again."""
    instructions: list[Instruction] = []
    for op, slots, params, spec in program.instructions:
        operands = [instructions[slot][3] for slot in slots]
        if op is INPUT:
            spec = spec._replace(shape=tuple(next(sizes) for _ in spec.shape))
        else:
            op, params = op.closed(program.specs_at(slots), params)
            params = resized(params, sizes.__next__, lambda x: _with_sizes(x, sizes, observe))
            spec = op.result(tuple(Node(INPUT, (), (), each) for each in operands), params)
        instructions.append((op, slots, params, spec))
        observe(instructions[-1], operands)
    return Program(tuple(instructions), program.outputs)


def _extents(instruction: Instruction) -> list[int]:
    return [extent for part in parts_of(instruction[3]) for extent in part.shape]


class _SolvedError(Exception):
    """Inference starts again, with one variable fewer."""


class Relations:
    """Each of a program's sizes, in as few variables as its samples allow. The last is its own."""

    def __init__(self, program: Program, samples: Sequence[Split]) -> None:
        self.program, self.own = program, samples[-1]
        small = [at for at, size in enumerate(self.own.sizes) if size < SMALLEST_VARIABLE]
        alike = [x for x in samples if all(x.sizes[at] == self.own.sizes[at] for at in small)]
        self.lifted = [len(set(xs)) > 1 for xs in zip(*(x.constants for x in alike), strict=True)]
        """For each constant, whether it has differed, and so becomes an argument."""
        self._env = ShapeEnv()
        self.samples: list[np.ndarray] = []
        """For each variable, its value in each sample."""
        columns = list(zip(*(each.sizes for each in alike), strict=True))
        named = {
            x: self._variable(np.array(x)) if len(set(x)) > 1 else x[0] for x in unique(columns)
        }
        self.sizes: list[int] = [named[column] for column in columns]
        while True:
            self._seen: dict[tuple[int, ...], int] = {}
            self._looked_at: set[int] = set()
            try:
                _with_sizes(program, iter(self.sizes), self._observe)
                return
            except _SolvedError:
                continue
            except NeedsValueError as error:
                self.fix(error.size.variables)
                if not self.variables:
                    raise

    def _variable(self, samples: np.ndarray) -> int:
        self.samples.append(samples)
        return self._env.variable(int(samples[-1]))

    @property
    def variables(self) -> list[int]:
        """The numbers of those that remain."""
        return sorted(set[int]().union(*(x.variables for x in self.sizes if isinstance(x, Size))))

    def fix(self, variables: Collection[int]) -> None:
        """Makes constants of these."""
        for variable in variables:
            self._substitute(variable, int(self.samples[variable][-1]))

    def _substitute(self, variable: int, size: int) -> None:
        values: list[int] = list(self._env.variables)
        values[variable] = size
        self.sizes = list(map(evaluator(values), self.sizes))

    def _observe(self, instruction: Instruction, operands: list[Spec]) -> None:
        if instruction[0] is OPERATIONS["reshape"]:
            self._equate(instruction[3].size - operands[0].size)
        for extent in _extents(instruction):
            if isinstance(extent, Size) and extent not in self._looked_at:
                self._looked_at.add(extent)
                column = tuple(evaluator(self.samples, np.maximum)(extent).tolist())
                twins = (x for x in self.variables if tuple(self.samples[x].tolist()) == column)
                for twin in twins:
                    self._equate(extent - self._env.variables[twin])
                is_constant = len(set(column)) == 1
                self._equate(
                    extent - self._seen.setdefault(column, column[0] if is_constant else extent)
                )

    def _equate(self, difference: int) -> None:
        if isinstance(difference, Size):
            difference = _without_common_factor(difference)
        if isinstance(difference, Size) and (
            found := _solved(difference) or self._refined(difference)
        ):
            self._substitute(*found)
            raise _SolvedError

    def _refined(self, difference: Size) -> _Solution | None:
        """Where `2 * (n // 2)` must be `n`, as in a U-Net, `n` is twice a new variable."""
        atoms = [self._env.atoms[at] for monomial in difference.terms for at in monomial]
        for kind, dividend, divisor in atoms:
            if kind == "quotient" and isinstance(dividend, Size) and len(dividend.variables) == 1:
                (variable,) = dividend.variables
                wholes, rests = np.divmod(self.samples[variable], divisor)
                if len(set(rests)) == 1 and wholes[-1] >= SMALLEST_VARIABLE:
                    return variable, self._variable(wholes) * divisor + int(rests[0])
        return None


def _without_common_factor(size: Size) -> int:
    common, first = math.gcd(*size.terms.values()), next(iter(size.terms))
    shared = next((at for at in first if all(at in each for each in size.terms)), None)
    if shared is None:
        return cast(int, size // common)
    rest = size // size.env.polynomial({(shared,): 1})
    return _without_common_factor(rest) if isinstance(rest, Size) else rest


def _solved(difference: Size) -> _Solution | None:
    """Prefers a solution that is plainly large enough, since more can then be proved of it."""
    found: list[_Solution] = []
    for at in sorted(difference.variables, reverse=True):
        variable = difference.env.variables[at]
        for rest in (variable - difference, variable + difference):
            if not isinstance(rest, Size) or at not in rest.variables:
                found.append((at, rest))
    return max(found, key=lambda pair: (lowest(pair[1]) or 0) >= SMALLEST_VARIABLE, default=None)


class GenericProgram:
    """A program in variables, which serves every run whose sizes fit it."""

    def __init__(self, relations: Relations, hint_for: Callable[[np.ndarray], int]) -> None:
        """`hint_for` takes a variable's value in each sample."""
        self.env, self.origins = ShapeEnv(), relations.variables
        values = [0] * len(relations.samples)
        for at in self.origins:
            values[at] = self.env.variable(hint_for(relations.samples[at]))
        self.sizes: list[int] = list(map(evaluator(values), relations.sizes))
        self.program = _with_sizes(relations.program, iter(self.sizes), _assume_not_empty)
        slots = (at for at, each in enumerate(self.program.instructions) if each[0] is CONSTANT)
        self.lifted = [
            slot for slot, is_lifted in zip(slots, relations.lifted, strict=True) if is_lifted
        ]
        """The slots of the constants that each run gives."""
        pairs = enumerate(zip(relations.own.constants, relations.lifted, strict=True))
        self._constants = {at: constant for at, (constant, is_lifted) in pairs if not is_lifted}
        self._distinct = list(unique(self.sizes))
        order = {size: at for at, size in enumerate(self._distinct)}
        self._spread = itemgetter(*map(order.get, self.sizes), 0, 0)
        self._readings = list(map(self._reading, self.env.variables))

    def _reading(self, variable: Size) -> tuple[int, int, int]:
        """A size that is `scale * variable + shift`: its position, the scale and the shift."""
        (monomial,) = variable.terms
        return next(
            (at, size.terms[monomial], size.terms.get((), 0))
            for at, size in enumerate(self.sizes)
            if isinstance(size, Size) and size.terms.keys() - {()} == {monomial}
        )

    def values_for(self, run: Split) -> list[int] | None:
        """Of the variables, if the run fits. The guards are still to be checked."""
        values = [(run.sizes[at] - shift) // scale for at, scale, shift in self._readings]
        predicted = self._spread([*map(evaluator(values), self._distinct), 0])[:-2]
        is_alike = all(run.constants[at] == constant for at, constant in self._constants.items())
        is_large = all(value >= SMALLEST_VARIABLE for value in values)
        return values if predicted == run.sizes and is_alike and is_large else None

    def guards_hold(self, values: Sequence[int]) -> bool:
        return all(room >= 0 for room in map(evaluator(values), self.env.guards))


def _assume_not_empty(instruction: Instruction, operands: list[Spec]) -> None:
    for extent in _extents(instruction):
        if isinstance(extent, Size) and (lowest(extent) or 0) < 1:
            extent.env.guards[extent - 1] = None


def spec_at(spec: Spec, size_of: Callable[[int], int]) -> Spec:
    if isinstance(spec, Bundle):
        return Bundle(tuple(spec_at(part, size_of) for part in spec.parts))
    return Spec(tuple(map(size_of, spec.shape)), spec.dtype, spec.weak)
