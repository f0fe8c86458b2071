import numpy as np
import pytest

from dlplugins import Builtins, Factory, symbolic
from dlplugins.backends.cpu import autotune as pacing
from dlplugins.backends.cpu import executable as machine
from dlplugins.backends.cpu.target import host


class Ways:
    """A pacer over two ways that take as long as they are told to, on a clock of their own."""

    def __init__(self, monkeypatch, **seconds):
        self.seconds, self.now, self.taken = seconds, 0.0, []
        monkeypatch.setattr(pacing, "perf_counter", lambda: self.now)
        self.pacer = pacing.ThreadAutotuner(self.way("shared"), self.way("alone"))

    def way(self, name):
        def run(status):
            self.now += self.seconds[name]
            self.taken.append(name)
            return status

        return run

    def mean_seconds(self, runs):
        start, self.taken = self.now, []
        assert [self.pacer.run(n) for n in range(runs)] == list(range(runs))
        assert len(self.taken) == runs
        return (self.now - start) / runs


@pytest.mark.parametrize(("shared", "alone"), [(9, 12), (22, 12), (100, 1600), (10, 10), (0, 0)])
def test_trials_lose_about_one_percent(monkeypatch, shared, alone):
    ways = Ways(monkeypatch, shared=shared * 1e-6, alone=alone * 1e-6)
    assert ways.mean_seconds(100_000) <= 1.02e-6 * min(shared, alone)


def test_the_choice_follows_a_change(monkeypatch):
    ways = Ways(monkeypatch, shared=9e-6, alone=12e-6)
    for shared in (22e-6, 9e-6, 22e-6):
        ways.seconds["shared"] = shared
        ways.mean_seconds(5000)
        assert ways.mean_seconds(5000) < 1.02 * min(shared, 12e-6)


def test_a_long_plan_is_never_tried_alone(monkeypatch):
    ways = Ways(monkeypatch, shared=0.01, alone=0.02)
    ways.mean_seconds(2000)
    assert set(ways.taken) == {"shared"}


@pytest.mark.skipif(host().threads == 1, reason="needs two threads")
def test_both_ways_give_the_same_bits(monkeypatch):
    taken = []

    class Alternating:
        def __init__(self, *ways):
            self.ways = ways

        def run(self, arrays):
            taken.append(len(taken) % 2)
            return self.ways[taken[-1]](arrays)

    monkeypatch.setattr(machine, "ThreadAutotuner", Alternating)
    model = Factory(Builtins).new(seed=0, machine="native").Dense(67, 131)
    function = symbolic(lambda x: np.tanh(model(x))).compile()
    for x in np.random.default_rng(0).normal(size=(3, 250, 67)).astype(np.float32):
        shared, alone = function(x), function(x)
        assert shared.tobytes() == alone.tobytes()
        expected = np.tanh(x @ model.weight.data + model.bias.data)
        np.testing.assert_allclose(alone, expected, atol=1e-5)
    assert taken == [0, 1] * 3
