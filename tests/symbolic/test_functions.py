import random

import numpy as np
import pytest

from dlplugins import TracingError, nn, symbolic
from plugins_contrib import Adam
from tests.helpers import assert_close, batch, classifier, compilations, context, everything


def test_the_body_runs_once_for_each_signature(hp, capsys):
    w = hp.DoubleWeight(2.0)

    def scale(x):
        print(x.shape)
        return w * x

    f = symbolic(scale).compile()
    assert [f(np.ones(n)).sum() for n in (2, 2, 2)] == [4, 4, 4]
    assert [f(np.ones(n)).sum() for n in (3, 3, 3)] == [6, 6, 6]
    assert capsys.readouterr().out.split() == ["(2,)", "(3,)"]


def test_arguments_go_by_position_or_name_and_outputs_may_be_trees():
    @symbolic
    def both(a, b, c=1):
        return {"sum": a + b + c, "parts": (a, a - b)}

    f, expected = both.compile(), {"sum": 8, "parts": (5, 3)}
    assert f(5, 2) == f(5, b=2) == f(b=2, a=5) == expected
    assert both.compile(fixed_args={"a": 5})(2) == expected


def test_methods_and_callable_classes_compile():
    @symbolic
    class Scale:
        factor = 2

        def __call__(self, x):
            return self.factor * x

        @symbolic
        def undo(self, x):
            return x / self.factor

    assert (Scale().compile()(4), Scale().undo.compile()(4)) == (8, 2)


def test_each_train_is_one_step_in_order(hp):
    w = hp.DoubleWeight(4.0)
    f = symbolic(lambda: ((w * w).train(), (w * w).train())).compile()
    assert (f(), w.data, hp.step) == ((16, 4), 1, 2)


def test_all_else_runs_in_inference_mode_unless_asked(hp):
    f = symbolic(lambda x: np.where(hp.training, x, -x))
    assert (f.compile()(1.0), f.compile(training=True)(1.0)) == (-1, 1)


def test_results_are_the_callers(hp):
    w, x = hp.NDArrayWeight([0.0]), np.array([4.0])
    f = symbolic(lambda x: ((w * x).train(), x)).compile()
    kept = [f(x) for _ in range(4)]
    x[:] = 0
    assert np.array(kept).reshape(4, 2).tolist() == [[0, 4], [-4, 4], [-8, 4], [-12, 4]]


def test_a_short_last_batch_and_a_changing_rate_compile_twice_in_all():
    x, y = batch(rows=10)

    def three_epochs(machine, prepare):
        hp = context(Adam, machine=machine)
        model = classifier(hp)
        step = prepare(symbolic(lambda x, y: nn.cross_entropy(model(x), y).train()))
        for start in [0, 4, 8] * 3:
            hp.learning_rate *= 1.5
            step(x[start : start + 4], y[start : start + 4])
        return everything(hp, model), compilations(hp)

    state, count = three_epochs("auto", lambda step: step.compile())
    assert_close(state, three_epochs("numpy", lambda step: step)[0])
    assert count == 2


def test_ever_new_shapes_stop_compiling():
    hp = context()
    w = hp.DoubleWeight(2.0)
    f = symbolic(lambda x: np.sum(w * x)).compile()
    assert [f(np.ones(n)) for n in range(1, 300)] == list(range(2, 600, 2))
    assert compilations(hp) <= 10


@pytest.mark.parametrize(
    ("misdeed", "message"),
    [
        (lambda w: w.data, r"\.data"),
        (lambda w: w.predict(), "predict"),
        (lambda w: bool(w > 0), "bool"),
        (lambda w: w.hp.DoubleWeight(1.0), "make a weight"),
        (lambda w: np.random.rand(), "random"),
        (lambda w: random.random(), "random"),
        (lambda w: w.hp.rng.normal(), "random"),
        (lambda w: setattr(w.hp, "learning_rate", 1.0), "learning_rate"),
    ],
)
def test_a_body_cannot_do_what_would_go_stale(misdeed, message):
    w = context(Adam).DoubleWeight(1.0)
    with pytest.raises(TracingError, match=message):
        symbolic(lambda x: (w * x * misdeed(w)).train()).compile()(1.0)
    assert w.data == 1


def test_a_body_cannot_draw_from_a_generator_that_it_names():
    rng = np.random.default_rng(0)
    with pytest.raises(TracingError, match="random"):
        symbolic(lambda x: x + rng.normal()).compile()(1.0)
