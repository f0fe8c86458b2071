"""However a loss is written, a window equals one large batch, or else it is refused."""

import itertools

import numpy as np
import pytest

from dlplugins import UnsupportedError, cond, nn, operation, scan, symbolic, vmap, while_loop
from dlplugins.training import terms
from plugins_contrib import GradientAccumulation, LearningRate
from tests.helpers import context

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(12, 4)), RANDOM.normal(size=(12, 3))
LABELS = np.array([0, -100, -100, 2, 1, 1, 0, 2, -100, 1, 0, 2])
MASK = np.array([1, 0, 0, 0, 1, 1, 1, 1, 1, 0, 1, 1.0])
# The first batch has as many rows as the data has columns or the output has, or it has one.
CUTS = [(0, 4, 9, 12), (0, 4, 8, 12), (0, 3, 6, 9, 12), (0, 5, 6, 8, 12), (0, 1, 12)]
TEMPERATURE, FOUR, EXAMPLES, DECAY = 4.0, 4, 600, 0.3
DATA_SET = range(EXAMPLES)
DIFFERENCES = np.diff(np.eye(4), axis=0)


class Batch:
    def __init__(self, model, x, y, labels, mask):
        self.model, self.x, self.y, self.labels, self.mask = model, x, y, labels, mask
        self.out, self.w = model(x), model.weight
        self.squares = (self.out - y) ** 2
        self.rows = self.squares.sum(1)


def update(loss, cuts, machine="numpy", is_compiled=False):
    options = {"learning_rate": 1.0, "dtype": np.float64, "accumulation_steps": len(cuts) - 1}
    model = context(LearningRate, GradientAccumulation, **options, machine=machine).Dense(4, 3)

    def step(*batch):
        return loss(Batch(model, *batch)).train()

    step = symbolic(step).compile() if is_compiled else step
    for start, end in itertools.pairwise(cuts):
        step(*(each[start:end] for each in (X, Y, LABELS, MASK)))
    return np.append(model.weight.data, model.bias.data)


def ce(out, labels):
    return nn.cross_entropy(out, labels)


def in_variables(b):
    rows, columns = b.y.shape
    count = float(rows)
    share = 1 / (2 * count)
    return share * b.squares.sum() + b.squares.sum() / columns / rows


def over(total, count):
    return total / count


def in_a_loop(b):
    loss = 0
    for row in range(len(b.y)):
        loss += np.linalg.norm(b.out[row] - b.y[row])
    return loss / len(b.y)


def over_heads(b):
    losses = [np.mean(b.squares * head) for head in range(4)]
    return sum(losses) / len(losses)


def textbook(b):
    m = b.x.shape[0]
    return b.squares.sum() / (2 * m) + DECAY / (2 * m) * np.sum(b.w**2)


def steps(x):
    return np.stack([x, x])


@operation
def own_ratio(rows, mask):
    return np.sum(rows * mask) / np.sum(mask)


def members(loss):
    return vmap(loss)(np.array([1.0, 2.0]))


def turns(term, count=2):
    def turn(carry):
        return carry[0] + 1, carry[1] + term(carry[0])

    return while_loop(lambda carry: carry[0] < count, turn, (0, 0.0), max_steps=count)[1]


def newtons_root(a):
    return while_loop(lambda x: abs(x * x - a) > 1e-9, lambda x: (x + a / x) / 2, 1.0, max_steps=40)


def second_moments(b):
    return b.out.T @ b.out / len(b.y)


@operation
def with_its_rows(rows):
    return rows.sum(), rows


