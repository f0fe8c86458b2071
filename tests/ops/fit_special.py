"""Rewrites `dlplugins/ops/coefficients.py`: `python -m tests.ops.fit_special`.

Each fit is the ratio of polynomials of least degree whose relative error is under a quarter of eps.
"""

import subprocess
import sys
from pathlib import Path

from mpmath import mp, mpf

NODES = 72
TARGET = Path(__file__).parents[2] / "dlplugins" / "ops" / "coefficients.py"
HEADER = '''"""Written by tests/ops/fit_special.py, which says what each approximates, and where."""

Coefficients = tuple[float, ...]

FITS: dict[tuple[str, int], tuple[Coefficients, Coefficients]] = {
    # By name and bits: a numerator and a denominator, each from its constant term.
'''


def stirling(square):
    z = 1 / mp.sqrt(square)
    return z * (mp.loggamma(z) - (z - 0.5) * mp.log(z) + z - mp.log(2 * mp.pi) / 2)


def digamma_near(z):
    return z * mp.digamma(z) / (z - mp.findroot(mp.digamma, 1.46))


def digamma_far(square):
    z = 1 / mp.sqrt(square)
    return (mp.log(z) - 1 / (2 * z) - mp.digamma(z)) / square


def cotangent(square):
    r = mp.sqrt(square)
    return r * mp.pi * mp.cot(mp.pi * r) / (0.25 - square)


def erfinv_over_y(w):
    """Where `w = -log(1 - y * y)`."""
    y = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(y) / y


def erfcinv(s):
    """Of `exp(-(s + 2) ** 2)`."""
    return mp.findroot(lambda x: mp.log(mp.erfc(x)) + (s + 2) ** 2, s + 2)


def bessel(order):
    return lambda t: mp.besseli(order, 1 / t) * mp.exp(-1 / t) / mp.sqrt(t)


def polynomial(size):
    return size, 1


def ratio(size):
    return (size + 2) // 2, (size + 1) // 2


def falling(size):
    return size, size + 1


def functions(bits):
    """For each name: the function, its interval, and how many coefficients it has, by size."""
    return {
        "gammaln_near": (lambda z: mp.loggamma(z) / ((z - 1) * (z - 2)), 0.5, 8, ratio),
        "gammaln_far": (stirling, 0, 1 / 64, polynomial),
        "digamma_near": (digamma_near, 0, 8, ratio),
        "digamma_far": (digamma_far, 0, 1 / 64, polynomial),
        "sine": (lambda square: mp.sincpi(mp.sqrt(square)), 0, 0.25, polynomial),
        "cotangent": (cotangent, 0, 0.25, ratio),
        "excess": (lambda u: mp.exp(-u * u) / mp.erfc(u) / mp.sqrt(mp.pi) - u, 0, mp.inf, falling),
        "erfinv_near": (erfinv_over_y, 0, 4, ratio),
        "erfinv_far": (erfcinv, 0.14, {32: 8.2, 64: 25.3}[bits], ratio),
        "i0e_far": (bessel(0), 0, 1 / 8, polynomial),
        "i1e_far": (bessel(1), 0, 1 / 8, polynomial),
    }


def points(low, high, count):
    """On a long interval they crowd towards the low end, where these functions bend most."""
    end = 1 / (1 + 3 / mpf(high - low))
    units = [end * (1 - mp.cospi((k + mpf(0.5)) / count)) / 2 for k in range(count)]
    return [low + 3 * t / (1 - t) for t in units]


def at(coefficients, x):
    return mp.fdot(coefficients, [x**k for k in range(len(coefficients))])


def least_squares(samples, above, below):
    """It makes `P - f Q` small, weighted by the last round's `f Q`, so that the error is relative."""
    denominator = [1]
    for _ in range(1 if below == 1 else 4):
        rows = []
        for x, y in samples:
            weight = 1 / (y * at(denominator, x))
            terms = [x**k for k in range(above)] + [-y * x**k for k in range(1, below)] + [y]
            rows.append([weight * term for term in terms])
        *columns, wanted = zip(*rows, strict=True)
        normal = mp.matrix([[mp.fdot(a, b) for a in columns] for b in columns])
        solved = list(mp.lu_solve(normal, [mp.fdot(a, wanted) for a in columns]))
        numerator, denominator = solved[:above], [1, *solved[above:]]
    return numerator, denominator


def fit(function, low, high, lengths, bits):
    samples, checks = (
        [(x, function(x)) for x in points(low, high, count)] for count in (NODES, 2 * NODES)
    )
    for size in range(2, NODES // 2):
        with mp.workdps(200):
            top, bottom = least_squares(samples, *lengths(size))
        error = max(abs(at(top, x) / at(bottom, x) / y - 1) for x, y in checks)
        if error < {32: 2**-25, 64: 2**-54}[bits]:
            return tuple(map(float, top)), tuple(map(float, bottom))
    raise ArithmeticError(f"No fit from {low} to {high} is close enough.")


if __name__ == "__main__":
    mp.dps = 50
    lines = [
        f"    ({name!r}, {bits}): {fit(*given, bits)},\n"
        for bits in (32, 64)
        for name, given in functions(bits).items()
    ]
    TARGET.write_text(HEADER + "".join(lines) + "}\n")
    subprocess.run([sys.executable, "-m", "ruff", "format", TARGET], check=True)
