"""Operations by family. Importing a family registers its NumPy names."""

from dlplugins.ops import arranging, assignment, einsum, linalg, stabilising, statistics, ufuncs

__all__ = ["arranging", "assignment", "einsum", "linalg", "stabilising", "statistics", "ufuncs"]
