"""Runs code that is being traced, and learns its guards from each frame that it enters."""

import gc
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any, Generic, NamedTuple, TypeVar

from dlplugins.core.context import Context
from dlplugins.core.errors import TracingError
from dlplugins.graph.guards import unwatchable
from dlplugins.graph.guards.accesses import (
    UNKNOWN,
    Access,
    Lookup,
    Variable,
    accesses_of,
    nested_code,
    parameters_of,
)
from dlplugins.graph.guards.conditions import Guard, Guards
from dlplugins.graph.guards.contents import (
    CONTAINERS,
    MUTATORS,
    is_data,
    is_immutable,
    is_large,
    items_of,
)
from dlplugins.graph.guards.learning import ABSENT, Increment, Learner
from dlplugins.graph.guards.packages import TRUST, Trust, is_users
from dlplugins.graph.node import Node

T = TypeVar("T")

_FRAMEWORK, _NUMERIC = Trust.FRAMEWORK, Trust.NUMERIC
# The methods of ours that are given neither a model nor anything that traced code will read.
_NODE_METHODS = ("Node.", "Op.")
_MUTATING = [Lookup("attribute", name) for name in MUTATORS]


class Observed(NamedTuple, Generic[T]):
    result: T
    guards: Guards
    changed: list[str]
    """What the code both used and changed, so that running it again might give something else."""
    increments: list[Increment]
    """The models' attributes that it added a constant to."""


class _Argument(NamedTuple):
    """A large value that is passed to a call. If that runs code that can be seen, it guards it."""

    value: object
    path: str
    caller: FrameType | None
    call: range


