"""The type class at work: finding a type's instance, and the instances for containers and nodes."""

from contextvars import ContextVar
from functools import cached_property
from itertools import product

import numpy as np

from dlplugins.core.context import builtin_plugins
from dlplugins.core.errors import MissingPluginError, ShapeError, UnsupportedError
from dlplugins.core.merging import is_builtin
from dlplugins.core.trees import assemble, children
from dlplugins.core.typeclass import DeepLearning, Tape, instance, instance_types
from dlplugins.graph.arrays import copy_out, is_array, snapshot
from dlplugins.graph.cell import Cell, refuse_if_traced, within
from dlplugins.graph.differentiation import Sweep
from dlplugins.graph.locking import exclusively, in_order
from dlplugins.graph.node import Node
from dlplugins.graph.spec import Value
from dlplugins.plugins.operators import Operators
from dlplugins.runtime.computation import Computation, Run, active
from dlplugins.runtime.instances import interceptor
from dlplugins.runtime.protocols import Trainable
from dlplugins.runtime.updates import fitted, step_with

# While tapes run backward: each weight's deltas so far.
_collected: ContextVar[dict[Trainable, list[Value]] | None] = ContextVar("collected", default=None)


def instances_of(plugin: type) -> dict[type, type]:
    nested = (member for member in vars(plugin).values() if isinstance(member, type))
    return {kind: member for member in nested for kind in instance_types(member)}


class Tapes(Operators):
    def forward(self, differentiable: object) -> Tape:
        """Runs anything that has an instance. Outside a run, the tape's `backward` is one step."""
        found, intercept = self.instance_for(differentiable), interceptor.get()
        if intercept is None:
            refuse_if_traced("call `hp.forward`")
        elif tape := intercept(differentiable, found):
            return tape
        outer, name = active.get(), type(differentiable).__name__
        run = outer or Run(training=True)
        domains = [] if intercept else [self.executor.domain]
        tape = exclusively(domains, within, active, run, found.forward, differentiable)
        if outer is None:
            run.move_streams()
        if not isinstance(tape, Tape):
            raise UnsupportedError(f"The instance for {name} must return a `Tape`, not {tape!r}.")

        def backward(delta: object) -> None:
            if not callable(tape.backward):
                raise UnsupportedError(
                    f"No derivative can pass through {name}: its tape has no `backward`."
                )
            if intercept or _collected.get() is not None:
                tape.backward(delta)
                return
            collected: dict[Trainable, list[Value]] = {}
            within(_collected, collected, tape.backward, delta)
            deltas = {w: sum(rest, first) for w, (first, *rest) in collected.items() if w.trainable}
            step_with(self, tape.data, deltas)

        return Tape(tape.data, backward)

    def instance_for(self, differentiable: object) -> DeepLearning:
        found = self.declared_instance(type(differentiable))
        if found is not None:
            return found
        if children(differentiable) is not None:
            return self._instances_cache[tuple]
        kinds = type(differentiable).__mro__
        if is_array(differentiable) and not isinstance(differentiable, np.generic | np.ndarray):
            return self.instance_for(np.empty(0))
        for kind, plugin in product(kinds, builtin_plugins()):
            if kind in instances_of(plugin):
                need = f"{kinds[0].__name__} needs the plugin {plugin.__name__}"
                raise MissingPluginError(f"{need}: add it to the Factory.")
        raise UnsupportedError(
            f"{kinds[0].__name__} has no `DeepLearning` instance. Add a plugin with a nested class "
            f"marked `@instance({kinds[0].__name__})`."
        )

    def declared_instance(self, kind: type) -> DeepLearning | None:
        """The instance of the nearest base class that has one, from the outermost plugin."""
        instances = self._instances_cache
        return next((instances[base] for base in kind.__mro__ if base in instances), None)

    def has_own_instance(self, thing: object) -> bool:
        """Whether an optional plugin, and not a built-in one, says how `thing` is differentiated."""
        found = self.declared_instance(type(thing))
        return found is not None and not is_builtin(type(found))

    @cached_property
    def _instances_cache(self) -> dict[type, DeepLearning]:
        found = {}
        for plugin in reversed(self.plugins):
            for kind, instance_class in instances_of(plugin).items():
                found[kind] = instance_class()
                found[kind].hp = self
        return found

    @instance(tuple, list, dict)
    class ContainerDeepLearning(DeepLearning):
        """Dataclasses too. Data and delta have the structure of the container."""

        Data = Delta = object

        def forward(self, container: object, /) -> Tape:
            members = children(container) or {}
            tapes = {key: self.hp.forward(part) for key, part in members.items()}

            def backward(delta: object) -> None:
                parts = children(delta)
                if parts is None or parts.keys() != tapes.keys():
                    raise ShapeError(
                        f"The delta {delta!r} does not have the structure of its data."
                    )
                for key, tape in tapes.items():
                    if parts[key] is not None:
                        tape.backward(parts[key])

            data = assemble(type(container), tapes, [tape.data for tape in tapes.values()])
            return Tape(data, backward)

    @instance(Node)
    class NodeDeepLearning(DeepLearning):
        """Layers and weights."""

        Data = Delta = np.ndarray

        def forward(self, node: Node, /) -> Tape:
            run, computation = active.get() or Run(training=True), Computation([node])
            arguments = computation.argument_values(run.bound)
            run.streams.update(computation.streams)

            def read() -> list[Value]:
                """A tape may outlive the step that overwrites what it read."""
                inputs = computation.input_values(arguments, run.training, run.step is not None)
                pairs = zip(inputs, computation.live, strict=True)
                return [snapshot(x) if type(live) is Cell else x for x, live in pairs]

            domains = in_order(live.domain for live in computation.live if type(live) is Cell)
            slots = enumerate(computation.nodes)
            weights = {slot: each for slot, each in slots if isinstance(each, Trainable)}
            with np.errstate(all="ignore"), computation.inspected_by(self.hp):
                sweep = Sweep(computation.program, exclusively(domains, read), weights)

            def backward(delta: object) -> None:
                with np.errstate(all="ignore"):
                    deltas = sweep.backward([fitted(delta, node.spec, "A delta")])
                collected = _collected.get()
                assert collected is not None
                for slot, own in deltas.items():
                    collected.setdefault(weights[slot], []).append(copy_out(own))

            return Tape(copy_out(sweep.outputs[0]), backward)
