"""What traced code does to Python's objects happens at each call, or else it is refused."""

import collections
from types import SimpleNamespace

import numpy as np
import pytest

from dlplugins import TracingError, cond, fusible, nn, scan, symbolic
from plugins_contrib import LearningRate
from tests.helpers import context
from tests.symbolic.test_guards import compiled, fused, looped, operated, runs_of

CALLS = 0


class Counting(nn.Model):
    def __init__(self):
        self.calls, self.rows = 0, 0


def effects():
    """Each with a function that tells how often it has happened."""
    log, last, calls = [], collections.deque([0], maxlen=1), collections.Counter()
    state, model, counts = SimpleNamespace(n=0, log=[]), Counting(), np.zeros(2)
    by_name, outer, start, one = {"f": 0}, 0, CALLS, 1

    def in_a_dict():
        by_name["f"] += 1

    def in_an_attribute():
        state.n += 1

    def in_an_array():
        counts[1] += 1

    def in_a_closure():
        nonlocal outer
        outer += 1

    def in_a_global():
        global CALLS
        CALLS += 1

    def in_a_model():
        model.calls += 1

    def by_a_variable():
        model.rows += one

    def joined():
        state.log += [None]

    return {
        "append": (lambda: log.append(None), log.__len__),
        "a full deque": (lambda: last.append(last[0] + 1), lambda: last[0]),
        "a counter": (lambda: calls.update("f"), lambda: calls["f"]),
        "a dict": (in_a_dict, lambda: by_name["f"]),
        "an attribute": (in_an_attribute, lambda: state.n),
        "an array": (in_an_array, lambda: counts[1]),
        "a closure": (in_a_closure, lambda: outer),
        "a global": (in_a_global, lambda: CALLS - start),
        "a model": (in_a_model, lambda: model.calls),
        "a variable": (by_a_variable, lambda: model.rows),
        "joining": (joined, lambda: len(state.log)),
    }


@pytest.mark.parametrize("name", effects())
def test_a_compiled_body_has_its_effect_at_each_call(hp, name):
    effect, count = effects()[name]
    f = compiled(hp, lambda: effect() or 2.0)
    assert [(f(), count()) for _ in range(4)] == [(2, 1), (2, 2), (2, 3), (2, 4)]


@pytest.mark.parametrize("traced", [operated, looped, fused])
@pytest.mark.parametrize("name", effects())
def test_code_that_stands_for_many_runs_refuses_an_effect(hp, name, traced):
    effect, _ = effects()[name]
    with pytest.raises(TracingError, match="not called each time"):
        traced(hp, lambda: effect() or 2.0)()


def test_an_assignment_is_made_again_once_it_is_undone(hp):
    state, marks = SimpleNamespace(), {}

    def body(x):
        state.has_run = marks["f"] = True
        return x

    f = symbolic(body).compile()
    for _ in range(3):
        f(1.0)
    assert runs_of(f) == 1
    for undo in (marks.clear, lambda: setattr(state, "has_run", False)):
        undo()
        f(1.0)
        assert state.has_run and marks == {"f": True}


def test_writing_to_a_file_is_refused(hp, tmp_path):
    with (tmp_path / "log").open("w") as file, pytest.raises(TracingError, match="write to a file"):
        compiled(hp, lambda: file.write("called"))()


def test_a_branch_cannot_count_in_a_variable_of_its_method(machine):
    class Counted(LearningRate):
        class Optimizer:
            @fusible
            def delta(self):
                delta, count = super().delta(), 1

                def more():
                    nonlocal count
                    count += 1

                cond(delta > 9, more, lambda: None)
                return delta * count

    with pytest.raises(TracingError, match="cannot assign the variable `count`"):
        (context(Counted, machine=machine, learning_rate=1.0).DoubleWeight(1.0) ** 2).train()


def test_a_plugin_may_record_the_graph_as_it_is_built(machine):
    seen = []

    class Spy:
        def apply(self, op, *operands, **params):
            seen.append(op.name)
            return super().apply(op, *operands, **params)

    w = context(Spy, machine=machine).DoubleWeight(2.0)
    f = symbolic(lambda: scan(lambda c, _: (c * w, None), w, length=2)[0]).compile()
    assert [f() for _ in range(3)] == [8] * 3
    assert runs_of(f) == 1 and "multiply" in seen
