"""All the built-in plugins in one."""

from dlplugins.plugins.logs import Logging
from dlplugins.plugins.names import Names
from dlplugins.plugins.weights import DoubleWeights, FloatWeights
from dlplugins.training.trainer import Trainers


class Builtins(Logging, Names, Trainers, FloatWeights, DoubleWeights):  # type: ignore[misc]
    """Literals, weights, layers and training of every kind, with names, logging, models and trainers."""
