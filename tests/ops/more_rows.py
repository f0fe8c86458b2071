"""The table's rows for special functions, statistics, searching and sliding windows."""

import warnings

import numpy as np
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view

from dlplugins import special
from tests.ops.table import KEYS, ROWS, away_from_zero, between, flags, names, row, whole

__all__ = ["ROWS"]


def scipys(text, *operands):
    functions = [getattr(scipy.special, name) for name in text.split()]
    row(text, lambda *xs: [function(*xs) for function in functions], *operands)


def between_poles(rng):
    return rng.integers(-4, 12, 19) + rng.uniform(0.2, 0.8, 19)


scipys("gammaln digamma", between_poles)
scipys("betaln", between(0.2, 12, (3, 1)), between(0.2, 12, 5))
scipys("erf erfc erfcx ndtr log_ndtr expit log_expit", (19,))
scipys("erfinv erfcinv ndtri logit", between(0.02, 0.98))
scipys("xlogy xlog1py", (3, 1), between(0.2, 3, 5))
scipys("i0e i1e", lambda rng: 5 * away_from_zero(19)(rng))
row(
    "polygamma",
    lambda x: (special.polygamma(2, x), scipy.special.zeta(2, x)),
    between_poles,
    reference=lambda x: [scipy.special.polygamma(n, x).astype(x.dtype) for n in (2, 1)],
)

row(
    "median",
    lambda x: (np.median(x), np.median(x, 1), np.median(x, (0, -1), keepdims=True)),
    (3, 5, 2),
)
row("median of integers", lambda x: (np.median(x, 0), np.median(x[0, 0])), whole(-9, 9, (4, 3)))
row(
    "quantile",
    lambda x: (np.quantile(x, 0.3, 0), np.percentile(x, [[0, 45, 100]], 1, keepdims=True)),
    (4, 19),
)
row("quantile at a layer", lambda x, q: np.quantile(x, q, -1), (2, 7), between(0.1, 0.9, 3))
row(
    "quantile of integers",
    lambda x: (np.quantile(x, 1), np.quantile(x, 0.4), np.percentile(x, 40, method="lower")),
    whole(-9, 9, 9, np.int16),
)

HOLES = np.array([[0, 1, 0, 0, 0], [1, 1, 1, 1, 1], [0, 1, 1, 0, 0], [0, 1, 0, 0, 0]], bool)


def with_holes(name, function):
    """Where every value is NaN so is the result, which finite differences could not check."""

    def call(x):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            found = function(np.where(HOLES, np.nan, x))
        return [np.where(np.isnan(each), 9, each) for each in found]

    row(name, call, HOLES.shape)


for name, function in names("nansum nanprod nanmean nanvar nanstd nanmax nanmin nanmedian"):
    with_holes(name, lambda x, f=function: (f(x), f(x, axis=1, keepdims=True)))
with_holes("running totals without NaN", lambda x: (np.nancumsum(x), np.nancumprod(x, 1)))
with_holes("places without NaN", lambda x: (np.nanargmax(x), np.nanargmin(x[2:], 1)))
with_holes("nanvar with ddof", lambda x: (np.nanvar(x, 1, ddof=3), np.nanstd(x, 0, ddof=1)))
with_holes("nanquantile", lambda x: (np.nanquantile(x, [0.2, 1], 1), np.nanpercentile(x, 30)))
with_holes("median with NaN", lambda x: (np.median(x[2:], 0), np.quantile(x[2:], 0.2, 0)))
row(
    "NaN reductions of integers",
    lambda x: [f(x, 0) for f in (np.nansum, np.nanmean, np.nanmax, np.nanvar, np.nanargmin)],
    whole(-9, 9, dtype=np.int8),
)


def rising(length):
    return lambda rng: np.cumsum(rng.uniform(0.5, 1.5, length)) * 4 / length - 2


for length in (1, 6, 70):
    row(
        f"searchsorted in {length}",
        lambda a, v: [np.searchsorted(a, v, side) for side in ("left", "right")],
        lambda rng, length=length: np.sort(rng.integers(0, 9, length)),
        whole(-1, 11),
    )
    row(
        f"interp in {length}",
        lambda x, xp, fp: (np.interp(2 * x, xp, fp), np.interp(2 * x, xp, fp, -1, fp[0])),
        (3, 5),
        rising(length),
        (length,),
    )
row("searchsorted by a sorter", lambda a: np.searchsorted(a, 0.1, sorter=np.argsort(a)), (9,))
row("interp with a period", lambda x, xp, fp: np.interp(x, xp, fp, period=1.5), (9,), (4,), (4,))
row(
    "meshgrid",
    lambda a, b: (np.meshgrid(a, b, a[0]), np.meshgrid(b, a, indexing="ij", sparse=True)),
    (3,),
    (2, 2),
)
row("cov", lambda x: (np.cov(x), np.cov(x[0]), np.cov(x, x[:, 0], False, True)), (3, 5))
row(
    "cov weighted",
    lambda x, f, a: (np.cov(x, fweights=f), np.cov(x, ddof=2, fweights=f, aweights=a)),
    (3, 5),
    whole(1, 4, 5),
    between(1, 2, 5),
)
row(
    "corrcoef",
    lambda x: (np.corrcoef(x), np.corrcoef(x[0]), np.corrcoef(x[0], x[1], dtype=x.dtype)),
    (3, 5),
)
for mode in ("valid", "same", "full"):
    row(
        f"convolve {mode}",
        lambda a, v, mode=mode: (np.convolve(a, v, mode), np.correlate(v, a, mode)),
        (11,),
        (4,),
    )
row("convolve integers", np.convolve, whole(-9, 9, 3, np.int8), whole(-9, 9, 9, np.int32))
row("convolve booleans", np.convolve, flags(9), flags(3))
row(
    "sliding_window_view",
    lambda x: (sliding_window_view(x, (2, 3)), sliding_window_view(x, (2, 2), (-1, 1))),
    (3, 5),
)
row("long sliding windows", lambda x: [sliding_window_view(x, n, 0) for n in (9, 18)], (20, 2))


def merged(extreme, x, key, values):
    x = x.copy()
    extreme.at(x, key, values)
    return x


for number in (0, 2, 4, 6, 9, 13):
    key = KEYS[number]
    row(
        f"assign extremes {number}",
        lambda x, v, key=key: (x.at[key].max(v), x.at[key].min(v)),
        (3, 4, 5),
        np.zeros((3, 4, 5))[key].shape,
        reference=lambda x, v, key=key: [merged(f, x, key, v) for f in (np.maximum, np.minimum)],
    )
row(
    "assign extremes of integers",
    lambda x, at, v: (x.at[at].max(v), x.at[at].min(v)),
    whole(0, 9, 4, np.uint8),
    whole(-4, 4, 11),
    whole(0, 9, 11, np.uint8),
    reference=lambda x, at, v: [merged(f, x, at, v) for f in (np.maximum, np.minimum)],
)
