import inspect

import numpy as np
import pytest

import plugins_contrib
from dlplugins import DLPluginsWarning, State, Trainers, Weights, fusible, hookimpl
from dlplugins.testing import PluginCheckError, check_plugin
from plugins_contrib import Adam, LearningRate
from tests.robustness.support import scaled

NEEDED = {
    "learning_rate": 0.01,
    "accumulation_steps": 2,
    "clip_value": 0.1,
    "cosine_steps": 9,
    "decay_steps": 4,
    "warmup_steps": 4,
    "l1": 0.01,
    "l2": 0.01,
}
# These need a GPU, start MPI or write files, and have tests of their own.
SHIPPED = sorted({*plugins_contrib.__all__} - {"Cuda", "DataParallel", "Dumping", "TensorBoard"})


@pytest.mark.parametrize("name", scaled(["AdamW", "GradientAccumulation", "LoRA"], SHIPPED))
def test_shipped_plugins_pass(name):
    plugin = getattr(plugins_contrib, name)
    declared = {"learning_rate", *inspect.get_annotations(plugin)}
    plugins = dict.fromkeys([LearningRate, plugin])
    assert check_plugin(*plugins, **{key: NEEDED[key] for key in declared & NEEDED.keys()}) is None


class Deaf(LearningRate):
    class Optimizer:
        def delta(self):
            return np.sign(self.original_delta)


class DeafToWholeSteps(LearningRate):
    def update(self, deltas):
        Weights.update(self, deltas)


class DeafToScalars(LearningRate):
    class DoubleOptimizer:
        def delta(self):
            return self.original_delta / 10


class Skipping(Adam):
    class Optimizer(Adam.Optimizer):
        def delta(self):
            return Adam.Optimizer.delta(self)


class Misspelt(LearningRate):
    class Optimiser:
        pass


class Branching(LearningRate):
    class Optimizer:
        @fusible
        def delta(self):
            delta = super().delta()
            return delta if np.sum(delta) > 0 else delta / 2


class Unseeded(LearningRate):
    class Optimizer:
        def delta(self):
            return super().delta() * np.random.default_rng().random()


class Forgetful(LearningRate):
    class Weight:
        previous = 0.0

    class Optimizer:
        def delta(self):
            self.weight.previous = self.weight.previous / 2 + super().delta()
            return self.weight.previous


class BreaksItsPromise(LearningRate):
    class Optimizer:
        @fusible
        def delta(self):
            delta = super().delta()
            return delta * (2 if isinstance(delta, np.ndarray) else 1)


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (Deaf, r"Deaf.Optimizer.delta never calls `super\(\)`"),
        (DeafToWholeSteps, r"DeafToWholeSteps.update never calls `super\(\)`"),
        (DeafToScalars, r"DeafToScalars.DoubleOptimizer.delta never calls `super\(\)`"),
        (Skipping, r"Skipping.Optimizer.delta never calls `super\(\)`"),
        (Misspelt, "does not compose.*Did you mean `Optimizer`"),
        (Branching, "fails in training. TracingError"),
        (Unseeded, "does not repeat under a seed"),
        (Forgetful, "does not survive a checkpoint: `hidden.weight` differs"),
        (BreaksItsPromise, "trains differently on the native machine"),
    ],
)
def test_each_kind_of_fault_is_named(plugin, message):
    with pytest.raises(PluginCheckError, match=message):
        check_plugin(plugin, learning_rate=0.1)


def undeclared(method):
    return lambda self: method(self)


class Roundabout(LearningRate):
    class Optimizer:
        def _gradient(self):
            return super().delta()

        @undeclared
        def delta(self):
            return self._gradient() / 2


def test_a_call_may_be_passed_on_through_a_decorator_and_a_helper():
    assert check_plugin(Roundabout, learning_rate=0.1) is None


def test_a_missing_hyperparameter_is_named():
    with pytest.raises(PluginCheckError, match="needs a value for `learning_rate`"):
        check_plugin(LearningRate)


def test_a_call_of_super_that_was_never_reached_is_a_warning():
    class Rarely(Adam):
        def update(self, deltas):
            if self.step == 1000:
                super().update(deltas)

    with pytest.warns(DLPluginsWarning, match="No call of `update`"):
        check_plugin(Rarely)


class Scaled(LearningRate):
    """Its subclasses change `scale` now and then, each in a way that no checkpoint holds."""

    period: int = 10
    scale = 1.0

    class Optimizer:
        def delta(self):
            return super().delta() * self.hp.factor()

    def factor(self):
        return self.scale


