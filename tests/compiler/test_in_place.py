"""Large cells are changed where they lie, and a step that fails still changes nothing."""

import numpy as np
import pytest

from dlplugins import (
    BoundsError,
    GradientAccumulation,
    NonFiniteError,
    nn,
    operation,
    stop_gradient,
    symbolic,
)
from dlplugins.compiler import in_place
from dlplugins.graph.cell import atomically
from plugins_contrib import Adam, ClipByGlobalNorm, LearningRate, Momentum
from tests.compiler.guards import guard_pages
from tests.compiler.kernels import calls_of, cells_in_place, paths_taken
from tests.helpers import assert_close, context, everything
from tests.robustness.test_whole_steps import Fault, Fuse, every_interruption
from tests.sizes.support import assert_shared, never_interpreted

TOKENS, LABELS = np.arange(7) * 3 % 11, np.arange(7) % 3


class Run:
    def __init__(self, plugins=(Adam,), last=lambda x: x, are_in_place=True):
        self.hp = hp = context(*plugins, machine="native", learning_rate=0.01)
        self.model = nn.Sequential(hp.Embedding(11, 17), hp.Dense(17, 19), nn.tanh, hp.Dense(19, 3))
        self.last, self.compiled = last, symbolic(self._step).compile()
        with cells_in_place(are_in_place):
            self.step()
            self.step()
        assert {bool(call.traced.in_place) for call in calls_of(hp)} == {are_in_place}

    def _step(self, tokens, scale, under_root):
        logits = self.last(self.model(tokens))
        bias = self.model[1].bias[0]
        root = np.sqrt(bias - stop_gradient(bias) + under_root)
        return (nn.cross_entropy(logits, LABELS) * scale + root).train()

    def step(self, tokens=TOKENS, scale=1, under_root=1):
        return self.compiled(tokens, np.float32(scale), np.float32(under_root))

    def state(self):
        return {k: np.asarray(x).tobytes() for k, x in everything(self.hp, self.model).items()}


@pytest.fixture(scope="module")
def shared_runs():
    return Run(), Run()


@pytest.fixture
def runs(shared_runs):
    """One to disturb, and one to compare it with. Every test must leave them level."""
    yield shared_runs
    with never_interpreted():
        assert len({each.step() for each in shared_runs}) == 1
    assert shared_runs[0].state() == shared_runs[1].state()


@pytest.mark.parametrize("plugins", [[Adam], [Momentum, ClipByGlobalNorm]])
def test_the_bits_are_those_of_spare_buffers(plugins):
    with guard_pages(at_end=True), never_interpreted():
        assert Run(plugins).state() == Run(plugins, are_in_place=False).state()


def test_a_python_number_in_state_stays_one():
    hp = context(
        LearningRate,
        GradientAccumulation,
        machine="native",
        learning_rate=0.1,
        accumulation_steps=2,
    )
    w = hp.NDArrayWeight(np.ones(3))
    with cells_in_place():
        for _ in range(4):
            (w * w).sum().train()
            assert type(w.window) is type(hp.step) is int


def test_a_large_cell_has_one_buffer_and_its_snapshots_never_change():
    weight = context(Adam, machine="native").NDArrayWeight(np.ones(70_000, np.float32))
    with cells_in_place(), never_interpreted():
        before = weight.data
        for _ in range(3):
            (weight * weight).sum().train()
    (call,) = calls_of(weight.hp)
    large = [cell for cell in call.traced.writes if cell.layout.value.shape]
    assert [cell.buffers[1] is None for cell in large] == [True] * 3
    assert np.all(before == 1)
    assert np.all(weight.data < 1)


@pytest.mark.parametrize(
    ("arguments", "rate", "error"),
    [
        ({"scale": np.nan}, 0.01, NonFiniteError),
        ({"under_root": 0}, 0.01, NonFiniteError),
        ({}, 1e300, NonFiniteError),
        ({"scale": 1e30}, 0.01, NonFiniteError),
        ({"tokens": TOKENS + 5}, 0.01, BoundsError),
    ],
    ids=["loss", "delta", "update", "state", "index"],
)
def test_a_failed_step_changes_nothing(runs, arguments, rate, error):
    run, before = runs[0], runs[0].state()
    run.hp.learning_rate = rate
    with pytest.raises(error):
        run.step(**arguments)
    run.hp.learning_rate = 0.01
    assert run.state() == before


def test_ctrl_c_at_every_moment_leaves_a_whole_step(monkeypatch):
    """One weight is changed in place, and the other by swapping its buffers."""
    monkeypatch.setattr("sys.unraisablehook", lambda unraisable: None)
    monkeypatch.setattr(in_place, "_MOST_SPARE_BYTES", 0)
    monkeypatch.setattr(in_place, "_SPARE_BYTES_WHEN_OVER", 100)
    hp = context(LearningRate, learning_rate=1.0, machine="native")
    large, small = hp.NDArrayWeight(np.zeros(99)), hp.DoubleWeight(0.0)
    step = (small - large.sum()).train
    step()
    step()
    for nth, _ in every_interruption(step):
        assert {*large.data, -small.data} == {hp.step}, nth
        step()
    assert [len(call.traced.in_place) for call in calls_of(hp)] == [1]


def test_a_transaction_holds_steps_back_until_it_ends(runs):
    def steps(run, error=None):
        run.step()
        run.step()
        if error:
            raise error

    before = runs[0].state()
    with cells_in_place(), pytest.raises(Fault):
        atomically(steps, runs[0], Fault)
    assert runs[0].state() == before
    atomically(steps, runs[0])
    steps(runs[1])
    assert runs[0].state() != before


def opaque_identity(fuse):
    same = operation(opaque=True)(lambda x: (fuse(), x)[1])
    return same.backward(lambda delta, out, x: (fuse(), delta)[1])


@pytest.mark.parametrize("nth", [5, 6], ids=["forward", "backward"])
def test_an_error_in_an_opaque_operation_changes_nothing(nth):
    run = Run(last=opaque_identity(Fuse(nth)))
    before, reference = run.state(), Run()
    reference.step()
    expected = everything(reference.hp, reference.model)
    with pytest.raises(Fault):
        run.step()
    assert run.state() == before
    run.step()
    assert_close(everything(run.hp, run.model), expected)


def test_sizes_that_vary():
    def build(hp):
        model = hp.Dense(5, 9)
        return lambda rng, *size: np.tanh(model(rng.normal(size=(*size, 5)))).mean().train()

    with cells_in_place(), paths_taken() as taken:
        assert_shared(build)
    assert "in place" in taken
