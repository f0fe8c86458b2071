"""Shared variables, `.scan`, initial values and traces."""

import numpy as np
import pytest

from dlplugins import (
    DTypeError,
    ShapeError,
    TracingError,
    add_update,
    cond,
    create_shared_variable,
    get_traces,
    grad,
    jvp,
    operation,
    scan,
    symbolic,
    trace,
    trace_print,
)
from dlplugins.symbolic.replay import _plain_context


@pytest.fixture(autouse=True)
def on_each_machine(machine):
    _plain_context().machine = machine
    get_traces(clear=True)
    yield
    _plain_context().machine = "auto"


@symbolic
def tally(x):
    total = create_shared_variable(0)
    add_update(total, total + x)
    return total + x


@symbolic
def tallies(xs):
    return tally.scan(sequences=[xs])


def test_a_variable_belongs_to_one_compilation_and_integers_stay_integers():
    f, other = tally.compile(), tally.compile()
    assert [f(2), f(x=3), other(1), f(np.int8(1))] == [2, 5, 1, 6]
    f.reset()
    assert (f(1), f(1).dtype) == (7, np.int64)


def test_a_variable_in_a_scan_is_a_carry_and_outlives_a_new_shape():
    g = tallies.compile()
    assert [g(np.array([2, 3])).tolist(), g(np.array([1, 1, 1])).tolist()] == [[2, 5], [6, 7, 8]]


def test_each_call_site_has_its_own_variable():
    f = symbolic(lambda x: (tally(x), tally(10 * x), [tally(n) for n in (1, 2)])).compile()
    assert [f(1), f(2)] == [(1, 10, [1, 2]), (3, 30, [2, 4])]


def test_functions_share_a_variable():
    class Regressor:
        def __init__(self):
            self.w = create_shared_variable(np.zeros(2))

        @symbolic
        def predict(self, x):
            return x @ self.w

        @symbolic
        def train(self, x, y):
            add_update(self.w, self.w - 0.3 * grad(np.mean((self.predict(x) - y) ** 2), self.w))

    model, x = Regressor(), np.random.default_rng(0).normal(size=(20, 2))
    train, predict = model.train.compile(), model.predict.compile()
    assert [train(x, x @ [2, -1]) for _ in range(80)] == [None] * 80
    assert predict(np.eye(2)) == pytest.approx([2, -1])
    kept = model.w.get_value()
    model.w.set_value([1, 1])
    assert (predict([3, 4]), kept) == (7, pytest.approx([2, -1]))


def test_updates_read_the_old_values():
    a, b = create_shared_variable(1), create_shared_variable(2)
    symbolic(lambda: (add_update(a, b), add_update(b, a))).compile()()
    assert (a.get_value(), b.get_value()) == (2, 1)


def test_a_branch_updates_only_when_it_is_taken():
    hits = create_shared_variable(0)

    @symbolic
    def count_positive(xs):
        def step(_, x):
            return None, cond(x > 0, lambda: add_update(hits, hits + 1), lambda: None)

        scan(step, None, xs)

    count_positive.compile()(np.array([1, -1, 2, 3]))
    assert hits.get_value() == 3


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda v: (add_update(v, v + 1), add_update(v, v + 2)), TracingError, "`count` twice"),
        (lambda v: add_update(v, v + np.ones(2, int)), ShapeError, r"\(\), not \(2,\)"),
        (lambda v: add_update(v, v + 0.5), DTypeError, "lose precision"),
        (lambda v: v.get_value(), TracingError, "get_value"),
        (lambda v: v.set_value(1), TracingError, "add_update"),
        (lambda v: v.__iadd__(1), TracingError, "add_update"),
    ],
)
def test_a_bad_update_is_refused(body, error, message):
    variable = create_shared_variable(0, name="count")
    with pytest.raises(error, match=message):
        symbolic(lambda: body(variable)).compile()()
    assert variable.get_value() == 0


