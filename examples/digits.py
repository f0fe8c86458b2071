"""Trains a small network on scikit-learn's handwritten digits, with a plugin of its own."""

import time

import numpy as np
from sklearn.datasets import load_digits

from dlplugins import Builtins, Dataset, Factory, Weights, explain, fusible, nn
from plugins_contrib import Adam, CosineDecay

EPOCHS, HELD_OUT = 40, 357


class Centred(Weights):
    """Takes the mean out of each column of a matrix's gradient. It is compiled into the step."""

    class Optimizer:
        stage = "gradient"

        @fusible
        def delta(self):
            gradient = super().delta()
            return gradient - gradient.mean(axis=0) if gradient.ndim == 2 else gradient


def main():
    images, labels = load_digits(return_X_y=True)
    images = images / 16
    test, train = np.split(np.random.default_rng(0).permutation(len(labels)), [HELD_OUT])
    data = Dataset(images[train], labels[train], batch_size=32, shuffle=True)

    factory = Factory(Builtins, Adam, CosineDecay, Centred)
    hp = factory.new(learning_rate=0.01, cosine_steps=EPOCHS * len(data), seed=0)
    model = nn.Sequential(hp.Dense(64, 128), nn.relu, hp.Dense(128, 10))
    trainer = hp.Trainer(model, nn.cross_entropy)

    start = time.perf_counter()
    trainer.fit(data, epochs=EPOCHS)
    seconds = time.perf_counter() - start

    accuracy = nn.accuracy(trainer.predict(images[test]), labels[test])
    batch, targets = next(iter(data))
    print(*explain(nn.cross_entropy(model(batch), targets)).splitlines()[1:3], sep="\n")
    print(f"{hp.step} steps in {seconds:.2f} s, compilation included")
    print(f"accuracy on {HELD_OUT} held-out digits: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
