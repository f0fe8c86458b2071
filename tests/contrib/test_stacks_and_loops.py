"""Matrix optimizers treat a stack as its members, and K-FAC a loop as its turns written out."""

import numpy as np
import pytest

import plugins_contrib as contrib
from dlplugins import (
    UnsupportedError,
    cond,
    grad,
    load,
    nn,
    operation,
    recompute,
    save,
    scan,
    substitute,
    vmap,
    while_loop,
)
from tests.contrib.test_preconditioners import kfac
from tests.helpers import context

NAMES = ["Muon", "Shampoo", "SOAP", "KFAC"]
RNG = np.random.default_rng(0)
START, BATCHES = RNG.normal(size=(3, 3)) / 2, RNG.normal(size=(3, 4, 5, 3))
OPTIONS = {"learning_rate": 0.05, "dtype": np.float64}


def optimizer(name, machine="numpy"):
    periods = {} if name == "Muon" else {"precondition_every": 2}
    return context(getattr(contrib, name), machine=machine, **OPTIONS, **periods)


def turns(w, xs):
    """Each turn adds its own batch."""
    return scan(lambda h, x: (np.tanh((h + x) @ w), None), np.zeros((5, 3)), xs)[0]


def carried(w, xs):
    def turn(carry):
        at, h, w, xs = carry
        return at + 1, np.tanh((h + xs[at]) @ w), w, xs

    return while_loop(lambda x: x[0] < 4, turn, (0, np.zeros((5, 3)), w, xs), max_steps=6)[1]


def branching(w, xs):
    def turn(h, item):
        x, is_taken = item
        return cond(is_taken, lambda: np.tanh((h + x) @ w), lambda: h), None

    return scan(turn, np.zeros((5, 3)), (np.repeat(xs, 2, 0), np.arange(8) % 2 == 0))[0]


def written_out(w, xs, layer=lambda x, w: x @ w):
    h = np.zeros((5, 3))
    for x in xs:
        h = np.tanh(layer(h + x, w))
    return h


