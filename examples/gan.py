"""A generative adversarial network on scikit-learn's digits, with a context for each player."""

import numpy as np
from matplotlib import pyplot
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from dlplugins import Builtins, Dataset, Factory, nn, symbolic
from plugins_contrib import Adam, RMSProp

NOISE, HIDDEN, BATCH, SIDE = 16, 128, 64, 10
BLUR = 0.35


def network(hp, inputs, outputs):
    hidden = [hp.Dense(inputs, HIDDEN), nn.leaky_relu, hp.Dense(HIDDEN, HIDDEN), nn.leaky_relu]
    return nn.Sequential(*hidden, hp.Dense(HIDDEN, outputs))


def main(epochs=500, picture="gan.png"):
    images, labels = load_digits(return_X_y=True)
    images = images / 16
    forger = Factory(Builtins, Adam).new(learning_rate=5e-4, beta1=0.5, seed=0)
    judge = Factory(Builtins, RMSProp).new(learning_rate=5e-4, seed=1)
    generator, critic = network(forger, NOISE, 64), network(judge, 64, 1)

    def forge(count):
        return nn.sigmoid(generator(forger.random.normal((count, NOISE))))

    def verdict(images):
        # A critic that sees sharp images wins so easily that the forger retreats to a few digits.
        return critic(images + BLUR * judge.random.normal(images.shape))

    @symbolic
    def take_turns(real):
        fake = verdict(forge(len(real)))
        (nn.softplus(-verdict(real)) + nn.softplus(fake)).mean().train(only=critic)
        nn.softplus(-fake).mean().train(only=generator)

    step = take_turns.compile()
    data = Dataset(images, batch_size=BATCH, shuffle=True, seed=0, drop_last=True)
    for _ in range(epochs):
        for (real,) in data:
            step(real)

    forged = forge(1000).predict()
    grid = forged[: SIDE**2].reshape(SIDE, SIDE, 8, 8).swapaxes(1, 2).reshape(SIDE * 8, -1)
    pyplot.imsave(picture, np.kron(grid, np.ones((5, 5))), cmap="gray_r")
    reader = LogisticRegression(max_iter=500).fit(images, labels)
    counts = np.bincount(reader.predict(forged), minlength=10)
    print(
        f"of 1,000 forgeries, a classifier reads these as 0 to 9: {counts}; some are in {picture}"
    )
    return counts


if __name__ == "__main__":
    main()
