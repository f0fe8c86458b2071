"""PyTorch's layout and tied weights, against values that are worked by hand."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from dlplugins import ArgumentError, CheckpointError, LazyTensor, State, load, nn, save
from plugins_contrib import Adam, LoRA, WeightAverage
from tests.helpers import context
from tests.training.runs import bits

SQUARE = np.array([[1.0, 2.0], [3.0, 4.0]])
TALL = np.arange(12.0).reshape(6, 2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def plain(*plugins, seed=0):
    return context(Adam, *plugins, machine="numpy", seed=seed)


def refusal(source, model, **options):
    before = bits(model)
    with pytest.raises(CheckpointError) as caught:
        load(source, model, **options)
    assert bits(model) == before
    return str(caught.value)


def exported(model, path):
    save(path, model, layout="torch")
    return {name: array.tolist() for name, array in load_file(path).items()}


class Holder(nn.Model):
    def __init__(self, **parts):
        for name, part in parts.items():
            setattr(self, name, part)


def test_a_dense_is_transposed_and_a_norm_renamed(hp, path):
    model = nn.Sequential(hp.Dense(2, 2, bias=False), nn.relu, hp.BatchNorm(2, eps=0))
    state = {
        "0.weight": [[1, 2], [3, 4]],
        "2.weight": [2, 3],
        "2.bias": [0, 1],
        "2.running_mean": [1, 1],
        "2.running_var": [4, 1],
    }
    assert load(state, model, layout="torch") == ([], [])
    assert model(np.ones((1, 2))).predict().tolist() == [[2, 19]]
    assert exported(model, path) == state | {"2.num_batches_tracked": 0}
    assert 'layout="torch"' in refusal(path, model)


def test_a_large_matrix_is_transposed_whole():
    weight = np.arange(130.0 * 70).reshape(130, 70)
    load({"weight": weight}, model := plain().Dense(70, 130, bias=False), layout="torch")
    assert np.array_equal(model.weight.data, weight.T)


def test_joined_projections_are_read_once(path):
    model, reads = plain().MultiHeadAttention(2, 1, bias=False), Counter()
    lazy = LazyTensor(TALL.shape, float, lambda: reads.update("r") or TALL)
    load({"in_proj_weight": lazy, "out_proj.weight": SQUARE}, model, layout="torch")
    assert (model.key.weight.data.tolist(), reads["r"]) == ([[4, 6], [5, 7]], 1)
    assert exported(model, path)["in_proj_weight"] == TALL.tolist()


def test_cells_are_named_by_layer_and_direction(path):
    model = plain().GRU(2, 1, num_layers=2, bidirectional=True)
    model.cells[3].input_weight.data = [[1, 2, 3], [4, 5, 6]]
    model.cells[2].hidden_bias.data = [7, 8, 9]
    state = exported(model, path)
    assert state["weight_ih_l1_reverse"] == [[1, 4], [2, 5], [3, 6]]
    assert (state["bias_hh_l1"], len(state)) == ([7, 8, 9], 16)


def test_a_subclass_follows_its_base_and_keeps_its_own_names(path):
    hp = plain()

    class Scaled(hp.Dense):
        calls = State(3)

    model = Scaled(2, 2, bias=False)
    model.weight.data, model.gain = SQUARE, hp.NDArrayWeight(SQUARE)
    state = {"weight": [[1, 3], [2, 4]], "gain": [[1, 2], [3, 4]], "calls": 3}
    assert exported(model, path) == state
    assert load(path, model, layout="torch") == ([], [])


def test_faults_have_the_files_names():
    model = Holder(norm=plain().LayerNorm(2), head=plain().Dense(2, 6, bias=False))
    state = {"norm.gain": [1, 2], "norm.bias": [3, 4], "head.weight": TALL}
    assert "lacks `norm.weight` and also has `norm.gain`" in refusal(state, model, layout="torch")
    reason = refusal(state | {"head.weight": TALL.T}, model, layout="torch", strict=False)
    assert "(2, 6) there, but the model needs (6, 2)" in reason
    assert load(state, model, layout="torch", strict=False) == (["norm.weight"], ["norm.gain"])
    model.norm.weight = plain().NDArrayWeight([1.0])
    assert "both `norm.weight`" in refusal(state, model, layout="torch")


def test_a_faulty_count_undoes_the_load(path):
    model = plain().BatchNorm(1, momentum=None)
    state = exported(model, path) | {"weight": [5], "num_batches_tracked": -1}
    assert "not a count" in refusal(state, model, layout="torch")


def test_constants_are_buffers_that_a_file_may_lack(path):
    model = Holder(table=plain().constant(SQUARE))
    assert exported(model, path) == {"table": SQUARE.tolist()}
    load({}, model, layout="torch")
    load({"table": TALL}, model, layout="torch", keep=["table"])
    assert np.array_equal(model.table.predict(), SQUARE)
    load({"table": -SQUARE}, model, layout="torch")
    assert np.array_equal(model.table.predict(), -SQUARE)


def test_an_adapter_is_never_dropped(path):
    model, state = plain(LoRA).Dense(2, 2, bias=False), {"weight": SQUARE.tolist()}
    load(state, model, layout="torch")
    assert exported(model, path) == state
    np.sum(model(SQUARE)).train()
    with pytest.raises(CheckpointError, match=r"`lora_up`.*`merge\(\)`"):
        save(path, model, layout="torch")
    assert "lacks `lora_down`, `lora_up`" in refusal(path, model, layout="torch")
    expected = model(np.eye(2)).predict().T
    model.merge()
    np.testing.assert_allclose(exported(model, path)["weight"], expected, rtol=1e-6)


def test_averaged_weights_can_be_exported(path):
    model = (hp := plain(WeightAverage)).Dense(2, 2, bias=False)
    for _ in range(2):
        np.sum(model(SQUARE)).train()
    with hp.averaged(model):
        state = exported(model, path)
    assert state["weight"] == model.weight.average.T.tolist() != model.weight.data.T.tolist()


def test_save_refuses_options_that_it_cannot_keep(path):
    for options in ({"layout": "keras"}, {"layout": "torch", "trainable_only": True}):
        with pytest.raises(ArgumentError, match="`layout"):
            save(path, plain().Dense(2, 2), **options)


def tied(hp):
    model = Holder(table=hp.Embedding(6, 2), head=hp.Dense(2, 6, bias=False))
    model.head.weight = model.table.weight.T
    return model


@pytest.mark.parametrize(
    ("layout", "head"), [("torch", TALL), ("dlplugins", TALL.T), (None, TALL.T)]
)
def test_a_tie_loads_by_any_name_and_must_agree(layout, head):
    both = {"table.weight": TALL, "head.weight": head}
    for state in ({"table.weight": TALL}, {"head.weight": head}, both):
        load(state, model := tied(plain()), layout=layout)
        assert model.head(np.array([1.0, 0])).predict().tolist() == [0, 2, 4, 6, 8, 10]
    reason = refusal(both | {"table.weight": -TALL}, model, layout=layout, strict=False)
    assert "`table.weight` and `head.weight` are tied" in reason


def test_one_weight_in_a_dense_and_a_table_has_two_layouts(path):
    model = Holder(table=(hp := plain()).Embedding(2, 2), head=hp.Dense(2, 2, bias=False))
    model.head.weight = model.table.weight
    load({"table.weight": SQUARE}, model, layout="torch")
    state = exported(model, path)
    assert state == {"table.weight": [[1, 2], [3, 4]], "head.weight": [[1, 3], [2, 4]]}
    assert "tied" in refusal(state | {"head.weight": SQUARE}, model, layout="torch")


def test_a_checkpoint_resumes_where_a_tie_is_listed_by_another_name(path):
    def made(seed, names):
        part = nn.Sequential((hp := plain(seed=seed)).Dense(2, 2), hp.BatchNorm(2))
        return Holder(**dict.fromkeys(names, part))

    model, twin = made(0, "ab"), made(1, "ba")
    np.sum(model.a(SQUARE) ** 3).train()
    save(path, model)
    load(path, twin)
    assert np.sum(model.a(SQUARE) ** 3).train() == np.sum(twin.a(SQUARE) ** 3).train()
    assert np.array_equal(model.a(SQUARE).predict(), twin.a(SQUARE).predict())


def test_functions_and_objects_hold_parts_and_parents_add_no_names(path):
    hp = plain()
    hidden, boxed = hp.Dense(2, 2, bias=False), hp.LayerNorm(1)
    hidden.weight.data = SQUARE
    model = Holder(call=lambda x: hidden(x), box=SimpleNamespace(norm=boxed))
    model.blocks = [hp.Dense(1, 1, bias=False) for _ in range(12)]
    for block in (hidden, boxed, *model.blocks):
        block.parent, block.siblings = model, [*model.blocks]
    state = exported(model, path)
    assert state["call.hidden.weight"] == [[1, 3], [2, 4]]
    assert (state["box.norm.weight"], len(state)) == ([1], 15)
