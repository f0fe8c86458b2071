"""Reads from a function's bytecode what it looks up: `cfg.model["t"]`, `len(self.rows)`.

Whatever is not recognised ends the access there, and counts as a use of the whole value. So an
instruction that a later Python adds can make a guard broader, but never lose one.
"""

import dis
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, Literal, NamedTuple

Scope = Literal["global", "free", "parameter", "module", "unknown"]
Use = Literal["value", "length", "write", "update", "increment"]
"""An update stores back what it computes from the value, and an increment adds a constant."""


class Variable(NamedTuple):
    """The scope is "unknown" for a value that the code computes, or keeps in a local variable."""

    scope: Scope
    name: str


class Span(NamedTuple):
    """A slice that can be hashed."""

    start: Any
    stop: Any
    step: Any = None


class Lookup(NamedTuple):
    """One step of an access. `key` is a constant, or the `Variable` that holds it."""

    kind: Literal["attribute", "item", "every attribute"]
    key: Any = None


class Access(NamedTuple):
    root: Variable
    lookups: tuple[Lookup, ...]
    use: Use = "value"
    call: range = range(0)
    """The offsets of the call that it may be an argument of."""


UNKNOWN = Variable("unknown", "")
EVERY_ATTRIBUTE = Lookup("every attribute")


class _Token(NamedTuple):
    kind: str
    value: Any = None
    is_target: bool = False
    offset: int = 0


_END = _Token("end")
_SKIPPED = {"EXTENDED_ARG", "PRECALL", "NOP", "PUSH_NULL", "KW_NAMES", "NOT_TAKEN", "TO_BOOL"}
_KINDS = {
    "LOAD_GLOBAL": "global",
    "LOAD_NAME": "global",
    "LOAD_DEREF": "local",
    "LOAD_CLASSDEREF": "local",
    "LOAD_FROM_DICT_OR_DEREF": "local",
    "LOAD_CONST": "constant",
    "LOAD_SMALL_INT": "constant",
    "LOAD_ATTR": "attribute",
    "LOAD_METHOD": "attribute",
    "LOAD_SUPER_ATTR": "attribute",
    "IMPORT_FROM": "attribute",
    "BINARY_SUBSCR": "item",
    "CALL": "call",
    "CALL_KW": "call",
    "STORE_FAST": "store",
    "STORE_DEREF": "store",
    "STORE_GLOBAL": "store",
    "STORE_NAME": "store",
    "STORE_ATTR": "store attribute",
}
_LOADS = ("global", "local", "constant")
_ARITHMETIC = (*_LOADS, "attribute", "item", "BINARY_OP", "SWAP")
_REFLECTION = {"getattr", "hasattr", "vars", "dir", "attrgetter", "methodcaller", "globals"}


def _tokens(code: CodeType) -> list[_Token]:
    """The instructions, in one form for every version of Python."""
    tokens: list[_Token] = []
    cells, is_target = {*code.co_cellvars, *code.co_freevars}, False
    for each in dis.get_instructions(code):
        is_target |= each.is_jump_target
        if each.opname in _SKIPPED:
            continue
        parts = [(_KINDS.get(each.opname, each.opname), each.argval)]
        if "_FAST" in each.opname and not each.opname.endswith("CLEAR"):  # Some do two at once.
            verbs = [word for word in each.opname.split("_") if word in ("LOAD", "STORE")]
            names = each.argval if isinstance(each.argval, tuple) else [each.argval]
            parts = [
                ("store" if verb == "STORE" else "cell" if name in cells else "local", name)
                for verb, name in zip(verbs, names, strict=False)
            ]
        elif each.opname == "BINARY_OP":
            parts = [("item" if each.argrepr == "[]" else each.opname, each.argrepr)]
        elif each.opname in ("BUILD_SLICE", "BINARY_SLICE"):
            bounds = tokens[-(each.argval or 2) :]
            if all(bound.kind == "constant" and not bound.is_target for bound in bounds):
                del tokens[-len(bounds) :]
                parts = [("constant", Span(*(bound.value for bound in bounds)))]
                parts += [("item", None)] * (each.opname == "BINARY_SLICE")
        elif isinstance(bounds := each.argval, slice):
            parts = [("constant", Span(bounds.start, bounds.stop, bounds.step))]
        for kind, value in parts:
            tokens.append(_Token(kind, value, is_target, each.offset))
            is_target = False
    return tokens


