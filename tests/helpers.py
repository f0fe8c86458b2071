"""What tests of training share."""

from unittest import mock

import numpy as np

from dlplugins import Builtins, Factory, State, nn
from dlplugins.runtime import job
from dlplugins.runtime.native_call import NativeCall


def context(*plugins, **hyperparameters):
    return Factory(Builtins, *plugins).new(**{"seed": 0, **hyperparameters})


def classifier(hp):
    return nn.Sequential(hp.Dense(4, 5), nn.tanh, hp.Dense(5, 3))


def batch(seed=0, rows=6):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(rows, 4)).astype(np.float32), rng.integers(0, 3, rows)


def everything(hp, model):
    """A copy of all that a step may change: weights, their `State` and the step count."""
    found = {"step": hp.step}
    for path, weight in model.weights().items():
        found[path] = weight.data
        for name in dir(type(weight)):
            if isinstance(getattr(type(weight), name, None), State):
                found[f"{path}:{name}"] = getattr(weight, name)
    return found


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(actual[key], value, tolerance, tolerance, err_msg=key)


def compilations(hp):
    return len(hp.executor.policy.programs)


def natively(hp, layers):
    """Predicts, and makes sure that it was native code which gave the answer."""
    hp.machine = "native"
    hp.executor.evaluated = None  # A graph that seems to continue the last one is interpreted.
    forbidden = mock.patch.object(job, "atomically", side_effect=AssertionError("interpreted"))
    watched = mock.patch.object(
        NativeCall, "__call__", autospec=True, side_effect=NativeCall.__call__
    )
    with forbidden, watched as call:
        values = hp.predict(layers)
    assert call.called
    return values
