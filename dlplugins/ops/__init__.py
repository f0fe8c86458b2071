"""Operations by family. Importing a family registers its NumPy names."""

from dlplugins.ops import (
    arranging,
    assignment,
    covariance,
    einsum,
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
