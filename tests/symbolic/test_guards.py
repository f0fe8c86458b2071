"""Traced code sees a change to whatever it read, by any route, or else refuses."""

import collections
import contextvars
import cProfile
import dataclasses
import functools
import itertools
import os
import random
import sys
import time
import tracemalloc
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from dlplugins import TracingError, Weights, fusible, grad, nn, operation, scan, symbolic
from tests.helpers import context

ONE = np.ones(1)
SCALE = 2.0
Pair = collections.namedtuple("Pair", "other held")


class Slotted:
    __slots__ = ("held",)


@dataclasses.dataclass
class Record:
    held: object


class Dotted(dict):
    __getattr__ = dict.__getitem__


class Lazy:
    def __getattr__(self, name):
        return self.__dict__["table"][name]


class Wrapped:
    @property
    def held(self):
        return self._held

    def get(self):
        return self._held

    def __getitem__(self, key):
        return self._held

    def __call__(self):
        return self._held


class Part(nn.Model):
    pass


def setter(name):
    return lambda holder, value: setattr(holder, name, value)


def at(key):
    return lambda holder, value: holder.__setitem__(key, value)


def inheriting():
    base = type("Base", (), {})
    return type("Derived", (type("Middle", (base,), {}),), {})()


def in_base(holder, value):
    """Python would make a function in a class a method."""
    type(holder).__mro__[2].held = staticmethod(value) if callable(value) else value


def module_with_helper():
    module = ModuleType(f"settings{next(NUMBERS)}")
    exec("def read():\n    return held", vars(module))
    return module


def closure():
    held = None

    def read():
        return held

    return read


def in_cell(holder, value):
    holder.__closure__[0].cell_contents = value


NUMBERS = itertools.count()
# How to make a holder, how to put a value in it, and the ways in which code may get it out.
LINKS = [
    (SimpleNamespace, setter("held"), ["{}.held", "getattr({}, 'held')", "vars({})['held']"]),
    (SimpleNamespace, setter("held"), ["getattr({}, NAME)", "attrgetter('held')({})"]),
    (SimpleNamespace, setter("held"), ["getattr({}, 'he' + LD)", "{}.__dict__[NAME]"]),
    (Slotted, setter("held"), ["{}.held", "same({}).held", "held_by({})"]),
    (lambda: Record(None), setter("held"), ["{}.held", "[each.held for each in [{}]][0]"]),
    (Part, setter("held"), ["{}.held", "(lambda part: part.held)({})"]),
    (dict, at("held"), ["{}['held']", "{}[NAME]", "{}.get('held')", "[*{}.values()][0]"]),
    (dict, at("held"), ["itemgetter('held')({})", "(lambda held: held)(**{})"]),
    (Dotted, at("held"), ["{}.held", "{}['held']"]),
    (collections.UserDict, at("held"), ["{}['held']", "{}.get('held')"]),
    (collections.OrderedDict, at("held"), ["{}['held']"]),
    (lambda: [0, None], at(1), ["{}[1]", "{}[-1]", "{}[len(LD) - 1]", "{}[1:][0]"]),
    (lambda: collections.deque([None]), at(0), ["{}[0]"]),
    (lambda: Pair(0, [None]), lambda pair, value: at(0)(pair.held, value), ["{}.held[0]"]),
    (lambda: np.empty(1, object), at(0), ["{}[0]"]),
    (Lazy, lambda lazy, value: setattr(lazy, "table", {"held": value}), ["{}.held"]),
    (Wrapped, setter("_held"), ["{}.held", "{}.get()", "{}[0]", "{}()"]),
    (inheriting, in_base, ["{}.held", "type({}).held", "{}.__class__.held"]),
    (module_with_helper, setter("held"), ["{}.held", "{}.read()"]),
    (closure, in_cell, ["{}()"]),
    (lambda: lambda held=0: held, lambda f, value: setattr(f, "__defaults__", (value,)), ["{}()"]),
    (
        lambda: functools.partial(lambda held: held),
        lambda f, value: at("held")(f.keywords, value),
        ["{}()"],
    ),
]
HELPERS = """
from operator import attrgetter, itemgetter
NAME, LD = "held", "ld"
def same(x): return x
def held_by(x): return x.held
"""


