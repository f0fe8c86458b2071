"""The special functions over their whole domains, and how SciPy's names reach them."""

import math
import subprocess
import sys

import numpy as np
import pytest
import scipy.special
from mpmath import mp

from dlplugins import ArgumentError, TracingError, UnsupportedError, grad, special, symbolic
from dlplugins.graph.scipy_names import SCIPY_UFUNCS
from tests.helpers import context, natively
from tests.ops.special_errors import CASES, log_ndtr, worst_error

each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])
EDGES = [0.0, -0.0, 0.5, 1, 2, 3, 9, 1e30, -0.5, -1, -2, -3, -9, math.inf, -math.inf, math.nan]
UFUNCS = [getattr(scipy.special, name) for name in SCIPY_UFUNCS if name != "_zeta"]


@each_dtype
@pytest.mark.parametrize("name", CASES)
def test_errors_are_a_few_ulps(name, dtype):
    assert worst_error(CASES[name], dtype, 60) <= CASES[name].ulps


@each_dtype
def test_poles_infinities_and_nan_are_scipys(dtype):
    def calls(x, polygamma):
        found = {f.__name__: f(*(x, x[:, None])[: f.nin]) for f in UFUNCS}
        return found | {n: polygamma(n, x) for n in (0, 1, 2)}

    x, hp = np.array(EDGES, dtype), context(machine="numpy")
    with np.errstate(all="ignore"):
        expected = calls(x.astype(float), scipy.special.polygamma)
    layers = calls(hp.constant(x), special.polygamma)
    for found in (hp.predict(layers), natively(hp, layers)):
        for name, values in expected.items():
            eps = np.finfo(dtype).eps
            wanted = values.astype(dtype)
            np.testing.assert_allclose(found[name], wanted, 99 * eps, 0, True, name, strict=True)


SLOPES = {
    "gammaln": (mp.loggamma, [0.01, 1, 7.9, 8, 300]),
    "log_ndtr": (log_ndtr, [-20, -3, 0, 2, 9]),
    "erfcx": (lambda x: mp.erfc(x) * mp.exp(x * x), [-3, 0, 0.5, 6]),
    "erfinv": (mp.erfinv, [-0.999, 0, 0.4]),
    "i0e": (lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), [-9, 1e-6, 3, 8]),
    "i1e": (lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), [-9, 1e-6, 3, 8]),
}


@pytest.mark.parametrize("name", SLOPES)
def test_derivatives_to_the_fourth_order(name):
    exact, points = SLOPES[name]
    x = context(machine="numpy").constant(np.array(points, float))
    found = getattr(special, name)(x)
    for order in range(1, 5):
        found = grad(found.sum(), x)
        with mp.workdps(25):
            expected = [float(mp.diff(exact, each, order)) for each in points]
        np.testing.assert_allclose(found.predict(), expected, 1e-8, 1e-14)


def test_slopes_keep_their_digits_far_out(hp):
    x = hp.constant(np.float32([-1e4, 1e4]))
    slope = grad(special.log_ndtr(x).sum(), x)
    np.testing.assert_allclose(hp.predict([slope, grad(slope.sum(), x)]), [[1e4, 0], [-1, 0]], 1e-6)
    np.testing.assert_allclose(grad(special.betaln(x[1], 2), x).predict(), [0, -1.9999e-4], 1e-6)


def test_slopes_at_zero(hp):
    x = hp.constant(np.zeros(1))
    results = [special.xlogy(0, x), special.xlog1py(0, x - 1), special.i0e(x), special.i1e(x)]
    assert hp.predict([grad(each.sum(), x)[0] for each in results]) == [0, 0, 0, 0.5]


def test_dtypes_and_plain_data(hp):
    x = hp.constant(np.float32([0.5, 3]))
    assert scipy.special.xlogy(2, x).dtype == scipy.special.betaln(x, 1.5).dtype == np.float32
    assert scipy.special.gammaln(x.astype(np.int8)).dtype == np.float64
    assert special.gammaln(4) == pytest.approx(math.log(6))
    assert special.digamma([0, 1]).tolist() == [-math.inf, pytest.approx(-np.euler_gamma)]
    assert special.polygamma(100, 30) == pytest.approx(scipy.special.polygamma(100, 30), 1e-12)


def test_a_compiled_function_calls_scipys_names(hp):
    one = hp.DoubleWeight(1.0)
    slope = symbolic(lambda x: grad(scipy.special.gammaln(x * one), x)).compile()
    assert [slope(x) for x in (1.0, 2.5)] == pytest.approx(scipy.special.psi([1, 2.5]))


def test_refusals_say_what_to_write(hp):
    x = hp.constant(np.ones(2))
    for call, advice in [
        (lambda: scipy.special.polygamma(1, x), "dlplugins.special.polygamma"),
        (lambda: scipy.special.logsumexp(x), "nn.logsumexp"),
        (lambda: scipy.special.airy(x), "`airy` is not supported"),
        (lambda: special.polygamma([1, 2], x), "one plain integer"),
        (lambda: scipy.special.zeta(x, 2), "one plain integer"),
    ]:
        with pytest.raises(UnsupportedError, match=advice):
            call()
    with pytest.raises(TracingError, match=r"dlplugins\.special\.polygamma"):
        symbolic(lambda x: scipy.special.polygamma(1, x)).compile()(1.0)
    for order in (-1, 0.5, 101):
        with pytest.raises(ArgumentError, match="from 0 to 100"):
            special.polygamma(order, x)


def test_scipy_is_not_needed():
    code = "import sys; sys.modules['scipy'] = None; import dlplugins; dlplugins.special.erfc(1)"
    subprocess.run([sys.executable, "-c", code], check=True)
