"""What our research jobs share: a compiled step, on the default machine."""

from abc import abstractmethod
from typing import Any

from benchmarks.harness.training import Contender, Step
from dlplugins import Builtins, Factory, nn, symbolic
from plugins_contrib import Adam


def apply_perceptron(layers: Any, x: Any) -> Any:
    for weight, bias in layers[:-1]:
        x = nn.relu(x @ weight + bias)
    weight, bias = layers[-1]
    return x @ weight + bias


class Stepping(Contender):
    def __init__(self, job: Any, plugins: tuple[type, ...] = (Adam,), **settings: Any) -> None:
        self.job = job
        factory = Factory(Builtins, *plugins)
        self.hp = factory.new(learning_rate=job.learning_rate, seed=0, **settings)

    def as_weights(self, layers: Any) -> list[tuple[Any, ...]]:
        return [tuple(map(self.hp.NDArrayWeight, layer)) for layer in layers]

    @abstractmethod
    def advance(self, x: Any, y: Any) -> Any: ...

    def make_step(self) -> Step:
        return symbolic(self.advance).compile()
