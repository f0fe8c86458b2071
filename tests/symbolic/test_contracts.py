"""Contracts, callable classes, and `explain`."""

import numpy as np
import pytest

from dlplugins import (
    SymbolicFormatError,
    SymbolicFunction,
    TracingError,
    add_update,
    create_shared_variable,
    symbolic,
    symbolic_multi,
    symbolic_named_output,
    symbolic_simple,
    symbolic_stateless,
    symbolic_updater,
)


def updating(x):
    total = create_shared_variable(0)
    add_update(total, total + x)


@pytest.mark.parametrize(
    ("decorator", "good", "result", "bad"),
    [
        (symbolic_simple, lambda x: x + 1, 2, lambda x: (x, x)),
        (symbolic_multi, lambda x: (x, -x), (1, -1), lambda x: x),
        (symbolic_named_output, lambda x: {"a": x}, {"a": 1}, lambda x: {"a": (x, x)}),
        (symbolic_stateless, lambda x: x, 1, updating),
        (symbolic_updater, updating, None, lambda x: None),
        (symbolic_updater, updating, None, lambda x: updating(x) or x),
        (
            SymbolicFunction(None, lambda out: out.ndim == 0, None),
            lambda x: x,
            1,
            lambda x: x[None],
        ),
    ],
)
def test_a_contract_holds_for_a_function_and_for_one_that_it_calls(decorator, good, result, bad):
    assert decorator(good).compile()(1) == result
    for function in (decorator(bad), symbolic(lambda x: decorator(bad)(x))):
        with pytest.raises(SymbolicFormatError, match="must be"):
            function.compile()(1)


def test_a_contract_sees_its_own_inputs_and_updates_alone(hp):
    def vectors(inputs):
        return all(x.ndim == 1 for x in inputs)

    with pytest.raises(SymbolicFormatError, match="vectors"):
        SymbolicFunction(input_format=vectors)(lambda x: x).compile()(1.0)
    assert symbolic(lambda x: updating(x) or symbolic_stateless(abs)(x)).compile()(-1) == 1
    w = hp.DoubleWeight(1.0)
    with pytest.raises(SymbolicFormatError, match="updates"):
        symbolic_stateless(lambda: w.train()).compile()()


def test_a_callable_class_compiles_and_scans():
    @symbolic_simple
    class Scale:
        def __init__(self, gain):
            self.gain = gain

        def __call__(self, x):
            return self.gain * x

    scale = Scale(2)
    f = scale.compile()
    first, scale.gain = f(3), 5
    assert (first, f(3), scale(1)) == (6, 15, 5)
    assert symbolic(lambda xs: scale.scan(xs)).compile()(np.arange(2)).tolist() == [0, 5]


def test_explain_says_why_the_body_ran_again(hp):
    gain, model = 2.0, hp.Dense(2, 1)
    f = symbolic(lambda x: (model(x) * gain).sum().train()).compile()
    for change in (None, "shape", "gain", "frozen", "bias"):
        gain = 3.0 if change == "gain" else gain
        model.weight.trainable = change not in ("frozen", "bias")
        if change == "bias":
            model.bias = hp.NDArrayWeight([0.0])
        f(np.ones((1 if change is None else 4, 2)))
        f(np.ones((1 if change is None else 4, 2)))
    assert f.explain().splitlines()[:-1] == [
        "The body has run 5 times.",
        "  1: a new signature, (float64[1, 2])",
        "  2: a new signature, (float64[4, 2])",
        "  3: `gain` changed",
        "  4: `trainable` changed",
        "  5: `Dense.bias` changed",
    ]


def test_a_body_that_prints_its_runs_does_not_make_other_signatures_stale(capsys):
    f = symbolic(lambda x: print("run") or x + 1).compile()
    assert [f(np.ones(n)).sum() for n in (1, 2, 1, 2, 1)] == [2, 4, 2, 4, 2]
    assert capsys.readouterr().out.count("run") == 2


def test_a_body_cannot_take_from_an_iterator():
    batches = iter([1, 2])
    with pytest.raises(TracingError, match=r"next\(batches\)"):
        symbolic(lambda x: x + next(batches)).compile()(1)


def test_a_branch_on_an_argument_says_what_to_write():
    with pytest.raises(TracingError, match="cond"):
        symbolic(lambda x: x if x > 0 else -x).compile()(1)
