"""Functions and models against PyTorch, in values and gradients."""

import numpy as np
import pytest

from dlplugins import nn, vjp
from plugins_contrib import LearningRate
from tests.helpers import context
from tests.nn.cases import FAMILIES

torch = pytest.importorskip("torch")


def mix(shape):
    return np.cos(np.arange(np.prod(shape, dtype=int))).reshape(shape)


def ours_with_gradients(outputs, inputs):
    return [*outputs, *vjp(outputs, inputs, [mix(each.shape) for each in outputs])]


def theirs_with_gradients(outputs, inputs):
    deltas = [torch.tensor(mix(each.shape)) for each in outputs]
    return [x.detach().numpy() for x in (*outputs, *torch.autograd.grad(outputs, inputs, deltas))]


def assert_all_close(found, expected, name=""):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-8, 1e-8, err_msg=name, strict=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_functions_match(hp, family):
    layers, expected = {}, {}
    for at, (_, ours, theirs, arrays) in enumerate(FAMILIES[family]):
        inputs = [hp.constant(x) for x in arrays]
        tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
        layers[at] = ours_with_gradients([ours(*inputs)], [x for x in inputs if x.dtype == float])
        expected[at] = theirs_with_gradients(
            [theirs(torch, *tensors)], [x for x in tensors if x.requires_grad]
        )
    for at, found in hp.predict(layers).items():
        name, ours, _, arrays = FAMILIES[family][at]
        assert_all_close(found, expected[at], name)
        assert_all_close([ours(*arrays)], expected[at][:1], f"{name}, on arrays")


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_interpolate_picks_the_same_places_at_any_size(mode):
    resizings = [{"size": n} for n in range(1, 50)] + [{"scale_factor": s} for s in (1.1, 1.7, 2.1)]
    for length in (2, 6, 7, 14, 26):
        x = np.arange(length, dtype=np.float32)[None, None]
        for options in resizings:
            expected = torch.nn.functional.interpolate(torch.tensor(x), mode=mode, **options)
            found = nn.interpolate(x, mode=mode, **options)
            np.testing.assert_allclose(
                found, expected.numpy(), 0, 1e-4, err_msg=f"{length} {options}"
            )


@pytest.mark.parametrize("space", [(5, 7), (32, 32), (32, 33), (90, 70), (3, 5, 7)])
def test_nearest_picks_the_same_pixels_at_fractional_scales(space):
    x = np.arange(2 * np.prod(space), dtype=np.float32).reshape(1, 2, *space)
    for scale in (0.7, 1.01, 1.1, 1.5, 2.01, 2.1, (3.0, 1.15, 2.05)[: len(space)]):
        expected = torch.nn.functional.interpolate(torch.tensor(x), scale_factor=scale)
        np.testing.assert_array_equal(nn.interpolate(x, scale_factor=scale), expected.numpy())


def test_attention_starts_from_the_same_distributions():
    ours, theirs = context().MultiHeadAttention(128, 2), torch.nn.MultiheadAttention(128, 2)
    pairs = [(ours.key, theirs.in_proj_weight), (ours.output, theirs.out_proj.weight)]
    for dense, tensor in pairs:
        assert dense.weight.data.max() == pytest.approx(tensor.max().item(), rel=0.01)


@pytest.fixture
def hp(machine):
    return context(machine=machine, dtype=np.float64)


def assert_models_match(hp, ours, theirs, pairs, x):
    """`pairs` holds each weight, its tensor, and whether one is the other's transpose."""
    for weight, tensor, is_transposed in pairs:
        weight.data = tensor.detach().numpy().T if is_transposed else tensor.detach().numpy()
    layer, given = hp.constant(x), torch.tensor(x, requires_grad=True)
    weights, tensors, transposed = zip(*pairs, strict=True)
    found = hp.predict(ours_with_gradients(ours(layer), [layer, *weights]))
    for at, is_transposed in enumerate(transposed, len(found) - len(pairs)):
        found[at] = found[at].T if is_transposed else found[at]
    assert_all_close(found, theirs_with_gradients(theirs(given), [given, *tensors]))


def paired(model, module, transposed=False):
    both = zip(model.weights().values(), module.parameters(), strict=True)
    return [(weight, tensor, transposed) for weight, tensor in both]


@pytest.mark.parametrize(
    ("name", "their_name", "arguments", "shape"),
    [
        ("Dense", "Linear", (4, 3), (2, 5, 4)),
        ("Conv1d", "Conv1d", (4, 6, 3, 2, 1, 2, 2), (2, 4, 7)),
        ("Conv2d", "Conv2d", (2, 3, (2, 3), 1, 1, 1, 1, False), (2, 2, 4, 4)),
        ("LayerNorm", "LayerNorm", ((3, 4), 0.1), (2, 3, 4)),
        ("GroupNorm", "GroupNorm", (2, 4), (2, 4, 3)),
    ],
)
def test_small_models_match(hp, name, their_name, arguments, shape):
    model, module = (
        getattr(hp, name)(*arguments),
        getattr(torch.nn, their_name)(*arguments).double(),
    )
    pairs = paired(model, module, name == "Dense")
    assert_models_match(hp, lambda x: [model(x)], lambda x: [module(x)], pairs, mix(shape))