class _Reader:
    def __init__(self, code: CodeType) -> None:
        self._code, self._tokens = code, _tokens(code)
        self.assigned = assigned_in(code)
        self._parameters = parameters_of(code)
        self._explained: set[int] = set()
        """The positions of the calls of `getattr` and the like whose subject is known."""

    def accesses(self) -> Iterator[Access]:
        at = 0
        while at < len(self._tokens):
            token = self._tokens[at]
            if token.kind == "IMPORT_NAME":
                yield Access(Variable("module", token.value), ())
            if token.kind in ("global", "local", "attribute"):
                access, at = self._access(at)
                yield from self.wherever_it_comes_from(access)
            else:
                at += 1
        named = (
            at for at, token in enumerate(self._tokens) if token.kind in ("global", "attribute")
        )
        is_reflected = any(
            self._tokens[at].value in _REFLECTION for at in set(named) - self._explained
        )
        if is_reflected or any(map(_reads_attributes, self._tokens)):
            yield Access(UNKNOWN, (EVERY_ATTRIBUTE,))

    def wherever_it_comes_from(self, access: Access) -> Iterator[Access]:
        """A variable that the code assigns may also hold what it did not start with."""
        if access.root != UNKNOWN:
            yield access
        if access.lookups and (access.root == UNKNOWN or access.root.name in self.assigned):
            yield Access(UNKNOWN, access.lookups, access.use)

    def variable(self, kind: str, name: str) -> Variable:
        if kind == "global":
            return Variable("global", name)
        if name in self._code.co_freevars:
            return Variable("free", name)
        return Variable("parameter", name) if name in self._parameters else UNKNOWN

    def _ahead(self, at: int, count: int) -> list[_Token]:
        """The next tokens, up to any that a jump lands on."""
        ahead = []
        for token in self._tokens[at : at + count]:
            if token.is_target:
                break
            ahead.append(token)
        return ahead + [_END] * (count - len(ahead))

    def _key(self, token: _Token) -> Any:
        if token.kind == "constant":
            return token.value
        return UNKNOWN if token.value in self.assigned else self.variable(token.kind, token.value)

    def _access(self, start: int) -> tuple[Access, int]:
        first, at = self._tokens[start], start + 1
        is_attribute = first.kind == "attribute"
        root = UNKNOWN if is_attribute else self.variable(first.kind, first.value)
        lookups = [_attribute(first.value)] if is_attribute else []
        while True:
            one, two, three = self._ahead(at, 3)
            if one.kind == "attribute":
                lookups.append(_attribute(one.value))
                at += 1
            elif one.kind == "constant" and two.kind == "item":
                lookups.append(Lookup("item", one.value))
                at += 2
            elif one.kind in _LOADS and two.kind == "item":
                lookups.append(Lookup("item", self._key(one)))
                at += 2
            elif one[:2] == ("COPY", 1) and two.kind == "attribute":  # `x.n += ...`
                by_number = three.kind == "constant" and self._ahead(at + 3, 1)[0].value == "+="
                lookups.append(_attribute(two.value))
                return Access(root, tuple(lookups), "increment" if by_number else "update"), at + 2
            else:
                return self._ending(Access(root, tuple(lookups)), start, at), at

    def _ending(self, access: Access, start: int, at: int) -> Access:
        one, two, three = self._ahead(at, 3)
        before = self._tokens[start - 1] if start and not self._tokens[start].is_target else _END
        caller = before.value if before.kind == "global" else None
        is_named = one.kind in _LOADS and (
            two[:2] == ("call", 2) or (two.kind in _LOADS and three[:2] == ("call", 3))
        )
        if caller == "len" and one[:2] == ("call", 1):
            return access._replace(use="length")
        if caller == "vars" and one[:2] == ("call", 1):
            self._explained.add(start - 1)
            return access._replace(lookups=(*access.lookups, EVERY_ATTRIBUTE))
        if caller in ("getattr", "hasattr") and is_named:
            self._explained.add(start - 1)
            return access._replace(lookups=(*access.lookups, _attribute(self._key(one))))
        if one.kind == "store attribute":
            return access._replace(lookups=(*access.lookups, _attribute(one.value)), use="write")
        if one.kind in _LOADS and (two.kind == "STORE_SUBSCR" or two[:2] == ("COPY", 2)):
            lookups = (*access.lookups, Lookup("item", self._key(one)))
            return access._replace(lookups=lookups, use="update" if two.kind == "COPY" else "write")
        end = at
        while self._ahead(end, 1)[0].kind in _ARITHMETIC:
            end += 1
        (last,) = self._ahead(end, 1)
        if self._stores_back(access, at, end):
            return access._replace(use="increment" if two.value == "+" else "update")
        if last.kind == "call" and all(t.kind != "BINARY_OP" for t in self._tokens[at:end]):
            return access._replace(
                call=range(self._tokens[end - 1].offset, self._tokens[end + 1].offset)
            )
        return access

    def _stores_back(self, access: Access, at: int, end: int) -> bool:
        """Whether it is `n = n + 1`, or the like, which passes the value on to nothing else."""
        one, two, last = *self._ahead(at, 2), *self._ahead(end, 1)
        if one.kind != "constant" or two.kind != "BINARY_OP":
            return False
        if not access.lookups:
            is_outside = access.root.scope in ("global", "free")
            return is_outside and end == at + 2 and last[:2] == ("store", access.root.name)
        holder = [token.value for token in self._tokens[at + 2 : end]]
        path = [access.root.name, *(lookup.key for lookup in access.lookups)]
        return last.kind == "store attribute" and [*holder, last.value] == path


