"""Tells which `Size` a number is, from its value in each trace."""

from collections.abc import Iterator, Sequence
from itertools import combinations, combinations_with_replacement

from dlplugins.graph.sizes import Size
from dlplugins.onnx.axes import FreeAxes, Point

Column = tuple[int, ...]


class KnownSizes:
    """Those that shape inference and the model's own arithmetic have produced so far."""

    def __init__(self, env: FreeAxes, points: Sequence[Point]) -> None:
        self.env, self.points = env, points
        self.by_column: dict[Column, int] = {}
        self.doubts: dict[tuple[int, int], None] = {}
        """Pairs that differ as formulas, but in no trace. One may be taken for the other."""
        self._columns: dict[int, Column] = {}
        self.add(*env.variables, *env.extents.values())

    def column(self, size: int) -> Column:
        if size not in self._columns:
            self._columns[size] = tuple(self.env.at(size, point) for point in self.points)
        return self._columns[size]

    def add(self, *sizes: int) -> None:
        for size in sizes:
            if isinstance(size, Size):
                column = self.column(size)
                self._doubt(self.exactly(column), size)
                self.by_column[column] = size

    def _doubt(self, one: int | None, other: int) -> None:
        if one is not None and one != other:
            self.doubts[one, other] = None

    def exactly(self, column: Column) -> int | None:
        return column[0] if len(set(column)) == 1 else self.by_column.get(column)

    def candidates(self) -> Iterator[int]:
        """Each that varies, and then their products and sums."""
        sizes = [size for column, size in self.by_column.items() if len(set(column)) > 1]
        yield from sizes
        yield from (a * b for a, b in combinations_with_replacement(sizes, 2))
        yield from (a + b for a, b in combinations(sizes, 2))

    def find(self, column: Column) -> int | None:
        """The framework's own Python also scales and shifts extents, as `np.pad` does."""
        if (found := self.exactly(column)) is not None:
            return found
        for size in self.candidates():
            own = self.column(size)
            if rise := max(own) - own[0] or min(own) - own[0]:
                scale = (column[own.index(own[0] + rise)] - column[0]) // rise
                shift = column[0] - scale * own[0]
                if all(scale * x + shift == y for x, y in zip(own, column, strict=True)):
                    self.add(found := size * scale + shift)
                    return found
        return None