def test_embedding_matches_and_its_padding_gets_no_delta(hp):
    model, tokens = hp.Embedding(5, 3, padding_idx=-1), np.array([[0, 4, 2], [2, 2, 4]])
    table = torch.tensor(model.weight.data, requires_grad=True)
    theirs = torch.nn.functional.embedding(torch.tensor(tokens), table, padding_idx=-1)
    found = hp.predict(ours_with_gradients([model(tokens)], [model.weight]))
    assert_all_close(found, theirs_with_gradients([theirs], [table]))
    assert not model.weight.data[4].any()


@pytest.mark.parametrize(
    ("name", "options", "has_state", "lengths"),
    [
        ("RNN", {}, False, None),
        ("RNN", {"nonlinearity": "relu", "bias": False, "num_layers": 2}, True, [2, 4, 1]),
        ("GRU", {"num_layers": 2}, False, None),
        ("GRU", {"bidirectional": True}, True, [2, 4, 1]),
        ("LSTM", {}, False, None),
        ("LSTM", {"num_layers": 2, "bidirectional": True}, True, [2, 4, 1]),
    ],
    ids=str,
)
def test_recurrent_models_match(hp, name, options, has_state, lengths):
    model, rnn = getattr(hp, name)(2, 3, **options), torch.nn.utils.rnn
    module = getattr(torch.nn, name)(2, 3, batch_first=True, **options).double()
    h, is_pair = mix((len(model.cells), 3, 3)), name == "LSTM"

    def start(convert):
        return ((convert(h), convert(h * h)) if is_pair else convert(h)) if has_state else None

    def ours(x):
        outputs, state = model(x, start(np.array), lengths)
        return [outputs, *(state if is_pair else [state])]

    def theirs(x):
        packed = rnn.pack_padded_sequence(x, lengths or [4] * 3, True, enforce_sorted=False)
        outputs, state = module(packed, start(torch.tensor))
        return [rnn.pad_packed_sequence(outputs, True)[0], *(state if is_pair else [state])]

    assert_models_match(hp, ours, theirs, paired(model, module, True), mix((3, 4, 2)))


def test_a_transformer_block_matches_with_padding_and_a_causal_mask(hp):
    model = hp.TransformerBlock(4, 2, hidden=6, causal=True)
    module = torch.nn.TransformerEncoderLayer(
        4, 2, 6, 0.0, "gelu", batch_first=True, norm_first=True, dtype=torch.float64
    )
    ours, theirs = model.attention, module.self_attn
    for at, dense in enumerate((ours.query, ours.key, ours.value)):
        dense.weight.data = theirs.in_proj_weight.detach().numpy()[4 * at : 4 * at + 4].T
        dense.bias.data = np.zeros(4)
    pairs = [
        *paired(ours.output, theirs.out_proj, True),
        *paired(model.attention_norm, module.norm1),
        *paired(model.feed_norm, module.norm2),
        *paired(model.expand, module.linear1, True),
        *paired(model.contract, module.linear2, True),
    ]
    real = np.array([[True, True, True], [True, True, False]])
    assert_models_match(
        hp,
        lambda x: [model(x, real[:, None, None, :])],
        lambda x: [module(x, torch.tensor(~np.tri(3, dtype=bool)), torch.tensor(~real))],
        pairs,
        mix((2, 3, 4)),
    )


@pytest.mark.parametrize(
    ("name", "shape"), [("BatchNorm1d", (5, 3)), ("BatchNorm2d", (2, 3, 2, 4))]
)
def test_batch_norm_trains_and_keeps_statistics_alike(machine, name, shape):
    hp = context(LearningRate, learning_rate=0.1, machine=machine, dtype=float)
    model, module = hp.BatchNorm(3, momentum=0.3), getattr(torch.nn, name)(3, momentum=0.3).double()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for x in np.random.default_rng(0).normal(2, 3, (4, *shape)):
        expected = (module(torch.tensor(x)) * torch.tensor(mix(shape))).sum()
        assert np.sum(model(x) * mix(shape)).train() == pytest.approx(expected.item())
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()
    expected = module.running_mean, module.running_var, module.eval()(torch.tensor(x))
    found = model.running_mean, model.running_var, model(x).predict()
    assert_all_close(found, [each.detach().numpy() for each in expected])
