import numpy as np
import pytest

from dlplugins import CompositionError, Training, explain, hookimpl
from plugins_contrib import LearningRate
from tests.helpers import context


class PrintLoss(Training):
    @hookimpl
    def after_train(self, step, value):
        print(step, value)


class Recorder:
    def __init__(self):
        self.calls = []

    @hookimpl
    def before_train(self, step):
        self.calls.append(("before", step))

    @hookimpl
    def after_deltas(self, step, deltas):
        self.calls.append(("deltas", step, {w.name: delta for w, delta in deltas.items()}))

    @hookimpl
    def after_train(self, step, value):
        self.calls.append(("after", step, value))


def test_an_observer_leaves_the_step_native(capsys):
    hp = context(LearningRate, PrintLoss, learning_rate=0.25, machine="native")
    loss = np.square(hp.DoubleWeight(2.0))
    loss.train(), loss.train()
    assert capsys.readouterr().out == "0 4.0\n1 1.0\n"
    assert "fused into the step" in explain(loss)


def test_every_plugin_is_called_without_super(capsys):
    class PrintStep(Training):
        @hookimpl
        def after_train(self, step):
            print("step", step)

    context(LearningRate, PrintLoss, PrintStep, learning_rate=1.0).DoubleWeight(2.0).train()
    assert sorted(capsys.readouterr().out.splitlines()) == ["0 2.0", "step 0"]


def test_a_registered_object_sees_each_stage_until_it_is_unregistered(hp):
    recorder, loss = Recorder(), np.square(hp.DoubleWeight(2.0, name="w"))
    hp.hooks.register(recorder)
    loss.train()
    loss.predict()
    hp.hooks.unregister(recorder)
    loss.train()
    assert recorder.calls == [("before", 0), ("deltas", 0, {"w": 4}), ("after", 0, 4)]


def test_a_rate_set_before_a_step_applies_to_that_step(machine):
    class Schedule(LearningRate):
        @hookimpl
        def before_train(self, step):
            self.learning_rate = 10.0**step

    w = context(Schedule, learning_rate=0.0, machine=machine).DoubleWeight(0.0)
    for _ in range(3):
        w.train()
    assert w.data == -111


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"after_trian": hookimpl(lambda self: None)}, "Did you mean `after_train`"),
        ({"after_train": lambda self: None}, "@hookimpl"),
        ({"after_train": hookimpl(lambda self, loss: None)}, "loss"),
    ],
)
def test_a_hook_that_could_never_run_is_refused(members, message):
    with pytest.raises(CompositionError, match=message):
        context(type("Faulty", (Training,), members))
    with pytest.raises(CompositionError, match=message):
        context().hooks.register(type("Faulty", (), members)())
