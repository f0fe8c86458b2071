"""A step that computes only the rows looked up leaves what the whole update would."""

from unittest import mock

import numpy as np
import pytest

from dlplugins import (
    Builtins,
    Dataset,
    Factory,
    NonFiniteError,
    State,
    explain,
    fusible,
    nn,
    symbolic,
)
from dlplugins.compiler import sparsity
from dlplugins.graph.cell import atomically
from dlplugins.runtime import job
from plugins_contrib import (
    L1,
    L2,
    Adagrad,
    Adam,
    ClipByGlobalNorm,
    ClipByValue,
    GradientAccumulation,
    LearningRate,
    Momentum,
    RMSProp,
    WarmUp,
    WeightAverage,
)

ROWS, WIDTH = 5003, 14


class Squares(LearningRate):
    class Weight:
        total = State()

    class Optimizer:
        @fusible
        def delta(self):
            delta = super().delta()
            self.weight.total = self.weight.total + delta**2
            return -delta / -(1 + self.weight.total)


class Ageing(LearningRate):
    """Its weights stay where their delta is zero, but its State does not."""

    class Weight:
        age = State()

    class Optimizer:
        @fusible
        def delta(self):
            self.weight.age = self.weight.age + 1
            return super().delta() / self.weight.age


def once(table, tokens):
    return np.tanh(table(tokens)).sum()


def twice(table, tokens):
    return (table(tokens[0]) * table.weight[-tokens[1]]).sum() + table(tokens[2, 0]).sum()


def tied(table, tokens):
    return nn.logsumexp(table(tokens[0]) @ table.weight.T)


class Run:
    def __init__(self, machine, plugins, loss=once, **settings):
        self.hp = Factory(Builtins, *plugins).new(seed=0, machine=machine, **settings)
        self.table, self.loss = self.hp.Embedding(ROWS, WIDTH, padding_idx=3), loss
        self.rng = np.random.default_rng(0)

    def tokens(self):
        return self.rng.choice([0, 3, 4, 5, 77, 1000, 4000, ROWS - 1], (3, 7))

    def train(self, steps=4):
        return [self.loss(self.table, self.tokens()).train() for _ in range(steps)]

    def walks_the_table(self):
        text = explain(self.loss(self.table, np.zeros((3, 7), int)))
        return str(ROWS * WIDTH) in text or f"[{ROWS}, {WIDTH}]" in text

    def assert_like(self, other):
        np.testing.assert_allclose(self.table.weight.data, other.table.weight.data, atol=1e-9)


RATE = {"learning_rate": 0.1, "dtype": "float64"}


@pytest.mark.parametrize("loss", [once, twice, tied])
@pytest.mark.parametrize(
    ("plugins", "settings", "is_sparse"),
    [
        ([LearningRate], {}, True),
        ([Adagrad], {}, True),
        ([Adagrad, WarmUp], {"warmup_steps": 3}, True),
        ([Squares], {}, True),
        ([Adagrad], {"weight_decay": 0.1}, False),
        ([Ageing], {}, False),
        ([Adam], {}, False),
        ([Momentum], {}, False),
        ([RMSProp], {}, False),
        ([LearningRate, L1], {"l1": 0.1}, False),
        ([LearningRate, L2], {"l2": 0.1}, False),
        ([LearningRate, WeightAverage], {}, False),
        ([LearningRate, GradientAccumulation], {"accumulation_steps": 2}, False),
        ([LearningRate, ClipByGlobalNorm], {"clip_norm": 0.5}, False),
        ([LearningRate, ClipByValue], {"clip_value": 0.5}, False),
    ],
)
def test_the_interpreter_agrees(plugins, settings, is_sparse, loss):
    if loss is tied and GradientAccumulation in plugins:  # No window adds up to one logsumexp.
        settings = settings | {"accumulation_exact": False}
    reference, run = (Run(m, plugins, loss, **RATE, **settings) for m in ("numpy", "native"))
    np.testing.assert_allclose(run.train(), reference.train(), rtol=1e-9)
    run.assert_like(reference)
    assert run.walks_the_table() != (is_sparse and loss is not tied)


@pytest.mark.parametrize("loss", [once, twice])
def test_the_bits_are_those_of_the_whole_update(monkeypatch, loss):
    sparse, whole = (Run("native", [Adagrad], loss) for _ in range(2))
    sparse.train()
    monkeypatch.setattr(sparsity, "_SMALLEST_TABLE", np.inf)
    whole.train()
    assert whole.walks_the_table()
    assert sparse.table.weight.data.tobytes() == whole.table.weight.data.tobytes()
    assert np.array_equal(sparse.table.weight.squared_total, whole.table.weight.squared_total)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("is_pending", [False, True])
