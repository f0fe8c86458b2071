"""Plugins that installed packages offer through the entry-point group `dlplugins`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dlplugins.core.errors import CompositionError, suggestion
from dlplugins.core.origins import warn

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_GROUP = "dlplugins"


def _offers() -> Iterator[tuple[str, "EntryPoint"]]:
    """Each with its package's name. Packages are read one by one, so that a bad one hides no other."""
    from importlib.metadata import distributions  # Slow to import, and seldom needed.

    seen = set()
    for package in distributions():
        try:
            entries = package.entry_points.select(group=_GROUP)
        except (TypeError, ValueError) as error:
            warn(f"The entry points of the package `{package.name}` cannot be read: {error}")
            continue
        # Of two copies of a package, Python imports the first.
        if entries and (name := package.name) not in seen:
            seen.add(name)
            yield from ((name, entry) for entry in entries)


def available_plugins() -> list[str]:
    """The names that `Factory` takes in place of classes. Nothing is imported."""
    return sorted({entry.name for _, entry in _offers()})


def load_plugin(name: str) -> type:
    offers = list(_offers())
    named = {entry.value: (package, entry) for package, entry in offers if entry.name == name}
    if not named:
        hint = suggestion(name, (entry.name for _, entry in offers))
        raise CompositionError(f"No installed package offers a plugin named `{name}`.{hint}")
    if len(named) > 1:
        raise CompositionError(
            f"Several packages offer `{name}`: {', '.join(named)}. Import the one that you mean."
        )
    ((package, entry),) = named.values()
    title = f"The plugin `{name}` of the package `{package}` ({entry.value})"
    try:
        plugin = entry.load()
    except (Exception, SystemExit) as error:
        raise CompositionError(f"{title} failed to load: {error!r}") from error
    if not isinstance(plugin, type):
        raise CompositionError(f"{title} is not a class, but {plugin!r}.")
    return plugin