SPELLINGS = {
    "scan": turns,
    "while_loop": carried,
    "cond": branching,
    "vmap": lambda w, xs: vmap(
        lambda rows: scan(lambda h, x: (np.tanh((h + x) @ w), None), np.zeros(3), rows)[0], 1
    )(xs),
    "recompute": lambda w, xs: written_out(w, xs, recompute(lambda x, w: x @ w)),
    "einsum": lambda w, xs: written_out(w, xs, lambda x, w: np.einsum("io,bi->bo", w, x)),
    "linear": lambda w, xs: written_out(w, xs, lambda x, w: nn.linear(x, w.T)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_kfac_matches_numpy_through_time(machine, spelling):
    def passes():
        for xs in BATCHES:
            states, deltas = [np.zeros((5, 3))], []
            for x in xs:
                states.append(np.tanh((states[-1] + x) @ expected))
            delta = np.cos(states[-1])
            for h in states[:0:-1]:
                deltas.insert(0, delta * (1 - h * h))
                delta = deltas[0] @ expected.T
            x, d = np.concatenate(xs + states[:-1]), np.concatenate(deltas)
            yield x, d, x.T @ d

    expected = START.copy()
    for direction in kfac(passes()):
        expected -= 0.05 * direction
    options = {"weight_decay": 0.0, "precondition_every": 3, "machine": machine}
    w = context(contrib.KFAC, **OPTIONS, **options).NDArrayWeight(START)
    for xs in BATCHES:
        np.sin(SPELLINGS[spelling](w, xs)).sum().train()
    np.testing.assert_allclose(w.data, expected, atol=1e-9)


def test_kfac_serves_a_recurrent_model():
    model, hp = optimizer("KFAC").RNN(3, 3, bias=False), optimizer("KFAC")
    own = list(model.weights().values())
    of_input, of_hidden = (hp.NDArrayWeight(weight.data) for weight in own)
    for xs in BATCHES:
        np.sin(model(xs.swapaxes(0, 1))[1]).sum().train()
        h = np.zeros((5, 3))
        for x in xs:
            h = np.tanh(x @ of_input + h @ of_hidden)
        np.sin(h).sum().train()
    np.testing.assert_allclose([w.data for w in own], [of_input.data, of_hidden.data], atol=1e-9)


@operation
def own_product(x, w):
    return x @ w


own_product.backward(lambda delta, out, x, w: (delta @ w.T, x.T @ delta))


@pytest.mark.parametrize(
    ("start", "layer", "reason"),
    [
        (START + 1j, lambda x, w: abs(x @ w), "complex"),
        (START, lambda x, w: abs((x + 1j) @ w), "complex"),
        (START, own_product, "own_product"),
        (np.stack([START, START]), lambda x, w: x @ w[1], "indexing"),
    ],
)
def test_kfac_refuses_a_layer_that_it_cannot_see(start, layer, reason):
    hp = optimizer("KFAC")
    w = hp.NDArrayWeight(start, name="w")
    with pytest.raises(UnsupportedError, match=rf"`w`: .*{reason}.*without=\[KFAC\]"):
        layer(BATCHES[0, 0], w).sum().train()
    hp.group(w, without=[contrib.KFAC])
    layer(BATCHES[0, 0], w).sum().train()


def network(hp):
    table, conv, head = hp.Embedding(5, 2), hp.Conv1d(2, 3, 2), hp.Dense(3, 2)
    tokens = np.random.default_rng(1).integers(5, size=(6, 4))
    loss = np.sin(head(np.tanh(conv(table(tokens).mT)).mean(-1))).sum()
    return loss, list(nn.Sequential(table, conv, head).weights().values())


@pytest.mark.parametrize("name", NAMES)
def test_an_ensemble_trains_as_its_members_would(machine, name):
    alone = optimizer(name)
    members = [network(alone) for _ in range(2)]
    hp = optimizer(name, machine)
    loss, weights = network(hp)
    columns = list(zip(*(own for _, own in members), strict=True))
    axes = [0, 2, 0, 1, 0]
    stacks = [
        hp.NDArrayWeight(np.stack([w.data for w in x], at))
        for x, at in zip(columns, axes, strict=True)
    ]
    whole = vmap(lambda *own: substitute(loss, dict(zip(weights, own, strict=True))), axes)(*stacks)
    for _ in range(3):
        whole.train()
        for each, _ in members:
            each.train()
    for stack, column, at in zip(stacks, columns, axes, strict=True):
        np.testing.assert_allclose(stack.data, np.stack([w.data for w in column], at), atol=1e-7)


def by_layers(w, x):
    return scan(lambda h, own: (np.tanh(h @ own), None), x, w)[0]


def layer_by_layer(ws, x):
    for at in range(len(ws)):
        x = np.tanh(x @ ws[at])
    return x


def side_by_side(ws, x):
    return np.stack([x @ w for w in ws])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("stacked", "apart"),
    [
        (by_layers, layer_by_layer),
        (lambda w, x: x @ w, side_by_side),
        (lambda w, x: vmap(vmap(lambda own: x @ own))(w[None]), side_by_side),
    ],
)
def test_other_ways_to_stack(name, stacked, apart):
    hp, starts = optimizer(name), np.stack([START, START.T])
    stack, members = hp.NDArrayWeight(starts), [hp.NDArrayWeight(x) for x in starts]
    for x in BATCHES[:, 0]:
        (np.sin(stacked(stack, x)).sum() + np.sum(stack**2)).train()
        (np.sin(apart(members, x)).sum() + sum(np.sum(w**2) for w in members)).train()
    np.testing.assert_allclose(stack.data, [w.data for w in members], atol=1e-7)


def test_a_stack_in_doubt_is_refused_until_its_axes_are_given():
    hp, x = optimizer("Muon"), BATCHES[0, 0]
    w, bias = hp.NDArrayWeight(np.stack([START] * 2)), hp.NDArrayWeight(START[:2], name="bias")
    loss = np.sin(x @ w + bias[:, None]).sum()
    with pytest.raises(UnsupportedError, match=r"`bias` .* stacks of 2 .*member_axes=\(0,\)"):
        loss.train()
    hp.group(bias, member_axes=(0,))
    slope = grad(loss, bias).predict()
    loss.train()
    np.testing.assert_allclose(bias.data, START[:2] - 0.05 * slope)

    matrix = hp.NDArrayWeight(START)
    with pytest.raises(UnsupportedError, match="in one place"):
        ((x @ matrix).sum() + vmap(np.linalg.norm)(matrix).sum()).train()
    with pytest.raises(UnsupportedError, match="no loss"):
        hp.update({matrix: START})
    (x @ matrix).sum().train()
    hp.update({matrix: START})


def test_a_stack_resumes(tmp_path):
    def started():
        hp = optimizer("Shampoo")
        model = nn.Sequential(hp.Dense(3, 3))
        model.stack = hp.NDArrayWeight(np.stack([START, START.T]))
        return model

    def step(model, x):
        np.sin(by_layers(model.stack, x)).sum().train()

    step(first := started(), BATCHES[0, 0])
    save(tmp_path / "m", first)
    load(tmp_path / "m", second := started())
    for model in (first, second):
        step(model, BATCHES[1, 0])
    assert np.array_equal(first.stack.data, second.stack.data)