EXACT = {
    "over a float": lambda b: b.squares.sum() / TEMPERATURE,
    "over literals": lambda b: b.squares.sum() / (2 * 2.0**2),
    "over the size of the set": lambda b: b.squares.sum() / EXAMPLES,
    "over the length of the set": lambda b: b.squares.sum() / len(DATA_SET),
    "over its width": lambda b: b.squares.sum() / b.y.shape[1],
    "over its size": lambda b: b.squares.sum() / b.y.size,
    "over a scaled count": lambda b: b.squares.sum() / (2 * DECAY**2 * len(b.y)),
    "over an argument": lambda b: over(b.squares.sum(), len(b.y)),
    "over a learnt count": lambda b: b.squares.sum() / (np.exp(b.w[0, 0]) * len(b.y)),
    "over a stated count": lambda b: b.rows @ b.mask / np.sum(b.mask.sum()),
    "a constant inside": lambda b: np.sum(b.squares / FOUR),
    "over a guarded count": lambda b: b.squares.sum() / (len(b.y) or 1),
    "a dot of all entries": lambda b: b.out.ravel() @ b.out.ravel() / 2,
    "an average": lambda b: np.average(b.rows, weights=b.mask + 1),
    "counts in variables": in_variables,
    "a squared norm": lambda b: np.linalg.norm(b.out - b.y) ** 2,
    "a mean times its rows": lambda b: b.squares.mean() * len(b.y),
    "a mean times a constant": lambda b: b.squares.mean() * FOUR,
    "a mean times its labels": lambda b: ce(b.out, b.labels) * np.sum(b.labels >= 0),
    "a mean over a mask": lambda b: np.mean(b.rows * b.mask) * len(b.y) / (b.mask.sum()),
    "a mean of heads": over_heads,
    "a likelihood": lambda b: b.squares.sum() * np.exp(-b.w[0, 0]) + len(b.y) * b.w[0, 0],
    "a loop of means": lambda b: sum(row.mean() for row in b.squares),
    "a mean of a loop": lambda b: sum(row.mean() for row in b.squares) / len(b.y),
    "a loop of norms": in_a_loop,
    "a stack of rows": lambda b: np.stack([row.mean() for row in b.squares]).mean(),
    "a loop of columns": lambda b: sum(column.mean() for column in b.squares.T),
    "a scan of rows": lambda b: scan(lambda s, x: (s + x.mean(), None), 0.0, b.squares)[0],
    "a scan of columns": lambda b: scan(lambda s, x: (s + x.mean(), None), 0.0, b.squares.T)[0],
    "a mean of sums": lambda b: b.squares.sum(0).mean(),
    "a sum of means": lambda b: b.squares.T.mean(1).sum(),
    "rows last": lambda b: np.sum((b.w.T @ b.x.T - b.y.T) ** 2, axis=0).mean(),
    "merged axes": lambda b: steps(b.squares).reshape(-1, 3).sum(0).mean(),
    "picked scores": lambda b: b.out[np.arange(len(b.y)), b.labels % 3].mean(),
    "equal weights": lambda b: b.rows @ np.full(len(b.y), 1 / len(b.y)),
    "labels in a branch": lambda b: cond(
        b.w[0, 0] < 9, lambda: ce(b.out, b.labels), lambda: ce(2 * b.out, b.labels)
    ),
    "labels in a scan": lambda b: scan(lambda s, x: (s + ce(x, b.labels), None), 0.0, steps(b.out))[
        0
    ],
    "means of an ensemble": lambda b: members(lambda k: np.mean(k * b.squares)).sum(),
    "sums of an ensemble": lambda b: members(lambda k: np.sum(k * b.squares)).mean(),
    "labels in an ensemble": lambda b: members(lambda k: ce(k * b.out, b.labels)).mean(),
    "a map of columns": lambda b: vmap(np.sum, 1)(b.squares).mean(),
    "means in a while_loop": lambda b: turns(lambda i: b.squares[:, i].mean()),
    "sums in a while_loop": lambda b: turns(lambda i: b.squares[:, i].sum()),
    "one of two results": lambda b: with_its_rows(b.rows)[0],
    "a complex mean": lambda b: np.mean((b.out - 1j * b.y) ** 2).real,
    "a ratio in an operation": lambda b: own_ratio(b.rows, b.mask),
    "a fixed matrix": lambda b: ce(b.out, b.labels) + np.sum((DIFFERENCES @ b.w) ** 2),
    "a fixed matrix and a sum": lambda b: b.squares.sum() + np.sum((DIFFERENCES @ b.w) ** 2),
    "the batch as a matrix": lambda b: ce(b.out, b.labels) + np.sum((b.x @ b.w) ** 2),
    "a penalty's own size": lambda b: b.squares.mean() + np.sum(b.w**2) / len(b.w),
}


