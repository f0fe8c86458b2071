"""No layout and no value of an input may crash the process, or change the answer."""

import numpy as np
import pytest

from dlplugins import DLPluginsError, nn, symbolic
from tests.compiler.guards import guard_pages
from tests.robustness.support import SOAK, scaled

INT64 = np.iinfo(np.int64)


def unaligned(x):
    moved = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


LAYOUTS = {
    "plain": np.copy,
    "strided": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "by columns": np.asfortranarray,
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "unaligned": unaligned,
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
}


def mixed(x, w):
    return x * x + 1, x @ w, x.sum(axis=0), x.T


@pytest.mark.parametrize("dtype", scaled(["f4"], ["f2", "f4", "f8", "i2", "i8"]))
@pytest.mark.parametrize("shape", [(5, 37), (0, 3), (3, 0), *scaled([], [(1, 1), (257, 64)])])
def test_every_layout_gives_the_same_values(hp, shape, dtype):
    rng = np.random.default_rng(0)
    w = rng.integers(-3, 4, (shape[1], 2)).astype(dtype)
    warm = symbolic(lambda x: mixed(x, hp.constant(w))).compile()
    for name, arrange in LAYOUTS.items():
        fresh = symbolic(lambda x: mixed(x, hp.constant(w))).compile()
        for _ in range(3):
            x = arrange(rng.integers(-3, 4, shape).astype(dtype))
            before = x.copy()
            for found in (hp.predict(mixed(hp.constant(x), w)), fresh(x), warm(x)):
                np.testing.assert_equal(found, mixed(before, w), err_msg=name)
            np.testing.assert_equal(x, before)


def test_every_layout_trains_alike(hp):
    x, labels = np.arange(12.0).reshape(3, 4), np.array([2, 0, 2])
    table = hp.NDArrayWeight(np.zeros((3, 4)))
    step = symbolic(lambda x, labels: np.sum(table[labels] * x).train()).compile()
    expected = np.zeros((3, 4))
    for name, arrange in LAYOUTS.items():
        for _ in range(3):
            step(arrange(x), arrange(labels))
            np.add.at(expected, arrange(labels), -0.25 * arrange(x))
            np.testing.assert_equal(table.data, expected, err_msg=name)


if SOAK:

    def test_an_input_of_over_two_gibibytes(hp):
        def ends(x):
            return x.max(), x[-3:] + 1, x[np.array([0, 2**31 + 4])]

        x = np.zeros(2**31 + 5, np.uint8)
        x[-1] = 7
        np.testing.assert_equal(hp.predict(ends(hp.constant(x))), ends(x))
        compiled = symbolic(lambda x: ends(hp.constant(x))).compile()
        for _ in range(3):
            np.testing.assert_equal(compiled(x), ends(x))


WILD = [
    *(np.int64(value) for value in (3, -4, 2**32, 2**61, INT64.max, INT64.min)),
    *(np.uint64(value) for value in (2**63, 2**64 - 1)),
    *(np.float64(value) for value in (np.nan, np.inf, 1e300)),
    *scaled([], [np.int8(-128), np.uint8(255), np.int32(-(2**31)), np.float32(np.nan)]),
]
LOOKUPS = {
    "gather": lambda table, at: table.weight[at],
    "take_along_axis": lambda table, at: np.take_along_axis(table.weight, at[:, None], 1),
    "add": lambda table, at: table.weight.at[at].add(1.0),
    "set": lambda table, at: table.weight.at[at].set(1.0),
    "embedding": lambda table, at: table(at),
    "labels": lambda table, at: nn.cross_entropy(table.weight, at),
}


@pytest.fixture(params=[False, True], ids=["guarded before", "guarded after"])
def guarded(request):
    with guard_pages(at_end=request.param):
        yield


@pytest.mark.usefixtures("guarded")
@pytest.mark.parametrize("name", LOOKUPS)
def test_a_wild_index_is_refused_and_changes_nothing(hp, name):
    table = hp.Embedding(3, 3)

    def step(at):
        return np.sum(LOOKUPS[name](table, at)).train()

    compiled = symbolic(step).compile()
    for wild in WILD:
        for call in (lambda at: step(hp.constant(at)), compiled):
            at = np.array([0, 1, 2], wild.dtype)
            if at.dtype.kind != "f":
                assert np.isfinite([call(at), call(at)]).all()
            at[1], before = wild, (hp.step, table.weight.data)
            with pytest.raises(DLPluginsError if at.dtype.kind == "f" else IndexError):
                call(at)
            np.testing.assert_equal((hp.step, table.weight.data), before)


@pytest.mark.usefixtures("guarded")
def test_an_index_cast_from_nan_reads_the_table_or_is_refused(hp):
    table = hp.constant(np.full(3, 7.0))
    look = symbolic(lambda at: table[at.astype(np.int64)]).compile()
    for value in (1.0, np.nan, np.inf, -np.inf, 1e300, 1.0):
        try:
            assert (look(np.full(19, value)) == 7).all()
        except IndexError:
            assert value != 1


@pytest.mark.usefixtures("guarded")
@pytest.mark.parametrize("dtype", scaled(["i1", "i8", "u4"], list("bhilBHIL")))
def test_integer_division_is_numpys_at_zero_and_at_the_extremes(hp, dtype):
    def divided(a, b):
        return a // b, a % b, a // 0, a % 0

    info = np.iinfo(dtype)
    values = np.array([info.min, info.max, 0, 1, 7, -1 if info.min else 2], dtype)
    a, b = np.repeat(values, 6), np.tile(values, 6)
    with np.errstate(all="ignore"):
        expected = divided(a, b)
    np.testing.assert_equal(hp.predict(divided(hp.constant(a), b)), expected)
    compiled = symbolic(lambda a, b: divided(hp.constant(a), b)).compile()
    for _ in range(3):
        np.testing.assert_equal(compiled(a, b), expected)
