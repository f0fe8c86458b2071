"""Operations by family. Importing a family registers its NumPy names."""

from dlplugins.ops import (
    arranging,
    assignment,
    complex_functions,
    complex_rules,
    covariance,
    einsum,
    fourier,
    linalg,
    missing,
    quantiles,
    searching,
    sliding,
    stabilising,
    statistics,
    ufuncs,
)

__all__ = ["arranging", "assignment", "einsum", "linalg", "stabilising", "statistics", "ufuncs"]
__all__ += ["covariance", "missing", "quantiles", "searching", "sliding"]
__all__ += ["complex_functions", "complex_rules", "fourier"]
