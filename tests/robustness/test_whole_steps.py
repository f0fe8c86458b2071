"""After any failure, weights and `State` are those of a whole step, and training goes on."""

import errno
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import pytest

from dlplugins import Weights, cond, hookimpl, nn, operation, scan, symbolic
from dlplugins.core.hooks import HOOK_NAMES
from dlplugins.graph.cell import current
from dlplugins.graph.inspection import inspecting
from dlplugins.graph.waiting import holding
from dlplugins.ops.bodies import enclosing_bodies, enclosing_steps
from dlplugins.ops.effects import scope
from dlplugins.runtime.computation import active
from plugins_contrib import Adagrad, Adam, Dumping, LearningRate
from tests.helpers import batch, classifier, context, everything
from tests.robustness.support import (
    ctrl_c_on_alarm,
    interrupt_after,
    linux_only,
    lock_is_free,
    scaled,
)


class Fault(Exception):
    pass


class Fuse:
    """Raises at its `nth` call, and at no other."""

    def __init__(self, nth, error=Fault):
        self.calls, self.nth, self.error = itertools.count(1), nth, error

    def __call__(self):
        if next(self.calls) == self.nth:
            raise self.error


class InPython(Weights):
    class Optimizer:
        def delta(self):
            return super().delta()


class Run:
    """A model on one batch, so that the count of steps alone fixes everything else."""

    def __init__(self, machine, *plugins, last=lambda x: x, **options):
        self.hp = context(Adam, *plugins, machine=machine, learning_rate=0.01, **options)
        self.model = classifier(self.hp)
        self.prepare(last)

    def prepare(self, last=lambda x: x):
        self.last = last
        self.compiled = symbolic(self.step).compile()
        self.trainer = self.hp.Trainer(self.model, nn.cross_entropy)

    def step(self, x, y):
        return nn.cross_entropy(self.last(self.model(x)), y).train()

    def fit(self, x, y):
        return self.trainer.fit([(x, y)] * 2, epochs=2, progress=False)

    def state(self):
        found = everything(self.hp, self.model)
        return {key: np.asarray(value).tobytes() for key, value in found.items()}

    def assert_level_with(self, reference):
        while reference.hp.step < self.hp.step:
            reference.step(*batch())
        assert self.state() == reference.state()
        assert lock_is_free()


def assert_survives(run, reference, way, error, steps_at_failure):
    with pytest.raises(error):
        for _ in range(5):
            getattr(run, way)(*batch())
    assert run.hp.step == steps_at_failure
    run.assert_level_with(reference)
    getattr(run, way)(*batch())
    assert run.hp.step > steps_at_failure
    run.assert_level_with(reference)


each_way = pytest.mark.parametrize("way", ["step", "compiled", "fit"])


@each_way
@pytest.mark.parametrize("nth", scaled([11], range(1, 13)))
def test_an_error_in_a_plugin_after_some_weights_have_moved(machine, way, nth):
    fuse = Fuse(nth)

    class Failing(Weights):
        class Weight:
            def backward(self, delta):
                super().backward(delta)
                fuse()

    run, reference = Run(machine, Failing), Run(machine, Failing)
    assert_survives(run, reference, way, Fault, (nth - 1) // 4)


STEPS_BY_SECOND_CALL = {
    "before_train": 1,
    "after_deltas": 1,
    "after_train": 2,
    "before_fit": 4,
    "after_epoch": 4,
    "after_fit": 8,
}


@pytest.mark.parametrize(
    ("hook", "way"),
    [(hook, "fit") for hook in HOOK_NAMES]
    + list(itertools.product(HOOK_NAMES[:3], ["step", "compiled"])),
)
def test_an_error_in_a_hook(machine, hook, way):
    def observed(fuse):
        run = Run(machine)
        run.hp.hooks.register(type("Observer", (), {hook: hookimpl(lambda self: fuse())})())
        return run

    assert_survives(observed(Fuse(2)), observed(Fuse(0)), way, Fault, STEPS_BY_SECOND_CALL[hook])


@pytest.mark.parametrize("way", ["step", "compiled"])
@pytest.mark.parametrize("error", [Fault, KeyboardInterrupt])
@pytest.mark.parametrize("nth", [5, 6], ids=["forward", "backward"])
def test_an_error_in_an_opaque_operation(machine, way, error, nth):
    fuse = Fuse(nth, error)

    @operation(opaque=True)
    def same(x):
        fuse()
        return x

    @same.backward
    def _(delta, out, x):
        fuse()
        return delta

    assert_survives(Run(machine, last=same), Run(machine, last=same), way, error, 2)


@each_way
def test_a_full_disk_under_dumping(machine, way, tmp_path):
    fuse, save = Fuse(7, OSError(errno.ENOSPC, "No space left on device")), np.save

    def save_or_fail(file, data):
        fuse()
        save(file, data)

    run, reference = (Run(machine, Dumping, dumping_path_prefix=tmp_path / n) for n in "ab")
    with mock.patch.object(np, "save", save_or_fail):
        assert_survives(run, reference, way, OSError, 1)
    assert all(np.load(path).size for path in (tmp_path / "a").iterdir())


each_loop = pytest.mark.parametrize(
    ("way", "plugins"),
    [("step", []), ("compiled", []), ("step", [InPython]), ("fit", [])],
    ids=["plain", "compiled", "python optimizer", "fit"],
)


def assert_survives_ctrl_c(run, reference, way):
    go, kept = partial(getattr(run, way), *batch()), []
    go()
    with ctrl_c_on_alarm():
        for delay in np.random.default_rng(0).uniform(1e-5, 1e-3, scaled(15, 2000)):
            kept.append(interrupt_after(delay, go))  # With its frames, as a notebook does.
            run.assert_level_with(reference)
    steps = run.hp.step
    go()
    assert run.hp.step > steps
    run.assert_level_with(reference)


@linux_only
@each_loop
def test_ctrl_c_at_random_moments(machine, way, plugins):
    assert_survives_ctrl_c(Run(machine, *plugins), Run(machine, *plugins), way)


class SparseRun(Run):
    """Some rows of a table and of its `State` change in place, and all else by swapping buffers."""

    ROWS = 8200

    def __init__(self):
        self.hp = context(Adagrad, machine="native")
        self.model = nn.Sequential(
            lambda x: np.floor(abs(x[:, 0]) * 1000).astype(int),
            self.hp.Embedding(self.ROWS, 8),
            self.hp.Dense(8, 3),
        )
        self.prepare()

    def cells_in_place(self):
        routines = [job.compiled() for job in self.hp.executor.cache.jobs.values()]
        return sum(len(routine.traced.in_place) for routine in routines if routine)


@linux_only
@each_way
def test_ctrl_c_at_random_moments_of_a_sparse_update(way):
    run = SparseRun()
    assert_survives_ctrl_c(run, SparseRun(), way)
    assert run.cells_in_place() == 2


@linux_only
def test_ctrl_c_while_waiting_for_a_lock_leaves_it_to_its_owner():
    lock = threading.RLock()
    with ThreadPoolExecutor(1) as owner:
        owner.submit(lock.acquire).result()
        with ctrl_c_on_alarm():
            interrupt_after(0.05, partial(holding, lock, pytest.fail))
        owner.submit(lock.release).result()


@pytest.fixture
def lost_interrupts(monkeypatch):
    """A profiler, unlike a signal, also interrupts a generator as it is being freed."""
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: None)


