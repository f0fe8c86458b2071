"""Any library's arrays give what NumPy's do."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from dlplugins import Dataset, DLPluginsError, nn, scan, symbolic
from plugins_contrib import Adam
from tests.helpers import batch, context


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldArrayProtocol:
    """Like PyTorch's, it does not take `copy`."""

    def __init__(self, array):
        self._array = array

    def __array__(self, dtype=None):
        return self._array


def through_jax_bfloat16(array):
    jnp = pytest.importorskip("jax.numpy")
    return jnp.asarray(array, jnp.bfloat16 if array.dtype.kind == "f" else None)


def through_torch_bfloat16(array):
    tensor = pytest.importorskip("torch").tensor(array)
    return tensor.bfloat16().requires_grad_() if array.dtype.kind == "f" else tensor


HOLDERS = {
    "dlpack": OnlyDLPack,
    "__array__": OldArrayProtocol,
    "pandas": lambda array: (pd.DataFrame if array.ndim > 1 else pd.Series)(array),
    "torch": lambda array: pytest.importorskip("torch").tensor(array),
    "torch bfloat16 that requires a gradient": through_torch_bfloat16,
    "jax bfloat16": through_jax_bfloat16,
}


def uses(hp):
    model, w = hp.Dense(4, 3), hp.NDArrayWeight(np.ones((6, 4), np.float32))
    compiled = symbolic(lambda x, y: nn.cross_entropy(model(x), y)).compile()
    trainer = hp.Trainer(model, nn.cross_entropy, [nn.accuracy])
    last = batch(1, rows=2)
    return lambda x, y: [
        *hp.predict([model(x), x * w, w * x, w[y], np.concatenate([w, x]), hp.constant(x)]),
        scan(lambda total, row: (total + row, None), w[0], x)[0].predict(),
        hp.predict(x),
        hp.NDArrayWeight(x).data,
        nn.relu(x),
        compiled(x, y),
        compiled(x, y),
        next(iter(Dataset(x, y))),
        trainer.evaluate([(x, y), last]),
    ]


@pytest.mark.parametrize("holder", HOLDERS)
def test_every_interface_takes_it(holder):
    x, y = batch()
    x, use = np.round(4 * x), uses(context(Adam, machine="numpy"))
    np.testing.assert_equal(use(HOLDERS[holder](x), HOLDERS[holder](y)), use(x, y))


@pytest.mark.parametrize("holder", [OnlyDLPack, OldArrayProtocol])
def test_a_later_write_to_it_changes_no_layer(holder):
    x = np.ones(3)
    layer = context().constant(holder(x))
    x[0] = 5
    assert layer.predict().tolist() == [1, 1, 1]


@pytest.mark.parametrize("use", [lambda x: context().constant(x), Dataset])
def test_one_that_numpy_cannot_read_gives_its_own_reason(use):
    class OnAnotherDevice:
        def __array__(self, dtype=None, copy=None):
            raise TypeError("Copy it to the host first.")

    with pytest.raises(DLPluginsError, match="OnAnotherDevice: Copy it to the host"):
        use(OnAnotherDevice())


def test_a_list_of_tensors_that_require_gradients_is_data(hp):
    rows = [through_torch_bfloat16(np.float32([1, each])) for each in (2, 3)]
    np.testing.assert_array_equal(
        hp.constant(rows).predict(), np.float32([[1, 2], [1, 3]]), strict=True
    )


COLUMNS = {
    "bool": np.float32,
    "boolean": np.float32,
    "UInt8": np.float32,
    "Float32": np.float32,
    "Int64": np.float64,
    "category": np.float64,
    "object": np.float64,
}


@pytest.mark.parametrize(("kind", "dtype"), COLUMNS.items())
def test_a_table_takes_the_dtype_that_its_columns_promote_to(hp, kind, dtype):
    table = pd.DataFrame({"a": np.float32([0.5, 2]), "b": pd.Series([1, 0]).astype(kind)})
    expected = np.array([[0.5, 1], [2, 0]], dtype)
    np.testing.assert_array_equal(hp.constant(table).predict(), expected, strict=True)


@pytest.mark.parametrize("kind", ["bool", "boolean", "Int64", "category"])
def test_one_odd_column_costs_a_dataset_no_second_copy(hp, kind):
    values = np.random.default_rng(0).normal(size=(50_000, 21))
    values[:, -1] = values[:, -1] > 0
    table = pd.DataFrame(values).astype({20: kind})
    tracemalloc.start()
    try:
        (array,) = Dataset(table).arrays
        assert tracemalloc.get_traced_memory()[1] < 1.3 * values.nbytes
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(array, values, strict=True)
    weight, (first,) = hp.NDArrayWeight(np.ones(21)), next(iter(Dataset(table)))
    np.testing.assert_allclose((first @ weight).predict(), values[:32].sum(1))


@pytest.mark.parametrize(
    ("column", "words"),
    [
        (pd.array([1, None], "Int64"), "no value in row 1"),
        (pd.array([True, None], "boolean"), "no value in row 1"),
        (pd.Categorical(["low", "high"]), "'low'"),
        (pd.to_datetime(["2001-01-01"] * 2), "datetime"),
    ],
)
def test_a_column_that_is_not_all_numbers_is_named(hp, column, words):
    with pytest.raises(DLPluginsError, match="column 'b'") as caught:
        hp.constant(pd.DataFrame({"a": [0.5, 2], "b": column}))
    assert words in str(caught.value)