class Route:
    """A random chain of holders from a global to a number, and code that reads along it."""

    def __init__(self, rng):
        self.links = [rng.choice(LINKS) for _ in range(rng.randint(0, 4))]
        self.rng, self.scope, self.holders = rng, {"__name__": "route"}, []
        lines, expression = [], "root"
        for number, (_, _, spellings) in enumerate(self.links):
            expression = rng.choice(spellings).format(expression)
            if rng.random() < 0.3:
                lines.append(f"local{number} = {expression}")
                expression = f"local{number}"
        self.source = "def read():\n    " + "\n    ".join([*lines, f"return {expression}"])
        exec(HELPERS + self.source, self.scope)
        self.replace_from(0)

    def replace_from(self, depth):
        """Puts a new number in place, under new holders from `depth` on."""
        self.holders[depth:] = [make() for make, _, _ in self.links[depth:]]
        values = [*self.holders, float(self.rng.randint(2, 10**6))]
        for index in range(len(self.links), depth - 1, -1):
            if index:
                self.links[index - 1][1](self.holders[index - 1], values[index])
            else:
                self.scope["root"] = values[0]


def compiled(hp, read):
    w = hp.DoubleWeight(1.0)
    f = symbolic(lambda x: w * x * read()).compile()
    return lambda: f(1.0)


def operated(hp, read):
    scaled, w = operation(lambda x: x * read()), hp.DoubleWeight(1.0)
    return lambda: scaled(w).predict()


def ruled(hp, read):
    scaled = operation(lambda x: x).backward(lambda delta, out, x: delta * read())
    w = hp.DoubleWeight(0.0)
    f = symbolic(lambda: grad(scaled(w), w)).compile()
    return f


def looped(hp, read):
    w = hp.DoubleWeight(1.0)
    return symbolic(lambda: scan(lambda c, _: (c * read(), None), w, length=1)[0]).compile()


def fused(hp, read):
    class Reading(Weights):
        class Optimizer:
            @fusible
            def delta(self):
                return super().delta() * read()

    w = context(Reading, machine=hp.machine).DoubleWeight(0.0)

    def step():
        w.data = 0.0
        (-w).train()
        return w.data

    return step


@pytest.mark.parametrize("traced", [compiled, operated, ruled, looped, fused])
def test_a_change_by_a_random_route_is_seen(hp, traced):
    for seed in range(int(os.environ.get("DLPLUGINS_ROUTES", 50))):
        route = Route(rng := random.Random(f"{traced.__name__} {seed}"))
        run = traced(hp, route.scope["read"])
        for _ in range(3):
            assert run() == run() == route.scope["read"](), (seed, route.source)
            route.replace_from(rng.randint(0, len(route.links)))


def runs_of(f):
    return int(f.explain().split()[4])


def test_what_was_not_read_may_change_freely():
    config = SimpleNamespace(scale=2.0, step=0, log=[], sizes={"used": 1, "unused": 2})

    def helper(settings):
        return settings.scale * settings.sizes["used"]

    f = symbolic(lambda x: x * helper(config)).compile()
    for step in range(5):
        config.step, config.sizes["unused"], config.scale = step, step, float("2")
        config.log.append(step)
        assert f(ONE) == 2
    assert runs_of(f) == 1


def test_a_models_configuration_is_seen_and_named(hp):
    class Tempered(nn.Model):
        def __init__(self):
            self.config, self.w = SimpleNamespace(temperature=2.0), hp.DoubleWeight(8.0)

        def forward(self, x):
            return self.w * x / self.config.temperature

    model = Tempered()
    f = symbolic(lambda x: model(x)).compile()
    assert f(1.0) == f(1.0) == 4
    model.config.temperature = 4.0
    assert f(1.0) == 2
    assert "config.temperature` changed" in f.explain()


def test_a_base_classs_method_and_a_new_attribute_are_seen():
    class Base:
        def scale(self):
            return getattr(self, "factor", 2.0)

    class Derived(Base):
        def scale(self):
            return super().scale()

    thing = Derived()
    f = symbolic(lambda x: x * thing.scale()).compile()
    assert f(ONE) == f(ONE) == 2
    thing.factor = 3.0
    assert f(ONE) == 3
    Base.scale = lambda self: 4.0
    assert f(ONE) == 4


def test_the_environment_an_import_and_a_context_variable_are_seen(monkeypatch):
    variable, module = contextvars.ContextVar("scale", default=1.0), ModuleType("late_settings")
    monkeypatch.setitem(sys.modules, "late_settings", module)
    monkeypatch.setenv("GUARDED_SCALE", "1")
    module.scale = 1.0

    def body(x):
        from late_settings import scale

        return x * scale * float(os.getenv("GUARDED_SCALE")) * variable.get()

    f = symbolic(body).compile()
    assert f(ONE) == f(ONE) == 1
    module.scale = 2.0
    assert f(ONE) == 2
    monkeypatch.setenv("GUARDED_SCALE", "3")
    assert f(ONE) == 6
    variable.set(5.0)
    assert f(ONE) == 30


