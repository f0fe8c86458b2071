import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from dlplugins import nn
from plugins_contrib import Adam
from tests.helpers import batch, classifier, context, everything


def train(model, steps):
    for seed in range(steps):
        x, y = batch(seed)
        nn.cross_entropy(model(x), y).train()


@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))],
    ids=["copy", "pickle"],
)
def test_a_clone_goes_on_exactly_and_independently(machine, clone):
    hp = context(Adam, learning_rate=0.1, machine=machine)
    model = classifier(hp)
    hp.group(model[0], learning_rate_scale=0.5)
    model[2].bias.trainable = False
    train(model, 3)
    before = everything(hp, model)
    other_hp, other = clone((hp, model))
    other_hp.learning_rate = 0.2
    train(other, 3)
    np.testing.assert_equal(everything(hp, model), before)
    assert hp.learning_rate == 0.1
    hp.learning_rate = 0.2
    train(model, 3)
    np.testing.assert_equal(everything(other_hp, other), everything(hp, model))
    np.testing.assert_equal(other_hp.Dense(2, 2).weight.data, hp.Dense(2, 2).weight.data)


def test_threads_that_predict_see_whole_steps(hp):
    up, down = hp.NDArrayWeight(np.zeros(5000)), hp.NDArrayWeight(np.zeros(5000))
    with ThreadPoolExecutor(5) as pool:
        trainer = pool.submit(lambda: [np.sum(down - up).train() for _ in range(200)])
        readers = [
            pool.submit(lambda: [(up + down).predict().any() for _ in range(200)]) for _ in range(4)
        ]
    assert len(trainer.result()) == 200
    assert not any(any(reader.result()) for reader in readers)


def test_threads_that_train_lose_no_step(hp):
    w = hp.DoubleWeight(0.0)
    with ThreadPoolExecutor(4) as pool:
        values = list(pool.map(lambda _: (w * 4).train(), range(200)))
    assert (w.data, hp.step, len(set(values))) == (-200, 200, 200)


FORK = """
import os, signal
import numpy as np
from plugins_contrib import Adam
from tests.helpers import context

model = context(Adam, machine="native").Dense(256, 256)
loss = np.square(model(np.ones((256, 256)))).mean()
loss.train()
child = os.fork()
if child == 0:
    signal.alarm(30)
    print(loss.train(), flush=True)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
print(loss.train())
"""


def test_a_forked_child_takes_the_same_step_as_its_parent():
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", FORK], cwd=root, text=True, timeout=60)
    in_child, in_parent = output.split()
    assert in_child == in_parent


def test_a_shallow_copy_of_a_context_has_its_own_hyperparameters():
    hp = context(Adam)
    copy.copy(hp).learning_rate = 5.0
    assert hp.learning_rate == 1e-3
