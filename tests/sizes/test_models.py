"""One compiled step serves a model's batches of every size."""

import numpy as np
import pytest

from dlplugins import grad, nn, operation, symbolic
from plugins_contrib import GradientAccumulation, SharpnessAware
from tests.plugins.test_instances import Wave, waves
from tests.sizes.support import (
    SIZES,
    Tagger,
    assert_shared,
    assert_trees_close,
    descent,
    has_shared_code,
    never_interpreted,
    sentences,
)

IMAGES = [(2, 9, 12), (3, 11, 10), (4, 14, 13), (2, 10, 15), (5, 12, 12), (3, 13, 9)]


def transformer(hp):
    table, block = hp.Embedding(9, 4), hp.TransformerBlock(4, 2, 8, dropout=0.1, causal=True)

    def step(rng, rows, length):
        tokens = rng.integers(9, size=(rows, length))
        mask = np.arange(length - 1) < rng.integers(1, length, (rows, 1, 1, 1))
        logits = block(table(tokens)[:, :-1], mask) @ table.weight.T
        return nn.cross_entropy(logits.reshape(-1, 9), tokens[:, 1:].ravel()).train()

    return step


def recurrent(hp, cell):
    def step(rng, rows, length):
        lengths = rng.integers(1, length + 1, rows)
        outputs, state = cell(rng.normal(size=(rows, length, 2)), lengths=lengths)
        return np.mean(outputs**2).train(aux=state)

    return step


def graph_network(hp):
    message, head = hp.Dense(3, 3), hp.Dense(3, 1)

    def step(rng, nodes, edges):
        x, (source, target) = rng.normal(size=(nodes, 3)), rng.integers(nodes, size=(2, edges))
        h = np.tanh(message(x))
        return np.mean(head(np.zeros_like(h).at[target].add(h[source]) + h) ** 2).train()

    return step


