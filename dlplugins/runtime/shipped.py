"""Tells whether a step is made of shipped plugins alone, which need neither watching nor checking."""

from collections.abc import Iterable
from types import FunctionType

from dlplugins.graph.cell import assigned, current
from dlplugins.graph.guards.contents import is_immutable
from dlplugins.graph.guards.packages import TRUST, Trust, is_users
from dlplugins.graph.program import Program
from dlplugins.runtime.protocols import Trainable, Updater


def traces_users_code(program: Program) -> bool:
    return any(
        op.is_traced_for_shapes
        or any(traces_users_code(x) for _, x in params if type(x) is Program)
        for op, _, params, _ in program.instructions
    )


def updates_are_shipped(
    hps: Iterable[Updater], weights: Iterable[Trainable], models: Iterable[object] = ()
) -> bool:
    """False if a class is the user's or has been patched, or a hyperparameter is more than a value."""
    with assigned(current, None):  # A trace that is under way does not depend on all of these.
        values = [getattr(hp, name) for hp in hps for name in hp.hyperparameters]
        classes = {*map(type, hps), *map(type, models)}
        for weight in weights:
            values += weight.group_settings.values()
            classes |= {type(weight), getattr(weight.hp, weight.optimizer_name)}
    bases = {base for each in classes for base in each.__mro__}
    return all(is_immutable(x) and not callable(x) for x in values) and all(map(_is_shipped, bases))


def _is_shipped(owner: type) -> bool:
    methods = (each for each in vars(owner).values() if type(each) is FunctionType)
    trusts = (TRUST[each.__globals__.get("__name__")] for each in methods)
    return not is_users(owner) and Trust.USER not in trusts
