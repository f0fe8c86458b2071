"""Deep learning from plugins: plain NumPy in, one native training step out."""

from dlplugins import linalg, nn, special
from dlplugins.builtins import Builtins
from dlplugins.core.discovery import available_plugins
from dlplugins.core.errors import (
    ArgumentError,
    BoundsError,
    CheckpointError,
    CompositionError,
    DataError,
    DerivativeError,
    DeviceError,
    DLPluginsError,
    DLPluginsWarning,
    DTypeError,
    MissingExtraError,
    MissingPluginError,
    NonFiniteError,
    RankError,
    ShapeError,
    SymbolicFormatError,
    TracingError,
    UnsupportedError,
)
from dlplugins.core.extras import import_extra
from dlplugins.core.factory import Factory
from dlplugins.core.fusible import fusible
from dlplugins.core.hooks import hookimpl
from dlplugins.core.hyperparameters import (
    Count,
    Defining,
    Fraction,
    Incidental,
    NonNegative,
    Positive,
    Satisfies,
)
from dlplugins.core.results import attempt
from dlplugins.core.typeclass import DeepLearning, Tape, instance
from dlplugins.graph.drawing import draw, to_dot
from dlplugins.graph.spec import Value
from dlplugins.graph.state import State
from dlplugins.nn.models import Models
from dlplugins.ops.assignment import at
from dlplugins.ops.conditionals import cond, only_if
from dlplugins.ops.custom import operation
from dlplugins.ops.elementwise import to_bfloat16
from dlplugins.ops.linalg import LinAlgError
from dlplugins.ops.rounding import with_bfloat16_factors, with_int8_factors
from dlplugins.ops.scanning import scan
from dlplugins.plugins.cuda import Cuda
from dlplugins.plugins.debugging import NanWatch, watch
from dlplugins.plugins.differentiable import Layer
from dlplugins.plugins.layers import DoubleLayers, FloatLayers, Layers, NDArrayLayers
from dlplugins.plugins.literals import DoubleLiterals, FloatLiterals, NDArrayLiterals
from dlplugins.plugins.logs import Logging
from dlplugins.plugins.names import Names
from dlplugins.plugins.operators import Operators
from dlplugins.plugins.training import DoubleTraining, FloatTraining, NDArrayTraining, Training
from dlplugins.plugins.weights import DoubleWeights, FloatWeights, NDArrayWeights, Weight, Weights
from dlplugins.runtime.explaining import explain
from dlplugins.symbolic.contracts import (
    symbolic,
    symbolic_multi,
    symbolic_named_output,
    symbolic_simple,
    symbolic_stateless,
    symbolic_updater,
)
from dlplugins.symbolic.functions import SymbolicFunction
from dlplugins.symbolic.shared import SharedVariable, add_update, create_shared_variable
from dlplugins.symbolic.traces import get_traces, trace, trace_print
from dlplugins.training.accumulation import GradientAccumulation
from dlplugins.training.checkpoints import load, save
from dlplugins.training.dataset import Dataset
from dlplugins.training.deferred import LazyTensor
from dlplugins.training.exchange import open_tensors, save_tensors
from dlplugins.training.history import History
from dlplugins.training.metrics import mean_over_rows
from dlplugins.training.padding import token_mask
from dlplugins.training.parallel import DataParallel
from dlplugins.training.trainer import Trainers
from dlplugins.transforms.derivatives import (
    grad,
    hessian,
    jacobian,
    jvp,
    stop_gradient,
    substitute,
    vjp,
)
from dlplugins.transforms.looping import while_loop
from dlplugins.transforms.mapping import vmap
from dlplugins.transforms.recomputing import recompute

__all__ = [
    "ArgumentError",
    "BoundsError",
    "Builtins",
    "CheckpointError",
    "CompositionError",
    "Count",
    "Cuda",
    "DLPluginsError",
    "DLPluginsWarning",
    "DTypeError",
    "DataError",
    "DataParallel",
    "Dataset",
    "DeepLearning",
    "Defining",
    "DerivativeError",
    "DeviceError",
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
    "GradientAccumulation",
    "History",
    "Incidental",
    "Layer",
    "Layers",
    "LazyTensor",
    "LinAlgError",
    "Logging",
    "MissingExtraError",
    "MissingPluginError",
    "Models",
    "NDArrayLayers",
    "NDArrayLiterals",
    "NDArrayTraining",
    "NDArrayWeights",
    "Names",
    "NanWatch",
    "NonFiniteError",
    "NonNegative",
    "Operators",
    "Positive",
    "RankError",
    "Satisfies",
    "ShapeError",
    "SharedVariable",
    "State",
    "SymbolicFormatError",
    "SymbolicFunction",
    "Tape",
    "TracingError",
    "Trainers",
    "Training",
    "UnsupportedError",
    "Value",
    "Weight",
    "Weights",
    "add_update",
    "at",
    "attempt",
    "available_plugins",
    "cond",
    "create_shared_variable",
    "draw",
    "explain",
    "fusible",
    "get_traces",
    "grad",
    "hessian",
    "hookimpl",
    "import_extra",
    "instance",
    "jacobian",
    "jvp",
    "linalg",
    "load",
    "mean_over_rows",
    "nn",
    "only_if",
    "open_tensors",
    "operation",
    "recompute",
    "save",
    "save_tensors",
    "scan",
    "special",
    "stop_gradient",
    "substitute",
    "symbolic",
    "symbolic_multi",
    "symbolic_named_output",
    "symbolic_simple",
    "symbolic_stateless",
    "symbolic_updater",
    "to_bfloat16",
    "to_dot",
    "token_mask",
    "trace",
    "trace_print",
    "vjp",
    "vmap",
    "watch",
    "while_loop",
    "with_bfloat16_factors",
    "with_int8_factors",
]