def test_set_value_loses_nothing():
    with pytest.raises(DTypeError):
        create_shared_variable(0).set_value(0.5)
    with pytest.raises(TracingError, match="compile"):
        tally(1)


def test_a_failed_call_updates_nothing():
    calls = create_shared_variable(0)
    f = symbolic(lambda table, at: (add_update(calls, calls + 1), table[at])[1]).compile()
    assert f(np.arange(3), 2) == 2
    with pytest.raises(IndexError, match="3"):
        f(np.arange(3), 3)
    assert calls.get_value() == 1


def test_an_update_with_a_mode_must_say_which(hp):
    seen = create_shared_variable(False)
    body = symbolic(lambda: add_update(seen, hp.training))
    with pytest.raises(TracingError, match="training=True"):
        body.compile()()
    body.compile(training=True)()
    assert seen.get_value()


def test_scan_takes_theanos_arguments():
    @symbolic
    def step(x, y, total, gain):
        return x * y, total + gain * x

    def run(**options):
        def body(xs, gain):
            return step.scan([xs, np.arange(9)], [None, 0.0], [gain], **options)

        return [each.tolist() for each in symbolic(body).compile()([1.0, 2.0, 3.0], 2.0)]

    assert run() == [[0, 2, 6], [2, 6, 12]]
    assert run(n_steps=2) == [[0, 2], [2, 6]]
    assert run(go_backwards=True) == [[24, 14, 6], [6, 10, 12]]
    powers = symbolic(lambda x: symbolic(lambda p: p * x).scan(outputs_info=1, n_steps=3))
    assert powers.compile()(2).tolist() == [2, 4, 8]


def test_initial_values_describe_the_first_call_and_cost_nothing_unless_asked_for(hp, capsys):
    calls, w = [], hp.DoubleWeight(2.0)
    noted = operation(opaque=True)(lambda x: calls.append(1) or x)

    @symbolic
    def f(x):
        doubled = x * w
        print(doubled.ival.tolist(), x.ishape, x.indim, x.idtype, doubled.sum().train().ival)
        scan(lambda c, v: (print(c.ival, v.ival) or c + v, None), x[1], x)
        assert noted(x).ishape == (2,)
        return x

    compiled = f.compile()
    compiled(np.array([1.0, 3.0]))
    compiled(np.array([5.0, 5.0]))
    assert capsys.readouterr().out == "[2.0, 6.0] (2,) 1 float64 8.0\n3.0 1.0\n"
    assert (calls, hp.step) == ([], 2)


def test_traces_fire_at_every_call_in_order(capsys):
    @symbolic
    def f(xs):
        trace_print(xs.sum(), "first")
        scan(lambda _, x: (None, trace_print(x, "item") + trace_print(7, "same")), None, xs)
        cond(xs[0] > 1, lambda: trace_print(0, "big"), lambda: 0)
        trace_print(xs[0], "last")

    compiled = f.compile()
    compiled([1, 2])
    compiled([3, 4])
    each_call = "first: {} item: {} same: 7 item: {} same: 7 {}last: {}"
    expected = f"{each_call.format(3, 1, 2, '', 1)} {each_call.format(7, 3, 4, 'big: 0 ', 3)}"
    assert capsys.readouterr().out.split() == expected.split()


@pytest.mark.parametrize("how", ["grad", "jvp", "train"])
def test_traces_fire_once_under_differentiation(hp, how):
    w = hp.DoubleWeight(2.0)

    @symbolic
    def f(xs):
        out = scan(lambda c, x: (trace(c * x, "carry"), None), w, xs)[0]
        return {"grad": lambda: grad(out, w), "jvp": lambda: jvp(out, w, 1.0), "train": out.train}[
            how
        ]()

    assert f.compile()([3.0, 5.0]) == (30 if how == "train" else 15)
    assert get_traces(clear=True) == {"carry": [6, 30]}
    assert get_traces() == {}