def interrupted(nth, action):
    """Raises where Python looks for signals: as a function starts, or a built-in one returns."""
    fuse = Fuse(nth, KeyboardInterrupt)

    def profile(frame, event, argument):
        if event in ("call", "c_return"):
            fuse()

    try:
        sys.setprofile(profile)
        action()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
    return next(fuse.calls)


def every_interruption(action):
    """Interrupts later and later, until `action` ends first. How long it is may change meanwhile."""
    for nth in itertools.count(1):
        outcome = interrupted(nth, action)
        if isinstance(outcome, int) and outcome <= nth:
            return
        yield nth, outcome


@pytest.mark.parametrize("plugins", [[], [InPython]], ids=["fused", "python optimizer"])
@pytest.mark.usefixtures("lost_interrupts")
def test_ctrl_c_at_every_moment_of_a_step(machine, plugins):
    hp = context(LearningRate, *plugins, learning_rate=1.0, machine=machine)
    a, b = hp.DoubleWeight(0.0), hp.DoubleWeight(0.0)
    step = (a - b).train
    step()
    step()
    for nth, kept in every_interruption(step):
        steps = hp.step
        assert (a.data, b.data) == (-steps, steps), (nth, kept)
        assert not left_set(), (nth, left_set())
        step()
        assert (a.data, b.data, hp.step) == (-steps - 1, steps + 1, steps + 1), nth
    assert lock_is_free()


@pytest.mark.usefixtures("lost_interrupts")
def test_ctrl_c_at_every_moment_of_a_sparse_update():
    run, reference = SparseRun(), SparseRun()
    step = partial(run.compiled, *batch())
    step()
    step()
    for _ in every_interruption(step):
        run.assert_level_with(reference)
        step()
    assert run.cells_in_place() == 2


BUILDERS = {
    "forward": lambda w: w.hp.forward((w, 1.0)),
    "deltas": lambda w: w.hp.deltas((w, 1.0), [w]),
    "scan": lambda w: scan(lambda carry, _: (-carry, None), w, length=2),
    "cond": lambda w: cond(w > 0, np.negative, np.positive, w),
    "operation": lambda w: operation(lambda x: -x)(w),
}


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.usefixtures("lost_interrupts")
def test_ctrl_c_outside_a_step_leaves_nothing_behind(name):
    action = partial(BUILDERS[name], context(Adam, machine="numpy").DoubleWeight(1.0))
    action()
    for nth, kept in every_interruption(action):
        assert not left_set(), (nth, left_set(), kept)
    assert lock_is_free()


def left_set():
    """The variables of a run in progress, which would capture the steps that follow."""
    variables = (current, active, inspecting, scope, enclosing_bodies, enclosing_steps)
    return [each.name for each in variables if each.get()]
