"""Observer hooks: they watch training, need no `super()`, and leave the step native."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import pluggy

from dlplugins.core.errors import CompositionError, suggestion

hookimpl = pluggy.HookimplMarker("dlplugins")
_hookspec = pluggy.HookspecMarker("dlplugins")


class Observer:
    """The hooks. An implementation may leave out any argument."""

    @_hookspec
    def before_train(self, step: int) -> None:
        """A step is about to run. Steps count from 0."""

    @_hookspec
    def after_deltas(self, step: int, deltas: Mapping[object, object]) -> None:
        """The deltas, by weight, are known, and no weight has changed yet."""

    @_hookspec
    def after_train(self, step: int, value: object) -> None:
        """A step is complete."""

    @_hookspec
    def before_fit(self, trainer: object) -> None:
        """A `fit` is about to train. If it resumes, it has done so."""

    @_hookspec
    def after_epoch(self, trainer: object, epoch: int, metrics: dict[str, float]) -> None:
        """An epoch, counted from 0, is validated and not yet saved. `trainer.stop()` ends the fit."""

    @_hookspec
    def after_fit(self, trainer: object, history: object) -> None:
        """A `fit` has run its epochs, or was stopped."""


HOOK_NAMES = tuple(name for name in vars(Observer) if not name.startswith("_"))


def _is_hook(member: object) -> bool:
    return isinstance(getattr(member, "dlplugins_impl", None), dict)


class _OwnHooks:
    """The hooks that one plugin defines, bound to the context."""

    def __init__(self, plugin: type, context: object) -> None:
        for name, member in vars(plugin).items():
            if _is_hook(member):
                setattr(self, name, member.__get__(context))


class Hooks(pluggy.PluginManager):
    """A context's observers. `register` takes any object with `@hookimpl` methods."""

    def __init__(self, context: object, plugins: Iterable[type]) -> None:
        super().__init__("dlplugins")
        self.add_hookspecs(Observer)
        self.implemented: frozenset[str] = frozenset()
        # One registration each: given the merged object, pluggy would see only the outermost.
        for position, plugin in enumerate(plugins):
            _check_hooks(plugin.__name__, vars(plugin))
            if any(map(_is_hook, vars(plugin).values())):
                self.register(_OwnHooks(plugin, context), f"{plugin.__name__} (plugin {position})")

    def register(self, plugin: object, name: str | None = None) -> str | None:
        if isinstance(plugin, type):
            raise CompositionError(f"Register an object, `{plugin.__name__}()`, and not its class.")
        title = name or type(plugin).__name__
        members = {key: getattr(type(plugin), key, None) for key in dir(type(plugin))}
        _check_hooks(title, members | getattr(plugin, "__dict__", {}))
        try:
            return super().register(plugin, name)
        except pluggy.PluginValidationError as error:
            with suppress(ValueError, AssertionError):  # Newer pluggy has undone it already.
                super().unregister(plugin)
            raise CompositionError(f"{title} has a hook that does not fit. {error}") from None
        finally:
            self._take_stock()

    def unregister(self, plugin: object | None = None, name: str | None = None) -> object:
        removed = super().unregister(plugin, name)
        self._take_stock()
        return removed

    def registered(self) -> list[tuple[str, object]]:
        """The objects that were given to `register`, with their names."""
        return [pair for pair in self.list_name_plugin() if not isinstance(pair[1], _OwnHooks)]

    def _take_stock(self) -> None:
        # Steps test this set, since a call through pluggy costs more than a small step.
        in_use = (name for name in HOOK_NAMES if getattr(self.hook, name).get_hookimpls())
        self.implemented = frozenset(in_use)


def _check_hooks(owner: str, members: Mapping[str, Any]) -> None:
    """A hook that is misspelt or unmarked would never be called, so both are refused."""
    for name, member in members.items():
        if _is_hook(member):
            hook = member.dlplugins_impl.get("specname") or name
            if hook not in HOOK_NAMES:
                raise CompositionError(
                    f"{owner} implements `{hook}`, which is not a hook."
                    f"{suggestion(hook, HOOK_NAMES)} The hooks are {', '.join(HOOK_NAMES)}."
                )
        elif name in HOOK_NAMES and callable(member):
            raise CompositionError(f"{owner}.{name} would never be called. Mark it `@hookimpl`.")
