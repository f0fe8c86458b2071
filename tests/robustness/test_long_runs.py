"""Memory levels off. The quick forms count objects; the long ones also measure the process."""

import copy
import gc
import weakref

import numpy as np
import pytest

from dlplugins import nn, symbolic
from dlplugins.core.caches import RecentlyUsed
from dlplugins.runtime import native_call
from plugins_contrib import Adam
from tests.helpers import batch, classifier, compilations, context
from tests.robustness.support import SOAK, memory, scaled, train

KEPT = scaled(2, 128)


def assert_levels_off(action, count):
    """The second half of the calls must keep next to nothing beyond what the first half kept."""
    levels = []
    for half in (range(count // 2), range(count // 2, count)):
        for index in half:
            action(index)
        gc.collect()
        levels.append(np.array([len(gc.get_objects()), memory() if SOAK else 0]))
    objects, resident = levels[1] - levels[0]
    assert objects < scaled(100, 20_000)
    assert resident < 32 * 2**20


@pytest.fixture
def executables(monkeypatch):
    """Weak references to all that is compiled, with the cache of it cut down in the quick form."""
    made = []

    class Noting(RecentlyUsed):
        def get(self, key, make):
            def noted():
                executable = make()
                made.append(weakref.ref(executable))
                return executable

            return super().get(key, noted)

    monkeypatch.setattr(native_call, "executables", Noting(KEPT))
    return made


def alive(references):
    gc.collect()
    return sum(reference() is not None for reference in references)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["plain", "compiled"])
def test_many_steps(machine, is_compiled):
    hp = context(Adam, machine=machine)
    model, (x, y) = classifier(hp), batch()

    def step(x, y):
        return nn.cross_entropy(model(x), y).train()

    step = symbolic(step).compile() if is_compiled else step
    steps = scaled(300, 1_000_000 if machine == "native" else 100_000)
    assert_levels_off(lambda _: step(x, y), steps)
    assert hp.step == steps


@pytest.mark.parametrize("is_compiled", [False, True], ids=["plain", "compiled"])
def test_many_shapes(is_compiled):
    hp = context(Adam)
    hp.executor.cache.jobs = RecentlyUsed(scaled(1000, 50_000))
    w, shapes = hp.DoubleWeight(1.0), scaled(100, 5000)

    def step(x):
        return np.sum(w * x).train()

    step = symbolic(step).compile() if is_compiled else step
    if SOAK:
        assert_levels_off(lambda length: step(np.ones(length + 1)), shapes)
    else:
        for length in range(shapes):
            step(np.ones(length + 1))
        assert len(hp.executor.cache.jobs) < 10
    assert hp.step == shapes
    assert compilations(hp) <= 9  # Eight whole steps, and the update that all the others share.


def test_dropped_contexts_free_their_weights_and_their_code(machine, executables):
    dropped = []

    def experiment(index):
        if index % 100 == 99:
            assert not alive(dropped)
            dropped.clear()
            executables[:] = [each for each in executables if each()]
        hp = context(Adam, machine=machine)
        model = hp.Dense(4, 3 + index % 200)
        train(model)
        symbolic(lambda x: model(x)).compile()(batch()[0])
        dropped.extend(map(weakref.ref, (hp, model, model.weight, model.weight.source.buffers[0])))

    if SOAK:
        assert_levels_off(experiment, 2000)
    else:
        for index in range(3):
            experiment(index)
    assert not alive(dropped)
    assert alive(executables) == (KEPT if machine == "native" else 0)


@pytest.mark.parametrize("is_copy", [False, True])
def test_a_context_that_lives_on_frees_the_models_that_were_dropped(hp, is_copy):
    buffers = []
    for _ in range(scaled(5, 500)):
        model = hp.Dense(4, 3)
        if is_copy:
            model = copy.deepcopy(model, {id(hp): hp})
        train(model)
        buffers.append(weakref.ref(model.weight.source.buffers[0]))
    del model
    gc.collect()
    train(hp.Dense(4, 3))
    assert not alive(buffers)
