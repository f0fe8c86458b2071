"""Threads, pools of processes, and the native workers."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dlplugins import UnsupportedError, nn, operation, symbolic
from plugins_contrib import Adam, LearningRate, WeightAverage
from tests.helpers import batch, classifier, context
from tests.robustness.support import linux_only, output_of, scaled, train


def test_compiled_predictions_beside_training_are_those_of_whole_steps(machine):
    model, reference = (classifier(context(Adam, machine=machine)) for _ in range(2))
    steps, x, done = scaled(60, 20_000), batch()[0], threading.Event()
    whole = {reference(x).predict().tobytes(): 0}
    for step in range(steps):
        train(reference, step)
        whole[reference(x).predict().tobytes()] = step + 1
    compiled, start = symbolic(lambda x: model(x)).compile(), threading.Barrier(5)

    def read(predict):
        start.wait()
        seen = [whole[predict().tobytes()]]
        while not done.wait(1e-4):
            seen.append(whole[predict().tobytes()])
        return seen

    with ThreadPoolExecutor(4) as pool:
        ways = [lambda: compiled(x), lambda: model(x).predict()] * 2
        readers = [pool.submit(read, way) for way in ways]
        try:
            start.wait()
            for step in range(steps):
                train(model, step)
        finally:
            done.set()
    assert all(reader.result() == sorted(reader.result()) for reader in readers)
    np.testing.assert_equal(model(x).predict(), reference(x).predict())


def wide_losses(machine):
    """Steps that are large enough to start the workers."""
    model = context(Adam, machine=machine).Dense(256, 256)
    loss = np.square(model(np.ones((256, 256), np.float32))).mean()
    return [float(loss.train()) for _ in range(3)]


PRELUDE = """
import multiprocessing, sys, time
from dlplugins.backends.cpu import target
target.thread_count = lambda: 2  # So that there is a worker even on one core.
from tests.robustness.test_concurrency import wide_losses

machines = ["native", "numpy"]
expected = list(map(wide_losses, machines))
"""
POOL = """
with multiprocessing.get_context("{}").Pool(int(sys.argv[1])) as pool:
    print(pool.map(wide_losses, machines * int(sys.argv[2])) == expected * int(sys.argv[2]))
"""
JOBLIB = """
import joblib, numpy as np
found = joblib.Parallel(2)(map(joblib.delayed(wide_losses), machines * int(sys.argv[2])))
print(np.allclose(found, expected * int(sys.argv[2])))  # It limits the threads of NumPy's BLAS.
"""


@pytest.mark.parametrize(
    "script",
    [pytest.param(POOL.format("fork"), marks=linux_only), POOL.format("spawn"), JOBLIB],
    ids=["fork", "spawn", "joblib"],
)
def test_a_pool_trains_as_its_parent_did(script):
    assert output_of(PRELUDE + script, scaled(1, 4), scaled(1, 100)) == ["True"]


IDLE = """
time.sleep(0.3)  # Workers, ours and those of NumPy's BLAS, spin before they sleep.
before = time.process_time()
time.sleep(float(sys.argv[1]))
print(time.process_time() - before)
"""


def test_idle_workers_use_no_processor_and_let_the_process_exit():
    pause = scaled(0.4, 10)
    (used,) = output_of(PRELUDE + IDLE, pause)
    assert float(used) < pause / 4


def test_predicting_with_averages_beside_training_loses_no_step(machine):
    hp = context(LearningRate, WeightAverage, learning_rate=1.0, machine=machine)
    model, x = hp.Dense(1, 1, init=nn.init.constant(0)), np.array([[1.0], [-1.0]])
    model.bias.data = [0.0]
    trainer = hp.Trainer(model, nn.mse_loss)
    with ThreadPoolExecutor(2) as pool:
        served = pool.map(trainer.predict, [x] * 400)
        for _ in range(400):
            (-model(x[:1]).sum()).train()
    assert all(0 <= both <= 800 and difference == 0 for both, difference in served)
    assert model.bias.data == 400


def test_replaced_weights_are_seen_in_one_thread_and_other_writes_last(hp):
    w, other = hp.DoubleWeight(1.0), hp.DoubleWeight(0.0)
    doubled = symbolic(lambda: w * 2).compile()
    assert doubled() == 2
    with hp.replaced({w: 5.0}), ThreadPoolExecutor(1) as pool:
        assert (w.data, doubled(), pool.submit(doubled).result()) == (5, 10, 2)
        for _ in range(2):
            (w * other).train(only=other)
        with pytest.raises(UnsupportedError, match="while it is replaced"):
            (w * other).train()
        assert copy.deepcopy(w).data == 5
        assert pool.submit(lambda: (other.data, hp.step)).result() == (-2.5, 2)
    assert (w.data, other.data, doubled()) == (1, -2.5, 2)


def test_two_threads_fit_models_of_one_context():
    hp = context(Adam, machine="numpy")
    trainers = [hp.Trainer(classifier(hp), nn.cross_entropy) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda trainer: trainer.fit([batch()] * 20, 5, progress=False), trainers))
    hp.DoubleWeight(1.0).train()
    assert hp.step == 201


def meeting(barrier):
    """An operation that returns only once as many threads as `barrier` wants are inside a run."""

    @operation(opaque=True)
    def meet(x):
        if threading.current_thread() is not threading.main_thread() and x.any():
            barrier.wait(timeout=20)
        return x

    meet.backward(lambda delta, out, x: delta)
    return meet


def test_two_contexts_are_inside_their_steps_at_once(machine):
    meet = meeting(threading.Barrier(2))
    weights = [
        context(LearningRate, machine=machine, learning_rate=0.25).DoubleWeight(8.0) for _ in "ab"
    ]
    losses = [meet(weight) ** 2 for weight in weights]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda loss: [loss.train() for _ in range(3)], losses))
    assert found == [[64, 16, 4]] * 2


def test_an_opaque_operation_can_wait_for_another_contexts_thread(machine):
    teacher = context(machine=machine).DoubleWeight(3.0)
    student = context(LearningRate, machine=machine, learning_rate=0.5).DoubleWeight(1.0)
    with ThreadPoolExecutor(1) as pool:

        @operation(opaque=True)
        def taught(x):
            return x * pool.submit((teacher * 2).predict).result(timeout=20)

        assert ((student - taught(student.hp.constant(0.5))) ** 2).train() == 4
    assert student.data == 3


def test_two_contexts_train_in_two_threads_as_they_do_in_turn(machine):
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(wide_losses, [machine] * 4))
    assert found == [wide_losses(machine)] * 4


def test_steps_that_each_use_the_others_context_do_not_wait_for_ever(machine):
    meet, found = meeting(threading.Barrier(2)), []
    weights = [
        context(LearningRate, machine=machine, learning_rate=0.0).DoubleWeight(n)
        for n in (2.0, 3.0)
    ]

    def loss_of(own, other):
        read = operation(opaque=True)(lambda x: x * (other * 1).predict())
        read.backward(lambda delta, out, x: delta)
        return read(meet(own))

    losses = loss_of(*weights), loss_of(*weights[::-1])
    threads = [
        threading.Thread(target=lambda x=x: found.append(x.train()), daemon=True) for x in losses
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(30)
    assert found == [6, 6]