def test_a_decay_that_starts_later_reaches_every_row(is_compiled, is_pending):
    def trained(machine):
        run = Run(machine, [Adagrad], **RATE)
        table = run.table

        def step(tokens):
            return once(table, tokens).train()

        step = symbolic(step).compile() if is_compiled else step

        def steps_with(decay):
            run.hp.weight_decay = decay
            for _ in range(3):
                step(run.tokens())

        for decay in (0.0, 0.5, 0.0):
            atomically(steps_with, decay) if is_pending else steps_with(decay)
        return run

    trained("native").assert_like(trained("numpy"))


def lookup(table, tokens):
    """Its delta is not 0 anywhere in the rows looked up, so only the others divide 0 by 0."""
    return table.weight[tokens].sum()


@pytest.mark.parametrize(("dtype", "epsilon"), [("f8", 0.0), ("f4", 1e-60), ("f2", 1e-60)])
def test_zero_over_zero_in_the_rows_not_looked_up_is_an_error(machine, dtype, epsilon):
    hp = Factory(Builtins, Adagrad).new(machine=machine, epsilon=epsilon)
    table = hp.NDArrayWeight(np.ones((ROWS, WIDTH), dtype))
    with pytest.raises(NonFiniteError):
        table[[1, 2]].sum().train()
    assert np.all(table.data == 1)


@pytest.mark.parametrize("epsilon", [0.0, 1e-60])
def test_so_it_is_if_epsilon_vanishes_later(machine, epsilon):
    run = Run(machine, [Adagrad], lookup)
    run.train()
    run.hp.epsilon = epsilon
    with pytest.raises(NonFiniteError):
        run.train(1)


def test_with_no_epsilon_a_table_whose_every_row_was_seen_still_trains_natively():
    reference, run = (Run(machine, [Adagrad], lookup, **RATE) for machine in ("numpy", "native"))
    for each in (reference, run):
        each.hp.epsilon = 0.0
        lookup(each.table, np.arange(ROWS)).train()
    reference.train()
    with mock.patch.object(job, "atomically", side_effect=AssertionError("interpreted")):
        run.train()
    run.assert_like(reference)


def test_steps_on_rows_and_on_the_whole_table_can_alternate():
    reference, run = (Run(machine, [Adagrad], **RATE) for machine in ("numpy", "native"))
    for each in (reference, run):
        for each.loss in (once, tied, once, once, tied, tied, twice, once):
            each.train(1)
    run.assert_like(reference)


def test_a_failed_step_changes_no_row_and_a_snapshot_never_changes():
    run = Run("native", [Adagrad])
    run.train()
    weight = run.table.weight
    snapshot, before = weight.data, (weight.data.copy(), weight.squared_total.copy())
    with pytest.raises(IndexError, match=str(ROWS)):
        once(run.table, np.full((3, 7), ROWS)).train()
    run.hp.learning_rate = 1e300
    with pytest.raises(NonFiniteError):
        run.train(1)
    assert np.array_equal((weight.data, weight.squared_total), before)
    run.hp.learning_rate = 0.1
    run.train(1)
    assert np.array_equal(snapshot, before[0])
    assert not np.array_equal(weight.data, before[0])


@pytest.mark.parametrize("shape", [(70_001,), (70_001, 1), (3001, 5, 6)])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("key", [5, -1, [2, 2, -3], np.zeros((2, 0), int), ([1, 2], ...)])
def test_two_tables_of_any_rank_under_any_index(shape, dtype, key):
    def trained(machine):
        hp = Factory(Builtins, LearningRate).new(learning_rate=0.25, machine=machine)
        tables = [hp.NDArrayWeight(np.full(shape, n, dtype)) for n in (1, 2)]
        for _ in range(3):
            (tables[0][key] * tables[1][key]).sum().train()
        return [table.data for table in tables]

    assert np.array_equal(trained("native"), trained("numpy"))


def test_a_resumed_fit_has_the_same_bits(tmp_path):
    rng = np.random.default_rng(0)
    data = Dataset(rng.integers(ROWS, size=70), rng.integers(WIDTH, size=70), batch_size=16)

    def fitted(epochs, path):
        run = Run("auto", [Adagrad])
        trainer = run.hp.Trainer(run.table, nn.cross_entropy)
        trainer.fit(data, epochs, checkpoint=tmp_path / path, progress=False)
        return run.table.weight.data.tobytes()

    assert fitted(1, "stopped") != fitted(3, "stopped") == fitted(3, "whole")
