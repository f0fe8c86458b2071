"""All the built-in plugins in one."""

from dlplugins.nn.models import Models
from dlplugins.plugins.logs import Logging
from dlplugins.plugins.names import Names
from dlplugins.plugins.weights import DoubleWeights, FloatWeights


class Builtins(Logging, Names, Models, FloatWeights, DoubleWeights):  # type: ignore[misc]
    """Literals, weights, layers and training of every kind, with names, logging and models."""
