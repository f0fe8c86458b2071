import tracemalloc

import numpy as np
import pandas as pd
import pytest

from dlplugins import ArgumentError, DataError, Dataset, nn
from dlplugins.training import dataset
from plugins_contrib import LearningRate
from tests.helpers import context
from tests.training.runs import rows


def order(data):
    return np.concatenate([batch[0] for batch in data]).tolist()


def test_batches_end_with_the_short_one_unless_it_is_dropped():
    data = Dataset(np.arange(10), batch_size=4)
    assert [len(x) for (x,) in data] == [4, 4, 2]
    assert len(data) == 3
    assert order(Dataset(np.arange(10), batch_size=4, drop_last=True)) == list(range(8))


def test_a_seed_fixes_a_new_order_for_each_pass():
    one, same, other = (Dataset(np.arange(50), shuffle=True, seed=seed) for seed in (1, 1, 2))
    passes = [order(one), order(one)]
    assert passes == [order(same), order(same)]
    assert passes[1] != passes[0] != order(other)
    assert sorted(passes[0]) == list(range(50))


def test_shuffling_keeps_rows_with_their_targets():
    data = Dataset(np.arange(50), -np.arange(50), shuffle=True)
    assert all(np.array_equal(x, -y) for x, y in data)


def test_changing_a_batch_leaves_the_data_alone():
    x = np.ones(4)
    next(iter(Dataset(x)))[0][:] = 0
    assert x.all()


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_mapped_file_is_never_copied_whole(tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr(dataset, "_PIECE_BYTES", 1 << 16)
    np.save(tmp_path / "x.npy", np.ones((2000, 2000), np.float32))
    x, hp = (
        np.load(tmp_path / "x.npy", "r"),
        context(LearningRate, learning_rate=0.1, machine="numpy"),
    )
    trainer = hp.Trainer(hp.Dense(2000, 2), nn.cross_entropy)
    tracemalloc.start()
    try:
        data = Dataset(x, np.zeros(2000, int), batch_size=40, shuffle=shuffle)
        trainer.fit(data, checkpoint=tmp_path / "run", progress=False)
        trainer.predict(x, batch_size=40)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert hp.step == 50
    assert peak < x.nbytes / 2


def test_a_gap_in_a_later_piece_is_named_by_its_own_row(monkeypatch):
    monkeypatch.setattr(dataset, "_PIECE_BYTES", 32)
    x, _ = rows()
    x[7, 2] = np.nan
    with pytest.raises(DataError, match="row 7, column 2 of array 0"):
        Dataset(x)


def test_mixed_nullable_and_categorical_columns_become_numbers():
    table = pd.DataFrame({"a": [0.5, 1], "b": [True, False], "c": pd.array([3, 4], "Int64")})
    x, y = next(iter(Dataset(table, pd.Series([1, 0], dtype="category"))))
    assert (x.tolist(), y.tolist()) == ([[0.5, 1, 3], [1, 0, 4]], [1, 0])


BAD = {
    "array 0 has 3, array 1 has 2": ([1, 2, 3], [1, 2]),
    "empty": (np.zeros((0, 4)), []),
    "is empty": (),
    "array 1: it has no rows": ([1], 32),
    "row 0 of array 1, not 'cat'.*Encode": ([1, 2], np.array(["cat", "dog"])),
    r"row 0 of array 0 \('kind'\), not 'cat'": (pd.Series(["cat", "dog"], name="kind"),),
    "row 1, column 'b' of array 0, not 'x'": (pd.DataFrame({"a": [1, 2], "b": [1, "x"]}),),
    "missing.*row 1, column 'b'": (pd.DataFrame({"a": [1, 2], "b": [1, None]}),),
    "row 1, column 'n'": (pd.DataFrame({"a": [1, 2], "n": pd.array([1, None], "Int64")}),),
    "row 0, column 'day'": (pd.DataFrame({"a": [1], "day": pd.to_datetime(["2020-01-01"])}),),
    r"row 1 of array 0 \('y'\)": (pd.Series([1, None], dtype="Int64", name="y"),),
    "row 1, column 0 of array 0, not None": ([[1, 2], [None, 3]],),
    r"missing.*row 0, at \[0, 1\]": (np.array([[[0, np.nan]]]),),
    "missing in row 1": (np.ma.array([1, 2], mask=[0, 1]),),
    r"Row 2 of array 0 has the shape \(1,\)": ([[1, 2], [3, 4], [5]],),
    r"Row 1 of array 0 has the shape \(2, 4\)": ([np.ones((2, 3)), np.ones((2, 4))],),
    "different orders": (pd.Series([1, 2]), pd.Series([1, 2], index=[1, 0])),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_data_is_named(message):
    with pytest.raises(DataError, match=message):
        Dataset(*BAD[message])


def test_dropping_the_only_batch_is_named():
    with pytest.raises(DataError, match="drop_last"):
        Dataset([1, 2], drop_last=True)


@pytest.mark.parametrize("option", [{"batch_size": 0}, {"seed": -1}, {"seed": 0.5}])
def test_bad_options_are_named(option):
    with pytest.raises(ArgumentError, match=next(iter(option))):
        Dataset([1, 2], **option)
