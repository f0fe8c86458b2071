"""Every error derives from `DLPluginsError` and from the built-in that a NumPy user would catch."""

from collections.abc import Iterable
from difflib import get_close_matches


class DLPluginsError(Exception):
    """The base of every error that dlplugins raises."""


class CompositionError(DLPluginsError, TypeError, ValueError):
    """Plugins or hyperparameters do not fit together."""


class MissingPluginError(CompositionError, AttributeError):
    """Something was asked of a context whose plugins do not provide it."""


class ShapeError(DLPluginsError, ValueError):
    """Shapes or axes do not fit an operation."""


class DTypeError(DLPluginsError, TypeError):
    """A value is not of a type that an operation takes."""


class ArgumentError(DLPluginsError, ValueError):
    """An argument has a value that makes no sense."""


class BoundsError(DLPluginsError, IndexError):
    """An index or a label is out of range."""


class NonFiniteError(DLPluginsError, FloatingPointError):
    """A step met NaN or infinity, and so changed nothing."""


class DerivativeError(DLPluginsError, ValueError):
    """A derivative was asked for that does not exist, or that cannot be found."""


class UnsupportedError(DLPluginsError, TypeError):
    """A layer was used in a way that is not differentiable, or not implemented."""


class TracingError(DLPluginsError, TypeError):
    """Code that runs once, to be compiled, did something that must happen at every run."""


class SymbolicFormatError(DLPluginsError, TypeError):
    """A symbolic function broke the contract of its decorator."""


class DataError(DLPluginsError, ValueError):
    """A dataset cannot be trained on."""


class CheckpointError(DLPluginsError, ValueError):
    """A file is not a checkpoint that fits. Nothing was loaded."""


class RankError(DLPluginsError, RuntimeError):
    """Another process of a parallel job failed, ended, or is doing something else."""


class DeviceError(DLPluginsError, RuntimeError):
    """There is no GPU to use, or it failed, or this process cannot make native code."""


class MissingExtraError(DLPluginsError, ImportError):
    """An optional library is not installed."""


class DLPluginsWarning(UserWarning):
    """Something legal that is rarely meant."""


def closest(name: str, candidates: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The candidate that `name` is most likely a misspelling of."""
    by_lowercase = {candidate.lower(): candidate for candidate in candidates}
    matches = get_close_matches(name.lower(), by_lowercase, n=1, cutoff=cutoff)
    return by_lowercase[matches[0]] if matches else None


def suggestion(name: str, candidates: Iterable[str]) -> str:
    """A sentence to end a message with, or nothing if no candidate is close."""
    match = closest(name, candidates)
    return f" Did you mean `{match}`?" if match else ""
