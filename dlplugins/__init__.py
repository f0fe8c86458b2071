"""Deep learning from plugins: plain NumPy in, one native training step out."""

from dlplugins import nn
from dlplugins.builtins import Builtins
from dlplugins.core.discovery import available_plugins
from dlplugins.core.errors import (
    ArgumentError,
    BoundsError,
    CompositionError,
    DerivativeError,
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
from dlplugins.ops.branches import cond
from dlplugins.ops.custom import operation
from dlplugins.ops.linalg import LinAlgError
from dlplugins.ops.loops import scan
from dlplugins.plugins.derivatives import (
    grad,
    hessian,
    jacobian,
    jvp,
    stop_gradient,
    substitute,
    vjp,
)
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
    "DerivativeError",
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
    "LinAlgError",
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
    "cond",
    "explain",
    "fusible",
    "grad",
    "hessian",
    "hookimpl",
    "instance",
    "jacobian",
    "jvp",
    "nn",
    "operation",
    "scan",
    "stop_gradient",
    "substitute",
    "symbolic",
    "vjp",
]