class _Observer:
    def __init__(self, outer: "_Observer | None", watches_models: bool) -> None:
        self.outer, self.learner, self._watches_models = (
            outer,
            Learner(watches_models),
            watches_models,
        )
        self.failure: Exception | None = None
        self.has_drawn = self.has_called_next = False
        self._frames: dict[FrameType, dict[str, Any]] = {}
        """Those that are followed, with their variables as they were entered."""
        self._made: set[CodeType] = set()
        self._is_old: set[FrameType] = set()
        self._applying: set[FrameType] = set()
        self._arguments: list[_Argument] = []
        self._received: list[tuple[FrameType | None, int, int]] = []
        self._ignored: FrameType | None = None

    def see(self, frame: FrameType, event: str, argument: Any) -> None:
        """The profile function. Nearly every event is of our own code, and must be quick to pass."""
        if self.outer is not None:
            self.outer.see(frame, event, argument)
        if self._ignored is not None:
            if frame is self._ignored and event == "return":
                self._ignored = None
        elif event == "call":
            trust = TRUST[frame.f_globals.get("__name__")]
            if trust is not _FRAMEWORK or (
                (self._watches_models or frame.f_code.co_name == "__init__")
                and not frame.f_code.co_qualname.startswith(_NODE_METHODS)
                and frame.f_code.co_varnames[:1] == ("self",)
            ):
                try:
                    self._enter(frame, trust)
                except Exception as error:  # Raised here, it would end the profiling.
                    self.failure = self.failure or error
        elif event == "c_call":
            if argument is next:
                self.has_called_next |= frame in self._frames
            elif argument.__name__ in unwatchable.BUILT_IN_NAMES:
                self._refuse(unwatchable.deed_of_built_in(argument, frame))

    def _refuse(self, deed: str | None) -> None:
        if deed == unwatchable.DRAW:
            self.has_drawn = True
        elif deed is not None:
            self.failure = self.failure or unwatchable.refusal(deed)

    def _enter(self, frame: FrameType, trust: Trust) -> None:
        code, learner = frame.f_code, self.learner
        if trust is Trust.TOOL or code.co_name == "__del__" or _is_collectors(code):
            self._ignored = frame
            return
        if code.co_name == "__init__" and code.co_argcount:
            made = frame.f_locals.get(code.co_varnames[0])
            if id(made) not in learner.old:
                learner.new[id(made)] = made
        if trust is _FRAMEWORK:
            model = frame.f_locals.get("self")
            if hasattr(type(model), "is_model") and self._watches_models:
                for root, lookups, use, _ in accesses_of(code):
                    is_own = root == ("parameter", "self") and lookups
                    if is_own and not str(lookups[0].key or "_model").startswith("_model"):
                        learner.follow(model, lookups, use, type(model).__name__)
            return
        if trust is not Trust.USER:
            if frame.f_back not in self._frames:
                return
            self._refuse(unwatchable.deed_of_function(frame))
            if not frame.f_globals["__name__"].startswith(("numpy", "abc", "typing", "namedtuple")):
                learner.note_global_generators()
            if trust is _NUMERIC:
                return
        self._follow(frame, trust is Trust.USER)

    def _follow(self, frame: FrameType, is_users_code: bool) -> None:
        code, learner, caller = frame.f_code, self.learner, frame.f_back
        if frame in self._frames:  # A generator goes on.
            return
        values = self._frames[frame] = dict(frame.f_locals)
        # What a function that was made during the trace reads of its maker is guarded there.
        is_old = code not in self._made or code in learner.old_code
        self._made.update(nested_code(code))
        if is_old and is_users_code:
            self._is_old.add(frame)
        for name in parameters_of(code):
            self._receive(values.get(name), name, caller)
        # A plugin's `apply` is due a call as each node is built, and not at each run.
        is_apply = code.co_name == "apply" and isinstance(values.get("self"), Context)
        if is_apply or caller in self._applying:
            self._applying.add(frame)
        for access in accesses_of(code):
            if frame in self._applying and _only_records(access):
                continue
            scope, name = access.root
            lookups = tuple([_resolved(each, frame, values) for each in access.lookups])
            if scope == "unknown":
                learner.float(lookups, access.use)
            elif scope == "parameter":
                value = values.get(name)
                if id(value) in learner.old or id(value) in learner.new:
                    self._use(value, access._replace(lookups=lookups), frame)
                else:
                    learner.float(lookups, access.use)
            elif is_users_code and (scope != "free" or is_old):
                for variable in (access.root, *(key for _, key in access.lookups)):
                    if isinstance(variable, Variable) and variable.scope == "global":
                        self._keep_global(frame, variable.name)
                self._use(
                    _value_of(access.root, frame, values), access._replace(lookups=lookups), frame
                )
        if is_users_code:
            self._follow_implicit_reads(frame, values)

    def _keep_global(self, frame: FrameType, name: str) -> None:
        if name != "super":
            holders = (frame.f_globals, name, ABSENT)
            self.learner.keep("{0}.get({1}, {2})", holders, frame.f_globals.get(name, ABSENT), name)

    def _follow_implicit_reads(self, frame: FrameType, values: dict[str, Any]) -> None:
        code, learner = frame.f_code, self.learner
        if "globals" in code.co_names:
            for name in (*code.co_consts, *values.values()):
                if isinstance(name, str) and name in frame.f_globals:
                    self._keep_global(frame, name)
                    learner.escape(frame.f_globals[name], name)
        if "__class__" in values:  # It calls `super()`.
            learner.escape(values["__class__"], values["__class__"].__name__)
        # Python itself looks up a property or a special method, and we look up a plugin's.
        first = values.get(code.co_varnames[0]) if code.co_argcount else None
        classes = (first if isinstance(first, type) else type(first)).__mro__
        for at, owner in enumerate(classes):
            if code.co_name in vars(owner) and is_users(owner):
                for each in filter(is_users, classes[: at + 1]):
                    holders = (each, code.co_name)
                    learner.keep(
                        "{0}.__dict__.get({1})",
                        holders,
                        vars(each).get(code.co_name),
                        code.co_qualname,
                    )

    def _receive(self, value: Any, name: str, caller: FrameType | None) -> None:
        """Takes an argument. What followed code passes has been reached already, if it is old."""
        learner = self.learner
        if is_immutable(value):
            return
        if id(value) in learner.old:
            self._received.append((caller, caller.f_lasti if caller else 0, id(value)))
        elif isinstance(value, CONTAINERS):
            if caller not in self._frames:  # We made it, and may have filled it with weights.
                for item in items_of(value):
                    if isinstance(item, Node):
                        learner.escape(item, name)
        elif (
            isinstance(value, Node | Context)
            or value is os.environ
            or hasattr(type(value), "is_model")
            or (caller not in self._frames and is_users(type(value)) and not is_data(value))
        ):
            learner.reach(value)

    def _use(self, value: Any, access: Access, frame: FrameType) -> None:
        name = access.root.name
        if access.call and access.use == "value" and not access.lookups and is_large(value):
            self.learner.reach(value)
            self._arguments.append(_Argument(value, name, frame, access.call))
        else:
            self.learner.follow(value, access.lookups, access.use, name)

    def give(self, value: object) -> None:
        """Takes something that the traced function is called with, or is."""
        if is_large(value):
            self.learner.reach(value)
            self._arguments.append(_Argument(value, "an argument", None, range(0)))
        else:
            self.learner.escape(value, getattr(value, "__name__", "an argument"))

    def finish(self) -> None:
        passed = Counter((id(each.value), each.caller, each.call) for each in self._arguments)
        for value, path, caller, call in self._arguments:
            received = sum(
                identity == id(value) and (frame is caller and at in call if caller else True)
                for frame, at, identity in self._received
            )
            if received < passed[id(value), caller, call]:
                self.learner.escape(value, path)
        for frame in self._is_old:
            self._keep_function(frame, self._frames[frame])
        self.learner.finish()

    def _keep_function(self, frame: FrameType, values: dict[str, Any]) -> None:
        """Only the garbage collector can say which function a frame ran, and only once it has ended."""
        code, learner = frame.f_code, self.learner
        for function in gc.get_referents(frame):
            if isinstance(function, FunctionType) and function.__code__ is code:
                learner.keep("{0}.__code__", (function,), code, code.co_qualname)
                for name in ("__defaults__", "__kwdefaults__"):
                    if defaults := getattr(function, name):
                        learner.keep(
                            f"{{0}}.{name}", (function,), defaults, f"{code.co_name}.{name}"
                        )
                        if name == "__kwdefaults__" or id(function) not in learner.old:
                            learner.escape(defaults, f"the defaults of {code.co_name}")
                for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                    if name in values and name in _variables_read(code):
                        learner.keep("{0}.cell_contents", (cell,), values[name], name)
                return

    def forget(self) -> None:
        """Each frame refers to its callers, and so to this."""
        for held in (self._frames, self._is_old, self._applying, self._arguments, self._received):
            held.clear()


