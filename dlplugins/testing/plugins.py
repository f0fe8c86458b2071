"""Trains a small model with a plugin in several ways, all of which must end alike."""

import inspect
import io
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from itertools import filterfalse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from dlplugins import nn
from dlplugins.builtins import Builtins
from dlplugins.core.errors import DLPluginsError
from dlplugins.core.factory import Factory
from dlplugins.core.fusible import fusible
from dlplugins.core.merging import is_builtin
from dlplugins.core.origins import warn
from dlplugins.graph.arrays import Array
from dlplugins.graph.guards.accesses import names_in
from dlplugins.graph.spec import Value
from dlplugins.graph.state import declared_states
from dlplugins.testing.attributes import PluginCode
from dlplugins.testing.skipping import SKIPS_AFTER, Skipper
from dlplugins.training.checkpoints import gather
from dlplugins.training.dataset import Dataset

_EPOCHS = 5
_TOLERANCE = 1e-4
_RESUMED_TOLERANCE = 1e-10
# Each method that plugins wrap, by the nested class that has it, in the order that a step calls.
_CHAINS = {"apply": "", "deltas": "", "update": "", "backward": "Weight", "delta": "Optimizer"}

Saved = dict[str, Array]
"""Everything that a checkpoint would hold."""


class PluginCheckError(DLPluginsError, AssertionError):
    """A plugin would not work as its users expect."""


def check_plugin(*plugins: type | str, **hyperparameters: object) -> None:
    """Raises `PluginCheckError` unless a plugin, or several together, behave as plugins must.

    They must compose with the built-in ones, pass each call on to `super()`, repeat under a seed,
    train alike on both machines and with `@fusible` off, and resume from a checkpoint.
    They resume in the interpreter, unless `machine` is given.
    """
    options = {"seed": 0, "dtype": np.float64, "machine": "numpy"} | hyperparameters
    reached: set[tuple[type, str]] = set()
    with _checking("does not compose with the built-in plugins"):
        stack = (_passing_on(reached, is_fusible=True), *plugins)
        first = _Run(stack, options | {"machine": "numpy"})
    code = PluginCode(first.hp.plugins)
    as_new_process = code.remember()
    with _checking("fails in training"):
        expected = first.fitted(_EPOCHS)
    _require_super(first.hp, reached)

    def compare(machine: str, fault: str, cure: str, *outer: type) -> None:
        with _checking(fault):
            found = _Run((*stack, *outer), options | {"machine": machine}).fitted(_EPOCHS)
        _require_close(found, expected, _TOLERANCE, fault, cure)

    cure = "Draw from `hp.random`, and keep nothing in a class or a global."
    compare("numpy", "does not repeat under a seed", cure)
    cure = "Its results must not depend on rounding, or on when its methods run."
    unfused = _passing_on(set(), is_fusible=False)
    compare("native", "trains differently with `@fusible` off", cure, unfused)
    cure = "A `@fusible` method runs once, on traced values: keep what changes in `State`."
    compare("native", "trains differently on the native machine", cure)
    as_before = code.remember()

    def new_run() -> _Run:
        as_new_process()
        return _Run(stack, options)

    try:
        skipper = Skipper(code, 0)
        with _checking("fails in training"):
            whole = new_run().fitted(_EPOCHS, skipper=skipper)
        _require_resuming(new_run, code, 0, whole)
        for skip in skipper.worthwhile_skips():
            with warnings.catch_warnings(action="ignore"):
                try:
                    whole = new_run().fitted(_EPOCHS, skipper=Skipper(code, skip))
                except Exception:  # A plugin need not work at a step that its runs never reach.
                    continue
                _require_resuming(new_run, code, skip, whole)
    finally:
        as_before()


def _require_resuming(new: Callable[[], "_Run"], code: PluginCode, skip: int, whole: Saved) -> None:
    """Resumes after every epoch, so that whatever was not saved is soon missed."""
    fault = "does not survive a checkpoint"
    with _checking(fault), TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        for epochs in range(SKIPS_AFTER, _EPOCHS + 1):
            found = new().fitted(epochs, Path(folder) / "run.safetensors", Skipper(code, skip))
    _require_close(found, whole, _RESUMED_TOLERANCE, fault, "Keep what changes in `State`.")


