"""`layout="torch"` against PyTorch itself, both ways."""

import json

import numpy as np
import pytest

from dlplugins import Builtins, Factory, load, nn, save
from plugins_contrib import LearningRate, LoRA

RANDOM = np.random.default_rng(0)
ROWS, SEQUENCES, IMAGES = (
    RANDOM.normal(size=s).astype("f") for s in [(5, 4), (2, 4, 4), (2, 4, 3, 3)]
)
TOKENS = np.array([[0, 3, 1], [2, 2, 0]])


@pytest.fixture
def torch():
    found = pytest.importorskip("torch")
    found.manual_seed(0)
    return found


def context(*plugins):
    return Factory(Builtins, LearningRate, *plugins).new(learning_rate=0.1, machine="numpy", seed=0)


def first(output):
    return output[0] if isinstance(output, tuple) else output


def assert_alike(torch, ours, theirs, *inputs):
    expected = first(theirs.eval()(*map(torch.tensor, inputs))).detach()
    np.testing.assert_allclose(first(ours(*inputs)).predict(), expected, rtol=1e-4, atol=1e-5)


def scramble(theirs):
    """PyTorch starts many tensors alike, which would hide a mix-up of them."""
    for name, tensor in theirs.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.1 if name.endswith("running_var") else -0.7, 0.7)


def hand_over(torch, ours, theirs, path):
    save(path, ours, layout="torch")
    scramble(theirs)
    theirs.load_state_dict(pytest.importorskip("safetensors.torch").load_file(path), strict=True)


def both_ways(torch, ours, theirs, path, *inputs):
    scramble(theirs)
    assert load(theirs.state_dict(), ours, layout="torch") == ([], [])
    assert_alike(torch, ours, theirs, *inputs)
    hand_over(torch, ours, theirs, path)
    assert_alike(torch, ours, theirs, *inputs)


def recurrent(kind, **options):
    return (
        lambda hp: getattr(hp, kind)(4, 4, **options),
        lambda t: getattr(t, kind)(4, 4, batch_first=True, **options),
        SEQUENCES,
    )


def attention(bias):
    return (
        lambda hp: hp.MultiHeadAttention(4, 2, bias=bias),
        lambda t: t.MultiheadAttention(4, 2, bias=bias, batch_first=True),
        *[SEQUENCES, SEQUENCES * 2, SEQUENCES + 1],
    )


def with_narrow_keys(hp):
    model = hp.MultiHeadAttention(4, 2)
    model.key = hp.Dense(3, 4)
    return model


def encoder_layer(t):
    return t.TransformerEncoderLayer(4, 2, 4, 0, "gelu", batch_first=True, norm_first=True)