def _only_records(access: Access) -> bool:
    is_added_to = bool(access.lookups) and access.lookups[-1] in _MUTATING
    return is_added_to or access.use in ("write", "update", "increment")


def _variables_read(code: CodeType) -> set[str]:
    accesses = accesses_of(code)
    keys = [key for access in accesses for _, key in access.lookups if isinstance(key, Variable)]
    return {variable.name for variable in [access.root for access in accesses] + keys}


def _is_collectors(code: CodeType) -> bool:
    return any(getattr(callback, "__code__", None) is code for callback in gc.callbacks)


def _value_of(variable: Variable, frame: FrameType, values: dict[str, Any]) -> Any:
    scope, name = variable
    if scope == "module":
        return tuple(module for key, module in list(sys.modules.items()) if _is_in(key, name))
    if scope == "global" and name not in values:
        return frame.f_globals.get(name, ABSENT)
    return values.get(name, ABSENT)


def _is_in(module: str, imported: str) -> bool:
    """Whether `import imported` may bind `module`, though the import be relative."""
    return f".{module}".endswith(f".{imported}") or f"{imported}.".startswith(f"{module}.")


def _resolved(lookup: Lookup, frame: FrameType, values: dict[str, Any]) -> Lookup:
    if not isinstance(lookup.key, Variable):
        return lookup
    key = _value_of(lookup.key, frame, values)
    return Lookup(lookup.kind, key if type(key) in (str, int) else UNKNOWN)


def _active() -> "Iterable[_Observer]":
    observer = getattr(sys.getprofile(), "__self__", None)
    while isinstance(observer, _Observer):
        yield observer
        observer = observer.outer


def observe(
    action: Callable[[], T], given: Iterable[object] = (), watches_models: bool = False
) -> Observed[T]:
    """Calls `action`, which runs traced code. `given` is that code, and what it is called with.

    What shipped models read of themselves matters only if the trace, with their layers, is kept.
    """
    previous: Any = sys.getprofile()
    observer = _Observer(next(iter(_active()), None), watches_models)
    try:
        for value in given:
            observer.give(value)
        try:
            sys.setprofile(observer.see)
            result = action()
        finally:
            sys.setprofile(previous if callable(previous) else None)
            if hasattr(previous, "enable"):  # `cProfile`, before Python 3.12.
                previous.enable()
        observer.finish()
    finally:
        observer.forget()
    learner = observer.learner
    if observer.failure is not None:
        raise observer.failure
    if observer.has_drawn or learner.has_drawn():
        raise unwatchable.refusal(unwatchable.DRAW)
    if learner.iterators:
        raise unwatchable.refusal(
            f"take `next({learner.iterators[0]})`, or loop over that iterator"
        )
    return Observed(result, learner.guards, learner.guards.broken(), [*learner.increments.values()])


def observe_pure(
    action: Callable[[], T], subject: str, given: Sequence[object] = ()
) -> Observed[T]:
    """For code whose one trace stands for many runs. It may fill a cache, but not keep a count."""
    observed = observe(action, given)
    if observed.changed and (observed := observe(action, given)).changed:
        raise TracingError(
            f"{subject} is traced, and not called each time that it runs, so it cannot change "
            f"{observed.changed[0]} and also use it, or add to it. Keep what changes in `State` or "
            "in a carry, or return it."
        )
    return observed


def unobserved(action: Callable[[], T]) -> T:
    """Calls code that is no part of any trace under way."""
    observer = sys.getprofile() if any(_active()) else None
    try:
        if observer:
            sys.setprofile(None)
        return action()
    finally:
        if observer:
            sys.setprofile(observer)


def depend_on(value: object, path: str) -> None:
    """Tells the traces under way that the framework has handed `value` to their code."""
    for observer in _active():
        observer.learner.escape(value, path)


def depend_on_attributes(owner: object, names: Iterable[str]) -> None:
    """Tells the traces under way that the framework has listed `owner`'s attributes, for these."""
    observers = list(_active())
    for name in names if observers else ():
        for observer in observers:
            observer.learner.follow(
                owner, (Lookup("attribute", name),), "value", type(owner).__name__
            )
    for observer in observers:
        observer.learner.count_attributes(owner, type(owner).__name__)


def depend_on_trace(guards: Guards, is_current: Guard) -> None:
    """Tells the traces under way that they contain an earlier one."""
    for observer in _active():
        observer.learner.guards.extend(guards).add((is_current.test, id(guards)), is_current)
