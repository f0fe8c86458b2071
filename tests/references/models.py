"""The shipped models beside PyTorch's, in values and in the gradients of inputs and weights."""

import numpy as np

from dlplugins import nn
from plugins_contrib import LearningRate, LoRA
from tests.helpers import context
from tests.references.comparison import (
    Comparison,
    mix,
    ours_with_gradients,
    theirs_with_gradients,
)
from tests.references.inputs import Numbers

COMPARISONS = []


def plain(model):
    return [([weight], False) for weight in model.weights().values()]


def transposed(model):
    return [([weight], True) for weight in model.weights().values()]


def compare(subject, label, ours, theirs, *shapes, plugins=(), **settings):
    """Both sides get the same inputs, of `shapes`, and the same weights.

    `theirs(torch)` gives a function from inputs to outputs, and its tensors. `ours(hp)` gives such a
    function and, for each of those tensors, the weights that it stacks and whether they are transposed.
    """

    def our_results(machine):
        hp, numbers = context(*plugins, machine=machine, dtype=np.float64, **settings), Numbers()
        inputs = [hp.constant(numbers.normal(shape)) for shape in shapes]
        forward, layout = ours(hp)
        for weights, flip in layout:
            for weight in weights:
                data = numbers.uniform(weight.shape[::-1] if flip else weight.shape) - 0.5
                weight.data = data.T if flip else data
        outputs, every_weight = forward(*inputs), [w for weights, _ in layout for w in weights]
        found = iter(hp.predict(ours_with_gradients(outputs, inputs + every_weight)))
        results = [next(found) for _ in outputs + inputs]
        for weights, flip in layout:
            results.append(
                np.concatenate([next(found).T if flip else next(found) for _ in weights])
            )
        return {"outputs and gradients": results}

    def their_results(torch):
        numbers = Numbers()
        inputs = [torch.tensor(numbers.normal(shape), requires_grad=True) for shape in shapes]
        forward, tensors = theirs(torch)
        for tensor in (tensors := list(tensors)):
            tensor.data = torch.tensor(numbers.uniform(tensor.shape) - 0.5)
        results = theirs_with_gradients(torch, forward(*inputs), inputs + tensors)
        return {"outputs and gradients": results}

    COMPARISONS.append(Comparison(f"{subject} {label}", our_results, their_results, (subject,)))


def small(name, their_name, arguments, shape):
    def ours(hp):
        model = getattr(hp, name)(*arguments)
        return lambda x: [model(x)], (transposed if name == "Dense" else plain)(model)

    def theirs(torch):
        module = getattr(torch.nn, their_name)(*arguments)
        return lambda x: [module(x)], module.parameters()

    compare(name, arguments, ours, theirs, shape)


small("Dense", "Linear", (4, 3), (2, 5, 4))
small("Dense", "Linear", (4, 3, False), (2, 4))
small("Conv1d", "Conv1d", (4, 6, 3, 2, 1, 2, 2), (2, 4, 7))
small("Conv2d", "Conv2d", (2, 3, (2, 3), 1, 1, 1, 1, False), (2, 2, 4, 4))
small("Conv2d", "Conv2d", (1, 2, (2, 3), 1, "same", 1, 1, True, "reflect"), (1, 1, 3, 4))
small("Conv3d", "Conv3d", (1, 2, 2, 2, (1, 0, 0), 1, 1, False, "circular"), (1, 1, 2, 2, 3))
small("ConvTranspose1d", "ConvTranspose1d", (4, 2, 3, 2, 1, 1, 2, True, 2), (2, 4, 3))
small("ConvTranspose2d", "ConvTranspose2d", (2, 3, 2, 2), (1, 2, 2, 2))
small("PReLU", "PReLU", (3,), (2, 3, 2))
small("InstanceNorm", "InstanceNorm1d", (2, 0.1, 0.1, True), (2, 2, 3))
small("LayerNorm", "LayerNorm", ((3, 4), 0.1), (2, 3, 4))
small("RMSNorm", "RMSNorm", ((3, 4), 0.1), (2, 3, 4))
small("GroupNorm", "GroupNorm", (2, 4), (2, 4, 3))


def our_sequence(hp):
    model = nn.Sequential(hp.Dense(4, 3), nn.tanh, hp.Dense(3, 2))
    return lambda x: [model(x)], transposed(model)


def their_sequence(torch):
    module = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh(), torch.nn.Linear(3, 2))
    return lambda x: [module(x)], module.parameters()


compare("Sequential", "of three parts", our_sequence, their_sequence, (2, 4))

TOKENS = np.array([[0, 4, 2], [2, 2, 4]])


def our_embedding(hp):
    model = hp.Embedding(5, 3, padding_idx=-1)
    padding = hp.constant(model.weight.data[4].copy())
    return lambda: [model(TOKENS), padding + 0 * model.weight[4]], plain(model)


def their_embedding(torch):
    module = torch.nn.Embedding(5, 3, padding_idx=-1)
    padding = module.weight[4].detach().double()
    return lambda: [module(torch.tensor(TOKENS)), padding + 0 * module.weight[4]], [module.weight]


compare(
    "Embedding", "whose padding starts at zero and gets no delta", our_embedding, their_embedding
)


def our_adapter(hp):
    model = hp.Dense(4, 3)
    weights = model.weight, model.bias, model.lora_down, model.lora_up
    return lambda x: [model(x)], [([weight], True) for weight in weights]