def _reads_attributes(token: _Token) -> bool:
    """As `case Point(x=x)` does, and the template `"{0.x}"`."""
    is_text = token.kind == "constant" and isinstance(token.value, str)
    return token.kind == "MATCH_CLASS" or bool(is_text and re.search(r"\{\w*\.\w", token.value))


def _attribute(name: Any) -> Lookup:
    return EVERY_ATTRIBUTE if name in ("__dict__", UNKNOWN) else Lookup("attribute", name)


@lru_cache(maxsize=4096)
def assigned_in(code: CodeType) -> set[str]:
    return {token.value for token in _tokens(code) if token.kind == "store"}


def parameters_of(code: CodeType) -> tuple[str, ...]:
    packed = bool(code.co_flags & 0x04) + bool(code.co_flags & 0x08)  # *args and **keywords
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + packed]


def variables_of(function: FunctionType) -> dict[str, Any]:
    """The values of its free variables and of its defaults."""
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    found = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is not assigned yet.
            found[name] = cell.cell_contents
    return found | (function.__kwdefaults__ or {})


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """That of the functions, classes and comprehensions within it, at any depth."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


def names_in(code: CodeType) -> Iterator[str]:
    """Every global and attribute that it names."""
    for each in (code, *nested_code(code)):
        yield from each.co_names


@lru_cache(maxsize=4096)
def accesses_of(code: CodeType) -> tuple[Access, ...]:
    """Those of `code`, and those that the functions within it make through its variables."""
    reader = _Reader(code)
    found = list(reader.accesses())

    def own(key: Any) -> Any:
        if not isinstance(key, Variable) or key.scope == "global":
            return key
        is_steady = key.scope == "free" and key.name not in reader.assigned
        return reader.variable("local", key.name) if is_steady else UNKNOWN

    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        for root, lookups, use, _ in accesses_of(inner):
            if root.scope == "free":
                rooted = [Lookup(kind, own(key)) for kind, key in lookups]
                outer = Access(reader.variable("local", root.name), tuple(rooted), use)
                found += reader.wherever_it_comes_from(outer)
    return tuple(found)