def _require_close(found: Saved, expected: Saved, tolerance: float, fault: str, cure: str) -> None:
    for name in expected | found:
        in_both = name in found and name in expected
        if not (in_both and _close(found[name], expected[name], tolerance)):
            raise PluginCheckError(f"The plugin {fault}: `{name}` differs. {cure}")


@contextmanager
def _checking(fault: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise PluginCheckError(f"The plugin {fault}. {type(error).__name__}: {error}") from error


def _close(found: Array, expected: Array, tolerance: float) -> bool:
    if found.shape != expected.shape or expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    scale = np.max(abs(expected), where=np.isfinite(expected), initial=0)
    return np.allclose(found, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


class _Network(nn.Model):
    """It has each kind of weight."""

    def __init__(self, hp: Builtins) -> None:
        self.hidden, self.head = hp.Dense(4, 5), hp.Dense(5, 3)
        self.gain, self.slope = hp.DoubleWeight(1.0), hp.FloatWeight(0.5)

    def forward(self, x: Value) -> Value:
        return self.head(np.tanh(self.hidden(x) * self.slope)) * self.gain


class _Run:
    def __init__(self, plugins: tuple[type | str, ...], options: Mapping[str, object]) -> None:
        self.hp = Factory(Builtins, *plugins).new(**options)
        self._model = _Network(self.hp)

    def fitted(
        self, epochs: int, path: Path | None = None, skipper: Skipper | None = None
    ) -> Saved:
        if skipper:
            self.hp.hooks.register(skipper)
            epochs += skipper.added_to_history
        x = np.random.default_rng(0).normal(size=(24, 4))
        y = x[:, :3].argmax(axis=1)
        trainer = self.hp.Trainer(self._model, nn.cross_entropy, metrics=[nn.accuracy])
        data = Dataset(x, y, batch_size=8, shuffle=True)
        trainer.fit(data, epochs, Dataset(x[:8], y[:8]), path, progress=False)
        # A trace starts the `State` of a branch that the interpreter never enters.
        for weight in self._model.weights().values():
            for state in declared_states(type(weight)):
                if not state.is_computed:
                    state.cell(weight)
        return {name: np.asarray(x) for name, x in gather(self._model, [self.hp])[0].items()}


def _passing_on(reached: set[tuple[type, str]], is_fusible: bool) -> type:
    """A plugin that changes nothing, and notes the calls that reach it."""
    plugin = type("PassingOn", (), {"__module__": "check_plugin"})

    def override(owner: type, name: str) -> None:
        def method(self: object, *arguments: object, **keywords: object) -> object:
            reached.add((type(self), name))
            return getattr(super(owner, self), name)(*arguments, **keywords)

        setattr(owner, name, fusible(method) if is_fusible else method)

    for name, nested in _CHAINS.items():
        if nested:
            members = {"__module__": plugin.__module__, "stage": "gradient"}
            setattr(plugin, nested, type(nested, (), members))
        override(getattr(plugin, nested, plugin), name)
    return plugin


def _require_super(hp: Builtins, reached: set[tuple[type, str]]) -> None:
    """An override that passes nothing on switches off every plugin that is listed before it."""
    for name, nested in _CHAINS.items():
        kinds = [getattr(hp, kind + nested) for kind in ("NDArray", "Double", "Float") if nested]
        for merged in kinds or [type(hp)]:
            is_reached = (merged, name) in reached
            for owner in filterfalse(is_builtin, merged.__mro__):
                method = inspect.unwrap(vars(owner).get(name, len))
                used = {*names_in(method.__code__)} if inspect.isfunction(method) else {"super"}
                used |= {"super"} if "stage_input" in used else set()
                # A helper may pass the call on, but one made by a class's name skips plugins.
                if "super" not in used and (name in used or not is_reached):
                    title = f"{owner.__qualname__.rpartition('<locals>.')[2]}.{name}"
                    raise PluginCheckError(
                        f"{title} never calls `super()`, so other plugins' `{name}` would not "
                        f"run. Build on `super().{name}(...)`."
                    )
            if not is_reached:
                warn(
                    f"No call of `{name}` was passed on to `super()` while the plugin was checked."
                )
                return
