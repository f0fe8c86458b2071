"""Writing one position of a cache costs that position, and is undone if the call then fails."""

import numpy as np
import pytest

from dlplugins import (
    BoundsError,
    State,
    add_update,
    create_shared_variable,
    nn,
    operation,
    symbolic,
)
from dlplugins.backends.cpu.plan import Plan
from dlplugins.graph.cell import atomically
from tests.compiler.guards import guard_pages
from tests.compiler.kernels import calls_of
from tests.helpers import context
from tests.robustness.test_whole_steps import Fault, Fuse
from tests.sizes.support import never_interpreted

SHAPE = (2, 4096, 8)


class InState(nn.Model):
    rows = State(np.zeros(SHAPE))

    def forward(self, at, row):
        self.rows = rows = self.rows.at[:, at].set(row)
        return rows

    def value(self):
        return self.rows


class InVariable:
    def __init__(self):
        self.rows = create_shared_variable(np.zeros(SHAPE))
        self.value = self.rows.get_value

    def __call__(self, at, row):
        add_update(self.rows, rows := self.rows.at[:, at].set(row))
        return rows


class Decoder:
    """Writes a position, and then reads one. `expected` is what the cache should hold."""

    def __init__(self, kind, last=lambda x: x):
        self.hp, self.cache, self.expected = context(machine="native"), kind(), np.zeros(SHAPE)
        cache, gain = self.cache, self.hp.NDArrayWeight(np.full(SHAPE[::2], 2.0))
        self.call = symbolic(lambda at, x, seen: last(cache(at, gain * x)[:, seen])).compile()

    def write(self, at, x, seen):
        found = self.call(np.array(at), np.array(float(x)), np.array(seen))
        self.expected[:, at] = 2 * x
        np.testing.assert_array_equal(found, self.expected[:, seen])

    def assert_intact(self):
        np.testing.assert_array_equal(self.cache.value(), self.expected)


each_kind = pytest.mark.parametrize("kind", [InState, InVariable])


@each_kind
def test_a_write_touches_only_its_position(kind):
    decoder = Decoder(kind)
    before = decoder.cache.value()
    with guard_pages(at_end=True), never_interpreted():
        for step in [(0, 1, 0), (4095, 2, 0), (7, 3, -1), (7, 4, 7)]:
            decoder.write(*step)
    decoder.assert_intact()
    assert not before.any()
    (traced,) = (call.traced for call in calls_of(decoder.hp))
    plan = Plan(traced.program, cells=traced.cells)
    assert len(traced.in_place) == 1
    assert max(plan.work, plan.memory.arena_bytes) < np.prod(SHAPE) / 4


@each_kind
@pytest.mark.parametrize(("at", "seen"), [(3, 4096), (4096, 3)], ids=["read", "write"])
def test_a_bad_index_leaves_the_cache_as_it_was(kind, at, seen):
    decoder = Decoder(kind)
    decoder.write(3, 1, 3)
    with pytest.raises(BoundsError):
        decoder.write(at, 2, seen)
    decoder.assert_intact()
    decoder.write(4, 5, 3)


@each_kind
def test_so_does_an_error_in_python_after_the_write(kind):
    fuse = Fuse(0)
    decoder = Decoder(kind, operation(opaque=True)(lambda x: (fuse(), x)[1]))
    decoder.write(3, 1, 3)
    fuse.nth = next(fuse.calls) + 1
    with pytest.raises(Fault):
        decoder.write(3, 2, 3)
    decoder.assert_intact()
    decoder.write(4, 5, 3)


@each_kind
def test_so_does_a_transaction_that_fails(kind):
    decoder = Decoder(kind)
    decoder.write(3, 1, 3)
    before = decoder.expected.copy()

    def fail():
        decoder.write(3, 2, 3)
        decoder.write(4, 3, 3)
        raise Fault

    with pytest.raises(Fault):
        atomically(fail)
    np.testing.assert_array_equal(decoder.cache.value(), before)