def test_a_fusible_method_sees_a_global_an_attribute_and_a_setting(machine, monkeypatch):
    class Scaled(Weights):
        options: object = None

        class Weight:
            factor = 1.0

        class Optimizer:
            @fusible
            def delta(self):
                return super().delta() * SCALE * self.weight.factor * self.hp.options.inner["k"]

    hp = context(Scaled, machine=machine, options=SimpleNamespace(inner={"k": 1.0}))
    w = hp.DoubleWeight(0.0)

    def change():
        before = w.data
        (-w).train(), (-w).train()
        return (w.data - before) / 2

    assert change() == 2
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert change() == 3
    w.factor = 2.0
    assert change() == 6
    hp.options.inner["k"] = 5.0
    assert change() == 30


class Counting(nn.Model):
    def __init__(self, is_used):
        self.n, self.is_used = 0, is_used


class Unused(Counting):
    def forward(self, x):
        self.n += 1
        return x * 2


class Used(Counting):
    def forward(self, x):
        self.n = self.n + 1
        return x * self.n


@pytest.mark.parametrize(
    ("kind", "results", "runs"), [(Unused, [2] * 5, 1), (Used, [1, 2, 3, 4, 5], 5)]
)
def test_a_count_in_forward_counts_each_call(hp, kind, results, runs):
    model, w = kind(True), hp.DoubleWeight(1.0)
    f = symbolic(lambda x: model(w * x)).compile()
    assert [f(1.0) for _ in range(5)] == results
    assert (model.n, runs_of(f)) == (5, runs)


def test_a_cache_that_the_body_fills_settles():
    cache = {}

    def scaled(x):
        if "scale" not in cache:
            cache["scale"] = 2.0
        return x * cache["scale"]

    f = symbolic(scaled).compile()
    assert [f(1.0) for _ in range(5)] == [2] * 5
    assert runs_of(f) == 2
    cache.clear()
    assert operation(scaled)(context().DoubleWeight(1.0)).predict() == 2


@pytest.mark.parametrize("traced", [operated, looped, fused])
def test_code_that_stands_for_many_runs_cannot_count_them(hp, traced):
    state = SimpleNamespace(n=0)

    def read():
        state.n += 1
        return float(state.n)

    with pytest.raises(TracingError, match=r"cannot change `state\.n` and also use it"):
        traced(hp, read)()


def torch_draw(with_generator):
    torch = pytest.importorskip("torch")
    generator = torch.Generator() if with_generator else None
    return lambda: float(torch.rand((), generator=generator))


def scipy_draw():
    stats = pytest.importorskip("scipy.stats")
    return lambda: stats.norm.rvs()


def held_draw():
    config = SimpleNamespace(sources={"noise": np.random.default_rng(0)})
    return lambda: config.sources["noise"].normal()


def from_iterator():
    items = (float(n) for n in itertools.count())
    return lambda: next(items)


UNWATCHABLE = {
    "numpy": lambda: lambda: np.random.random(),
    "new generator": lambda: lambda: np.random.default_rng().normal(),
    "held generator": held_draw,
    "bound draw": lambda: (lambda draw: lambda: draw())(np.random.default_rng(0).random),
    "python": lambda: lambda: random.gauss(0, 1),
    "new python generator": lambda: lambda: random.Random().random(),
    "system": lambda: lambda: random.SystemRandom().random(),
    "torch": lambda: torch_draw(False),
    "torch generator": lambda: torch_draw(True),
    "scipy": scipy_draw,
    "clock": lambda: lambda: time.time(),
    "file": lambda: lambda: len(__import__("pathlib").Path(__file__).read_text()),
    "iterator": from_iterator,
}


@pytest.mark.parametrize("traced", [compiled, operated, ruled, looped, fused])
@pytest.mark.parametrize("make", UNWATCHABLE.values(), ids=UNWATCHABLE)
def test_what_cannot_be_watched_is_refused(hp, traced, make):
    read = make()
    with pytest.raises(TracingError, match="every run would see the same"):
        traced(hp, read)()


def test_a_scan_in_the_plain_loop_cannot_draw(hp):
    with pytest.raises(TracingError, match="random"):
        scan(lambda c, _: (c + np.random.random(), None), hp.DoubleWeight(0.0), length=3)


