"""Ragged rows: how they are padded, and how they are batched by length."""

import numpy as np
import pandas as pd
import pytest

from dlplugins import ArgumentError, DataError, Dataset, token_mask

ROWS = [[5, 0], [6], [7, 8, 9], [], [4, 4]]
BATCHES = [[[5, 0], [6, -1]], [[7, 8, 9], [-1, -1, -1]], [[4, 4]]]
FORMS = {
    "lists": list,
    "tuples": lambda rows: tuple(map(tuple, rows)),
    "arrays": lambda rows: list(map(np.array, rows)),  # The empty one is of floats.
    "series": lambda rows: pd.Series(rows, index=[9, 3, 1, 0, 2]),
    "objects": lambda rows: np.array(rows, object),
}


def listed(data, column=0):
    return [batch[column].tolist() for batch in data]


@pytest.mark.parametrize("form", FORMS)
def test_each_batch_is_padded_to_its_own_longest_row(form):
    rows = FORMS[form](ROWS)
    data = Dataset(rows, token_mask(rows), range(5), batch_size=2, pad_value=-1)
    assert listed(data) == BATCHES
    assert listed(data, 1) == [[[1, 1], [1, 0]], [[1, 1, 1], [0, 0, 0]], [[1, 1]]]
    assert {tuple(x.dtype.name for x in batch) for batch in data} == {("int64", "bool", "int64")}
    assert data.arrays[0].values.tolist() == [5, 0, 6, 7, 8, 9, 4, 4]


def test_each_array_has_its_own_value():
    data = Dataset([[3], [4, 5]], [[1], [1, 1]], [[2], [0, 1]], pad_value=(9, 0, -100))
    assert [x.tolist() for x in next(iter(data))] == [
        [[3, 9], [4, 5]],
        [[1, 0], [1, 1]],
        [[2, -100], [0, 1]],
    ]


@pytest.mark.parametrize("dtype", ["float16", "float32", "uint8", "int32", "bool"])
def test_rows_with_features_keep_their_dtype_and_equal_numpys_padding(dtype):
    rng = np.random.default_rng(0)
    rows = [rng.integers(0, 9, (n, 2, 3)).astype(dtype) for n in rng.integers(1, 9, 23)]
    for x, chosen in Dataset(rows, range(23), batch_size=5, shuffle=True, seed=0, pad_value=1):
        width = max(len(rows[at]) for at in chosen)
        widths = [[(0, width - len(rows[at])), (0, 0), (0, 0)] for at in chosen]
        expected = [
            np.pad(rows[at], w, constant_values=1) for at, w in zip(chosen, widths, strict=True)
        ]
        np.testing.assert_array_equal(x, np.stack(expected), strict=True)


def test_empty_rows_have_one_place():
    assert listed(Dataset([[], [], [3]], batch_size=2, pad_value=7)) == [[[7], [7]], [[3]]]
    assert listed(Dataset([[]], pad_value=7)) == [[[7]]]


def test_lists_of_one_length_need_not_hold_the_pad_value():
    data = Dataset([[1], [2, 3]], [[True, False], [False, True]], pad_value=-1)
    assert listed(data, 1) == [[[True, False], [False, True]]]


def test_its_arrays_split_into_new_datasets():
    ids, mask = Dataset(ROWS, token_mask(ROWS), pad_value=-1).arrays
    assert (len(ids), ids[2].tolist(), ids[-1].tolist()) == (5, [7, 8, 9], [4, 4])
    assert listed(Dataset(ids[[4, 1]])) == [[[4, 4], [6, -1]]]
    again = Dataset(ids[:2], mask[:2], pad_value=3)
    assert (listed(again), listed(again, 1)) == ([[[5, 0], [6, 3]]], [[[1, 1], [1, 0]]])
    assert [x.tolist() for x in ids[[4, 1]].contents()] == [[4, 4, 6], [2, 1], -1]


def small(dtype):
    return [np.zeros(1, dtype), np.zeros(2, dtype)]