PAIRS = {
    "dense": (lambda hp: hp.Dense(4, 4), lambda t: t.Linear(4, 4), ROWS),
    "conv1d": (lambda hp: hp.Conv1d(4, 4, 1), lambda t: t.Conv1d(4, 4, 1), SEQUENCES),
    "embedding": (lambda hp: hp.Embedding(4, 4), lambda t: t.Embedding(4, 4), TOKENS),
    "layer norm": (lambda hp: hp.LayerNorm((4, 4)), lambda t: t.LayerNorm((4, 4)), SEQUENCES),
    "rms norm": (lambda hp: hp.RMSNorm(4), lambda t: t.RMSNorm(4), ROWS),
    "plain batch norm": (
        lambda hp: hp.BatchNorm(4, affine=False),
        lambda t: t.BatchNorm1d(4, affine=False),
        ROWS,
    ),
    "sequential": (
        lambda hp: nn.Sequential(
            hp.Conv2d(4, 4, 2), nn.relu, nn.Sequential(hp.BatchNorm(4), hp.GroupNorm(2, 4))
        ),
        lambda t: t.Sequential(
            t.Conv2d(4, 4, 2), t.ReLU(), t.Sequential(t.BatchNorm2d(4), t.GroupNorm(2, 4))
        ),
        IMAGES,
    ),
    "rnn": recurrent("RNN", num_layers=2, bias=False),
    "gru": recurrent("GRU", bidirectional=True),
    "lstm": recurrent("LSTM", num_layers=3, bidirectional=True),
    "attention": attention(bias=True),
    "attention without bias": attention(bias=False),
    "narrow keys": (
        with_narrow_keys,
        lambda t: t.MultiheadAttention(4, 2, kdim=3, batch_first=True),
        *[SEQUENCES, SEQUENCES[..., :3], SEQUENCES],
    ),
    "block": (lambda hp: hp.TransformerBlock(4, 2, 4), encoder_layer, SEQUENCES),
    "one block twice": (
        lambda hp: nn.Sequential(*[hp.TransformerBlock(4, 2, 4), hp.BatchNorm(4)] * 2),
        lambda t: t.Sequential(*[encoder_layer(t), t.BatchNorm1d(4)] * 2),
        SEQUENCES,
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_shipped_models(torch, tmp_path, name):
    ours, theirs, *inputs = PAIRS[name]
    both_ways(torch, ours(context()), theirs(torch.nn), tmp_path / "x", *inputs)


class Language(nn.Model):
    def __init__(self, hp, width):
        self.table, self.head = hp.Embedding(4, width), hp.Dense(width, 4)
        self.mixers = {"a": [hp.Dense(width, width)]}
        self.gain, self.shift = hp.NDArrayWeight(np.ones((width, width), "f")), np.zeros(width, "f")

    def forward(self, tokens):
        return self.head(self.mixers["a"][0](self.table(tokens)) @ self.gain + self.shift)


@pytest.mark.parametrize("width", [3, 4])
@pytest.mark.parametrize("holder", ["table", "head"])
def test_a_users_model_with_a_tie_and_a_buffer(torch, tmp_path, width, holder):
    t = torch.nn

    class Theirs(t.Module):
        forward = Language.forward

        def __init__(self):
            super().__init__()
            self.table, self.head = t.Embedding(4, width), t.Linear(width, 4)
            self.mixers = t.ModuleDict({"a": t.ModuleList([t.Linear(width, width)])})
            self.head.weight, self.gain = self.table.weight, t.Parameter(torch.ones(width, width))
            self.register_buffer("shift", torch.zeros(width))

    ours = Language(context(), width)
    if holder == "table":
        ours.head.weight = ours.table.weight.T
    else:
        ours.table.weight = ours.head.weight.T
    both_ways(torch, ours, Theirs(), tmp_path / "x", TOKENS)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_any_tensors_and_shards(torch, tmp_path, dtype):
    theirs = encoder_layer(torch.nn).to(getattr(torch, dtype))
    shards = {f"{n}.safetensors": {k: x} for n, (k, x) in enumerate(theirs.state_dict().items())}
    for shard, tensors in shards.items():
        pytest.importorskip("safetensors.torch").save_file(tensors, tmp_path / shard)
    places = {name: shard for shard, tensors in shards.items() for name in tensors}
    (index := tmp_path / "m.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    strided = {name: torch.stack([x, -x], -1)[..., 0] for name, x in theirs.named_parameters()}
    for source in (index, strided):
        load(source, ours := context().TransformerBlock(4, 2, 4), layout="torch")
        assert_alike(torch, ours, theirs.float(), SEQUENCES)


def test_plain_means_go_on_from_their_count(torch, tmp_path):
    ours, theirs = context().BatchNorm(4, momentum=None), torch.nn.BatchNorm1d(4, momentum=None)
    theirs(torch.tensor(ROWS))
    load(theirs.state_dict(), ours, layout="torch")
    theirs(torch.tensor(ROWS + 1))
    np.sum(ours(ROWS + 1)).train()
    np.testing.assert_allclose(ours.running_mean, theirs.running_mean, atol=1e-6)
    hand_over(torch, ours, theirs.eval(), tmp_path / "x")
    assert theirs.num_batches_tracked == 2


def test_an_adapter_is_trained_merged_and_handed_back(torch, tmp_path):
    ours, theirs = context(LoRA).TransformerBlock(4, 2, 4), encoder_layer(torch.nn)
    both_ways(torch, ours, theirs, tmp_path / "x", SEQUENCES)
    np.mean(ours(SEQUENCES) ** 2).train()
    for part in ours.models().values():
        if isinstance(part, ours.hp.Dense):
            part.merge()
    hand_over(torch, ours, theirs, tmp_path / "x")
    assert_alike(torch, ours, theirs, SEQUENCES)
