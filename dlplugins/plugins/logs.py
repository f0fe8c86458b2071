"""Logs failures through the standard `logging` module, under the name `dlplugins`."""

import logging
from typing import Any

from dlplugins.plugins.layers import Layers
from dlplugins.plugins.weights import Weights

logger = logging.getLogger("dlplugins")
# The error is raised too, so printing it by default would show it twice.
logger.addHandler(logging.NullHandler())


class Logging(Weights, Layers):
    class Layer(Layers.Layer):
        def handle_exception(self, error: Exception) -> Any:
            logger.error("Running %r failed.", self, exc_info=error)
            return super().handle_exception(error)

    class Weight(Weights.Weight):
        def handle_exception(self, error: Exception) -> Any:
            logger.error("Updating %r failed.", self, exc_info=error)
            return super().handle_exception(error)
