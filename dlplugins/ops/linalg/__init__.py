"""Linear algebra. Importing it registers the names of `np.linalg`."""

from dlplugins.ops.linalg import (
    determinants,
    factorisations,
    least_squares,
    norms,
    powers,
    solves,
    spectra,
    vectors,
)
from dlplugins.ops.linalg.lapack import Lapack, LinAlgError

__all__ = [
    "Lapack",
    "LinAlgError",
    "determinants",
    "factorisations",
    "least_squares",
    "norms",
    "powers",
    "solves",
    "spectra",
    "vectors",
]
