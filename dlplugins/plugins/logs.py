"""Logs failures through the standard `logging` module, under the name `dlplugins`."""

import logging
import sys
from collections.abc import Sequence

from dlplugins.core.hyperparameters import Incidental
from dlplugins.graph.arrays import copy_out
from dlplugins.graph.inspection import Inspected
from dlplugins.graph.spec import Value
from dlplugins.plugins.differentiable import Unknown
from dlplugins.plugins.layers import Layers
from dlplugins.plugins.weights import Weights

logger = logging.getLogger("dlplugins")
# The error is raised too, so printing it by default would show it twice.
logger.addHandler(logging.NullHandler())


class _UnlessConfigured(logging.Handler):
    """Shows what the user asked to see, if their program has not set logging up."""

    def emit(self, record: logging.LogRecord) -> None:
        chain = (logging.getLogger(record.name), logger, logging.getLogger())
        if sum(len(each.handlers) for each in chain) == 2:  # This one, and the null one.
            print(self.format(record), file=sys.stderr)


def requested_log(name: str) -> logging.Logger:
    """A logger for output that must be asked for, and so is shown at any level."""
    child = logger.getChild(name)
    child.setLevel(logging.DEBUG)
    child.addHandler(_UnlessConfigured())
    return child


_operations = requested_log("operations")


class Logging(Weights, Layers):
    log_operations: Incidental[bool] = False
    """Logs every forward and backward operation to `dlplugins.operations`. Runs are then interpreted."""

    @property
    def inspects(self) -> bool:
        return self.log_operations or super().inspects

    def inspect_value(self, operation: Inspected, operands: Sequence[Value], value: Value) -> None:
        if self.log_operations:
            _operations.debug("forward %s -> %s", operation, copy_out(value))
        super().inspect_value(operation, operands, value)

    def inspect_delta(self, operation: Inspected, delta: Value) -> None:
        if self.log_operations:
            _operations.debug("backward %s -> %s", operation, copy_out(delta))
        super().inspect_delta(operation, delta)

    class Layer(Layers.Layer[Unknown]):
        def handle_exception(self, error: Exception) -> object:
            logger.error("Running %r failed.", self, exc_info=error)
            return super().handle_exception(error)

    class Weight(Weights.Weight[Unknown]):
        def handle_exception(self, error: Exception) -> object:
            logger.error("Updating %r failed.", self, exc_info=error)
            return super().handle_exception(error)
