"""Finds what else uses a `Dense`'s weight.

A weight does not know who holds it, and a model that was just loaded has never been called. So
this reads every live model: what it holds, and what its `forward` names.
"""

import dis
import gc
import inspect
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from dlplugins import nn

_LIBRARIES = {"dlplugins", "numpy", *sys.stdlib_module_names}
_METADATA = {"shape", "dtype", "ndim", "size", "name", "trainable"}
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "STORE_FAST_LOAD_FAST")
_UNKNOWN = object()
# The `weight` of something that only a call would tell, such as a loop's variable.
_SOME_WEIGHT = object()


def other_use(dense: Any, adapter: Any) -> str | None:
    """Names a member of another model that uses `dense.weight` without `adapter`."""
    if not any(_uses(dense, adapter)):
        return None
    gc.collect()  # A model that was dropped may linger in a cycle.
    return next(_uses(dense, adapter), None)


def _uses(dense: Any, adapter: Any) -> Iterator[str]:
    for model in [each for each in gc.get_objects() if issubclass(type(each), nn.Model)]:
        members = {**vars(model), "forward": model.forward} if model is not dense else {}
        for name, member in members.items():
            reached = {} if name.startswith("_model") else _reached(member, adapter)
            may_be_its = id(_SOME_WEIGHT) in reached and (
                id(dense) in reached or dense in model.models().values()
            )
            if id(dense.weight) in reached or may_be_its:
                yield f"`{type(model).__name__}.{name}`"


def _reached(root: Any, adapter: Any) -> dict[Any, Any]:
    """By id. It enters no model, and no layer or container that has the adapter too."""
    reached, pending = {}, [root]
    while pending:
        value = pending.pop()
        # A method is bound anew each time, and may name itself.
        key = (id(value.__self__), value.__func__) if isinstance(value, MethodType) else id(value)
        if key not in reached:
            reached[key] = value
            parts = _parts(value)
            if callable(value) or not any(part is adapter for part in parts):
                pending += parts
    return reached


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | set | frozenset | deque):
        return list(value)
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType | FunctionType):
        return _named_by(value)
    if isinstance(value, nn.Model | type | ModuleType):
        return []
    attributes = getattr(value, "__dict__", {})
    if "__wrapped__" in attributes:
        return [attributes["__wrapped__"]]
    if type(value).__module__.partition(".")[0] == "dlplugins":
        return _leaves(value) if "operands" in attributes else []
    return list(attributes.values())


def _leaves(layer: Any) -> list[Any]:
    nodes, pending = {}, [layer]
    while pending:
        node = pending.pop()
        if id(node) not in nodes:
            nodes[id(node)] = node
            pending += node.operands
    return [node for node in nodes.values() if not node.operands]


def _named_by(given: Any) -> list[Any]:
    """What a function's or a method's code reads."""
    function = inspect.unwrap(getattr(given, "__func__", given))
    if not isinstance(function, FunctionType):
        return []
    if str(function.__module__).partition(".")[0] in _LIBRARIES:
        return []
    code = function.__code__
    scope = dict(function.__globals__)
    scope |= dict.fromkeys((*code.co_varnames, *code.co_cellvars), _UNKNOWN)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is not assigned yet.
            scope[name] = cell.cell_contents
    found = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if isinstance(given, MethodType) and code.co_argcount:
        scope[code.co_varnames[0]] = given.__self__
        if "super" in code.co_names:
            found += _overridden(given.__self__, function)
    return [*found, *_read_by(code, scope)]


def _overridden(owner: Any, function: FunctionType) -> list[MethodType]:
    """The methods of its name that come after it."""
    members = [vars(kind).get(function.__name__) for kind in type(owner).__mro__]
    methods = [inspect.unwrap(member) for member in members if isinstance(member, FunctionType)]
    later = methods[methods.index(function) + 1 :] if function in methods else []
    return [MethodType(method, owner) for method in later]


def _read_by(code: CodeType, scope: dict[str, Any]) -> Iterator[Any]:
    """The end of each chain of attributes, such as `self.encoder.weight`."""
    value = _UNKNOWN
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            is_weight = value is _SOME_WEIGHT or hasattr(type(value), "restart")
            if is_weight and argument not in _METADATA:
                yield value
            value = _attribute(value, argument)
        elif operation != "EXTENDED_ARG":
            yield value
            value = _UNKNOWN
            if operation.startswith(_VARIABLE_LOADS):
                *others, last = argument if isinstance(argument, tuple) else (argument,)
                yield from (scope.get(name) for name in others)
                value = scope.get(last, _UNKNOWN)
            elif isinstance(argument, CodeType):
                yield from _read_by(argument, scope | dict.fromkeys(argument.co_varnames, _UNKNOWN))
            elif operation == "LOAD_CONST" and str(argument).rpartition(".")[2] == "weight":
                yield _SOME_WEIGHT  # As a name for `getattr`, or a key.


def _attribute(owner: Any, name: str) -> Any:
    """Runs no code: a property gives its getter, to be read like any method."""
    member = inspect.getattr_static(owner, name, _UNKNOWN)
    if member is _UNKNOWN:
        return _SOME_WEIGHT if name == "weight" else _UNKNOWN
    if member is nn.Model.weights:
        return _SOME_WEIGHT
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    function: Any = member.fget if isinstance(member, property) else member
    is_method = isinstance(function, FunctionType) and hasattr(type(owner), name)
    return MethodType(function, owner) if is_method else function