def ctc(hp):
    head = hp.Dense(2, 4)

    def step(rng, rows, length):
        scores = nn.log_softmax(head(rng.normal(size=(rows, length + 2, 2))))
        labels = rng.integers(1, 4, (rows, length // 2))
        lengths = rng.integers(length + 1, length + 3, rows), rng.integers(1, 3, rows)
        return nn.ctc_loss(scores, labels, *lengths).train()

    return step


@pytest.mark.parametrize(
    "build",
    [
        transformer,
        pytest.param(lambda hp: recurrent(hp, hp.LSTM(2, 3)), id="lstm"),
        pytest.param(lambda hp: recurrent(hp, hp.GRU(2, 3, bidirectional=True)), id="gru"),
        graph_network,
        ctc,
    ],
)
def test_sequences_and_graphs(build):
    assert_shared(build)


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_images_through_strides_pooling_and_batch_norm(ceil_mode):
    def build(hp):
        conv, norm, head = hp.Conv2d(1, 2, 3, 2, 1), hp.BatchNorm(2), hp.Dense(2, 3)

        def step(rng, rows, *size):
            x = np.tanh(norm(conv(rng.normal(size=(rows, 1, *size)))))
            x = nn.avg_pool2d(nn.max_pool2d(x, 2, 1), 3, 2, 1, ceil_mode)
            loss = nn.cross_entropy(head(nn.global_avg_pool(x)), rng.integers(3, size=rows))
            return loss.train(), norm.running_var

        return step

    assert_shared(build, IMAGES, most=3)


def test_a_u_net():
    def build(hp):
        down, up = hp.Conv2d(1, 2, 3, padding=1), hp.Conv2d(4, 1, 1)

        def step(rng, rows, height, width):
            x = rng.normal(size=(rows, 1, height * 2 - 14, width * 2 - 14))
            skip = np.tanh(down(x))
            coarse = nn.interpolate(nn.max_pool2d(skip, 2), scale_factor=2)
            return nn.mse_loss(up(np.concatenate([skip, coarse], 1)), x).train()

        return step

    assert_shared(build, IMAGES, most=3)


@pytest.mark.parametrize(
    "sizes",
    [
        SIZES,
        [(16, 17), (17, 18), (19, 16)],
    ],
    ids=["small", "medium"],
)
def test_a_sparse_update_touches_only_its_rows(sizes):
    def build(hp):
        table = hp.Embedding(9000, 8)
        return lambda rng, *size: (
            np.tanh(table(rng.choice([0, 7, 8, 8999], size))).sum().train(),
            table.weight.data,
        )

    hp = assert_shared(build, sizes)
    families = hp.executor.cache.families.values()
    assert {len(each.made.traced.in_place) for x in families for each in x.variants.all} == {1}


def with_rule(is_opaque):
    doubled = operation(opaque=is_opaque)(lambda x: np.sin(x))
    return doubled.backward(lambda delta, out, x: 2 * delta * np.cos(x))


plain, ruled, opaque = operation(lambda x: np.sin(x).sum(1)), with_rule(False), with_rule(True)

LOSSES = {
    "shifts": lambda y, w: np.mean((y[:, 1:] - y[:, :-1]) ** 2) + y[:, -1].sum(),
    "not scalar": lambda y, w: np.tanh(y),
    "operation": lambda y, w: plain(y).mean(),
    "operation with a rule": lambda y, w: ruled(y).mean(),
    "opaque operation": lambda y, w: opaque(y).mean(),
    "grad": lambda y, w: np.sum(grad(np.tanh(y).mean(), w) ** 2),
    "sort": lambda y, w: np.sort(y)[:, 0].sum(),
    "diagonal": lambda y, w: np.diagonal(y @ y.T).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses_with_aux(name):
    def build(hp):
        w = hp.NDArrayWeight([0.5, -1.0])

        def step(rng, *size):
            y = rng.normal(size=(*size, 2)) @ w
            return LOSSES[name](y, w).train(aux={"best": y.argmax(1)}), w.data

        return step

    assert_shared(build)


def test_sizes_whose_relation_is_not_found_get_code_of_their_own():
    def slopes(machine):
        hp, rng = descent(machine), np.random.default_rng(0)
        inputs = [hp.constant(rng.normal(size=(1, 1, width))) for width in (11, 13, 14, 15)]
        pooled = [nn.max_pool1d(x, 3, 2, 1, ceil_mode=True) for x in inputs]
        return [grad(np.sum(y**2), x).predict() for x, y in zip(inputs, pooled, strict=True)]

    expected = slopes("numpy")
    with never_interpreted():
        assert_trees_close(slopes("native"), expected)


def test_a_fusible_instance():
    def build(hp):
        w = hp.DoubleWeight(0.5)
        return lambda rng, *size: np.mean(hp.Layer(Wave(*w * rng.normal(size=(2, *size))))).train()

    assert_shared(build, plugins=[waves(True)])


def tagging(hp):
    model = Tagger(hp)

    def step(rng, *size):
        tokens, labels = sentences(rng, *size)
        return nn.cross_entropy(model(tokens), labels).train()

    return step


@pytest.mark.parametrize(
    ("plugin", "settings"),
    [(GradientAccumulation, {"accumulation_steps": 2}), (SharpnessAware, {})],
)
def test_plugins_that_take_over_a_step_share_its_gradients(plugin, settings):
    sizes = [(rows + more, length) for more in (0, 3, 7) for rows, length in SIZES]
    hp = assert_shared(tagging, sizes, 3, [plugin], is_whole=False, machine="auto", **settings)
    assert has_shared_code(hp)


def test_they_share_them_on_the_native_machine_too():
    def build(hp):
        w = hp.DoubleWeight(0.5)
        return lambda rng, *size: np.sin(w * rng.normal(size=size)).mean().train()

    assert_shared(build, SIZES, 4, [SharpnessAware], is_whole=False)


def test_predictions():
    def build(hp):
        model = Tagger(hp)
        return lambda rng, *size: model(sentences(rng, *size)[0]).predict()

    assert_shared(build)


def test_compiled_functions():
    def build(hp):
        model = Tagger(hp)
        step = symbolic(lambda x, y: nn.cross_entropy(model(x), y).train()).compile()
        return lambda rng, *size: step(*sentences(rng, *size))

    assert_shared(build, SIZES * 2)


def test_fit_on_lists_of_batches():
    def build(hp):
        trainer = hp.Trainer(Tagger(hp), nn.cross_entropy)

        def fit(rng):
            batches = [sentences(rng, *size) for size in SIZES]
            trainer.fit(batches, 2, progress=False)
            return [weight.data for weight in trainer.model.weights().values()]

        return fit

    assert_shared(build, [()], most=3)
