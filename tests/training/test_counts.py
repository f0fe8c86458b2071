"""Counts that look like constants, and the reverse. The reference is one batch, with no window."""

import itertools

import numpy as np
import pytest

from dlplugins import UnsupportedError, cond, create_shared_variable, nn, operation, scan, symbolic
from plugins_contrib import GradientAccumulation, LearningRate
from tests.helpers import context
from tests.training.test_terms import LABELS, MASK, Batch, X, Y, steps, update

EVEN, UNEVEN, WITH_ONE = (0, 4, 8, 12), (0, 4, 9, 12), (0, 5, 6, 8, 12)
GAINS, POOL = np.array([1.0, 2.0, 4.0]), np.array([1.0, 0.5, 2.5])
BATCH_SIZE, PER_ROW, KEPT = 4.0, 0.25, {}
POOLED = create_shared_variable(POOL.sum())


def large_batch(loss):
    model = context(LearningRate, learning_rate=1.0, dtype=np.float64, machine="numpy").Dense(4, 3)
    loss(Batch(model, X, Y, LABELS, MASK)).train()
    return np.append(model.weight.data, model.bias.data)


def weighted(errors, weights):
    return np.sum(errors * weights) / weights.sum()


def over(total, count):
    return total / count


def over_kept(total, count):
    KEPT["n"] = float(count)
    return total / KEPT["n"]


def either(b, loss):
    return cond(b.w[0, 0] < 9, loss, loss)


@operation
def over_rows(errors):
    return 0.5 * errors.sum() / len(errors)


@operation
def times_rows(errors):
    return errors.mean() * len(errors)


@operation
def over_four(errors):
    return errors.sum() / 4


@operation
def over_given(errors, count):
    return errors.sum() / count


def slices(b):
    return [(b.model(b.x[i : i + 1]) - b.y[i : i + 1]) ** 2 for i in range(len(b.y))]


def without_a_start(b):
    first, *others = [each.mean() for each in slices(b)]
    for each in others:
        first = first + each
    return first / len(b.y)


def stated(b):
    return b.rows.sum() / b.w.hp.constant(len(b.y) * 7).sum()


EXACT = {
    "classes' weights": lambda b: np.sum(b.squares * GAINS) / GAINS.sum(),
    "classes' weights as an argument": lambda b: weighted(b.squares, GAINS),
    "classes' weights that add up to the rows": lambda b: weighted(b.squares, POOL),
    "classes' weights as a layer": lambda b: weighted(b.squares, b.w.hp.constant(GAINS)),
    "classes' weights in a product": lambda b: np.sum(b.squares @ GAINS) / np.sum(GAINS),
    "classes' weights and the rows": lambda b: np.sum(b.squares * GAINS) / (GAINS.sum() * len(b.y)),
    "an average of columns": lambda b: np.average(b.squares.sum(0), weights=GAINS),
    "a mask of ones": lambda b: weighted(b.rows, np.ones(len(b.y))),
    "labels with no padding": lambda b: (
        nn.cross_entropy(b.out, b.labels % 3, reduction="sum") / (b.labels % 3 >= 0).sum()
    ),
    "a shared variable": lambda b: b.squares.sum() / POOLED,
    "a stated count": stated,
    "a mask in a branch": lambda b: either(b, lambda: weighted(b.rows, b.mask)),
    "the rows in a branch": lambda b: either(b, lambda: b.squares.sum() / len(b.y)),
    "the rows in a scan of them": lambda b: scan(
        lambda s, x: (s + x.sum() / len(b.y), None), 0.0, b.squares
    )[0],
    "the rows in an operation": lambda b: over_rows(b.squares),
    "times the rows in an operation": lambda b: times_rows(b.squares),
    "the rows as an operand": lambda b: over_given(b.squares, len(b.y)),
    "the rows as a keyword": lambda b: over_given(b.squares, count=len(b.y)),
    "a mean of slices": lambda b: sum(each.mean() for each in slices(b)) / len(b.y),
    "a mean of slices' sums": lambda b: sum(each.sum() for each in slices(b)) / len(b.y),
    "a sum of slices' sums": lambda b: sum(each.sum() for each in slices(b)),
    "a share of each slice": lambda b: sum(each.sum() / len(b.y) for each in slices(b)),
    "a share of each row": lambda b: sum(row.mean() / len(b.y) for row in b.squares),
    "each slice over its own size": lambda b: sum(each.sum() / 3 for each in slices(b)),
    "each slice over its own count": lambda b: sum(
        weighted(each, 1 + b.y[i : i + 1] ** 2) for i, each in enumerate(slices(b))
    ),
    "a stack of slices": lambda b: np.stack([each.sum() for each in slices(b)]).mean(),
    "slices of a layer": lambda b: sum(b.squares[i : i + 1].mean() for i in range(len(b.y))),
    "views": lambda b: sum(np.mean(b.model(x) ** 2) for x in (b.x, 2 * b.x)),
}


