"""The optimizers that PyTorch lacks, beside their papers' formulas in NumPy."""

import numpy as np

from plugins_contrib import Langevin
from tests.helpers import context
from tests.references.comparison import Comparison
from tests.references.descent import PARTS, START, TARGETS, gradient, sampled, trained


def lion(learning_rate=1e-4, beta1=0.9, beta2=0.99, weight_decay=0.0):
    """Chen et al., 2023, algorithm 2."""
    w, m = START, 0
    for target in TARGETS:
        g = gradient(w, target)
        w = w - learning_rate * (np.sign(beta1 * m + (1 - beta1) * g) + weight_decay * w)
        m = beta2 * m + (1 - beta2) * g
        yield w


def barzilai_borwein(learning_rate):
    """Barzilai and Borwein, 1988, equation 5, for each weight, where its curvature is positive."""
    w, last = START, None
    for target in TARGETS:
        g, rates = gradient(w, target), np.full(len(w), learning_rate)
        for part in PARTS if last else ():
            s, y = (w - last[0])[part], (g - last[1])[part]
            rates[part] = s @ y / (y @ y) if s @ y > 0 else learning_rate
        w, last = w - rates * g, (w, g)
        yield w


def sharpness_aware(learning_rate, sharpness_radius=0.05):
    """Foret et al., 2021, algorithm 1."""
    w = START
    for target in TARGETS:
        g = gradient(w, target)
        w = w - learning_rate * gradient(w + sharpness_radius * g / np.linalg.norm(g), target)
        yield w


def weight_average(learning_rate, average_decay=0.999):
    """Kingma and Ba, 2015, section 7.2."""
    w, total = START, 0
    for t, target in enumerate(TARGETS, 1):
        w = w - learning_rate * gradient(w, target)
        total = average_decay * total + (1 - average_decay) * w
        yield total / (1 - average_decay**t)


def large_batches(learning_rate, accumulation_steps):
    """Each loss is that of one example, so a window descends their mean."""
    w, total = START, 0
    for t, target in enumerate(TARGETS, 1):
        total = total + gradient(w, target)
        if t % accumulation_steps == 0:
            w, total = w - learning_rate * total / accumulation_steps, 0
        yield w


def compare(plugins, formula, read=lambda weight: weight.data, **settings):
    def theirs():
        return sampled(list(formula(**settings)))

    names = tuple(plugins.split())
    ours = trained(names, settings, read)
    return Comparison(f"{plugins} {settings}", ours, theirs, names, rtol=0, atol=1e-11)


def langevin(rate, temperature):
    """Welling and Teh, 2011, equation 4: half of epsilon times the log density's slope, and normal
    noise of variance epsilon. The density is `exp(-loss / temperature)`, and the loss's slope is 3.
    """

    def ours(machine):
        hp = context(Langevin, machine=machine, learning_rate=rate, temperature=temperature)
        w = hp.NDArrayWeight(np.zeros(200_000))
        np.sum(3 * w).train()
        kurtosis = np.mean((w.data - w.data.mean()) ** 4) / w.data.var() ** 2
        return {"moments": [w.data.mean(), w.data.var(), kurtosis]}

    def theirs():
        epsilon = 2 * rate * temperature
        return {"moments": [epsilon / 2 * -3 / temperature, epsilon, 3.0]}

    return Comparison("Langevin", ours, theirs, ("Langevin",), rtol=0.02, atol=0)


def average(weight):
    return weight.average


COMPARISONS = [
    compare("Lion", lion),
    compare("Lion", lion, learning_rate=0.05, beta1=0.5, beta2=0.8, weight_decay=0.1),
    compare("BarzilaiBorwein", barzilai_borwein, learning_rate=0.05),
    compare("LearningRate SharpnessAware", sharpness_aware, learning_rate=0.05),
    compare(
        "LearningRate SharpnessAware", sharpness_aware, learning_rate=0.1, sharpness_radius=2.0
    ),
    compare("LearningRate WeightAverage", weight_average, average, learning_rate=0.05),
    compare(
        "LearningRate WeightAverage", weight_average, average, learning_rate=0.05, average_decay=0.8
    ),
    compare(
        "LearningRate GradientAccumulation", large_batches, learning_rate=0.05, accumulation_steps=3
    ),
    langevin(0.2, 1.5),
]
