"""Where shared code could be wrong, or be made too often."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from dlplugins import NonFiniteError, nn, operation, symbolic
from dlplugins.runtime import op_by_op, policy
from dlplugins.runtime.families import SizedCall
from dlplugins.symbolic import compiled as compiled_module
from tests.sizes.support import (
    SIZES,
    Tagger,
    assert_shared,
    assert_trees_close,
    descent,
    failures,
    has_shared_code,
    never_interpreted,
    sentences,
)


def summing(hp):
    w = hp.NDArrayWeight([0.5, -1.0])

    def step(rng, rows, length):
        y = np.tanh(rng.normal(size=(rows, length, 2)) @ w + rng.normal(size=length))
        return y.sum().train(aux=[y.sum(0), y[:, 1:], y[1:].sum(1)])

    return step


def test_sizes_of_0_and_1():
    sizes = [*SIZES[:3], (1, 4), (1, 5), (0, 4), (3, 1), (3, 0), (2, 2), (1, 9), (8, 8)]
    assert_shared(summing, sizes, most=9, is_whole=False)


def test_sizes_that_were_equal_by_chance():
    assert_shared(summing, [(4, 4), (6, 6), (3, 7), (7, 3), (5, 5), (9, 4)], most=3)


def test_a_size_that_was_constant_by_chance():
    assert_shared(summing, [(4, 3), (6, 3), (5, 7), (7, 4), (5, 3), (9, 9)], most=3)


def test_constants_that_follow_the_size_in_a_compiled_function():
    def build(hp):
        w = hp.DoubleWeight(0.5)

        @symbolic
        def step(x):
            length = x.shape[1]
            scaled = x / length**0.5 + np.cos(np.arange(length)) + np.sum(x * len(x))
            return np.mean(np.sin(w * scaled) / length).train()

        compiled = step.compile()
        return lambda rng, *size: compiled(rng.normal(size=size))

    assert_shared(build, SIZES * 2)


def test_an_operation_whose_body_reads_its_size_is_right_for_each():
    centred = operation(lambda x: x - x.sum(0) / len(x))
    hp = descent("native")
    for rows in range(2, 6):
        x = np.arange(rows, dtype=float)
        assert_trees_close(centred(hp.constant(x)).predict(), x - x.mean())


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [("label", IndexError, "label 7"), ("value", NonFiniteError, "`log` gave NaN")],
)
def test_a_fault_under_shared_code_is_named_and_changes_nothing(fault, error, message):
    hp = descent("native")
    head = hp.Dense(2, 3)

    def step(rows, label=0, value=2.0):
        logits = head(np.log(hp.constant(np.full((rows, 2), value))))
        return nn.cross_entropy(logits, np.r_[np.zeros(rows - 1, int), label]).train()

    step(3), step(4)
    before = head.weight.data
    watched = mock.patch.object(
        SizedCall, "__call__", autospec=True, side_effect=SizedCall.__call__
    )
    with pytest.raises(error, match=message), watched as call:
        step(9, **{fault: 7 if fault == "label" else -1.0})
    assert call.called
    assert (hp.step, head.weight.data.tolist()) == (2, before.tolist())
    with never_interpreted():
        step(9)
    assert hp.step == 3


def test_500_recurring_shapes_compile_a_few_times():
    hp = descent("auto")
    w, shapes = hp.DoubleWeight(2.0), list(itertools.product(range(1, 21), range(1, 26)))
    counts = []
    for _ in range(3):
        assert all((w * np.ones(x)).sum().predict() == 2 * x[0] * x[1] for x in shapes)
        counts.append(hp.executor.compilations)
    assert 0 < counts[1] == counts[2] <= 8
    assert sum(job.compiled() is None for job in hp.executor.cache.jobs.values()) <= 1


def test_sizes_that_are_often_1_do_not_recompile_in_a_cycle():
    hp, counts = descent("native"), []
    w, patterns = hp.DoubleWeight(1.0), list(itertools.product([False, True], repeat=4))[1:10]
    for size in (2, 3, 4):
        for pattern in patterns:
            sizes = [size if varies else 1 for varies in pattern]
            assert sum((w * np.ones(n)).sum() for n in sizes).predict() == sum(sizes)
        counts.append(hp.executor.compilations)
    assert counts[2] == counts[1]


def test_trees_whose_sizes_vary_share_each_operations_code(monkeypatch):
    def train(machine):
        hp, rng = descent(machine), np.random.default_rng(0)
        join = hp.Dense(3, 3)

        def encode(leaves, rows):
            if leaves == 1:
                return rng.normal(size=(rows, 3))
            left = int(rng.integers(1, leaves))
            return np.tanh(join(encode(left, rows)) + join(encode(leaves - left, rows)))

        return [encode(12, rows).sum().train() for rows in range(2, 15)], join.weight.data

    def counted(made, *arguments, start=op_by_op._Passes.__init__):
        passes.append(made)
        start(made, *arguments)

    def answered(*arguments, run=op_by_op._run):
        answers.append(run(*arguments))
        return answers[-1]

    passes, answers = [], []
    monkeypatch.setattr(op_by_op._Passes, "__init__", counted)
    monkeypatch.setattr(op_by_op, "_run", answered)
    monkeypatch.setattr(policy.Policy, "should_compile_operations", lambda _, runs, n: n > 100)
    assert_trees_close(train("auto"), train("numpy"))
    assert len(answers) >= 8 and None not in answers
    assert len(passes) <= 6


def test_threads_predict_with_different_sizes():
    hp = descent("native")
    w = hp.NDArrayWeight(np.eye(3) * 2)

    def predict(first):
        for rows in [*range(first, 15, 2)] * 10:
            x = np.random.default_rng(rows).normal(size=(rows, 3))
            h = x @ w
            assert_trees_close(np.tanh(h @ h.T).sum(0).predict(), np.tanh(4 * x @ x.T).sum(0))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(predict, [2, 3]))
    assert (failures(hp), hp.executor.compilations) == ([], 2)


def test_fit_resumes_bit_for_bit_on_ragged_batches(tmp_path):
    rng = np.random.default_rng(0)
    batches = [sentences(rng, *size) for size in [*SIZES, (3, 40), (1, 5)]]

    def fit(epochs, name):
        hp = descent("auto", dtype="float32")
        trainer = hp.Trainer(Tagger(hp), nn.cross_entropy)
        history = trainer.fit(batches, epochs, checkpoint=tmp_path / name, progress=False)
        assert has_shared_code(hp)
        return history, [weight.data.tobytes() for weight in trainer.model.weights().values()]

    fit(2, "parts.safetensors")
    assert fit(4, "parts.safetensors") == fit(4, "whole.safetensors")


def test_a_compiled_function_keeps_later_traces_only_for_signatures_that_return(monkeypatch):
    monkeypatch.setattr(compiled_module, "_KEPT_AT_ONCE", 2)
    hp, settings = descent("native"), {"gain": 1.0}
    w = hp.DoubleWeight(2.0)
    total = symbolic(lambda x: (w * x).sum() * settings["gain"]).compile()
    for gain, runs in ((1.0, 6), (1.0, 10), (1.0, 10), (3.0, 16)):
        settings["gain"] = gain
        assert [total(np.ones(n)) for n in range(2, 8)] == [2 * n * gain for n in range(2, 8)]
        assert total.explain().startswith(f"The body has run {runs} times.")
    assert hp.executor.compilations <= 3
