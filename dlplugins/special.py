"""Special functions, on layers or plain arrays. SciPy's ufuncs of these names come here too.

Float32 stays float32, also beside a Python number. Anything else is computed in float64.
"""

import math
from typing import Any

import numpy as np

from dlplugins.core.errors import ArgumentError, UnsupportedError
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_value
from dlplugins.graph.op_types import promoted
from dlplugins.graph.scipy_names import implements_scipy
from dlplugins.graph.spec import FLOAT32, FLOAT64, Value, spec_of
from dlplugins.ops import activations, bessel, gamma, gaussian, logarithms, special
from dlplugins.ops.elementwise import cast
from dlplugins.plugins.differentiable import Data, Output

__all__ = [
    "betaln",
    "digamma",
    "erf",
    "erfc",
    "erfcinv",
    "erfcx",
    "erfinv",
    "expit",
    "gammaln",
    "i0e",
    "i1e",
    "log_expit",
    "log_ndtr",
    "logit",
    "ndtr",
    "ndtri",
    "polygamma",
    "psi",
    "xlog1py",
    "xlogy",
]

_HIGHEST_ORDER = 100
"""Not far beyond it, the coefficients of `polygamma` overflow."""


def _real(*given: Data) -> list[Value]:
    values = list(map(as_value, given))
    dtype = FLOAT32 if promoted(*map(spec_of, values)) == FLOAT32 else FLOAT64
    return [cast(each, dtype) for each in values]


@implements_scipy("gammaln")
def gammaln(x: Data, /) -> Output:
    """`log(abs(gamma(x)))`."""
    return gamma.gammaln(*_real(x))


@implements_scipy("psi")
def digamma(x: Data, /) -> Output:
    """The derivative of `gammaln`."""
    return gamma.digamma(*_real(x))


psi = digamma


def polygamma(n: int, x: Data) -> Output:
    """The `n`th derivative of `digamma`. `n` is one plain integer."""
    order = _whole(n, 0, "The order of `polygamma`")
    return gamma.polygamma(*_real(x), order=order) if order else digamma(x)


@implements_scipy("_zeta")
def _zeta(x: object, q: Data, /) -> Output:
    power = _whole(x, 2, "The first argument of `zeta`")
    return polygamma(power - 1, q) * ((-1) ** power / math.factorial(power - 1))


def _whole(given: Any, lowest: int, what: str) -> int:
    if isinstance(given, Node) or np.ndim(given):
        raise UnsupportedError(
            f"{what} must be one plain integer. "
            "In a compiled function, give such an argument through `fixed_args`."
        )
    if given not in range(lowest, _HIGHEST_ORDER + 1):
        raise ArgumentError(
            f"{what} must be a whole number from {lowest} to {_HIGHEST_ORDER}, not {given!r}."
        )
    return int(given)


@implements_scipy("betaln")
def betaln(a: Data, b: Data, /) -> Output:
    """`gammaln(a) + gammaln(b) - gammaln(a + b)`, without the cancellation."""
    return gamma.betaln(*_real(a, b))


@implements_scipy("erf")
def erf(x: Data, /) -> Output:
    """The error function."""
    return special.erf(*_real(x))


@implements_scipy("erfc")
def erfc(x: Data, /) -> Output:
    """`1 - erf(x)`."""
    return gaussian.erfc(*_real(x))


@implements_scipy("erfcx")
def erfcx(x: Data, /) -> Output:
    """`exp(x * x) * erfc(x)`."""
    return gaussian.erfcx(*_real(x))


@implements_scipy("erfinv")
def erfinv(y: Data, /) -> Output:
    """The inverse of `erf`."""
    return gaussian.erfinv(*_real(y))


@implements_scipy("erfcinv")
def erfcinv(y: Data, /) -> Output:
    """The inverse of `erfc`."""
    return gaussian.erfcinv(*_real(y))


@implements_scipy("ndtr")
def ndtr(x: Data, /) -> Output:
    """The distribution function of the standard normal."""
    return gaussian.ndtr(*_real(x))


@implements_scipy("log_ndtr")
def log_ndtr(x: Data, /) -> Output:
    """`log(ndtr(x))`, in both tails."""
    return gaussian.log_ndtr(*_real(x))


@implements_scipy("ndtri")
def ndtri(p: Data, /) -> Output:
    """The inverse of `ndtr`."""
    return gaussian.ndtri(*_real(p))


@implements_scipy("expit")
def expit(x: Data, /) -> Output:
    """`1 / (1 + exp(-x))`."""
    return activations.sigmoid(*_real(x))


@implements_scipy("log_expit")
def log_expit(x: Data, /) -> Output:
    """`log(expit(x))`, in both tails."""
    return -activations.softplus(-_real(x)[0])


@implements_scipy("logit")
def logit(p: Data, /) -> Output:
    """The inverse of `expit`."""
    return logarithms.logit(*_real(p))


@implements_scipy("xlogy")
def xlogy(x: Data, y: Data, /) -> Output:
    """`x * log(y)`, and 0 where `x` is 0."""
    return logarithms.xlogy(*_real(x, y), plus_one=False)


@implements_scipy("xlog1py")
def xlog1py(x: Data, y: Data, /) -> Output:
    """`x * log1p(y)`, and 0 where `x` is 0."""
    return logarithms.xlogy(*_real(x, y), plus_one=True)


@implements_scipy("i0e")
def i0e(x: Data, /) -> Output:
    """The modified Bessel function of order 0, times `exp(-abs(x))`."""
    return bessel.scaled_bessel(*_real(x), order=0)


@implements_scipy("i1e")
def i1e(x: Data, /) -> Output:
    """The modified Bessel function of order 1, times `exp(-abs(x))`."""
    return bessel.i1e(*_real(x))
