"""Writes functions of LLVM IR. Text is several times quicker to make than llvmlite's objects."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import reduce

from dlplugins.graph.sizes import Size, never_above

Number = int | str
"""A constant, a size that varies, or the name of an `i64`."""


def fixed_pointer(address: int | None) -> str:
    return f"inttoptr (i64 {address} to ptr)"


class Module:
    """Functions with the same text are defined once, and so compiled once."""

    def __init__(self, is_aligned: bool = False, library: str = "") -> None:
        self.is_aligned = is_aligned
        """Whether whatever is loaded or stored lies at a multiple of its size."""
        self.library = library
        """What comes before the name of each function of the C library."""
        self.has_cheap_masks = False
        """Whether a masked load or store costs no more than a whole one."""
        self.sizes: dict[int, int] = {}
        """The slot of each size in the table that a call is given. It is empty if none varies."""
        self.declarations: dict[str, None] = {}
        self._functions: dict[str, str] = {}
        self.globals: dict[str, str] = {}
        """The type of each, by name. They start as zeros."""
        self.inlined: set[str] = set()
        self.known: dict[Hashable, str] = {}
        """Names of functions, by whatever key their writer would look for them with."""

    def declare(self, declaration: str) -> None:
        self.declarations[declaration] = None

    def define(self, function: "Function", name: str | None = None) -> str:
        """Returns the function's name. Only one that is given a name can be called from outside."""
        return self._functions.setdefault(function.text(), name or f"f{len(self._functions)}.own")

    def intrinsic(self, result: str, name: str, *arguments: str) -> str:
        """Declares it, and gives the instruction that calls it. Arguments start with their types."""
        kinds = ", ".join(argument.split()[0] for argument in arguments)
        self.declare(f"declare {result} @llvm.{name}({kinds})")
        return f"call {result} @llvm.{name}({', '.join(arguments)})"

    def text(self) -> str:
        definitions = [
            f"define {'internal ' * name.endswith('.own')}{text}"
            for name, text in self.texts().items()
        ]
        variables = [
            f"@{name} = global {kind} zeroinitializer" for name, kind in self.globals.items()
        ]
        return "\n".join([*variables, *self.declarations, *definitions])

    def texts(self) -> dict[str, str]:
        """Each function's definition, by name, without its first word."""
        return {name: text.replace("@", "@" + name, 1) for text, name in self._functions.items()}


