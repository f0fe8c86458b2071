"""The problem that every optimizer is given: two weights, drawn to a new target at each step."""

import numpy as np

import plugins_contrib as contrib
from tests.helpers import context
from tests.references.inputs import Numbers

START = np.array([1.0, -2.0, 0.5, 3.0, -0.25])
CURVATURES = np.array([1.0, 1.0, 1.0, 0.3, 2.0])
TARGETS = Numbers().normal((50, 5))
PARTS = np.s_[:3], np.s_[3:]


def loss(weights, target, convert=np.asarray):
    return sum(
        (convert(CURVATURES[part]) * (weight - convert(target[part])) ** 2).sum()
        for weight, part in zip(weights, PARTS, strict=True)
    )


def gradient(w, target):
    return 2 * CURVATURES * (w - target)


def sampled(path):
    """The weights after the first step, the last, and every seventh between."""
    return {"path": [np.array(path)[::7]]}


def trained(names, settings, read=lambda weight: weight.data):
    """The side of a comparison that trains with the plugins `names`."""

    def ours(machine):
        hp = context(*(getattr(contrib, name) for name in names), machine=machine, **settings)
        weights, path = [hp.NDArrayWeight(START[part]) for part in PARTS], []
        for target in TARGETS:
            loss(weights, target).train()
            path.append(np.concatenate([read(weight) for weight in weights]))
        return sampled(path)

    return ours
