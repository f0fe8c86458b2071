"""Operations by family. Importing a family registers its NumPy names."""

from dlplugins.ops import elementwise, indexing, products, reductions, shapes

__all__ = ["elementwise", "indexing", "products", "reductions", "shapes"]