def their_adapter(torch):
    """`W x + (alpha / r) B A x` (Hu et al., 2022)."""
    w, a, b = torch.nn.Linear(4, 3), torch.nn.Linear(4, 2, False), torch.nn.Linear(2, 3, False)
    return lambda x: [w(x) + 3 / 2 * b(a(x))], [w.weight, w.bias, a.weight, b.weight]


compare(
    "LoRA", "Dense", our_adapter, their_adapter, (2, 4), plugins=[LoRA], lora_rank=2, lora_alpha=3.0
)


def recurrent(name, lengths=None, **options):
    """With `lengths`, it is given a state too."""
    is_pair = name == "LSTM"
    cells = options.get("num_layers", 1) * (1 + options.get("bidirectional", False))
    states = [(cells, 3, 3)] * (1 + is_pair) if lengths else []

    def packed(state):
        return (state if is_pair else state[0]) if state else None

    def ours(hp):
        model = getattr(hp, name)(2, 3, **options)

        def forward(x, *start):
            outputs, state = model(x, packed(start), lengths)
            return [outputs, *(state if is_pair else [state])]

        return forward, transposed(model)

    def theirs(torch):
        module, rnn = getattr(torch.nn, name)(2, 3, batch_first=True, **options), torch.nn.utils.rnn

        def forward(x, *start):
            rows = rnn.pack_padded_sequence(x, lengths or [4] * 3, True, enforce_sorted=False)
            outputs, state = module(rows, packed(start))
            return [rnn.pad_packed_sequence(outputs, True)[0], *(state if is_pair else [state])]

        return forward, module.parameters()

    compare(name, options, ours, theirs, (3, 4, 2), *states)


recurrent("RNN")
recurrent("RNN", [2, 4, 1], nonlinearity="relu", bias=False, num_layers=2)
recurrent("GRU", num_layers=2)
recurrent("GRU", [2, 4, 1], bidirectional=True)
recurrent("LSTM")
recurrent("LSTM", [2, 4, 1], num_layers=2, bidirectional=True)

REAL = np.array([[True, True, True], [True, True, False]])


def attention_layout(model):
    """PyTorch stacks the three projections."""
    parts = model.query, model.key, model.value
    stacked = [([part.weight for part in parts], True), ([part.bias for part in parts], False)]
    return stacked + transposed(model.output)


def our_attention(hp):
    model = hp.MultiHeadAttention(4, 2)
    return lambda *qkv: [model(*qkv, REAL[:, None, None, :])], attention_layout(model)


def their_attention(torch):
    module = torch.nn.MultiheadAttention(4, 2, batch_first=True)
    return lambda *qkv: [module(*qkv, torch.tensor(~REAL))[0]], module.parameters()


compare(
    "MultiHeadAttention",
    "across sequences, with padding",
    our_attention,
    their_attention,
    *((2, 2, 4), (2, 3, 4), (2, 3, 4)),
)


def our_block(hp):
    model = hp.TransformerBlock(4, 2, hidden=6, causal=True)
    layout = attention_layout(model.attention)
    layout += transposed(model.expand) + transposed(model.contract)
    layout += plain(model.attention_norm) + plain(model.feed_norm)
    return lambda x: [model(x, REAL[:, None, None, :])], layout


def their_block(torch):
    module = torch.nn.TransformerEncoderLayer(
        4, 2, 6, 0.0, "gelu", batch_first=True, norm_first=True
    )
    masks = torch.tensor(~np.tri(3, dtype=bool)), torch.tensor(~REAL)
    return lambda x: [module(x, *masks)], module.parameters()


compare("TransformerBlock", "with padding and a causal mask", our_block, their_block, (2, 3, 4))


def batch_norm(their_name, shape, momentum, **options):
    """Four steps of training, and then a prediction by the statistics that they left."""
    name, batches = their_name[:-2], 2 + 3 * Numbers().normal((4, *shape))

    def ours(machine):
        hp = context(LearningRate, learning_rate=0.1, machine=machine, dtype=float)
        model = getattr(hp, name)(3, momentum=momentum, **options)
        losses = [np.sum(model(x) * mix(shape)).train() for x in batches]
        return {
            "losses": [np.array(losses)],
            "statistics": hp.predict(
                [hp.constant(model.running_mean), hp.constant(model.running_var)]
            ),
            "prediction": [model(batches[-1]).predict()],
        }

    def theirs(torch):
        module = getattr(torch.nn, their_name)(3, momentum=momentum, **options).double()
        optimizer, losses = torch.optim.SGD(module.parameters(), 0.1), []
        for x in torch.tensor(batches):
            loss = (module(x) * torch.tensor(mix(shape))).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return {
            "losses": [np.array(losses)],
            "statistics": [module.running_mean.numpy(), module.running_var.numpy()],
            "prediction": [module.eval()(x).detach().numpy()],
        }

    COMPARISONS.append(Comparison(f"{name} {shape} {momentum}", ours, theirs, (name,)))


batch_norm("BatchNorm1d", (5, 3), 0.3)
batch_norm("BatchNorm1d", (2, 3, 4), None)
batch_norm("BatchNorm2d", (2, 3, 2, 4), 0.3)
batch_norm("InstanceNorm1d", (2, 3, 4), 0.3, affine=True, track_running_stats=True)