class OnTheContext(Scaled):
    @hookimpl
    def after_train(self, step):
        if (step + 1) % self.period == 0:
            self.scale /= 2


class AtOneStep(Scaled):
    @hookimpl
    def after_train(self, step):
        if step == 12345:
            self.scale = 0.5


class ByItsOwnCount(Scaled):
    seen = 0

    @hookimpl
    def after_train(self):
        self.seen += 1
        if self.seen % self.period == 0:
            self.learning_rate /= 2


class ByACountdown(Scaled):
    def __init__(self):
        self.counts = {"left": self.period}

    @hookimpl
    def after_train(self):
        self.counts["left"] -= 1

    def factor(self):
        return 1 if self.counts["left"] > 0 else 0.5


class InAList(Scaled):
    def __init__(self):
        self.losses = []

    @hookimpl
    def after_train(self, value):
        self.losses.append(value)

    def factor(self):
        return 1 if len(self.losses) < self.period else 0.5


class InAnArray(Scaled):
    def __init__(self):
        self.scale = np.ones(())

    @hookimpl
    def after_train(self, step):
        if (step + 1) % self.period == 0:
            self.scale[...] = 0.5


class InItsClass(Scaled):
    @hookimpl
    def before_train(self, step):
        if step % self.period == 0:
            InItsClass.scale = 1 / (step + 2)


SCALES = [1.0]


class InAGlobal(Scaled):
    @hookimpl
    def before_train(self, step):
        if step % self.period == 0:
            SCALES[0] = 1 / (step + 2)

    def factor(self):
        return SCALES[0]


class OnAWeight(Scaled):
    class Weight:
        updates = State(0)
        reach = 1.0

        def backward(self, delta):
            self.updates += 1
            if self.updates % self.hp.period == 0:
                self.reach = 1 / (1 + np.max(abs(delta)))
            super().backward(delta * self.reach)


class OnAModel(Scaled, Trainers):
    class Dense(Trainers.Dense):
        sharpness = 1.0

        def forward(self, x):
            return super().forward(x) * self.sharpness

    @hookimpl
    def after_epoch(self, trainer, epoch):
        if (epoch + 1) % self.period == 0:
            for part in trainer.model.models().values():
                part.sharpness = 2.0


class OnATrainer(Scaled, Trainers):
    class Trainer(Trainers.Trainer):
        gain = 1.0

        def step(self, x, y):
            return super().step(x * self.gain, y)

    @hookimpl
    def after_epoch(self, trainer, epoch):
        if (epoch + 1) % self.period == 0:
            trainer.gain = 2.0


@pytest.mark.parametrize("period", scaled([10, 997], [10, 997, 5000]))
@pytest.mark.parametrize("plugin", Scaled.__subclasses__())
def test_what_changes_rarely_must_be_saved_too(machine, plugin, period, monkeypatch):
    monkeypatch.setattr(InItsClass, "scale", 1.0, raising=False)
    SCALES[0] = 1.0
    with pytest.raises(PluginCheckError, match="does not survive a checkpoint"):
        check_plugin(plugin, learning_rate=0.1, period=period, machine=machine)


@pytest.mark.parametrize("period", [10, 997])
def test_what_forward_assigns_is_saved_and_so_passes(machine, period):
    class Sharpening(LearningRate, Trainers):
        class Dense(Trainers.Dense):
            sharpness = 1.0

            def forward(self, x):
                if self.hp.step % period == period - 1:
                    self.sharpness = 2.0
                return super().forward(x) * self.sharpness

    assert check_plugin(Sharpening, learning_rate=0.1, machine=machine) is None


def test_plain_attributes_that_a_resumed_run_does_not_miss_are_allowed():
    log = ["from before"]

    class Harmless(LearningRate):
        calls, table = 0, None
        halvings = State(0)

        @hookimpl
        def before_train(self, step):
            if self.table is None:
                self.table = np.linspace(1, 0.5, 50)
            self.scratch = self.table[step] / 2**self.halvings  # A run of 51 steps would fail.

        @hookimpl
        def after_train(self, step):
            self.calls += 1
            self.halvings += step % 10 == 9
            if self.calls % 10 == 0:
                log.append(step)

        class Optimizer:
            def delta(self):
                return super().delta() * self.hp.scratch

    assert check_plugin(Harmless, learning_rate=0.1) is None
    assert log[:2] == ["from before", 9]
