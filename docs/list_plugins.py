"""Rewrites the list of plugins in reference.md: `python docs/list_plugins.py`."""

import inspect
from collections import defaultdict

from listings import Listing, code, paragraph

import dlplugins
import plugins_contrib
from dlplugins import Builtins, State
from dlplugins.core.context import Context
from dlplugins.core.fusible import is_fusible
from dlplugins.core.hooks import HOOK_NAMES
from dlplugins.core.hyperparameters import (
    REQUIRED,
    _describe,
    declared_hyperparameters,
    own_annotations,
)
from dlplugins.core.merging import is_builtin, order_plugins, own_pieces
from dlplugins.core.typeclass import instance_types

BUILT_IN = [plugin for plugin in Builtins.__mro__[:-1] if plugin is not Context]
STEP_METHODS = ("deltas", "update", "backward", "delta")


def table(headings, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def links(plugins):
    return ", ".join(f"[`{plugin.__name__}`](#{plugin.__name__.lower()})" for plugin in plugins)


def summary(documented):
    """The first paragraph of a docstring, on one line."""
    return " ".join(inspect.cleandoc(documented.__doc__).split("\n\n")[0].split())


def prose(plugin):
    """Its docstring. What follows a colon at a paragraph's end is a formula."""
    parts = inspect.cleandoc(plugin.__doc__).split("\n\n")
    for before, part in zip(["", *parts], parts, strict=False):
        yield f"```text\n{part}\n```" if before.endswith(":") else paragraph(part)


def hyperparameters(declarations):
    def default(value):
        if value is REQUIRED:
            return "required"
        return f"`{value.__name__ if isinstance(value, type) else repr(value)}`"

    rows = [
        (f"`{each.name}`", _describe(each.annotation), default(each.default), each.plugin.__name__)
        for each in declarations
    ]
    return table(("Hyperparameter", "Type", "Default", "Declared by"), rows)


def additions(plugin):
    """The nested classes, instances and attributes that it is the first to give a context."""
    declared = own_annotations(plugin)
    for name, member in vars(plugin).items():
        is_new = not any(hasattr(base, name) for base in plugin.__bases__)
        is_instance = isinstance(member, type) and instance_types(member)
        is_documented = name in own_pieces(plugin) or is_instance or member.__doc__
        if is_new and is_documented and name[0] != "_" and name not in declared:
            yield name


def built_in():
    families = defaultdict(list)
    for plugin in sorted(BUILT_IN, key=lambda plugin: (len(plugin.__mro__), plugin.__name__)):
        if plugin.__name__ in dlplugins.__all__:
            families[inspect.getmodule(plugin)].append(plugin)
    rows = [
        (
            code(plugin.__name__ for plugin in plugins),
            summary(module),
            code(name for plugin in plugins for name in additions(plugin)),
        )
        for module, plugins in families.items()
    ]
    yield "## Built-in plugins"
    yield table(("Plugins", "Purpose", "Names on `hp`"), rows)
    yield hyperparameters(reversed(declared_hyperparameters(BUILT_IN).values()))


def facts(plugin):
    """What its class says of it, a line for each kind of fact."""
    owners = {"hp": plugin} | {name.lower(): piece for name, piece in own_pieces(plugin).items()}
    members = [(title, *item) for title, owner in owners.items() for item in vars(owner).items()]
    is_step = [(title, name, each) for title, name, each in members if name in STEP_METHODS]
    bases = [base for base in plugin.__bases__ if base not in BUILT_IN]
    optimizer = vars(plugin).get("Optimizer")
    found = {
        "Extends": links(bases),
        "Stage": optimizer and code([getattr(optimizer, "stage", "direction")]),
        "State": code(f"{at}.{name}" for at, name, each in members if isinstance(each, State)),
        "Hooks": code(name for name in HOOK_NAMES if name in vars(plugin)),
        "In Python": code(f"{at}.{name}" for at, name, each in is_step if not is_fusible(each)),
    }
    if plugin.__name__ not in plugins_contrib.__all__:
        found["Import from"] = code([plugin.__module__])
    yield from (f"- {kind}: {text}" for kind, text in found.items() if text)
    for title, name, member in members:
        inherited = any(hasattr(base, name) for base in owners[title].__bases__)
        is_offered = not inherited and name[0] != "_" and name not in HOOK_NAMES
        if is_offered and inspect.isfunction(member) and member.__doc__:
            arguments = list(inspect.signature(member).parameters.values())[1:]
            written = ", ".join(str(each.replace(annotation=each.empty)) for each in arguments)
            yield f"- `{title}.{name}({written})`: {summary(member)}"


def optional():
    exported = [getattr(plugins_contrib, name) for name in plugins_contrib.__all__]
    bases = (base for plugin in exported for base in plugin.__mro__[:-1] if not is_builtin(base))
    plugins = sorted({*exported, *bases}, key=lambda plugin: plugin.__name__.lower())
    families = defaultdict(list)
    for plugin in plugins:
        families[inspect.getmodule(plugin)].append(plugin)
    yield "## plugins_contrib"
    yield table(("Plugins", "Purpose"), [(links(its), summary(m)) for m, its in families.items()])
    for plugin in plugins:
        yield f"### {plugin.__name__}"
        yield from prose(plugin)
        declared = declared_hyperparameters(order_plugins([plugin])).values()
        if own := [each for each in declared if each.plugin not in BUILT_IN]:
            yield hyperparameters(own)
        if lines := "\n".join(facts(plugin)):
            yield lines


LISTING = Listing(__file__, "reference.md", lambda: [*built_in(), *optional()])

if __name__ == "__main__":
    LISTING.write()