@pytest.mark.parametrize("loss", EXACT.values(), ids=EXACT)
def test_a_window_equals_the_large_batch(machine, loss):
    expected = update(loss, (0, 12))
    ways = itertools.product(CUTS, [False, True]) if machine == "numpy" else [(CUTS[0], True)]
    for cuts, is_compiled in ways:
        if (1 in np.diff(cuts) or is_compiled) and loss is EXACT["equal weights"]:
            continue  # One row's weight of 1 is a mask's too.
        if cuts == CUTS[1] and loss is EXACT["over a float"]:
            continue  # It is refused, since it equals the rows of every batch.
        found = update(loss, cuts, machine, is_compiled)
        np.testing.assert_allclose(found, expected, rtol=1e-9, err_msg=f"{cuts} {is_compiled}")


def padded_over_time(b):
    labels = np.stack([b.labels, b.labels % 3])
    return scan(lambda s, x: (s + ce(*x), None), 0.0, (steps(b.out), labels))[0]


def padded_or_not(b):
    return cond(b.w[0, 0] < 9, lambda: ce(b.out, b.labels), lambda: b.squares.mean())


REFUSED = {
    "over the rows' number": (lambda b: b.squares.sum() / FOUR, "either a count"),
    "over a literal that is the rows": (lambda b: b.squares.sum() / 4, "either a count"),
    "over a float argument": (lambda b: over(b.squares.sum(), float(len(b.y))), "either a count"),
    "over a hidden count": (
        lambda b: over(b.rows @ b.mask, int(MASK[: len(b.y)].sum() + 2 * len(b.y))),
        "either",
    ),
    "over one row less": (lambda b: b.squares.sum() / (len(b.y) + 1), "either a count"),
    "a mean over its rows": (lambda b: b.squares.mean() / len(b.y), "depends on the batch"),
    "a penalty over the rows": (textbook, "depends on the batch"),
    "both over the rows": (lambda b: (b.rows.sum() + np.sum(b.w**2)) / len(b.y), "depends on"),
    "labels times the rows": (lambda b: ce(b.out, b.labels) * len(b.y), "depends on the batch"),
    "a norm": (lambda b: np.linalg.norm(b.out - b.y), "`sqrt` of a sum"),
    "a variance": (lambda b: np.var(b.out - b.y), "compares its rows"),
    "variances": (lambda b: np.var(b.out, axis=0).sum(), "compares its rows"),
    "a variance spelt out": (lambda b: np.mean((b.out - b.out.mean()) ** 2), "compares its rows"),
    "the worst row": (lambda b: b.rows.max(), "compares its rows"),
    "roots in an ensemble": (lambda b: members(lambda k: np.sqrt(np.mean(k * b.rows))), "`sqrt`"),
    "an iterated mean": (lambda b: newtons_root(b.rows.mean()), "`while_loop`"),
    "a while_loop of rows": (lambda b: turns(lambda i: b.rows[i], len(b.y)), "`while_loop`"),
    "a determinant": (lambda b: np.linalg.det(second_moments(b)), "`det` of a mean"),
    "an eigenvalue": (lambda b: np.linalg.eigh(second_moments(b))[0][-1], "`eigh` of a mean"),
    "padding over time": (padded_over_time, "different numbers of labels"),
    "padding on one side": (padded_or_not, "different numbers of labels"),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(("loss", "said"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_known_or_put_together_is_refused(machine, loss, said, is_compiled):
    with pytest.raises(UnsupportedError, match=f"{said}.*accumulation_exact=False"):
        update(loss, CUTS[0], machine, is_compiled)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_weights_that_were_normalised_beforehand_are_refused(machine, is_compiled):
    options = {"learning_rate": 1.0, "accumulation_steps": 2, "machine": machine}
    hp = context(LearningRate, GradientAccumulation, **options)
    model = hp.Dense(4, 1)

    def step(x, weights):
        return np.sum(model(x)[:, 0] * weights).train()

    step = symbolic(step).compile() if is_compiled else step
    step(X[:3], np.array([1.0, 2.0, 5.0]))
    with pytest.raises(UnsupportedError, match=r"add up to 1.*weights\.sum"):
        step(X[:3], np.array([1.0, 2.0, 5.0]) / 8)


def test_a_loop_over_examples_that_come_one_by_one(machine):
    def loss(b):
        return sum(nn.mse_loss(b.model(x), y) for x, y in zip(b.x, b.y, strict=True)) / len(b.y)

    np.testing.assert_allclose(update(loss, CUTS[3], machine), update(loss, (0, 12)), rtol=1e-9)


def test_the_batch_before_settles_a_number_that_a_short_batch_equals(machine):
    loss = REFUSED["over the rows' number"][0]
    np.testing.assert_allclose(update(loss, (0, 8, 12), machine), update(loss, (0, 12)), rtol=1e-9)


def test_arrays_that_were_taken_for_data_but_stay_put_are_refused(machine):
    with pytest.raises(UnsupportedError, match="either data of the batch or fixed"):
        update(lambda b: b.squares.mean() + np.sum(b.model(DIFFERENCES) ** 2), CUTS[1], machine)


def test_a_mean_over_some_rows_is_weighed_apart_from_one_over_all(machine):
    def loss(b):
        return b.squares.mean() + np.mean(b.out[b.mask > 0] ** 2)

    np.testing.assert_allclose(update(loss, CUTS[0], machine), update(loss, (0, 12)), rtol=1e-9)


def test_means_that_fall_out_of_proportion_are_refused_until_they_are_told_apart(machine):
    def loss(b):
        return b.squares.mean() + np.mean(b.model(b.x[b.mask > 0]) ** 2)

    def cured(b):
        errors = b.model(b.x[b.mask > 0]) ** 2
        return b.squares.mean() + errors.sum() / np.sum(errors.size)

    with pytest.raises(UnsupportedError, match="another proportion"):
        update(loss, CUTS[0], machine)
    np.testing.assert_allclose(update(cured, CUTS[0], machine), update(loss, (0, 12)), rtol=1e-9)


def test_embedded_positions_are_not_taken_for_the_rows(machine):
    found = []
    for cuts in ((0, 12), CUTS[0]):
        options = {"learning_rate": 1.0, "dtype": np.float64, "accumulation_steps": len(cuts) - 1}
        hp = context(LearningRate, GradientAccumulation, **options, machine=machine)
        positions = hp.Embedding(4, 3)
        for start, end in itertools.pairwise(cuts):
            tokens = X[start:end, :, None] * Y[start:end, None]
            np.tanh(positions(np.arange(4)) + tokens).max(1).sum(1).mean().train()
        found.append(positions.weight.data)
    np.testing.assert_allclose(*found, rtol=1e-9)


def test_equal_weights_are_remembered_for_a_batch_of_one_row(machine):
    loss = EXACT["equal weights"]
    np.testing.assert_allclose(update(loss, CUTS[3], machine), update(loss, (0, 12)), rtol=1e-9)
    with pytest.raises(UnsupportedError, match="add up to 1"):
        update(loss, CUTS[4], machine)


def test_a_program_is_read_once(machine, monkeypatch):
    loss = EXACT["a fixed matrix"]
    expected = update(loss, CUTS[1], machine)
    monkeypatch.delattr(terms, "Reading")
    np.testing.assert_array_equal(update(loss, CUTS[1], machine), expected)
