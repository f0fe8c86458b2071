"""Deep learning from plugins: plain NumPy in, one native training step out."""

from dlplugins import nn
from dlplugins.builtins import Builtins
from dlplugins.core.discovery import available_plugins
from dlplugins.core.errors import (
    ArgumentError,
    BoundsError,
    CompositionError,
    DLPluginsError,
    DLPluginsWarning,
    DTypeError,
    MissingPluginError,
    NonFiniteError,
    ShapeError,
    TracingError,
    UnsupportedError,
)
from dlplugins.core.factory import Factory
from dlplugins.core.fusible import fusible
from dlplugins.core.hooks import hookimpl
from dlplugins.core.hyperparameters import Fraction, NonNegative, Satisfies
from dlplugins.core.typeclass import DeepLearning, Tape, instance
from dlplugins.graph.state import State
from dlplugins.nn.models import Models
from dlplugins.ops.derivatives import stop_gradient
from dlplugins.ops.loops import scan
from dlplugins.plugins.explaining import explain
from dlplugins.plugins.layers import DoubleLayers, FloatLayers, Layers, NDArrayLayers
from dlplugins.plugins.literals import DoubleLiterals, FloatLiterals, NDArrayLiterals
from dlplugins.plugins.logs import Logging
from dlplugins.plugins.names import Names
from dlplugins.plugins.operators import Operators
from dlplugins.plugins.training import DoubleTraining, FloatTraining, NDArrayTraining, Training
from dlplugins.plugins.weights import DoubleWeights, FloatWeights, NDArrayWeights, Weights
from dlplugins.symbolic.functions import symbolic

__all__ = [
    "ArgumentError",
    "BoundsError",
    "Builtins",
    "CompositionError",
    "DLPluginsError",
    "DLPluginsWarning",
    "DTypeError",
    "DeepLearning",
    "DoubleLayers",
    "DoubleLiterals",
    "DoubleTraining",
    "DoubleWeights",
    "Factory",
    "FloatLayers",
    "FloatLiterals",
    "FloatTraining",
    "FloatWeights",
    "Fraction",
    "Layers",
    "Logging",
    "MissingPluginError",
    "Models",
    "NDArrayLayers",
    "NDArrayLiterals",
    "NDArrayTraining",
    "NDArrayWeights",
    "Names",
    "NonFiniteError",
    "NonNegative",
    "Operators",
    "Satisfies",
    "ShapeError",
    "State",
    "Tape",
    "TracingError",
    "Training",
    "UnsupportedError",
    "Weights",
    "available_plugins",
    "explain",
    "fusible",
    "hookimpl",
    "instance",
    "nn",
    "scan",
    "stop_gradient",
    "symbolic",
]
