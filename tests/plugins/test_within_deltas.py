"""What a plugin's `deltas` can ask of the step: draws, Hessian products and linear maps."""

import numpy as np
import pytest

from dlplugins import State, UnsupportedError, Weights, explain, fusible, nn, only_if, watch
from plugins_contrib import LearningRate, SharpnessAware
from tests.helpers import context


class Curving(LearningRate):
    @fusible
    def deltas(self, loss, weights):
        value, deltas = super().deltas(loss, weights)
        return value, self.hessian_product(loss, deltas)


def test_a_hessian_product_by_hand(machine):
    hp = context(Curving, learning_rate=1.0, machine=machine)
    a, b = hp.NDArrayWeight([1.0, 2.0]), hp.DoubleWeight(3.0)
    hp.train({"parts": a * a * b, "linear": 2 * b})
    assert a.data.tolist() == [1 - (6 * 6 + 2 * 7), 2 - (6 * 12 + 4 * 7)]
    assert b.data == 3 - (2 * 6 + 4 * 12)


def test_a_hessian_product_has_the_steps_own_dropout(machine):
    hp = context(Curving, learning_rate=1.0, machine=machine)
    w = hp.NDArrayWeight(np.ones(32))
    dropped = nn.dropout(w, 0.5)
    _, kept = np.sum(dropped**2 / 2).train(aux=dropped)
    assert np.array_equal(1 - w.data, kept**4)


class Noisy(LearningRate):
    noise = State(0.0)

    @fusible
    def deltas(self, loss, weights):
        only_if(
            self.step % 2 == 1, lambda: setattr(self, "noise", self.random.normal((), dtype=float))
        )
        scale = self.random.uniform(())
        value, deltas = super().deltas(loss * scale, weights)
        return value, {weight: delta / scale + self.noise for weight, delta in deltas.items()}


def test_draws_are_values_and_alike_on_both_machines():
    def path(machine):
        w = context(Noisy, learning_rate=1.0, machine=machine).DoubleWeight(0.0)
        assert "update: fused into the step" in explain(2 * w)
        return np.diff([((2 * w).train(), w.data)[1] for _ in range(5)], prepend=0)

    steps = path("native")
    np.testing.assert_allclose(steps, path("numpy"), 1e-6)
    assert steps[0] == pytest.approx(-2)
    assert steps[1] == pytest.approx(steps[2]) != pytest.approx(steps[3])


class Rebuilding(LearningRate):
    """Puts each weight's delta together from its linear maps."""

    @fusible
    def deltas(self, loss, weights):
        with self.linear_maps() as maps:
            value, deltas = super().deltas(loss, weights)
        rebuilt = {weight: 0 for weight in deltas if weight.ndim > 1}
        for use in maps:
            part = use.inputs.T @ use.deltas
            rebuilt[use.weight] += (
                part if use.weight.ndim == 2 else part.T.reshape(use.weight.shape)
            )
        return value, deltas | rebuilt


class InPython(Weights):
    def update(self, deltas):
        super().update(deltas)


@pytest.mark.parametrize("others", [(), (SharpnessAware, InPython)])
def test_linear_maps_add_up_to_the_deltas(machine, others):
    def trained(plugin, machine):
        plugins = (LearningRate, *others, plugin)[: -1 if plugin is None else None]
        hp = context(*plugins, learning_rate=0.1, machine=machine, dtype=np.float64)
        conv, dense = hp.Conv2d(2, 3, (2, 3), stride=2, padding=1), hp.Dense(3, 3)
        head, rng = hp.NDArrayWeight(np.ones((3, 2))), np.random.default_rng(0)
        for rows in (2, 3):
            hidden = dense(np.tanh(dense(conv(rng.normal(size=(rows, 2, 5, 6))))))
            np.sum(np.sin(hidden @ head)).train()
        return np.concatenate([w.data.ravel() for w in (conv.weight, dense.weight, head)])

    np.testing.assert_allclose(trained(Rebuilding, machine), trained(None, "numpy"), 1e-9)


def test_linear_maps_take_no_second_pass(machine, caplog):
    caplog.set_level("DEBUG", "dlplugins.watch")
    hp = context(Rebuilding, learning_rate=0.1, machine=machine)
    dense = hp.Dense(2, 2)
    dense(watch(dense([[1.0, 2.0]]), "hidden")).sum().train()
    assert len(caplog.records) == 2  # One value, and one delta.


def test_they_are_refused_outside_a_step():
    hp = context(LearningRate, learning_rate=1.0)
    w = hp.DoubleWeight(1.0)
    with pytest.raises(UnsupportedError, match="within a step"):
        hp.hessian_product(w * w, {w: 1.0})
