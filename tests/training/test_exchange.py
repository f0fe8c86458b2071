"""`open_tensors`, `save_tensors` and `LazyTensor`."""

import json
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors import safe_open

from dlplugins import (
    ArgumentError,
    Builtins,
    CheckpointError,
    Factory,
    LazyTensor,
    load,
    nn,
    open_tensors,
    save_tensors,
)

WEIGHT = np.arange(6.0).reshape(2, 3)


@pytest.fixture
def hp():
    return Factory(Builtins).new(seed=0, machine="numpy")


@pytest.fixture
def index(tmp_path):
    save_tensors(tmp_path / "a.safetensors", {"weight": WEIGHT})
    save_tensors(tmp_path / "b.safetensors", {"bias": np.ones(3)})
    path = tmp_path / "model.safetensors.index.json"
    path.write_text(
        json.dumps({"weight_map": {"weight": "a.safetensors", "bias": "b.safetensors"}})
    )
    return path


def test_the_library_reads_what_is_written(tmp_path):
    given = {
        "turned": LazyTensor([3, 2], "float64", lambda: WEIGHT.T),
        "count": 3,
        "empty": np.zeros((0, 2), np.float16),
        "swapped": WEIGHT.astype(">f4"),
        "mask": [True, False],
    }
    save_tensors(path := tmp_path / "x.safetensors", given, {"format": "pt"})
    with safe_open(path, "np") as theirs, open_tensors(path) as ours:
        assert theirs.metadata() == {"format": "pt"}
        for name, value in given.items():
            np.testing.assert_array_equal(theirs.get_tensor(name), value)
            np.testing.assert_array_equal(ours[name], theirs.get_tensor(name), strict=True)
    with pytest.raises(CheckpointError, match="within the `with` block"):
        np.asarray(ours["turned"])


def test_a_failed_save_leaves_the_old_file(index):
    old = (path := index.with_name("a.safetensors")).read_bytes()
    with pytest.raises(CheckpointError, match=r"float64\[3, 2\]\) gave float64\[2, 3\]"):
        save_tensors(path, {"a": WEIGHT, "b": LazyTensor((3, 2), float, lambda: WEIGHT)})
    with pytest.raises(ArgumentError, match="text to text"):
        save_tensors(path, {}, {"epoch": 1})
    with pytest.raises(ArgumentError, match="shards are not written"):
        save_tensors(index, {})
    assert path.read_bytes() == old


def test_shards_load_through_the_links_of_a_hub_cache(index, hp):
    (snapshot := index.parent / "snapshot").mkdir()
    for number, path in enumerate([*index.parent.glob("*.*")]):
        (snapshot / path.name).symlink_to(path.rename(path.with_name(f"blob{number}")))
    load(snapshot / index.name, model := hp.Dense(2, 3), layout="dlplugins")
    assert model(np.ones(2)).predict().tolist() == [4, 6, 8]
    with pytest.raises(CheckpointError, match="`layout`"):
        load(snapshot / index.name, model)


@pytest.mark.parametrize(
    ("places", "cause"),
    [
        ({"bias": "c.safetensors"}, "'c.safetensors', which is missing"),
        ({"bias": "b.safetensors", "gain": "b.safetensors"}, "lacks `gain`"),
        ({"weight": "both.safetensors"}, "holds `bias`, which .* does not list"),
        ({"weight": "short.safetensors"}, "short.safetensors is truncated"),
        *[({"bias": x}, "not the name of a file") for x in ("../b", "c/b", "c\\b", "..", "", 1)],
        ([], "no `weight_map`"),
    ],
)
def test_a_faulty_index_names_the_cause(index, places, cause):
    save_tensors(both := index.with_name("both.safetensors"), {"weight": WEIGHT, "bias": 1})
    index.with_name("short.safetensors").write_bytes(both.read_bytes()[:-1])
    index.write_text(json.dumps({"weight_map": places}))
    with pytest.raises(CheckpointError, match=cause), open_tensors(index):
        pass


def test_threads_read_one_file_at_once(tmp_path):
    save_tensors(path := tmp_path / "x", {f"{n:03}": np.full(5000, n) for n in range(200)})
    with open_tensors(path) as tensors, ThreadPoolExecutor(4) as pool:
        assert [*pool.map(np.mean, tensors.values())] == [*range(200)]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_load_reads_each_lazy_tensor_once_and_keeps_none(hp, dtype):
    model = nn.Sequential(*[hp.Dense(2, 3, bias=False) for _ in range(3)])
    reads, given = Counter(), []

    def lazy(name):
        def read():
            assert not any(each() is not None for each in given)
            reads[name] += 1
            given.append(weakref.ref(array := np.array(WEIGHT.T, dtype, order="C")))
            return array.T

        return LazyTensor((2, 3), dtype, read)

    load({name: lazy(name) for name in model.weights()}, model)
    assert [*reads.values()] == [1, 1, 1]
    assert model[2](np.ones(2)).predict().tolist() == [3, 5, 7]


def test_a_lazy_tensor_that_does_not_fit_changes_nothing(hp):
    before = (model := hp.Dense(2, 3)).weight.data.copy()
    with pytest.raises(CheckpointError, match="`bias` does not fit in float32"):
        load({"weight": WEIGHT, "bias": LazyTensor([3], float, lambda: np.full(3, 1e99))}, model)
    assert np.array_equal(model.weight.data, before)
