"""The second stage of a step: checking deltas, updating weights, and telling observers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from toolz import mapcat, unique

from dlplugins.core.errors import ArgumentError, NonFiniteError, ShapeError
from dlplugins.core.merging import is_builtin
from dlplugins.core.origins import warn
from dlplugins.core.trees import children, flatten_tree
from dlplugins.graph.arrays import copy_out, read_only
from dlplugins.graph.cell import assigned, atomically, is_tracing, within
from dlplugins.graph.locking import exclusively, in_order
from dlplugins.graph.node import Node, is_weight
from dlplugins.graph.spec import Spec, Value, paired, spec_of
from dlplugins.graph.state import storable
from dlplugins.ops.checks import is_plainly_finite, require
from dlplugins.ops.complex_parts import as_pairs
from dlplugins.ops.elementwise import cast
from dlplugins.runtime import pairs
from dlplugins.runtime.computation import Run, active
from dlplugins.runtime.diagnosis import UNCHANGED, kind_of_fault
from dlplugins.runtime.finiteness import require_finite_writes
from dlplugins.runtime.planning import UpdatePlan
from dlplugins.runtime.policy import Usage
from dlplugins.runtime.protocols import Deltas, Trainable, Updater, Values
from dlplugins.runtime.shipped import updates_are_shipped

if TYPE_CHECKING:
    from dlplugins.runtime.step import Step

T = TypeVar("T")
Update = Callable[[Deltas], None]


def weights_in(holder: object) -> list[Any]:
    """The weights of a weight, a model, or any container or iterable of those."""
    if isinstance(holder, Node) and is_weight(holder):
        return [holder]
    if not isinstance(holder, Node | str | np.ndarray):
        if callable(weights := getattr(holder, "weights", None)):
            return list(weights().values())
        parts = holder if (named := children(holder)) is None else named.values()
        if isinstance(parts, Iterable):
            return list(unique(mapcat(weights_in, parts)))
    raise ArgumentError(f"Expected weights or models, not {holder!r}.")


def fitted(given: object, spec: Spec, what: str) -> Value:
    """`value` in the shape and dtype of `spec`. Only a scalar is broadcast."""
    value = storable(given, what.lower())
    shape = spec_of(value).shape
    if shape not in (spec.shape, ()):
        raise ShapeError(f"{what} must have the shape {spec.shape}, not {shape}.")
    value = cast(value, spec.dtype)
    return value if shape == spec.shape else np.broadcast_to(value, spec.shape)


def fitted_delta(weight: Trainable, delta: object, what: str = "The delta of") -> Value:
    """For a complex weight, it is made pairs of reals."""
    spec = weight.spec
    if spec.dtype.kind == "c":
        value = storable(delta, f"{what} `{weight.name}`".lower())
        is_whole = np.iscomplexobj(value) or np.shape(value) == spec.shape
        delta = as_pairs(fitted(value, spec, f"{what} `{weight.name}`")) if is_whole else value
        spec = paired(spec)
    if type(delta) is np.ndarray and (delta.shape, delta.dtype) == spec[:2]:
        return delta
    return fitted(delta, spec, f"{what} `{weight.name}`")


def unfused_updates(hp: Updater) -> list[str]:
    return hp.executor.unfused_overrides(type(hp), "update")


def unfused_backward(weight: Trainable) -> list[str]:
    """The methods that keep its update in Python."""
    unfused, hp = weight.hp.executor.unfused_overrides, weight.hp
    return unfused(type(weight), "backward") + unfused(getattr(hp, weight.optimizer_name), "delta")


def contexts_of(leader: Updater, weights: Iterable[Trainable]) -> list[Updater]:
    """Each context counts the step, and tells its observers."""
    contexts = dict.fromkeys([leader, *(weight.hp for weight in weights)])
    return [hp for hp in contexts if hp is leader or hasattr(type(hp), "update")]


def observed(hps: Sequence[Updater], act: Callable[[], T], value_of: Callable[[T], object]) -> T:
    """Takes a step between the hooks."""
    steps = {hp: hp.step for hp in hps if hp.hooks.implemented}
    for hp, step in steps.items():
        if "before_train" in hp.hooks.implemented:
            hp.hooks.hook.before_train(step=step)
    result = act()
    for hp, step in steps.items():
        if "after_train" in hp.hooks.implemented:
            hp.hooks.hook.after_train(step=step, value=value_of(result))
    return result


def finish(
    contexts: Sequence[Updater],
    value: object,
    deltas: Deltas,
    update: Update,
    diagnose: Callable[[Trainable | None], NonFiniteError | None] = lambda weight: None,
) -> None:
    """Checks, updates and counts. `diagnose` explains a weight's delta, or, given None, the value."""
    deltas = {w: fitted_delta(w, delta) for w, delta in deltas.items()}

    def require_finite(checked: Any, weight: Trainable | None) -> None:
        def failure() -> NonFiniteError:
            subject = "The value" if weight is None else f"The delta of {weight.describe()}"
            message = f"{subject} holds {kind_of_fault(checked)}. {UNCHANGED}"
            return diagnose(weight) or NonFiniteError(message)

        if not is_plainly_finite(checked):
            require(np.isfinite(checked), failure)

    for leaf in flatten_tree(value)[0]:
        if isinstance(leaf, Node | np.ndarray | np.number | float):
            require_finite(leaf, None)
    for weight, delta in deltas.items():
        require_finite(delta, weight)

    for hp in contexts:
        if "after_deltas" in hp.hooks.implemented and not is_tracing():
            own = {w: read_only(copy_out(d)) for w, d in deltas.items() if w.hp is hp}
            hp.hooks.hook.after_deltas(step=hp.step, deltas=own)
    run = active.get()
    assert run is not None
    run.draws_at_once = True
    within(pairs.updating, True, update, deltas)
    for hp in contexts:
        hp.step += 1


