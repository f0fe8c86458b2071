"""Cross-entropy over a large vocabulary, a chunk of rows at a time, is that of the whole."""

import numpy as np
import pytest

from dlplugins import BoundsError, grad, nn
from tests.compiler.guards import guard_pages
from tests.compiler.kernels import paths_taken, plan_of, products_in_chunks
from tests.helpers import context
from tests.sizes.support import assert_shared, assert_trees_close, descent, never_interpreted

CLASSES, WIDTH, CHUNK_BYTES = 211, 6, 40_000


def language_model(hp, is_tied=False, bias=False, **options):
    table, head = hp.Embedding(CLASSES, WIDTH), hp.Dense(WIDTH, CLASSES, bias)

    def step(rng, *shape, last=0):
        tokens, labels = rng.integers(CLASSES, size=(2, *shape))
        labels[..., ::5], labels[..., -1] = 3, last
        hidden = np.tanh(table(tokens))
        logits = hidden @ table.weight.T if is_tied else head(hidden)
        loss = nn.cross_entropy(logits, labels, **options).train()
        return loss, [x.data for x in (table.weight, *head.weights().values())]

    return step


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((96,), {}),
        ((101,), {"bias": True, "ignore_index": 3}),
        ((101,), {"is_tied": True, "label_smoothing": 0.1}),
        ((3, 37), {"bias": True, "weight": np.linspace(1, 2, CLASSES), "reduction": "sum"}),
    ],
    ids=["plain", "ragged, with a bias and ignored labels", "tied and smoothed", "sequences"],
)
def test_chunks_train_as_the_whole_does(shape, options):
    def steps(machine):
        step, rng = language_model(descent(machine), **options), np.random.default_rng(0)
        return [step(rng, *shape) for _ in range(2)]

    expected = steps("numpy")
    chunks, guards = products_in_chunks(CHUNK_BYTES), guard_pages(at_end=True)
    with chunks, guards, paths_taken() as taken, never_interpreted():
        assert_trees_close(steps("native"), expected)
    assert "chunks" in taken


def test_one_compiled_step_serves_any_number_of_chunks():
    with products_in_chunks(CHUNK_BYTES), guard_pages(at_end=True), paths_taken() as taken:
        assert_shared(language_model, [(101,), (90,), (128,), (67,), (5,), (301,)], most=4)
    assert "chunks" in taken


def test_a_bad_label_in_the_last_chunk_is_an_error_and_changes_nothing():
    hp = descent("native")
    step, reference = language_model(hp), language_model(descent("numpy"))
    with products_in_chunks(CHUNK_BYTES), paths_taken() as taken:
        with pytest.raises(BoundsError):
            step(np.random.default_rng(0), 101, last=CLASSES)
        assert_trees_close(*(each(np.random.default_rng(0), 101) for each in (step, reference)))
    assert "chunks" in taken


def test_the_logits_of_a_real_vocabulary_never_exist_whole():
    hp, rows, classes = context(), 4096, 50_257
    x, w = (hp.constant(np.zeros((n, 8), np.float32)) for n in (rows, classes))
    loss = nn.cross_entropy(x @ w.T, hp.constant(np.zeros(rows, int)))
    assert plan_of([loss, *grad(loss, [x, w])]).memory.arena_bytes < rows * classes * 4 / 3
