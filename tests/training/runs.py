"""The runs that these tests share. As a script, it does one of them in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from dlplugins import Dataset, hookimpl, load, nn, save
from dlplugins.training.checkpoints import contexts_of, gather
from dlplugins.training.files import opened, write_to
from plugins_contrib import Adam, ReduceOnPlateau
from tests.helpers import context

ROOT = Path(__file__).parents[2]
STEADY = {"plateau_factor": 0.9}  # So that late epochs still move the weights.
KILLED = 9 if sys.platform == "win32" else -9
"""The exit status after `kill_process`."""


def kill_process(pid):
    os.kill(pid, 9)  # SIGKILL. Windows has no name for it, and ends the process with that status.


def rows(count=10):
    """Made by arithmetic, so that they are the same under every release of NumPy."""
    x = (np.arange(count * 4).reshape(count, 4) * 7 % 11 - 5) / 4
    return x.astype(np.float32), np.arange(count) % 3


def network(hp):
    return nn.Sequential(hp.Dense(4, 5), hp.BatchNorm(5), nn.tanh, hp.Dropout(0.25), hp.Dense(5, 3))


def make_trainer(machine="numpy", *plugins, **hyperparameters):
    """Dropout, batch norm, Adam, and a rate that halves in every epoch after the first."""
    settings = {
        "learning_rate": 0.02,
        "plateau_patience": 0,
        "plateau_factor": 0.5,
        "plateau_threshold": 0.9,
    }
    hp = context(Adam, ReduceOnPlateau, *plugins, machine=machine, **settings | hyperparameters)
    return hp.Trainer(network(hp), nn.cross_entropy, [nn.accuracy])


def ballasted(trainer, size):
    trainer.model.ballast = trainer.hp.NDArrayWeight(np.ones(size))
    return trainer


def fit(trainer, epochs, checkpoint, **options):
    data = Dataset(*rows(), batch_size=5, shuffle=True)
    return trainer.fit(data, epochs, checkpoint=checkpoint, progress=False, **options)


def take_steps(model, count):
    x, y = rows()
    for _ in range(count):
        nn.cross_entropy(model(x), y).train()


def bits(model):
    """All that a checkpoint would hold, in a form that compares exactly."""
    tensors, record = gather(model, contexts_of(model))
    return {name: (a.dtype, a.shape, a.tobytes()) for name, a in tensors.items()}, record


def read_file(path):
    with opened(path) as (tensors, record):
        return {name: np.asarray(tensor) for name, tensor in tensors.items()}, record


def write_file(path, tensors, record):
    with Path(path).open("wb") as file:
        write_to(file, tensors, record)


def start(*arguments):
    command = [sys.executable, "-m", "tests.training.runs", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE)


def run(*arguments):
    with start(*arguments) as process:
        return process.wait()


class Killer:
    def __init__(self, step):
        self.step = step

    @hookimpl
    def after_train(self, step):
        if step == self.step:
            kill_process(os.getpid())


class Announcer:
    @hookimpl
    def after_epoch(self, epoch):
        """By the second, there is a checkpoint."""
        if epoch == 1:
            print(flush=True)


def main(task, machine, path, number):
    trainer, number = make_trainer(machine, seed=0 if task != "go on" else 99), int(number)
    if task == "go on":
        load(path, trainer.model)
        take_steps(trainer.model, number)
        save(path, trainer.model)
    elif task == "fit":
        trainer.hp.hooks.register(Killer(number))
        fit(trainer, 5, path)
    else:
        trainer = ballasted(make_trainer(machine, **STEADY), number)
        trainer.hp.hooks.register(Announcer())
        fit(trainer, 10**6, path)


if __name__ == "__main__":
    main(*sys.argv[1:])
