"""The routine of `ops/linalg/native_eigh.py`: Householder's reduction, and then implicit QL.

The matrix stays in one core's cache, and is held whole, so that every loop runs along its rows.
The tridiagonal matrix is in float64, where no square of a float32 underflows.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from dlplugins.backends.llvm.builder import Function, Module
from dlplugins.backends.llvm.numbers import Place, Term, Variable
from dlplugins.graph.spec import Spec
from dlplugins.ops.linalg.native_eigh import SPARE_ROWS

_MOST_SWEEPS = 30
"""For each eigenvalue, on average, as in LAPACK."""
_NEGLIGIBLE = 1e-280
"""A square in float64."""


def emit_eigensolver(module: Module, specs: Sequence[Spec], vector_bytes: int) -> str:
    code = Function(module, ["ptr noalias"] * len(specs), is_inner=True)
    solver = _Solver(code, specs, vector_bytes)
    solver.reduce()
    if solver.columns:
        solver.gather_reflections()
    solver.diagonalise()
    code.do("ret void")
    return module.define(code)


class _Solver:
    def __init__(self, code: Function, specs: Sequence[Spec], vector_bytes: int) -> None:
        self.code, (self.side, self.stride), dtype = code, specs[0].shape, specs[0].dtype
        self.columns, self.z_stride = specs[1].size, specs[4].shape[1]
        self.limits = limits = np.finfo(dtype)
        # Far enough above underflow for a product of three entries.
        self.least_square = max(float(limits.tiny / limits.eps), 1e-100)
        self.zero, self.wide = Term(code, "0", "i64"), Term(code, "0.0", "double")
        self.number = Term(code, "0.0", "float" if dtype.itemsize == 4 else "double")
        self.lanes = min(vector_bytes // dtype.itemsize, self.stride & -self.stride)
        self.vector = Term(code, "zeroinitializer", self.number.kind, self.lanes)
        given, places, work, bands, vectors = code.parameters
        self.places = Place(places, self.zero)
        self.given, self.a, self.z = (Place(x, self.number) for x in (given, work, vectors))
        self.d, self.e = Place(bands, self.wide), Place(bands, self.wide) + self.side
        self.spare = self.a + self.side * self.stride
        self.v, self.w, self.p, self.taus = (
            self.spare + n * self.stride for n in range(SPARE_ROWS)
        )
        # A pass holds three rows' worth of this many vectors in registers.
        self.together = 4 if vector_bytes == 64 else 2

    def _vectors(self, place: Place) -> Place:
        return Place(place.pointer, self.vector)

    @contextmanager
    def _loop(self, count: Term | int, step: int = 1) -> Iterator[Term]:
        with self.code.loop(count.name if isinstance(count, Term) else count) as counter:
            yield Term(self.code, counter, "i64") * step

    @contextmanager
    def _along(self, length: Term | int) -> Iterator[Term]:
        """The start of each vector that holds any of that many elements."""
        with self._loop((self.zero + length + (self.lanes - 1)) / self.lanes, self.lanes) as at:
            yield at

    def _dot(self, x: Place, y: Place, length: Term) -> Term:
        total = Variable(self.vector)
        with self._along(length) as at:
            total.set(total() + self._vectors(x)[at] * self._vectors(y)[at])
        return total().total()

    def _pass(
        self, matrix: Place, rows: Term, columns: Term, terms: list[tuple[Place, Place]], u: Place
    ) -> None:
        """Subtracts the outer product of each pair of `terms`, and then sets `p = u @ matrix`."""
        lanes, count = self.lanes, (columns + (self.lanes - 1)) / self.lanes
        done, stride = self.zero, self.z_stride if matrix is self.z else self.stride
        for width in (n for n in (4, 2, 1) if n <= self.together and n * lanes <= stride):
            turns = (count - done) / width
            with self._loop(turns, width) as turn:
                starts = [(done + turn + n) * lanes for n in range(width)]
                held = [[self._vectors(y)[at] for at in starts] for _, y in terms]
                sums = [Variable(self.vector) for _ in starts]
                with self._loop(rows) as r:
                    row, scale = self._vectors(matrix + r * stride), self.vector.like(u[r])
                    scales = [self.vector.like(x[r]) for x, _ in terms]
                    for n, at in enumerate(starts):
                        value = row[at]
                        for factor, own in zip(scales, held, strict=True):
                            value = value - factor * own[n]
                        row[at] = value
                        sums[n].set(sums[n]() + value * scale)
                for at, total in zip(starts, sums, strict=True):
                    self._vectors(self.p)[at] = total()
            done = done + turns * width

    def reduce(self) -> None:
        """From the last row up. Each row then holds its reflection, which is 0 from the diagonal on.

        `v` and `w` are the change by the last reflection, which is made in the next one's pass.
        """
        v, w, p = map(self._vectors, (self.v, self.w, self.p))
        with self._along(self.side * self.stride) as at:
            self._vectors(self.a)[at] = self._vectors(self.given)[at]
        with self._along(SPARE_ROWS * self.stride) as at:
            self._vectors(self.spare)[at] = 0
        self.e[self.side - 1] = 0
        with self._loop(self.side) as turn:
            i = self.zero + (self.side - 1) - turn
            u = self.a + i * self.stride
            row, v_i, w_i = self._vectors(u), self.v[i], self.w[i]
            with self._along(i + 1) as at:
                row[at] = row[at] - w[at] * v_i - v[at] * w_i
            self.d[i] = u[i]
            with self.code.when((i > 0).name):
                tau = self._reflection(u, i)
                self._pass(self.a, i, i, [(self.v, self.w), (self.w, self.v)], u)
                shift = self._dot(self.p, u, i) * tau * tau * 0.5
                with self._along(i) as at:
                    v[at], w[at] = row[at], p[at] * tau - row[at] * shift

    def _reflection(self, u: Place, i: Term) -> Term:
        """Makes `u` of row `i`, so that `1 - tau * outer(u, u)` leaves one entry before the diagonal."""
        last = u[i - 1]
        with self._loop(self.zero + (self.stride + 1) - i) as at:
            u[at + i - 1] = 0
        rest = self._dot(u, u, i)
        is_needed = rest > self.least_square
        norm = (rest + last * last).call("sqrt").call("copysign", last)
        scale = is_needed.choose(self.number.like(1) / (last + norm), 0)
        with self._along(i) as at:
            self._vectors(u)[at] = self._vectors(u)[at] * scale
        u[i - 1], self.e[i - 1] = 1, is_needed.choose(norm * -1, last)
        self.taus[i] = tau = is_needed.choose((last + norm) / norm, 0)
        return tau

    def gather_reflections(self) -> None:
        """Into `z`, whose rows the rotations then turn into the eigenvectors."""
        with self._along(self.side * self.z_stride) as at:
            self._vectors(self.z)[at] = 0
        with self._loop(self.columns) as at:
            self.z[self.places[at] * self.z_stride + at] = 1
        with self._along(self.stride) as at:
            self._vectors(self.w)[at] = 0
        # Each pass ends one reflection and starts the next. The first and last change nothing.
        with self._loop(self.side) as turn:
            i = self.zero + (self.side - 1) - turn
            before = self.a + (turn > 0).choose(i + 1, i) * self.stride
            rows, u = i + 1, self.a + i * self.stride
            self._pass(self.z, rows, self.zero + self.columns, [(before, self.w)], u)
            with self._along(self.columns) as at:
                self._vectors(self.w)[at] = self._vectors(self.p)[at] * self.taus[i]

    def diagonalise(self) -> None:
        """If it runs out of sweeps, the last element of `e` is left as 1."""
        code, d, e = self.code, self.d, self.e
        left, end = Variable(self.zero + _MOST_SWEEPS * self.side), Variable(self.zero)

        def is_coupled() -> str:
            m = end()
            after = (m < self.side - 1).choose(m + 1, m)
            noise = (d[m] * d[after]).call("fabs") * float(self.limits.eps / 2) ** 2
            return (e[m] * e[m] > noise + self.least_square).name

        with self._loop(self.side) as start:

            def is_unfinished() -> str:
                end.set(start)
                with code.repeated(is_coupled):
                    end.set(end() + 1)
                return ((end() > start) & (left() > 0)).name

            with code.repeated(is_unfinished):
                self._sweep(start, end())
                left.set(left() - 1)
        e[self.side - 1] = (left() > 0).choose(self.wide, 1)

    def _sweep(self, start: Term, end: Term) -> None:
        """With Wilkinson's shift."""
        d, e, one = self.d, self.e, self.wide.like(1)
        half = (d[start + 1] - d[start]) * 0.5
        square = e[start] * e[start]
        root = (half * half + square).call("sqrt").call("copysign", half)
        g = Variable(d[end] - d[start] + square / (half + root))
        sine, cosine, moved = Variable(one), Variable(one), Variable(self.wide)
        with self._rotating(end) as rotate, self._loop(end - start) as turn:
            i = end - 1 - turn
            bulge, b = Variable(sine() * e[i]), cosine() * e[i]
            whole = Variable(bulge() * bulge() + g() * g())
            with self.code.when((whole() < _NEGLIGIBLE).name):
                for variable, value in ((bulge, 0), (g, _NEGLIGIBLE**0.5), (whole, _NEGLIGIBLE)):
                    variable.set(value)
            # Each turn waits for the last, so as little as can be comes after the root.
            f, r, inverse = bulge(), whole().call("sqrt"), one / whole()
            lower = d[i + 1] - moved()
            t = (d[i] - lower) * f + g() * (b * 2)
            sine.set(f * inverse * r)
            cosine.set(g() * inverse * r)
            moved.set(f * t * inverse)
            g.set(g() * t * inverse - b)
            d[i + 1], e[i + 1] = lower + moved(), r
            rotate(i, self.vector.like(cosine()), self.vector.like(sine()))
        d[start], e[start], e[end] = d[start] - moved(), g(), 0

    @contextmanager
    def _rotating(self, end: Term) -> Iterator[Callable[[Term, Term, Term], None]]:
        """For rows `i` and `i + 1` of `z`, from `end` up. The start of their upper row stays in
        registers, since it is the lower one next.
        """
        count = -(-self.columns // self.lanes)
        starts = [n * self.lanes for n in range(min(count, 4 * self.together))]
        last, z = Variable(end * self.z_stride), self._vectors(self.z)
        held = [Variable(z[last() + at]) for at in starts]

        def rotate(i: Term, c: Term, s: Term) -> None:
            last.set(i * self.z_stride)
            rows = z + last()
            for at, lower in zip(starts, held, strict=True):
                x, y = rows[at], lower()
                rows[at + self.z_stride] = s * x + c * y
                lower.set(c * x - s * y)
            with self._loop(count - len(starts), self.lanes) as turn:
                rest = rows + turn + len(starts) * self.lanes
                x, y = rest[0], rest[self.z_stride]
                rest[0], rest[self.z_stride] = c * x - s * y, s * x + c * y

        yield rotate
        for at, lower in zip(starts, held, strict=True):
            z[last() + at] = lower()
