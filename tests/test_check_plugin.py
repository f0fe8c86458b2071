import numpy as np
import pytest

import plugins_contrib
from dlplugins import DLPluginsWarning, Weights, fusible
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
    declared = {"learning_rate", *vars(plugin).get("__annotations__", ())}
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
