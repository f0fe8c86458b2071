"""Skips a short run ahead, to just before what a plugin does only once in many steps."""

import math

import numpy as np

from dlplugins.core.hooks import hookimpl
from dlplugins.graph.state import declared_states
from dlplugins.testing.attributes import PluginCode, Variable
from dlplugins.training.trainer import Trainers

SKIPS_AFTER = 2
"""Two epochs show how fast each counter goes."""
_LONGEST_PERIOD = 10**7
_LONGEST_LIST = 20_000
# For a period that is computed, and so is found nowhere: most round numbers divide it.
_ROUND_PERIOD = 6000


def _count(value: object) -> int | None:
    """A whole number, in any type, or the length of a list."""
    if isinstance(value, list):
        return len(value)
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if type(value) is float and value.is_integer():
        return int(value)
    return value if type(value) is int else None


class Skipper:
    """An observer that moves every counter on by `epochs`, whether it is `State` or plain."""

    def __init__(self, code: PluginCode, epochs: int) -> None:
        self._code, self._epochs = code, epochs
        self.added_to_history = epochs if epochs <= _LONGEST_LIST else 0
        self._first: dict[tuple[int, object], int] = {}
        self._counters: list[tuple[int, int]] = []
        self._numbers: list[object] = [_ROUND_PERIOD, *code.constants]

    def worthwhile_skips(self) -> list[int]:
        """After a run: the skips that leave some counter within an epoch of some period."""
        counts = {_count(number) or 0 for number in self._numbers if not isinstance(number, list)}
        periods = [count for count in counts if 0 < count <= _LONGEST_PERIOD]
        skips = {
            math.ceil((goal - count) / rate) - 1
            for count, rate in self._counters
            for goal in (periods if rate > 0 else [0])
        }
        return sorted(skip for skip in skips if skip > 0)

    @hookimpl(trylast=True)
    def after_epoch(self, trainer: Trainers.Trainer, epoch: int, metrics: dict[str, float]) -> None:
        if epoch >= SKIPS_AFTER:
            return
        model = trainer.model
        owners = [trainer.hp, trainer, model, *model.models().values(), *model.weights().values()]
        plain = {each.place: each for each in self._code.variables([*owners, *map(type, owners)])}
        states = {each.place: each for owner in owners for each in _states(owner)}
        variables = plain | states
        counts = {key: n for key, x in variables.items() if (n := _count(x.read())) is not None}
        if epoch == 0:
            self._first = counts
            return
        for key, count in counts.items():
            variable = variables[key]
            if rate := count - self._first.get(key, count):
                self._counters.append((count, rate))
                self._advance(variable, rate)
            elif key not in states and not isinstance(variable.holder, list):
                self._numbers.append(variable.read())
        self._numbers += [getattr(trainer.hp, name) for name in trainer.hp.hyperparameters]
        for _ in range(self.added_to_history):
            trainer.history.add(metrics)

    def _advance(self, variable: Variable, rate: int) -> None:
        value = variable.read()
        if not isinstance(value, list):
            variable.write(value + rate * self._epochs)
        elif rate > 0:
            value += value[-rate:] * self.added_to_history


def _states(owner: object) -> list[Variable]:
    return [Variable(owner, s.name) for s in declared_states(type(owner)) if s.name in vars(owner)]
