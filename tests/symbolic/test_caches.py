"""Writing one position of a cache costs that position, and is undone if the call then fails."""

import numpy as np
import pytest

from dlplugins import (
    BoundsError,
    NonFiniteError,
    State,
    add_update,
    at,
    create_shared_variable,
    fusible,
    operation,
    symbolic,
)
from dlplugins.backends.cpu.plan import Plan
from dlplugins.graph.cell import atomically
from plugins_contrib import LearningRate
from tests.compiler.guards import guard_pages
from tests.compiler.kernels import calls_of, work_in
from tests.helpers import context
from tests.robustness.test_whole_steps import Fault, Fuse
from tests.sizes.support import never_interpreted

SHAPE = (2, 4096, 8)


class Decoder:
    """Writes a position, and then reads one. `expected` is what the cache should hold."""

    def __init__(self, last=lambda x: x):
        self.hp, self.expected = context(machine="native"), np.zeros(SHAPE)
        self.cache = cache = create_shared_variable(np.zeros(SHAPE))
        gain = self.hp.NDArrayWeight(np.full(SHAPE[::2], 2.0))

        def decode(at, x, seen):
            add_update(cache, rows := cache.at[:, at].set(gain * x))
            return last(rows[:, seen])

        self.call = symbolic(decode).compile()

    def write(self, at, x, seen):
        found = self.call(np.array(at), np.array(float(x)), np.array(seen))
        self.expected[:, at] = 2 * x
        np.testing.assert_array_equal(found, self.expected[:, seen])

    def assert_intact(self):
        np.testing.assert_array_equal(self.cache.get_value(), self.expected)


def test_a_write_touches_only_its_position():
    decoder = Decoder()
    before = decoder.cache.get_value()
    with guard_pages(at_end=True), never_interpreted():
        for step in [(0, 1, 0), (4095, 2, 0), (7, 3, -1), (7, 4, 7)]:
            decoder.write(*step)
    decoder.assert_intact()
    assert not before.any()
    (traced,) = (call.traced for call in calls_of(decoder.hp))
    plan = Plan(traced.program, cells=traced.cells)
    assert len(traced.in_place) == 1
    assert plan.memory.arena_bytes < np.prod(SHAPE) / 4
    assert work_in(traced.program, cells=traced.cells) < np.prod(SHAPE) / 4


@pytest.mark.parametrize(("at", "seen"), [(3, 4096), (4096, 3)], ids=["read", "write"])
def test_a_bad_index_leaves_the_cache_as_it_was(at, seen):
    decoder = Decoder()
    decoder.write(3, 1, 3)
    with pytest.raises(BoundsError):
        decoder.write(at, 2, seen)
    decoder.assert_intact()
    decoder.write(4, 5, 3)


def test_so_does_an_error_in_python_after_the_write():
    fuse = Fuse(0)
    decoder = Decoder(operation(opaque=True)(lambda x: (fuse(), x)[1]))
    decoder.write(3, 1, 3)
    fuse.nth = next(fuse.calls) + 1
    with pytest.raises(Fault):
        decoder.write(3, 2, 3)
    decoder.assert_intact()
    decoder.write(4, 5, 3)


def test_so_does_a_transaction_that_fails():
    decoder = Decoder()
    decoder.write(3, 1, 3)
    before = decoder.expected.copy()

    def fail():
        decoder.write(3, 2, 3)
        decoder.write(4, 3, 3)
        raise Fault

    with pytest.raises(Fault):
        atomically(fail)
    np.testing.assert_array_equal(decoder.cache.get_value(), before)


class Recent(LearningRate):
    """Keeps each weight's deltas in a ring."""

    class Weight:
        ring, turn = State(np.zeros((4096, 8))), State(0)

    class Optimizer:
        @fusible
        def delta(self):
            weight, delta = self.weight, super().delta()
            weight.ring = at(weight.ring)[weight.turn].set(delta)
            weight.turn = weight.turn + 1
            return delta


def test_a_row_of_state_is_written_in_place_and_put_back_if_the_step_fails(machine):
    hp = context(Recent, learning_rate=1.0, machine=machine)
    weight, expected = hp.NDArrayWeight(np.zeros(8)), np.zeros((4096, 8))
    for turn in range(3):
        (weight * np.full(8, turn + 1.0)).sum().train()
        expected[turn] = turn + 1
    hp.learning_rate = 1e308
    with pytest.raises(NonFiniteError):
        (weight * np.full(8, 9.0)).sum().train()
    np.testing.assert_array_equal(weight.ring, expected)
    for traced in [call.traced for call in calls_of(hp) if call.backend.shares_cells][:1]:
        assert traced.in_place
        assert work_in(traced.program, cells=traced.cells) < expected.size / 4
