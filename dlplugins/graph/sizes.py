"""Sizes that vary: polynomials in a few variables, which stand wherever an extent may.

`==` asks whether two are the same whatever the variables, so code must be right for any values on
the path where they differ. An ordering goes by the hints, and records a guard that each call checks.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar, cast

import numpy as np

from dlplugins.graph.dispatch import IMPLEMENTATIONS

N = TypeVar("N")
# The numbers of the atoms that are multiplied, in order.
Monomial = tuple[int, ...]
Terms = dict[Monomial, int]

SMALLEST_VARIABLE = 2
"""An extent of 0 or 1 is a constant, since it broadcasts and empties."""

if TYPE_CHECKING:
    _Extent = int
else:
    _Extent = object


class NeedsValueError(Exception):
    """Some code needs a plain number for a size, so that size cannot vary."""

    def __init__(self, size: "Size") -> None:
        super().__init__(f"A plain number is needed for the size {size}.")
        self.size = size


class Atom(NamedTuple):
    """A variable, by its number in `left`; or `left // right`, or the larger of the two."""

    kind: str
    left: int
    right: int = 0


class ShapeEnv:
    """The variables of one program, and what has been assumed of them."""

    def __init__(self) -> None:
        self.variables: list[Size] = []
        self.guards: dict[Size, None] = {}
        """Each must be at least 0."""
        self.atoms: list[Atom] = []
        self.hints: list[int] = []
        self.floors: list[int | None] = []
        """For each atom, a number that it is never under."""
        self.results: dict[tuple[object, int, int], int] = {}
        self._sizes: dict[object, Size] = {}

    def variable(self, hint: int) -> "Size":
        """`hint` is the value that heuristics assume."""
        self.variables.append(
            self.atom(Atom("variable", len(self.variables)), hint, SMALLEST_VARIABLE)
        )
        self.variables[-1].number = len(self.variables) - 1
        return self.variables[-1]

    def atom(self, atom: Atom, hint: int, floor: int | None) -> "Size":
        if atom not in self._sizes:
            self.atoms.append(atom)
            self.hints.append(hint)
            self.floors.append(floor)
            made = self.polynomial({(len(self.atoms) - 1,): 1})
            assert isinstance(made, Size)
            self._sizes[atom] = made
        return self._sizes[atom]

    def polynomial(self, terms: Terms) -> int:
        """Equal ones are the same object, and one with no variable is an `int`."""
        key = tuple(sorted(term for term in terms.items() if term[1]))
        if not key or not key[-1][0]:
            return terms.get((), 0)
        if key not in self._sizes:
            self._sizes[key] = Size(self, dict(key))
        return self._sizes[key]


def terms_of(size: int) -> Terms:
    return size.terms if isinstance(size, Size) else {(): int(size)}


def _sum(env: ShapeEnv, a: int, b: int) -> int:
    terms = dict(terms_of(a))
    for monomial, factor in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + factor
    return env.polynomial(terms)


def _product(env: ShapeEnv, a: int, b: int) -> int:
    terms: Counter[Monomial] = Counter()
    for left, factor in terms_of(a).items():
        for right, other in terms_of(b).items():
            terms[tuple(sorted(left + right))] += factor * other
    return env.polynomial(terms)


def _quotient(env: ShapeEnv, a: int, b: int) -> int:
    if isinstance(b, Size):
        quotient, rest = long_division(a, b)
        return b.needs_value() if rest else quotient
    if b < 0:
        return -a // -b
    whole = env.polynomial({each: n // b for each, n in terms_of(a).items()})
    left = {each: n % b for each, n in terms_of(a).items() if n % b}
    if not any(left):
        return whole
    common = math.gcd(b, *(n for each, n in left.items() if each))
    rest, b = env.polynomial({each: n // common for each, n in left.items()}), b // common
    floor = lowest(rest)
    atom = Atom("quotient", rest, b)
    part: int = env.atom(atom, hint(rest) // b, None if floor is None else floor // b)
    return whole + part


def _arithmetic(
    ufunc: np.ufunc, rule: Callable[[ShapeEnv, int, int], int] | None, reflected: bool = False
) -> Callable[["Size", Any], Any]:
    """Between sizes, it gives a size. With anything else, the size takes part as a value."""

    def method(self: "Size", other: Any) -> Any:
        if rule is None or not isinstance(other, int | Size | np.integer):
            return IMPLEMENTATIONS[ufunc](*(self.value(), other)[:: -1 if reflected else 1])
        key: Any = (rule, other, self) if reflected else (rule, self, other)
        result = self.env.results.get(key)
        if result is None:
            result = self.env.results[key] = rule(self.env, *key[1:])
        return result

    return method


def _ordering(ufunc: np.ufunc, margin: Callable[[int, int], int]) -> Callable[["Size", Any], Any]:
    """It holds where `margin` is at least 0."""

    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, int | Size | np.integer):
            return IMPLEMENTATIONS[ufunc](self.value(), other)
        room = margin(self, cast(int, other))
        holds = hint(room) >= 0
        room = room if holds else -room - 1
        if isinstance(room, Size) and not never_above(0, room):
            self.env.guards[room] = None
        return holds

    return method


class Size(_Extent):
    """An integer that each call gives anew. It is true, since it is not always 0."""

    def __init__(self, env: ShapeEnv, terms: Terms) -> None:
        self.env, self.terms = env, terms
        self.number: int | None = None
        """If it is a variable, which."""
        self.hint = sum(n * math.prod(env.hints[x] for x in each) for each, n in terms.items())

    __add__ = __radd__ = _arithmetic(np.add, _sum)
    __mul__ = __rmul__ = _arithmetic(np.multiply, _product)
    __sub__ = _arithmetic(np.subtract, lambda _, a, b: a + b * -1)
    __rsub__ = _arithmetic(np.subtract, lambda _, a, b: a + b * -1, reflected=True)
    __floordiv__ = _arithmetic(np.floor_divide, _quotient)
    __rfloordiv__ = _arithmetic(np.floor_divide, _quotient, reflected=True)
    __mod__ = _arithmetic(np.remainder, lambda _, a, b: a - a // b * b)
    __rmod__ = _arithmetic(np.remainder, lambda _, a, b: a - a // b * b, reflected=True)
    __truediv__, __rtruediv__ = _arithmetic(np.divide, None), _arithmetic(np.divide, None, True)
    __lt__ = _ordering(np.less, lambda a, b: b - a - 1)
    __le__ = _ordering(np.less_equal, lambda a, b: b - a)
    __gt__ = _ordering(np.greater, lambda a, b: a - b - 1)
    __ge__ = _ordering(np.greater_equal, lambda a, b: a - b)

    def __neg__(self) -> int:
        return cast(int, self * -1)

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def value(self) -> Any:
        """As a node, which like a Python integer takes the precision of what it meets."""
        return IMPLEMENTATIONS[Size](self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kw: object) -> Any:
        if method == "__call__" and all(isinstance(x, np.integer | Size) for x in inputs):
            inputs = tuple(x if isinstance(x, Size) else operator.index(x) for x in inputs)  # type: ignore[arg-type]
            if ufunc in _OPERATORS:
                return _OPERATORS[ufunc](*inputs)
        return getattr(ufunc, method)(*(x.value() if x is self else x for x in inputs), **kw)

    def needs_value(self, *_: object, **__: object) -> NoReturn:
        raise NeedsValueError(self)

    __index__ = __int__ = __float__ = __array__ = needs_value

    @cached_property
    def variables(self) -> frozenset[int]:
        """The numbers of those that it depends on."""
        atoms = [self.env.atoms[at] for monomial in self.terms for at in monomial]
        inner = (x.variables for atom in atoms for x in atom[1:] if isinstance(x, Size))
        return frozenset(x.left for x in atoms if x.kind == "variable").union(*inner)

    @cached_property
    def floor(self) -> int | None:
        """With each atom as its own floor plus an excess, no excess may lower the whole."""
        shifted: Counter[Monomial] = Counter()
        for monomial, factor in self.terms.items():
            parts: list[tuple[Monomial, int]] = [((), factor)]
            for at in monomial:
                if (floor := self.env.floors[at]) is None:
                    return None
                parts = [x for each, n in parts for x in ((each, n * floor), ((*each, at), n))]
            for each, n in parts:
                shifted[each] += n
        return shifted[()] if all(n >= 0 for each, n in shifted.items() if each) else None

    def __repr__(self) -> str:
        def name(at: int) -> str:
            kind, left, right = self.env.atoms[at]
            forms = {"variable": "n{}", "quotient": "(({})//{})", "larger": "max({}, {})"}
            return forms[kind].format(left, right)

        products = (
            "*".join([str(n)] * (n != 1 or not each) + list(map(name, each)))
            for each, n in reversed(self.terms.items())
        )
        return "+".join(products).replace("+-", "-")


_OPERATORS: dict[np.ufunc, Callable[..., object]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.equal: operator.is_,
    np.not_equal: operator.is_not,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}


def varies(*sizes: object) -> bool:
    return Size in map(type, sizes)


def sizes_in(held: object) -> Iterator[Size]:
    """Those in tuples at any depth, such as an operation's parameters."""
    if isinstance(held, Size):
        yield held
    elif isinstance(held, tuple):
        for item in held:
            yield from sizes_in(item)