class Function:
    def __init__(
        self, module: Module, parameters: list[str], result: str = "void", is_inner: bool = False
    ) -> None:
        """An inner function is one that `call` calls, which hands it the table of sizes."""
        self.module = module
        self.parameters = [f"%p{position}" for position in range(len(parameters))]
        typed = list(map(" ".join, zip(parameters, self.parameters, strict=True)))
        self.sizes = "%sizes"
        self._is_inner = is_inner
        typed += [f"ptr noalias {self.sizes}"] * (is_inner and bool(module.sizes))
        self._header = f"{result} @({', '.join(typed)}) nounwind"
        self.is_glue = False
        """Whether it only calls others, so that optimising it would cost time and gain none."""
        self._variables: list[str] = []
        self._lines: list[str] = []
        self._names = 0
        self._block = "entry"
        self._known: dict[str, str] = {}
        self._displaced: dict[str, tuple[str, int]] = {}
        self._loaded: dict[int, str] = {}

    def text(self) -> str:
        opening = f"{self._header}{' optnone noinline' * self.is_glue} {{\nentry:"
        return "\n".join([opening, *self._variables, *self._lines, "}"])

    def _fresh(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def effect(self, instruction: str) -> str:
        """An instruction with a result, which must run even if the same one ran before."""
        name = self._fresh("%v")
        self._lines.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """An instruction whose result is reused if an enclosing block has it already."""
        if instruction not in self._known:
            self._known[instruction] = self.effect(instruction)
        return self._known[instruction]

    def number(self, number: Number) -> Number:
        """As an operand. An inner function loads each size as it starts, outside all its loops."""
        if not isinstance(number, Size):
            return number
        nbytes = 8 * self.module.sizes.setdefault(number, len(self.module.sizes))
        if not self._is_inner:
            return self.pure(f"load i64, ptr {self.offset(self.sizes, nbytes)}")
        if number not in self._loaded:
            slot, name = self._fresh("%v"), self._loaded.setdefault(number, self._fresh("%v"))
            self._variables.append(f"{slot} = getelementptr i8, ptr {self.sizes}, i64 {nbytes}")
            self._variables.append(f"{name} = load i64, ptr {slot}")
        return self._loaded[number]

    def integer(self, operation: str, left: Number, right: Number) -> str:
        """An instruction on two `i64`, such as `add` or `icmp slt`."""
        return self.pure(f"{operation} i64 {self.number(left)}, {self.number(right)}")

    def least(self, left: Number, right: Number) -> str:
        pair = (f"i64 {self.number(each)}" for each in (left, right))
        return self.pure(self.module.intrinsic("i64", "smin.i64", *pair))

    def is_positive(self, number: Number) -> str:
        is_sure = not isinstance(number, str) and never_above(1, number)
        return "true" if is_sure else self.integer("icmp sgt", number, 0)

    def call(self, function: str, pointers: list[str], inline: bool = False) -> None:
        self.module.inlined.update([function] * inline)
        pointers = [*pointers, self.sizes] if self.module.sizes else pointers
        arguments = ", ".join(f"ptr {pointer}" for pointer in pointers)
        self.do(f"call void @{function}({arguments}){' alwaysinline' * inline}")

    def return_if(self, condition: str, result: str) -> None:
        then, after = self._fresh("then"), self._fresh("after")
        self.do(f"br i1 {condition}, label %{then}, label %{after}")
        self._enter(then)
        self.do(f"ret {result}")
        self._enter(after)

    def variable(self, kind: str) -> str:
        name = self._fresh("%v")
        self._variables.append(f"{name} = alloca {kind}, align 64")
        return name

    def offset(self, pointer: str, nbytes: Number) -> str:
        """Constant offsets add up, so that one address always has one name."""
        nbytes = self.number(nbytes)
        if isinstance(nbytes, int) and pointer in self._displaced:
            pointer, nbytes = self._displaced[pointer][0], self._displaced[pointer][1] + nbytes
        if not nbytes:
            return pointer
        result = self.pure(f"getelementptr i8, ptr {pointer}, i64 {nbytes}")
        if isinstance(nbytes, int):
            self._displaced[result] = pointer, nbytes
        return result

    def advance(self, pointer: str, counter: str, nbytes: int) -> str:
        if not nbytes or counter == "0":
            return pointer
        return self.offset(pointer, self.integer("mul", counter, nbytes))

    def _enter(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self._block = block

    def _go_on(self, block: str) -> None:
        self.do(f"br label %{block}")
        self._enter(block)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        known = len(self._known)
        yield
        while len(self._known) > known:
            self._known.popitem()

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Its values are not reused, and it has a block of its own: LLVM's time is quadratic in
        the length of a block, and in the number of values that live at once.
        """
        self._go_on(self._fresh("part"))
        with self._scope():
            yield

    @contextmanager
    def loop(self, count: Number) -> Iterator[str]:
        """Runs its block `count` times. Yields the counter."""
        if count == 1:
            yield "0"
            return
        with self.when(self.is_positive(count)), self._turns(self.number(count)) as counter:
            yield counter

    @contextmanager
    def _turns(self, count: Number) -> Iterator[str]:
        body, after = self._fresh("loop"), self._fresh("after")
        counter, before = self._fresh("%i"), self._block
        self._go_on(body)
        phi = len(self._lines)
        self.do("")
        with self._scope():
            yield counter
        following = self.effect(f"add nuw nsw i64 {counter}, 1")
        self._lines[phi] = f"{counter} = phi i64 [0, %{before}], [{following}, %{self._block}]"
        done = self.effect(f"icmp eq i64 {following}, {count}")
        self.do(f"br i1 {done}, label %{after}, label %{body}")
        self._enter(after)

    @contextmanager
    def repeated(self, condition: Callable[[], str]) -> Iterator[None]:
        """Runs its block for as long as the condition that the function writes is true."""
        test = self._fresh("test")
        self._go_on(test)
        with self._scope(), self.when(condition()):
            yield
            self.do(f"br label %{test}")
            self._enter(self._fresh("unreached"))

    @contextmanager
    def when(self, *conditions: str) -> Iterator[None]:
        """Runs its block if all are true."""
        if not (unknown := [each for each in conditions if each != "true"]):
            yield
            return
        condition = reduce(lambda left, right: self.pure(f"and i1 {left}, {right}"), unknown)
        then, after = self._fresh("then"), self._fresh("after")
        self.do(f"br i1 {condition}, label %{then}, label %{after}")
        self._enter(then)
        with self._scope():
            yield
        self._go_on(after)
