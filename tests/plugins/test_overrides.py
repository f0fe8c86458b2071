from pathlib import Path

import numpy as np
import pytest

from dlplugins import (
    BoundsError,
    CompositionError,
    NDArrayWeights,
    State,
    TracingError,
    Training,
    explain,
    fusible,
    nn,
    symbolic,
)
from plugins_contrib import Adam, LearningRate, Momentum
from tests.helpers import assert_close, batch, classifier, context, everything


class FixedRate(NDArrayWeights):
    rate: float

    class NDArrayOptimizer:
        def delta(self):
            return super().delta() * self.hp.rate


class KeepCopies(NDArrayWeights):
    folder: Path

    class NDArrayWeight:
        saves = State(0)

        def backward(self, delta):
            super().backward(delta)
            self.saves += 1
            np.save(self.hp.folder / f"{self.name}-{self.saves}.npy", self.data)


def heavy(mark):
    class Heavy(LearningRate):
        drag: float = 0.9

        class Weight:
            velocity = State()

        class Optimizer:
            @mark
            def delta(self):
                self.weight.velocity = self.hp.drag * self.weight.velocity + super().delta()
                return self.weight.velocity

    return Heavy


def unmarked(method):
    return method


either_mark = pytest.mark.parametrize("mark", [unmarked, fusible])


def trained(plugin, machine, compiled):
    hp = context(plugin, learning_rate=0.1, machine=machine)
    model = classifier(hp)
    step = symbolic(lambda x, y: nn.cross_entropy(model(x), y).train())
    step = step.compile() if compiled else step
    for seed in range(12):
        hp.drag = 0.9 - seed / 100
        step(*batch(seed))
    return everything(hp, model)


