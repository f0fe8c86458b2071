"""Operations by family. Importing a family registers its NumPy names."""

from dlplugins.ops import (
    arranging,
    assignment,
    complex_functions,
    complex_rules,
    einsum,
    fourier,
    linalg,
    stabilising,
    statistics,
    ufuncs,
)

__all__ = [
    "arranging",
    "assignment",
    "complex_functions",
    "complex_rules",
    "einsum",
    "fourier",
    "linalg",
    "stabilising",
    "statistics",
    "ufuncs",
]