def test_a_seeded_generator_one_not_drawn_from_and_printing_are_allowed(capsys, caplog):
    rng, is_noisy = np.random.default_rng(0), False

    def body(x):
        print("tracing")
        __import__("logging").getLogger("guards").warning("tracing")
        return x * np.random.default_rng(1).random() + (rng.normal() if is_noisy else 0)

    f = symbolic(body).compile()
    assert f(1.0) == f(1.0) == np.random.default_rng(1).random()
    assert runs_of(f) == 1


def count_of(rows):
    return rows.shape[0]


def test_one_changed_element_of_a_huge_array_is_seen(hp):
    table, gain = np.zeros(2_000_000, np.uint8), hp.DoubleWeight(1.0)
    total = symbolic(lambda x: gain * x * int(table.sum())).compile()
    assert total(1.0) == 0
    for count, at in enumerate(np.random.default_rng(0).choice(len(table), 3, replace=False), 1):
        table[at] = 1
        assert total(1.0) == count


def test_the_length_of_a_large_array_costs_no_copy_and_its_contents_stay_live(hp, tmp_path):
    data = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(2**20, 8))
    one = hp.DoubleWeight(1.0)  # So that its context chooses the machine.
    f = symbolic(
        lambda x: (one * x + data[0][0] + data[:2].sum()) / len(data) / count_of(data)
    ).compile()
    tracemalloc.start()
    try:
        assert f(2.0**40) == f(2.0**40) == 1
        assert tracemalloc.get_traced_memory()[1] < data.nbytes / 4
    finally:
        tracemalloc.stop()
    data[1, 1] = 2.0**40
    assert f(2.0**40) == 2
    whole = symbolic(lambda x: one * x + np.sum(data)).compile()
    assert whole(0.0) == whole(0.0) == 2.0**40
    data[-1, -1] = 2.0**40
    assert whole(0.0) == 2.0**41


def test_a_profiler_goes_on_after_a_trace():
    def afterwards():
        pass

    with cProfile.Profile() as profile:
        symbolic(lambda x: x * SCALE).compile()(1.0)
        afterwards()
    assert afterwards.__code__ in [entry.code for entry in profile.getstats()]


def cached_settings(decorator):
    settings = decorator(lambda: SimpleNamespace(scale=2.0))
    return lambda x: x * settings().scale, lambda: setattr(settings(), "scale", 5.0)


def matched():
    record = Record(2.0)

    def body(x):
        match record:
            case Record(held=scale):
                return x * scale

    return body, lambda: setattr(record, "held", 5.0)


def in_a_template():
    settings, template = SimpleNamespace(scale=2.0), None

    def body(x):
        return x * float((template or "{0.scale}").format(settings))

    return body, lambda: setattr(settings, "scale", 5.0)


def past_a_getattr():
    lazy, held = Lazy(), functools.partial(lambda scale: scale, scale=2.0)
    lazy.table = {"inner": SimpleNamespace(held=held)}
    return lambda x: x * same_as(lazy).inner.held(), lambda: held.keywords.update(scale=5.0)


def same_as(value):
    return value


def in_a_static_method():
    held = functools.partial(lambda scale: scale, scale=2.0)
    holder = type("Holder", (), {"held": staticmethod(held)})
    return lambda x: x * holder.held(), lambda: held.keywords.update(scale=5.0)


def in_a_polynomial():
    polynomial = np.polynomial.Polynomial([2.0])
    return lambda x: x * polynomial(1.0), lambda: polynomial.coef.fill(5.0)


@pytest.mark.parametrize(
    "route",
    [
        functools.partial(cached_settings, functools.cache),
        functools.partial(cached_settings, functools.lru_cache(4)),
        matched,
        in_a_template,
        in_a_polynomial,
        past_a_getattr,
        in_a_static_method,
    ],
)
def test_a_change_is_seen_where_no_attribute_lookup_shows(route):
    body, change = route()
    compiled = symbolic(body).compile()
    assert [compiled(ONE)[0] for _ in range(3)] == [2, 2, 2]
    change()
    assert compiled(ONE)[0] == 5


def test_an_auxiliary_loss_kept_on_a_model_is_not_traced_at_each_call(machine):
    class Penalised(nn.Model):
        def forward(self, x):
            self.penalty = np.sum(x**2)
            return x

    model = Penalised()
    weight = context(machine=machine).NDArrayWeight(ONE)

    @symbolic
    def total(x):
        return np.sum(model(weight * x)) + model.penalty

    compiled = total.compile()
    assert [compiled(ONE * n) for n in range(6)] == [n + n * n for n in range(6)]
    assert runs_of(compiled) <= 2
