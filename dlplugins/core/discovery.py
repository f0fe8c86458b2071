"""Plugins that installed packages offer through the entry-point group `dlplugins`."""

from typing import TYPE_CHECKING

from dlplugins.core.errors import CompositionError, suggestion

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints


def _entry_points() -> "EntryPoints":
    from importlib.metadata import entry_points  # Slow to import, and seldom needed.

    return entry_points(group="dlplugins")


def available_plugins() -> list[str]:
    """The names that `Factory` takes in place of classes. Nothing is imported."""
    return sorted(_entry_points().names)


def load_plugin(name: str) -> object:
    offers = {entry.value: entry for entry in _entry_points().select(name=name)}
    if not offers:
        hint = suggestion(name, available_plugins())
        raise CompositionError(f"No installed package offers a plugin named `{name}`.{hint}")
    if len(offers) > 1:
        raise CompositionError(
            f"Several packages offer `{name}`: {', '.join(offers)}. Import the one that you mean."
        )
    (entry,) = offers.values()
    try:
        return entry.load()
    except Exception as error:
        raise CompositionError(
            f"The plugin `{name}` ({entry.value}) failed to load: {error!r}"
        ) from error
