"""`explain` tells what has run, and changes nothing."""

import re
from dataclasses import astuple
from unittest import mock

import numpy as np
import pytest

from dlplugins import ArgumentError, explain, nn, operation, symbolic
from dlplugins.graph import variants
from dlplugins.runtime import policy
from plugins_contrib import GradientAccumulation, SharpnessAware
from tests.helpers import context
from tests.sizes.support import SIZES, Tagger, descent, sentences


def told(layer, **options):
    lines = explain(layer, **options).splitlines()[1:]
    return dict(line.split(": ", 1) for line in lines if not line.startswith(" "))


def losses(hp):
    model, rng = Tagger(hp), np.random.default_rng(0)
    batches = [sentences(rng, *size) for size in [*SIZES, (9, 12), (10, 13)]]
    return [nn.cross_entropy(model(x), y) for x, y in batches]


def test_a_step_goes_from_fixed_sizes_to_variable_ones():
    first, second, third, *_ = losses(descent("native"))
    assert told(first)["machine"].endswith("from its next run")
    first.train()
    assert told(first)["machine"].endswith("threads)")
    assert told(first)["sizes"] == "fixed so far"
    second.train()
    assert told(first)["sizes"].startswith("fixed here; for others, variable")
    text = explain(third, profile=True)
    assert "sizes: variable, in the inputs int64[n0, n1], int64[n0]; here n0 = 4, n1 = 6" in text
    assert "compilations: 2 in this context" in text
    assert re.search(r" us  \[n0", text)


def test_a_graph_that_was_only_predicted_is_described_as_a_prediction():
    hp = context(machine="native")  # With no optimizer, of which a step would warn.
    model = Tagger(hp)
    first, second, third = (model(np.zeros(size, int)) for size in SIZES[:3])
    first.predict(training=True), second.predict(training=True)
    found = told(third, profile=True)
    assert found["update"] == "none, since this is a prediction"
    assert found["sizes"].endswith("n0 = 4, n1 = 6")
    assert "prediction" in explain(third.argmax(1))


def test_the_keywords_choose_the_run():
    hp = descent("native")
    w = hp.DoubleWeight(1.0)
    loss = w * 2
    assert "prediction" in explain(loss, train=False)
    loss.predict()
    assert "prediction" in explain(loss)
    assert "fused into the step" in explain(loss, train=True)
    loss.train(aux=np.exp(w))
    assert told(loss, aux=np.exp(w))["machine"].endswith("threads)")
    with pytest.raises(ArgumentError, match="belong to a step"):
        explain(loss, train=False, aux=w)


def test_it_says_why_sizes_could_not_vary(monkeypatch):
    monkeypatch.setattr(variants, "GenericProgram", mock.Mock(side_effect=ValueError("odd")))
    hp = descent("native")
    for rows in (2, 3):
        (layer := hp.constant(np.ones(rows)) * 2).predict()
    assert told(layer)["sizes"] == "fixed, since they could not vary: ValueError: odd"


def test_it_says_that_an_operation_needs_a_plain_size():
    copied = operation(opaque=True)(lambda x: x).result(lambda x: x)
    hp = descent("native")
    for rows in (2, 3):
        (layer := copied(hp.constant(np.ones(rows)))).predict()
    assert told(layer)["sizes"].startswith("fixed, since they could not vary: ")


@pytest.mark.parametrize(
    ("plugin", "settings"),
    [(GradientAccumulation, {"accumulation_steps": 2}), (SharpnessAware, {})],
)
def test_a_step_that_shares_only_its_gradients(plugin, settings):
    *earlier, last = losses(descent("auto", plugin, **settings))
    for loss in earlier * 2:
        loss.train()
    found = told(last)
    assert found["update"].startswith("apart for now")
    assert found["sizes"].startswith("variable")


def test_a_graph_that_never_repeats_runs_op_by_op(monkeypatch):
    def chain(length):
        x = w
        for _ in range(length):
            x = np.sin(x)
        return x

    monkeypatch.setattr(policy.Policy, "should_compile_operations", lambda *_: True)
    w = descent("auto").DoubleWeight(1.0)
    assert told(chain(30))["machine"].startswith("numpy for now")
    chain(30).train()
    for length in (30, 31):
        assert told(chain(length))["machine"].startswith("op by op")
    assert told(np.cos(chain(30)))["machine"].startswith("numpy for now")


@pytest.mark.parametrize("machine", ["numpy", "native"])
def test_it_names_the_line_at_which_float32_became_float64(machine):
    hp = descent(machine, dtype="float32")
    first, second = hp.Dense(2, 2), hp.Dense(2, 1)
    hidden = first(np.ones((3, 2))) * 0.5
    assert "precision" not in told(second(hidden))
    hidden = hidden + np.ones(2)
    (line,) = re.findall("precision: .*", explain(second(hidden) * second.bias))
    assert re.search(r"`add` at .*test_explain.py:\d+: hidden = hidden \+ np.ones\(2\)", line)


def test_it_changes_no_count_no_sample_and_no_bit():
    def history(look):
        hp = descent("auto")
        executor, seen = hp.executor, []
        for loss in losses(hp) * 2:
            if len(seen) in (1, 15):
                look(loss, profile=len(seen) > 1), look(loss, train=False)
            seen.append(
                [
                    [astuple(job.tally) for job in executor.cache.jobs.values()],
                    [astuple(family.tally) for family in executor.cache.families.values()],
                    [len(family.variants.samples) for family in executor.cache.families.values()],
                    executor.compilations,
                    loss.train(),
                ]
            )
        return seen, loss.predict(training=True)

    assert history(explain) == history(lambda *_, **__: None)


def test_a_compiled_function_gives_its_compilations():
    w = descent("auto").DoubleWeight(1.0)
    step = symbolic(lambda x: (w * x).sum().train()).compile()
    for rows in range(2, 7):
        step(np.ones(rows))
    assert step.explain().splitlines()[-1] == (
        "Compilations: 1 in use for fixed sizes and 1 for sizes that vary, of 2 in its context."
    )


def test_it_finds_the_code_that_fit_made():
    hp, rng = descent("auto"), np.random.default_rng(0)
    model, batches = Tagger(hp), [sentences(rng, *size) for size in SIZES]
    hp.Trainer(model, nn.cross_entropy).fit(batches, progress=False)
    x, y = batches[-1]
    assert told(nn.cross_entropy(model(x), y))["sizes"].startswith("variable")