def hint(size: int) -> int:
    """The value to assume in a choice that changes speed alone."""
    return size.hint if isinstance(size, Size) else size


def lowest(size: int) -> int | None:
    return size.floor if isinstance(size, Size) else size


def never_above(size: int, limit: int) -> bool:
    """Whether that is sure. It records no guard."""
    room = lowest(limit - size)
    return room is not None and room >= 0


def usually_within(size: int, limit: int) -> bool:
    """Goes by the hint, and guards only against a size that is far beyond the limit."""
    return hint(size) <= limit and size <= 16 * limit


def larger(a: int, b: int) -> int:
    """Unlike `max`, it records no guard."""
    if never_above(b, a):
        return a
    if never_above(a, b):
        return b
    env = next(each.env for each in (a, b) if isinstance(each, Size))
    floors = [floor for floor in map(lowest, (a, b)) if floor is not None]
    return env.atom(Atom("larger", a, b), max(hint(a), hint(b)), max(floors, default=None))


def smaller(a: int, b: int) -> int:
    return a + b - larger(a, b)


def ceil_div(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor


def long_division(size: int, divisor: int) -> tuple[int, int]:
    """A quotient and what it leaves, as of polynomials. For plain integers it is `divmod`."""
    if not varies(size, divisor):
        return divmod(size, divisor)
    env = next(each.env for each in (size, divisor) if isinstance(each, Size))
    leading, factor = max(terms_of(divisor).items(), key=lambda term: (len(term[0]), term[0]))
    quotient, left = 0, 0
    while size:
        monomial, n = max(terms_of(size).items(), key=lambda term: (len(term[0]), term[0]))
        others = Counter(monomial) - Counter(leading)
        if others.total() + len(leading) == len(monomial):
            times = env.polynomial({tuple(others.elements()): n // factor})
            quotient, size, n = quotient + times, size - times * divisor, n % factor
        term = env.polynomial({monomial: n})
        size, left = size - term, left + term
    return quotient, left


def divides(divisor: int, size: int) -> bool:
    """Whether it does so whatever the variables."""
    return not long_division(size, divisor)[1]


def evaluator(values: Sequence[N], maximum: Callable[[Any, Any], Any] = larger) -> Callable[..., N]:
    """Computes sizes from a value for each variable: integers, arrays, sizes, nodes or registers."""
    atoms: dict[int, Any] = {}

    def atom(env: ShapeEnv, at: int) -> Any:
        waiting = [at]  # Offsets in an arena nest more deeply than Python's calls can.
        while at not in atoms:
            kind, left, right = env.atoms[waiting[-1]]
            terms = (
                each for side in (left, right) if isinstance(side, Size) for each in side.terms
            )
            if unknown := [x for each in terms for x in each if x not in atoms]:
                waiting.append(unknown[0])
            elif kind == "variable":
                atoms[waiting.pop()] = values[left]
            else:
                combine = maximum if kind == "larger" else operator.floordiv
                atoms[waiting.pop()] = combine(value(left), value(right))
        return atoms[at]

    def value(size: int) -> Any:
        if not isinstance(size, Size):
            return size
        if size.number is not None:
            return values[size.number]
        products = (
            reduce(operator.mul, [atom(size.env, at) for at in each] + [n] * (n != 1 or not each))
            for each, n in size.terms.items()
        )
        return reduce(operator.add, products)

    return value