BAD = {
    r"Row 1 of array 0 has the shape \(1,\).*`pad_value`": ([ROWS], None),
    r"Row 1 of array 0 has the shape \(1, 2\).*`pad_value`": (
        [[np.ones((2, 2)), np.ones((1, 2))]],
        None,
    ),
    "Row 1 of array 1.*`pad_value`": ([ROWS, pd.Series(ROWS)], (0, None)),
    "Each row of array 0.*`pad_value`": ([pd.Series([[1], [2]])], None),
    "column 'ids' of array 0. Pass that column": ([pd.DataFrame({"ids": ROWS})], 0),
    "2 values, but there are 1 arrays": ([ROWS], (0, 0)),
    "must be a number.*'<pad>'": ([ROWS], "<pad>"),
    "-100 does not fit array 0, whose dtype is uint8": ([small("uint8")], -100),
    "0.5 does not fit": ([ROWS], 0.5),
    "nan does not fit": ([ROWS], np.nan),
    "2 does not fit.*bool": ([small(bool)], 2),
    "does not fit.*float16": ([small("float16")], -1e9),
    "Array 1 is all ones, like a mask": ([[[4], [5, 6]], [[1], [1, 1]]], 1),
    "sequence in row 1 of array 0, like the others, not None": ([pd.Series([[1], None])], 0),
    "row 1 of array 0.*text": ([[[1], ["a", "b"]]], 0),
    "row 1 of array 0.*None": ([[[1], [2, None]]], 0),
    r"NaN\) in row 2, at \[0\]": ([[[1.0], [], [np.nan, 2]]], 0),
    "row 1 of array 0.*masked": ([[np.ones(1), np.ma.array([1, 2], mask=[0, 1])]], 0),
    "Only the first axis": ([[np.ones((2, 3)), np.ones((1, 4))]], 0),
    "row 1 of array 0.*not rectangular": ([[[[1]], [[1], [2, 3]]]], 0),
    "array 0 has 5, array 1 has 2": ([ROWS, [0, 1]], 0),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message):
    arrays, pad_value = BAD[message]
    with pytest.raises((DataError, ArgumentError), match=message):
        Dataset(*arrays, pad_value=pad_value)


def test_rows_that_are_already_padded_have_no_lengths():
    with pytest.raises(DataError, match="not yet padded"):
        token_mask(np.ones((2, 3)))
    with pytest.raises(ArgumentError, match="`by_length` needs"):
        Dataset(np.ones((2, 3)), pad_value=0, by_length=True)


LENGTHS = np.random.default_rng(0).permutation(203) + 1


def grouped(**options):
    rows = [np.ones(length) for length in LENGTHS]
    return Dataset(rows, range(203), batch_size=8, pad_value=0, by_length=True, **options)


def test_like_lengths_meet_in_new_batches_each_pass():
    data = grouped(seed=0)
    first, second = listed(data, 1), listed(data, 1)
    assert first == listed(grouped(seed=0), 1)
    for batches in (first, second):
        assert sorted(np.concatenate(batches)) == list(range(203))
        assert list(map(len, batches)) == [8] * 25 + [3]
        widths = [LENGTHS[batch].max() for batch in batches]
        assert np.dot(widths, list(map(len, batches))) < 1.1 * LENGTHS.sum()
        assert abs(np.corrcoef(widths, range(26))[0, 1]) < 0.6
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 13


def test_the_longest_rows_are_not_always_last_or_dropped():
    data, dropping = grouped(seed=0), grouped(seed=0, drop_last=True)
    assert len({listed(data, 1)[-1][0] for _ in range(5)}) > 3
    passes = [np.concatenate(listed(dropping, 1)) for _ in range(3)]
    assert [len(set(rows)) for rows in passes] == [200] * 3
    assert set(np.concatenate(passes)) == set(range(203))


def test_without_shuffling_rows_go_from_short_to_long():
    data = Dataset(ROWS, range(5), batch_size=2, pad_value=0, by_length=True, shuffle=False)
    assert listed(data, 1) == [[3, 1], [0, 4], [2]]