@pytest.mark.parametrize("loss", EXACT.values(), ids=EXACT)
def test_a_window_equals_the_large_batch(machine, loss):
    expected = large_batch(loss)
    ways = itertools.product((EVEN, UNEVEN, WITH_ONE), (False, True))
    for cuts, is_compiled in ways if machine == "numpy" else [(EVEN, False)]:
        found = update(loss, cuts, machine, is_compiled)
        np.testing.assert_allclose(found, expected, rtol=1e-9, err_msg=f"{cuts} {is_compiled}")


SINGLE = {
    "heads": lambda b: sum(np.mean((b.model(b.x) - k * b.y) ** 2) for k in (1, 2)),
    "real and fake": lambda b: (
        np.subtract(*[np.mean(b.model(x) ** 2) for x in (b.x, 2 * b.x)]) + b.squares.mean()
    ),
    "a mask that is often empty": lambda b: b.rows @ b.mask / max(b.mask.sum(), 1),
    "the same as a layer": lambda b: b.rows @ b.mask / np.maximum(b.w.hp.constant(b.mask).sum(), 1),
    "a label of 0": lambda b: (
        nn.cross_entropy(b.out, b.labels, reduction="sum") / max((b.labels >= 0).sum(), 1)
    ),
}


@pytest.mark.parametrize("loss", SINGLE.values(), ids=SINGLE)
def test_batches_of_one_row(machine, loss):
    np.testing.assert_allclose(update(loss, range(13), machine), large_batch(loss), rtol=1e-9)


REFUSED = {
    "an array that the loss does not hold": (
        lambda b: b.rows.sum() / POOL.sum(),
        "shared variable",
    ),
    "the mask of the whole set": (lambda b: b.rows @ b.mask / MASK.sum(), "shared variable"),
    "a count and one": (
        lambda b: b.rows @ b.mask / (b.mask.sum() + 1),
        "depends on the batch|count",
    ),
    "the root of a count": (lambda b: b.rows.sum() / np.sqrt(np.sum(b.y**2)), "the batch"),
    "four in a branch": (lambda b: either(b, lambda: b.squares.sum() / 4), "either a count"),
    "four in a scan": (
        lambda b: scan(lambda s, x: (s + x.sum() / 4, None), 0.0, steps(b.squares))[0],
        "either a count",
    ),
    "four in an operation": (lambda b: over_four(b.squares), "either a count"),
    "four as an operand": (lambda b: over_given(b.squares, 4), "either a count"),
    "four as an argument": (lambda b: over(b.squares.sum(), 4), "either a count"),
    "a global float": (lambda b: b.squares.sum() / BATCH_SIZE, "either a count"),
    "its reciprocal": (lambda b: b.squares.sum() * PER_ROW, "either a count"),
    "a float that is kept": (lambda b: over_kept(b.squares.sum(), len(b.y)), "either a count"),
    "a mask's sum that is kept": (
        lambda b: over_kept(b.rows @ np.arange(len(b.y), dtype=float), 6),
        "either a count",
    ),
    "four in a ufunc": (lambda b: np.divide(b.squares.sum(), 4), "either a count"),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(("loss", "said"), REFUSED.values(), ids=REFUSED)
def test_what_equal_batches_cannot_settle_is_refused(machine, loss, said, is_compiled):
    with pytest.raises(UnsupportedError, match=said):
        update(loss, EVEN, machine, is_compiled)


def test_a_sum_of_slices_means_is_refused_unless_the_graph_takes_the_slices(machine):
    def loss(b):
        return sum(each.mean() for each in slices(b))

    with pytest.raises(UnsupportedError, match=r"views of one example.*len\(losses\)"):
        update(loss, EVEN, machine)
    np.testing.assert_allclose(update(loss, EVEN, machine, True), large_batch(loss), rtol=1e-9)


def test_a_loop_that_starts_from_its_first_turn(machine):
    expected = large_batch(without_a_start)
    np.testing.assert_allclose(update(without_a_start, UNEVEN, machine), expected, rtol=1e-9)
    with pytest.raises(UnsupportedError, match="had only one"):
        update(without_a_start, WITH_ONE, machine)


def test_weights_of_classes_that_a_compiled_step_is_given(machine):
    options = {"learning_rate": 1.0, "dtype": np.float64, "accumulation_steps": 3}
    model = context(LearningRate, GradientAccumulation, **options, machine=machine).Dense(4, 3)
    step = symbolic(lambda x, y, gains: weighted((model(x) - y) ** 2, gains).train()).compile()
    for start, end in itertools.pairwise((0, 3, 6, 12)):
        step(X[start:end], Y[start:end], GAINS)
    expected = large_batch(EXACT["classes' weights"])
    np.testing.assert_allclose(np.append(model.weight.data, model.bias.data), expected, rtol=1e-9)


def test_rows_are_paired_within_their_own_batch(machine):
    def contrastive(out):
        return nn.cross_entropy(out @ out.T, np.arange(len(out)))

    def masked(b):
        batch_of = np.searchsorted(UNEVEN, np.arange(12), side="right")
        scores = np.where(batch_of[:, None] == batch_of, b.out @ b.out.T, -np.inf)
        return nn.cross_entropy(scores, np.arange(12))

    found = update(lambda b: contrastive(b.out), UNEVEN, machine)
    np.testing.assert_allclose(found, large_batch(masked), rtol=1e-9)