def plans_of(
    contexts: Sequence[Updater], step: "Step | None", weights: Iterable[Trainable]
) -> dict[Updater, UpdatePlan]:
    """For each context that does not simply update its weights."""
    planners = {hp: hp.executor.planner for hp in contexts if hp.executor.planner}
    plans = {hp: plan(step, [w for w in weights if w.hp is hp]) for hp, plan in planners.items()}
    return {hp: plan for hp, plan in plans.items() if plan is not None}


def update_contexts(
    deltas: Deltas, plans: Mapping[Updater, UpdatePlan], by_loss: Sequence[Deltas]
) -> None:
    """`by_loss` are the deltas of each part of the loss, which add up to `deltas`."""
    run = active.get()
    assert run is not None
    for hp in dict.fromkeys(weight.hp for weight in deltas):
        if hp in plans:
            own = [{w: fitted_delta(w, d) for w, d in x.items() if w.hp is hp} for x in by_loss]
            plans[hp].receive(own, run)
        else:
            update_context(hp, {w: delta for w, delta in deltas.items() if w.hp is hp})


def update_context(hp: Updater, deltas: Deltas) -> None:
    if unfused_updates(hp):
        hp.update({weight: copy_out(delta) for weight, delta in deltas.items()})
    elif any(map(unfused_backward, deltas)):
        hp.update(deltas)
    else:
        run_fusible(hp, "update", hp.update, deltas)


def update_outside_a_step(contexts: Iterable[Updater], update: Callable[[], None]) -> None:
    """Runs what changes weights as a step would: whole or not at all, and leaving all finite."""

    def act() -> None:
        run = Run(training=True, step=update, draws_at_once=True)
        with assigned(active, run), np.errstate(all="ignore"):
            within(pairs.updating, True, update)
            require_finite_writes()

    exclusively(in_order(hp.executor.domain for hp in contexts), atomically, act)


def run_fusible(hp: Updater, purpose: str, update: Update, deltas: Deltas) -> None:
    """Runs an update that is fusible throughout, natively once it has repeated."""
    run = active.get()
    assert run is not None
    if is_tracing() or run.is_updating:
        update(deltas)
        return

    def body(given: Values) -> list[Value]:
        copies = (delta if isinstance(delta, Node) else copy_out(delta) for delta in given)
        with assigned(active, replace(run, is_updating=True)):
            update(dict(zip(deltas, copies, strict=True)))
        require_finite_writes()
        return []

    usage = Usage(None, [weight.spec for weight in deltas], trains=True)
    job = hp.executor.job(purpose, tuple(weight.source for weight in deltas), usage)
    arguments, kinds = list(deltas.values()), {(purpose, type(w), w.spec) for w in deltas}
    # A broken promise is reported at the first update, on any machine, and not when it compiles.
    if not hp.executor.checked.issuperset(kinds):
        if not updates_are_shipped([hp], deltas):
            job.trace(body, arguments)
        hp.executor.checked.update(kinds)
    job.run(body, arguments)


def step_with(hp: Updater, value: object, deltas: Deltas, update: Update | None = None) -> None:
    """One whole step, from deltas that were found outside any."""
    contexts = contexts_of(hp, deltas)

    def as_planned(checked: Deltas) -> None:
        update_contexts(checked, plans_of(contexts, None, checked), [checked])

    warn_if_no_optimizer(deltas)
    whole = partial(finish, contexts, value, deltas, update or as_planned)
    observed(contexts, lambda: update_outside_a_step(contexts, whole), lambda _: value)


def warn_if_no_optimizer(weights: Iterable[Trainable]) -> None:
    for weight in weights:
        hp = weight.hp
        if type(weight) not in hp.executor.checked:
            optimizer = getattr(hp, weight.optimizer_name)
            chains = (optimizer, "delta"), (type(weight), "backward"), (type(hp), "update")
            owners = (owner for cls, name in chains for owner in cls.__mro__ if name in vars(owner))
            if all(map(is_builtin, owners)) and "optimizer" not in hp.executor.checked:
                hp.executor.checked.add("optimizer")
                warn(
                    "No plugin optimizes these weights, so each step subtracts the whole gradient. "
                    "Add one to the Factory, such as `LearningRate` or `Adam` from plugins_contrib."
                )
            hp.executor.checked.add(type(weight))