@either_mark
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("machine", ["numpy", "native", "auto"])
def test_a_python_optimizer_and_its_fusible_twin_agree(mark, machine, compiled):
    expected = trained(heavy(unmarked), "numpy", compiled=False)
    assert_close(trained(heavy(mark), machine, compiled), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_unmarked_code_runs_at_every_step(machine, compiled, tmp_path):
    hp = context(FixedRate, KeepCopies, rate=0.5, folder=tmp_path, machine=machine)
    w = hp.NDArrayWeight([0.0], name="w")
    step = symbolic(lambda x: (w * x).train())
    step = step.compile() if compiled else step
    for _ in range(3):
        step(np.array([2.0]))
    assert [np.load(tmp_path / f"w-{n}.npy").item() for n in (1, 2, 3)] == [-1, -2, -3]


def test_an_optimizer_is_new_at_each_update_and_sees_real_values(machine):
    seen = []

    class Spy(Momentum):
        class Optimizer:
            stage = "step"

            def delta(self):
                seen.append(self)
                delta = super().delta()
                assert type(delta) is np.ndarray
                return delta

    w = context(Spy, learning_rate=0.5, machine=machine).NDArrayWeight([0.0])
    (w * 2).train(), (w * 3).train()
    assert [(each.weight is w, each.original_delta.item()) for each in seen] == [(1, 2), (1, 3)]


def test_explain_names_what_keeps_the_update_in_python():
    hp = context(FixedRate, rate=0.5)
    assert "FixedRate.NDArrayOptimizer.delta" in explain(hp.NDArrayWeight([0.0]) * 2)


def test_a_fusible_is_traced_again_for_a_setting_but_not_for_a_float(capsys):
    class Signed(LearningRate):
        ascend: bool = False

        class Optimizer:
            @fusible
            def delta(self):
                print("traced")
                return -super().delta() if self.hp.ascend else super().delta()

    hp = context(Signed, learning_rate=1.0, machine="native")
    w = hp.DoubleWeight(0.0)
    w.train()
    assert capsys.readouterr().out
    hp.learning_rate = 2.0
    w.train()
    assert (w.data, capsys.readouterr().out) == (-3, "")
    hp.ascend = True
    w.train()
    assert w.data == -1


def staged(stage, order):
    class Staged:
        class Optimizer:
            def delta(self):
                delta = super().delta()
                order.append(stage)
                return delta

        Optimizer.stage = stage

    return Staged


def test_optimizers_run_by_stage_whatever_their_order():
    order = []
    listed = ["rate", "gradient", "step", "decay", "direction"]
    context(*(staged(stage, order) for stage in listed)).DoubleWeight(0.0).train()
    assert order == ["gradient", "direction", "decay", "rate", "step"]


def test_a_misspelt_stage_is_refused_when_composing():
    with pytest.raises(CompositionError, match="Did you mean `gradient`"):
        context(staged("gradients", []))


def test_no_order_of_plugins_cancels_the_learning_rate():
    class Sign:
        class Optimizer:
            def delta(self):
                return np.sign(super().delta())

    for plugins in ((Sign, LearningRate), (LearningRate, Sign)):
        w = context(*plugins, learning_rate=0.25).DoubleWeight(0.0)
        (w * 7).train()
        assert w.data == -0.25


@either_mark
def test_asking_for_the_delta_twice_advances_state_once(machine, mark):
    class Twice(Adam):
        class Optimizer:
            @mark
            def delta(self):
                return super().delta() + super().delta()

    w = context(Twice, learning_rate=1.0, machine=machine).DoubleWeight(0.0)
    w.train()
    assert (w.adam_updates, w.data) == pytest.approx((1, -2))


@either_mark
def test_state_starts_as_declared_and_never_truncates(machine, mark):
    class Tracks(LearningRate):
        updates = State(0)

        class Weight:
            total = State(0)
            start = State(lambda weight: weight.data)

            @mark
            def backward(self, delta):
                super().backward(delta)
                self.total = self.total + delta
                self.hp.updates += 1

    hp = context(Tracks, learning_rate=1.0, machine=machine)
    w = hp.NDArrayWeight([1.0, 2.0])
    for _ in range(3):
        (w * 0.25).train()
    assert (w.total.tolist(), w.start.tolist(), hp.updates) == ([0.75, 0.75], [1, 2], 3)


@either_mark
def test_update_sees_a_whole_step(machine, mark):
    class Normalise(Training):
        @mark
        def update(self, deltas):
            norm = np.sqrt(sum(np.sum(delta * delta) for delta in deltas.values()))
            super().update({weight: delta / norm for weight, delta in deltas.items()})

    hp = context(LearningRate, Normalise, learning_rate=1.0, machine=machine)
    a, b = hp.DoubleWeight(0.0), hp.DoubleWeight(0.0)
    (3 * a + 4 * b).train()
    assert (a.data, b.data, hp.step) == pytest.approx((-0.6, -0.8, 1))


@either_mark
def test_deltas_can_take_two_passes(machine, mark):
    class LookAhead(Training):
        @mark
        def deltas(self, loss, weights):
            value, first = super().deltas(loss, weights)
            starts = {weight: weight.data for weight in first}
            for weight, delta in first.items():
                weight.data = weight.data + delta
            _, second = super().deltas(loss, weights)
            for weight, start in starts.items():
                weight.data = start
            return value, second

    w = context(LearningRate, LookAhead, learning_rate=0.25, machine=machine).DoubleWeight(1.0)
    assert ((w * w).train(), w.data) == (1, -0.5)


def test_apply_sees_only_the_operators_that_the_user_wrote(machine):
    seen = []

    class Spy:
        def apply(self, op, *operands, **params):
            seen.append(op.name)
            return super().apply(op, *operands, **params)

    w = context(Adam, Spy, machine=machine).DoubleWeight(1.0)
    np.tanh(w * 2).train()
    assert seen == ["multiply", "tanh"]


def test_logging_logs_a_failure_and_raises_it(hp, caplog):
    with pytest.raises(BoundsError) as caught:
        hp.NDArrayWeight([1.0])[hp.constant([3])].train()
    assert [record.exc_info[1] for record in caplog.records] == [caught.value]


def test_a_layer_can_handle_a_failed_step(machine):
    class Skips:
        class Layer:
            def handle_exception(self, error):
                return type(error).__name__

    w = context(Adam, Skips, machine=machine).DoubleWeight(1.0)
    assert ((w * np.nan).train(), w.data) == ("NonFiniteError", 1)


def test_a_weight_can_handle_its_failed_update_while_the_rest_go_on(machine):
    class Tolerant(LearningRate):
        class Weight:
            def backward(self, delta):
                super().backward(delta)
                if self.name == "bad":
                    raise OSError

            def handle_exception(self, error):
                pass

    hp = context(Tolerant, learning_rate=1.0, machine=machine)
    bad, good = hp.DoubleWeight(0.0, name="bad"), hp.DoubleWeight(0.0)
    (bad + good).train()
    assert (bad.data, good.data) == (0, -1)


def test_a_group_overrides_for_its_weights_alone(machine):
    hp = context(Momentum, learning_rate=1.0, momentum=0.0, weight_decay=0.5, machine=machine)
    a, b = hp.DoubleWeight(2.0), hp.DoubleWeight(2.0)
    hp.group([b], weight_decay=0.0, learning_rate_scale=0.1)
    (a + b).train()
    assert (a.data, b.data, hp.weight_decay) == pytest.approx((0, 1.9, 0.5))
    with pytest.raises(CompositionError, match="`weight_decay`"):
        hp.group(a, weightdecay=0.0)
    with pytest.raises(CompositionError, match="`momentum`"):
        hp.group(a, momentum="high")


@either_mark
def test_state_changed_in_place_is_kept_or_refused(machine, mark):
    class InPlace:
        class Weight:
            velocity = State()

        class Optimizer:
            @mark
            def delta(self):
                velocity = self.weight.velocity
                velocity *= 0.5
                velocity += super().delta()
                return velocity

    w = context(InPlace, machine=machine).NDArrayWeight([0.0])
    try:
        w.train(), w.train()
    except TracingError:
        assert (mark, w.data, w.velocity) == (fusible, [0], [0])
    else:
        assert (w.data, w.velocity) == ([-2.5], [1.5])


def test_a_fusible_deltas_that_branches_is_reported_at_the_first_step(machine):
    class Liar(LearningRate):
        @fusible
        def deltas(self, loss, weights):
            value, deltas = super().deltas(loss, weights)
            return value, deltas if value > 0 else {}

    with pytest.raises(TracingError, match="branch"):
        context(Liar, learning_rate=1.0, machine=machine).DoubleWeight(1.0).train()
