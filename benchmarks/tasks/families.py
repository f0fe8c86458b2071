"""Families of operations, each written once for all frameworks."""

from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

Array = Any


class Library(SimpleNamespace):
    """A framework's NumPy-like module, with the functions that it lacks or spells otherwise."""

    def __init__(self, module: ModuleType, **functions: Callable[..., Any]) -> None:
        super().__init__(**vars(module) | functions)


# `x` and `y` are square and standard normal, and `rows` is as many random row numbers as they have.
Family = Callable[[Library, Array, Array, Array], tuple[Array, ...]]
FAMILIES: dict[str, Family] = {}


def family(function: Family) -> Family:
    FAMILIES[function.__name__] = function
    return function


@family
def arithmetic(xp: Library, x: Array, y: Array, rows: Array) -> tuple[Array, ...]:
    return ((x * y - x) / xp.sqrt(xp.square(x) + 1) + xp.abs(x),)


@family
def exp_log(xp: Library, x: Array, y: Array, rows: Array) -> tuple[Array, ...]:
    return (xp.log(xp.exp(x) + 2) + xp.log1p(x * x) + xp.expm1(-x) + xp.logaddexp(x, y),)


@family
def trigonometric(xp: Library, x: Array, y: Array, rows: Array) -> tuple[Array, ...]:
    return (xp.sin(x) + xp.cos(x * y) + xp.tan(x / 8) + xp.arcsin(x / 8) + xp.arctan(x),)


@family
def hyperbolic(xp: Library, x: Array, y: Array, rows: Array) -> tuple[Array, ...]:
    return (xp.tanh(x * y) + xp.sinh(x) + xp.cosh(x / 2) + xp.arcsinh(x),)


@family
def selection(xp: Library, x: Array, y: Array, rows: Array) -> tuple[Array, ...]:
    return (xp.where((x > y) & (y < 1), xp.clip(x, -1, 1), xp.maximum(x, -y)),)


@family
def reductions(xp: Library, x: Array, y: Array, rows: Array) -> tuple[Array, ...]:
    return xp.sum(x, 0), xp.mean(x, 1), xp.amax(x, 1), xp.var(x, 0), xp.sum(x * x)


@family
def running_totals(xp: Library, x: Array, y: Array, rows: Array) -> tuple[Array, ...]:
    return xp.cumsum(x, 0), xp.cumprod(1 + x / 100, 1), xp.diff(x)


@family
def sorting(xp: Library, x: Array, y: Array, rows: Array) -> tuple[Array, ...]:
    return (xp.sort(x),)


@family
def shape(xp: Library, x: Array, y: Array, rows: Array) -> tuple[Array, ...]:
    # Each is a copy in every framework: a mere view would cost PyTorch nothing.
    return x.T.reshape(-1), xp.concatenate([x, y], 1), xp.flip(x, (1,)), xp.roll(x, 3, 0)


@family
def indexing(xp: Library, x: Array, y: Array, rows: Array) -> tuple[Array, ...]:
    return x[rows], x[:, rows], x[rows, rows], x[::2, 1::2] + y[1::2, ::2]


@family
def products(xp: Library, x: Array, y: Array, rows: Array) -> tuple[Array, ...]:
    return x @ y, x @ y[0], xp.outer(x[0], y[0]), xp.einsum("ij,ij->i", x, y)


@family
def linalg(xp: Library, x: Array, y: Array, rows: Array) -> tuple[Array, ...]:
    # A heavy diagonal makes it positive definite, and well conditioned.
    matrix = (x + x.T) / (8 * x.shape[0] ** 0.5) + xp.diag(1 + xp.abs(y[0]))
    return xp.linalg.solve(matrix, y), xp.linalg.cholesky(matrix), xp.linalg.slogdet(matrix)[1]


@family
def softmax(xp: Library, x: Array, y: Array, rows: Array) -> tuple[Array, ...]:
    return xp.softmax(x, -1), xp.log_softmax(x + y, -1), xp.logsumexp(x, 0), xp.softplus(x)


@family
def scan(xp: Library, x: Array, y: Array, rows: Array) -> tuple[Array, ...]:
    def step(carry: Array, row: Array) -> tuple[Array, Array]:
        carry = xp.tanh(carry / 2 + row)
        return carry, carry

    return (xp.scan(step, y[0], x)[1],)
