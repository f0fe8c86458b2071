"""The special functions' worst errors against mpmath: `python -m tests.ops.special_errors`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from mpmath import mp

from dlplugins import special
from tests.helpers import context, natively


class Case(NamedTuple):
    function: Callable
    exact: Callable
    operands: tuple
    """For each, a function of a generator, a count and the dtype's limits."""
    ulps: float
    floor: float = 0
    """A smaller result is held to the ulps of this. Beside some zeros, the error is absolute."""


def mixed(*parts):
    return lambda rng, n, limits: rng.permutation(
        np.concatenate([part(rng, n // len(parts) + 1, limits) for part in parts])
    )[:n]


def even(low, high):
    return lambda rng, n, limits: rng.uniform(low, high, n)


def scales(low=None, high=None, sign=1, about=0):
    def make(rng, n, limits):
        ends = np.log([low or float(limits.tiny), high or float(limits.max)])
        return about + sign * np.exp(rng.uniform(*ends, n))

    return make


def beside(*points):
    return mixed(*(scales(1e-6, 0.3, sign, point) for point in points for sign in (1, -1)))


def inverse_erfc(y):
    if y > 1e-5:
        return mp.erfinv(1 - y)
    return mp.findroot(lambda x: mp.log(mp.erfc(x) / y), mp.sqrt(-mp.log(y)))


def polygamma(order, x):
    if x > 0:
        return mp.psi(order, x)
    periodic = mp.diff(lambda t: mp.pi * mp.cot(mp.pi * t), x - mp.nint(x), order)
    return (-1) ** order * mp.psi(order, 1 - x) - periodic


def gammaln(x):
    return mp.loggamma(x).real


def betaln(a, b):
    with mp.workdps(70):
        return gammaln(a) + gammaln(b) - gammaln(a + b)


def log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


POSITIVE = mixed(even(0, 3), even(0, 12), scales(1e-3, 1e4), scales())
NEGATIVE = mixed(even(-12, 0), scales(1e-9, 1e5, -1), beside(-1, -4))
REAL = mixed(even(-3, 3), even(-40, 40), scales(None, 1e12), scales(None, 1e12, -1))
SHAPES = mixed(even(0, 12), scales(1e-3, 1e4), scales(1e-20, 1e20))
UNIT = mixed(even(0, 1), scales(None, 1), scales(1e-15, 1, -1, 1), beside(0.5))

CASES = {
    "gammaln": Case(special.gammaln, gammaln, (mixed(POSITIVE, beside(1, 2)),), 8),
    "gammaln below 0": Case(special.gammaln, gammaln, (NEGATIVE,), 8, 8),
    "digamma": Case(special.digamma, mp.digamma, (mixed(POSITIVE, beside(1.4616321449)),), 8),
    "digamma below 0": Case(special.digamma, mp.digamma, (NEGATIVE,), 8, 2),
    **{
        f"polygamma {n}{side}": Case(
            partial(special.polygamma, n), partial(polygamma, n), (points,), ulps, floor
        )
        for n in (1, 2, 5)
        for side, points, ulps, floor in [
            ("", POSITIVE, 4 + 2 * n, 0),
            (" below 0", NEGATIVE, 8 * n + 8, 1),
        ]
    },
    "betaln": Case(special.betaln, betaln, (SHAPES, SHAPES), 8, 16),
    # Beside a pole of the sum, its rounding is magnified.
    "betaln below 0": Case(special.betaln, betaln, (even(-9, 0), even(-9, 30)), 256, 16),
    "erf": Case(special.erf, mp.erf, (REAL,), 4),
    "erfc": Case(special.erfc, mp.erfc, (REAL,), 8),
    "erfcx": Case(special.erfcx, lambda x: mp.erfc(x) * mp.exp(x * x), (REAL,), 8),
    "ndtr": Case(special.ndtr, mp.ncdf, (REAL,), 8),
    "log_ndtr": Case(special.log_ndtr, log_ndtr, (REAL,), 8),
    "erfinv": Case(special.erfinv, mp.erfinv, (mixed(UNIT, even(-1, 0)),), 8),
    "erfcinv": Case(special.erfcinv, inverse_erfc, (mixed(UNIT, even(1, 2)),), 8),
    "ndtri": Case(special.ndtri, lambda p: -mp.sqrt(2) * inverse_erfc(2 * p), (UNIT,), 10),
    "expit": Case(special.expit, lambda x: 1 / (1 + mp.exp(-x)), (REAL,), 4),
    "log_expit": Case(special.log_expit, lambda x: -mp.log1p(mp.exp(-x)), (REAL,), 4),
    "logit": Case(special.logit, lambda p: mp.log(p) - mp.log(1 - p), (UNIT,), 4),
    "xlogy": Case(special.xlogy, lambda x, y: x * mp.log(y), (REAL, POSITIVE), 4),
    "xlog1py": Case(special.xlog1py, lambda x, y: x * mp.log1p(y), (REAL, POSITIVE), 4),
    "i0e": Case(special.i0e, lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), (REAL,), 8),
    "i1e": Case(special.i1e, lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), (REAL,), 8),
}


def worst_error(case, dtype, count):
    """In ulps, on either machine."""
    rng, limits, hp = np.random.default_rng(0), np.finfo(dtype), context(machine="numpy")
    arrays = [make(rng, count, limits).astype(dtype) for make in case.operands]
    is_pole = (arrays[0] <= 0) & (arrays[0] == np.rint(arrays[0]))
    arrays = [x[~is_pole] for x in arrays]
    layer = case.function(*map(hp.constant, arrays))
    found = [layer.predict(), natively(hp, layer)]
    with mp.workdps(50), np.errstate(all="ignore"):
        exact = [case.exact(*map(mp.mpf, each)) for each in np.transpose(arrays).tolist()]
        rounded = np.array(list(map(float, exact))).astype(dtype)
        finite = np.isfinite(rounded)
        ulp = np.spacing(np.maximum(abs(rounded), dtype(max(case.floor, limits.tiny))))
        for values in found:
            np.testing.assert_array_equal(values[~finite], rounded[~finite], strict=True)
            assert np.isfinite(values[finite]).all()
        return max(
            float(abs(float(values[at]) - exact[at]) / float(ulp[at]))
            for values in found
            for at in np.flatnonzero(finite)
        )


if __name__ == "__main__":
    for name, case in CASES.items():
        errors = (worst_error(case, dtype, 4000) for dtype in (np.float32, np.float64))
        print(f"{name:20}", *(f"{each:8.1f}" for each in errors), flush=True)
