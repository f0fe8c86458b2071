"""`Trainer.fit` on the digits."""

import dlplugins
from benchmarks.contenders.dlplugins.parts import filled, make_context, perceptron
from benchmarks.harness.calling import Call
from benchmarks.suites.digits import EPOCHS, MODEL, Digits
from dlplugins import nn


def fit_digits(task: Digits) -> Call:
    hp, layers = make_context(), MODEL.initial_layers()
    model = perceptron(hp, layers)
    dataset = dlplugins.Dataset(*task.data(), batch_size=MODEL.batch_size, shuffle=False)

    def fit() -> tuple[float, ...]:
        for part, layer in zip(model.models().values(), layers, strict=True):
            filled(part, layer)
        trainer = hp.Trainer(model, nn.cross_entropy)
        return tuple(trainer.fit(dataset, epochs=EPOCHS, progress=False)["loss"])

    return fit
