"""Trains a small network on scikit-learn's handwritten digits, with a plugin of its own."""

import time

import numpy as np
from sklearn.datasets import load_digits
from tqdm import trange

from dlplugins import Builtins, Factory, Training, explain, hookimpl, nn
from plugins_contrib import Adam

EPOCHS, BATCH, HELD_OUT = 40, 32, 357


class Cooling(Training):
    """Lowers the learning rate a little after every step. That recompiles nothing."""

    cooling: float = 0.998

    @hookimpl
    def after_train(self):
        self.learning_rate *= self.cooling


def main():
    images, labels = load_digits(return_X_y=True)
    images = images / 16
    rng = np.random.default_rng(0)
    test, train = np.split(rng.permutation(len(labels)), [HELD_OUT])

    hp = Factory(Builtins, Adam, Cooling).new(learning_rate=0.01, seed=0, machine="native")
    model = nn.Sequential(hp.Dense(64, 128), nn.relu, hp.Dense(128, 10))

    start = time.perf_counter()
    epochs = trange(EPOCHS, unit="epoch")
    for _ in epochs:
        losses = []
        for rows in rng.permutation(train).reshape(-1, BATCH):
            loss = nn.cross_entropy(model(images[rows]), labels[rows])
            losses.append(loss.train())
        epochs.set_postfix(loss=f"{np.mean(losses):.4f}", refresh=False)
    seconds = time.perf_counter() - start

    accuracy = np.mean(model(images[test]).predict().argmax(axis=-1) == labels[test])
    print(*explain(loss).splitlines()[1:3], sep="\n")
    print(f"{hp.step} steps in {seconds:.2f} s, compilation included")
    print(f"accuracy on {HELD_OUT} held-out digits: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
