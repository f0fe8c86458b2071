"""PYTEST_DONT_REWRITE, so that a model's `assert` is Python's own."""

import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from dlplugins import DLPluginsError, nn
from dlplugins.onnx import ExportError, export
from tests.onnx.support import PLAIN, normal


@pytest.mark.parametrize(("compare", "limit"), [(int.__eq__, 777), (int.__gt__, 300_000)])
def test_a_plain_size_that_meets_a_number_in_a_config_is_noticed(tmp_path, compare, limit):
    config = SimpleNamespace(limit=limit)

    def model(x):
        return x * 2 if compare(int(x.shape[0]), config.limit) else x + 1

    with pytest.raises(ExportError):
        export(model, np.zeros((2, 3), np.float32), tmp_path / "model.onnx")


def rows_of(x):
    return int(x.shape[0])


def through_a_variable(x):
    rows = int(len(x))  # noqa: RUF046
    tripled = 3 * rows
    return x * 2 if tripled == 2331 else x + 1


def through_an_attribute(x):
    sizes = SimpleNamespace(all=[int(n) for n in x.shape])
    return x * 2 if sizes.all[0] * 3 - 2331 else x + 1


def through_an_array(x):
    places = np.arange(len(x))
    return x * 2 if len(places) * 3 == 2331 else x + 1


def truncates_a_variable(x):
    share = rows_of(x) / 700 / 700
    return x * int(share)


GAINS = np.ones(200_000, np.float32)
GAINS[777] = 2
TABLE = normal(1000, 3)

# Each differs only at a size that is none of its literals, nor one that is tried anyway.
LOST = {
    "int": lambda x: x * 2 if 3 * int(x.shape[0]) == 2331 else x + 1,
    "float": lambda x: x * 2 if float(len(x)) / 7 == 111 else x + 1,
    "a product": lambda x: x * 2 if np.prod(x.shape) == 2331 else x + 1,
    "a root": lambda x: x * 2 if math.sqrt(len(x)) > 700 else x + 1,
    "a range": lambda x: x * 2 if 2331 in range(0, 3 * len(x), 3)[-1:] else x + 1,
    "a helper": lambda x: x * 2 if 3 * rows_of(x) == 2331 else x + 1,
    "a quotient": lambda x: x * (rows_of(x) // 700 // 700),
    "a maximum": lambda x: x * max(rows_of(x) / 700 / 700, 1),
    "a lookup": lambda x: x * {2331: 2}.get(3 * rows_of(x), 1),
    "rounding": lambda x: x * round(rows_of(x) / 700 / 700),
    "a floor": lambda x: x * math.floor(rows_of(x) / 700 / 700),
    "truncating": lambda x: x * int(rows_of(x) / 700 / 700),
    "truncating a variable": truncates_a_variable,
    "NumPy's rounding": lambda x: x * np.rint(len(x) / 700 / 700),
    "NumPy's maximum": lambda x: x * np.maximum(len(x), 700 * 700.0),
    "a remainder": lambda x: x * (rows_of(x) % 490_000.0),
    "an index": lambda x: x * GAINS[rows_of(x)],
    "an index that was followed": lambda x: x * GAINS[len(x)],
    "a variable": through_a_variable,
    "an attribute": through_an_attribute,
    "an array": through_an_array,
}


@pytest.mark.parametrize("model", LOST.values(), ids=LOST)
def test_a_decision_on_a_plain_size_is_refused_at_its_line(tmp_path, model):
    before = sys.gettrace()
    with pytest.raises(ExportError, match=r"(?s)no longer be followed.*test_hidden_limits\.py"):
        export(model, np.zeros((2, 3), np.float32), tmp_path / "model.onnx")
    assert sys.gettrace() is before


def checks_its_sizes(x):
    shape = [int(n) for n in x.shape]
    assert shape[0] > 0
    if shape[0] < 0:
        raise ValueError("It has too few rows.")
    places = np.arange(shape[0])
    is_usual = len(shape) == 2 and shape[1] == 3 and places.ndim == 1 and places is not None
    return x.reshape(shape[0], -1) if is_usual and isinstance(shape[0], int) else -x


HARMLESS = {
    "arithmetic": lambda x: x.reshape(rows_of(x), -1) / float(len(x)) / np.prod(x.shape),
    "a fixed axis": lambda x: x * 2 if np.prod(x.shape[1:]) == 3 else x,
    "a comparison of layers": lambda x: np.maximum(x * 9, rows_of(x)) * (x * 9 > rows_of(x)),
    "checks": checks_its_sizes,
    "whole numbers": lambda x: x.reshape(int(np.prod(x.shape[:1])), int(rows_of(x) * 0 + 3)),
    "an index of a layer": lambda x: x[rows_of(x) - 1] + x[len(x) - 1],
    "a slice of a table": lambda x: x * TABLE[: len(x), :],
    "a share of the rows": lambda x: x[int(len(x) * 0.5) :],
    "a template": lambda x: ("%d rows" % rows_of(x), x)[1],  # noqa: UP031
}


@pytest.mark.parametrize("model", HARMLESS.values(), ids=HARMLESS)
def test_a_plain_size_that_decides_nothing_is_exported(exported, model):
    file = exported(model, normal(2, 3))
    for rows in (1, 5, 777):
        file.check(normal(rows, 3))


@pytest.mark.parametrize("step", [lambda n: round(n / 700 / 700), lambda n: n & 1 << 30])
def test_rounding_with_no_formula_is_refused(exported, step):
    with pytest.raises(ExportError, match="rounds"):
        exported(lambda x: x * step(len(x)), normal(2, 3))


@pytest.mark.parametrize("step", [lambda n: n // 700 // 700, lambda n: int(n / 700 / 700)])
def test_the_file_stops_where_a_quotient_leaves_what_was_tried(exported, step):
    file = exported(lambda x: x + step(len(x)), normal(2, 1))
    file.check(normal(777, 1))
    with pytest.raises(Exception, match="out of data bounds"):
        file.run(np.zeros((490_000, 1), np.float32))


CHECKED = {
    "a label": (lambda x, y: nn.one_hot(y, 3) * x, [0, 2], [[0, 3], [-1, 0]]),
    "an index": (lambda x, y: x[:, y], [-3, 2], [[-4, 0], [0, 3]]),
    "two indices": (lambda x, y: x[y * 0, y], [-3, 2], [[0, 3]]),
    "a probability": (lambda x, y: nn.binary_cross_entropy(y / 2, x[:, 0] * 0), [1, 1], [[1, 3]]),
}


@pytest.mark.parametrize(("model", "good", "bad"), CHECKED.values(), ids=CHECKED)
def test_a_value_that_the_model_refuses_stops_the_file(exported, model, good, bad):
    x = normal(2, 3)
    file = exported(model, (x, np.array(good)))
    file.check((x, np.array(good)))
    for y in map(np.array, bad):
        with pytest.raises(DLPluginsError):
            file.check((PLAIN.constant(x), PLAIN.constant(y)))
        with pytest.raises(Exception, match="out of data bounds"):
            file.run((x, y))
