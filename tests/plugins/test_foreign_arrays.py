"""Any library's arrays give what NumPy's do."""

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


HOLDERS = {
    "dlpack": OnlyDLPack,
    "__array__": OldArrayProtocol,
    "pandas": lambda array: (pd.DataFrame if array.ndim > 1 else pd.Series)(array),
    "torch": lambda array: pytest.importorskip("torch").tensor(array),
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
