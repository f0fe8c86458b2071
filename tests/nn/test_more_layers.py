"""Pooling, padding, sampling, ranking and margin losses: their edges, ragged batches and bad input."""

import numpy as np
import pytest
from scipy import stats

from dlplugins import ArgumentError, DLPluginsError, ShapeError, grad, load, nn, save
from plugins_contrib import GradientAccumulation
from tests.helpers import context
from tests.sizes.support import assert_shared, assert_trees_close, descent

INF, NAN = np.inf, np.nan
ones = np.ones

# The function, its input, its value, and the gradient of its sum. All are as in PyTorch.
AT_KINKS = [
    (nn.relu6, [0, 6, INF], [0, 6, 6], [0, 0, 0]),
    (nn.hardsigmoid, [-3, 3], [0, 1], [0, 0]),
    (nn.hardswish, [-3, 3], [0, 3], [0, 1]),
    (nn.softshrink, [-0.5, 0.5], [0, 0], [0, 0]),
    (nn.log_sigmoid, [-800, 800], [-800, 0], [1, 0]),
    (nn.normalize, [[0, 0]], [[0, 0]], [[1e12, 1e12]]),
    (lambda x: nn.adaptive_max_pool2d(x, 1), [[[0, 4], [4, 4]]], [[[4]]], [[[0, 1], [0, 0]]]),
    (lambda x: nn.adaptive_avg_pool1d(x, 2), [[INF, 1, 2]], [[INF, 1.5]], [[0.5, 1, 0.5]]),
    (lambda x: nn.margin_ranking_loss(x[:1], x[1:], [1]), [2, 2], 0, [-1, 1]),
    (lambda x: nn.smooth_l1_loss(x, [0, 0], beta=0), [0, 4], 2, [0, 0.5]),
    (lambda var: nn.gaussian_nll_loss([0], [0], var, eps=1), [0], 0, [0.5]),
]


def test_values_and_gradients_at_kinks(hp):
    inputs = [hp.constant(np.array(x, float)) for _, x, *_ in AT_KINKS]
    outputs = [function(x) for (function, *_), x in zip(AT_KINKS, inputs, strict=True)]
    found = hp.predict([(y, grad(y.sum(), x)) for x, y in zip(inputs, outputs, strict=True)])
    for (value, slope), (_, _, expected_value, expected_slope) in zip(found, AT_KINKS, strict=True):
        np.testing.assert_allclose(value, expected_value, atol=1e-12)
        np.testing.assert_allclose(slope, expected_slope, atol=1e-12)


def test_topk_is_a_stable_sort_by_passes_by_blocks_and_by_sorting(hp):
    rng = np.random.default_rng(0)
    calls = [
        (np.array([[-INF, 1, NAN, -INF, 1]]), 5, True),
        (rng.integers(-128, -100, (2, 333)).astype(np.int8), 3, False),
        (rng.integers(9, size=(1, 200)).astype(float), 150, True),
    ]
    found = hp.predict([nn.topk(hp.constant(x), k, largest=is_top) for x, k, is_top in calls])
    for (values, indices), (x, k, is_top) in zip(found, calls, strict=True):
        keys = np.nan_to_num(x.astype(float), nan=INF)
        order = np.argsort(-keys if is_top else keys, stable=True)[:, :k]
        np.testing.assert_array_equal(indices, order, strict=True)
        np.testing.assert_array_equal(values, np.take_along_axis(x, order, 1), strict=True)


def test_wild_places_and_offsets_read_nothing_outside(hp):
    grid = hp.constant(np.array([[[[NAN, 0], [1e30, 0], [0, 0]]]]))
    np.testing.assert_array_equal(
        nn.grid_sample(ones((1, 1, 2, 2)), grid).predict(), [[[[NAN, 0, 1]]]]
    )
    for offsets in ([0, 10**12], [0, -(10**12)], [1, 2]):
        with pytest.raises(ArgumentError, match="`offsets`"):
            nn.embedding_bag([0, 1], hp.constant(ones((2, 2))), offsets).predict()


def test_dropout2d_drops_whole_channels_of_each_row(hp):
    out = nn.dropout2d(hp.constant(ones((40, 50, 2, 3))), 0.2).predict(training=True)
    assert set(out.flat) == {0, 1.25} and not np.ptp(out, (2, 3)).any()
    assert np.mean(out == 0) == pytest.approx(0.2, abs=0.03)
    assert np.ptp(out, 0).all() and np.ptp(out, 1).all()


@pytest.mark.parametrize(("a", "b"), [(-1, 3), (-0.2, 0.1), (7, INF), (-9, -8.9)])
def test_truncated_normal_is_right_even_far_out(a, b):
    drawn = nn.init.truncated_normal(0, 1, a, b)(np.random.default_rng(0), (4000,), (1, 1))
    assert stats.kstest(drawn, stats.truncnorm(a, b).cdf).pvalue > 0.001


def test_a_transposed_convolution_takes_an_output_size():
    model, x = context().ConvTranspose2d(1, 1, 3, 2, 1), ones((1, 1, 4, 4))
    assert model(x, output_size=(8, 7)).shape == model(x, (1, 1, 8, 7)).shape == (1, 1, 8, 7)
    with pytest.raises(ShapeError, match=r"from \(7, 7\) to \(8, 8\)"):
        model(x, (9, 7))


def test_instance_norm_saves_the_statistics_that_it_tracks(tmp_path):
    hp = descent("numpy")
    model, twin = (hp.InstanceNorm(1, affine=True, track_running_stats=True) for _ in range(2))
    model(np.array([[[1.0, 3.0]]])).train()
    save(tmp_path / "norm.safetensors", model)
    load(tmp_path / "norm.safetensors", twin, weights_only=True)
    assert twin.running_mean.get_value() == pytest.approx(0.2)
    assert hp.InstanceNorm(1).parts_by_path() == {}


def test_ragged_batches_share_their_code():
    def build(hp):
        first, table = hp.PReLU(), hp.weight((5, 2), nn.init.normal())

        def step(rng, rows, height, width):
            x = first(rng.normal(size=(rows, 1, height, width)))
            grid, offsets = rng.normal(size=(rows, 1, 2, 2)), np.arange(rows) * 2
            parts = [
                nn.adaptive_avg_pool2d(nn.pad(x, (1, 0), "reflect"), (None, 3)),
                nn.adaptive_max_pool1d(x[:, 0], 2),
                nn.grid_sample(x, grid),
                nn.topk(x, 2).values,
                nn.embedding_bag(rng.integers(5, size=2 * rows + 3), table, offsets),
            ]
            return sum(np.mean(each**2) for each in parts).train()

        return step

    assert_shared(build, [(2, 9, 12), (3, 11, 10), (4, 14, 13), (5, 10, 11)])


LOSSES = {
    "smooth_l1_loss": lambda a, b, y: (a, b),
    "margin_ranking_loss": lambda a, b, y: (a[:, 0], b[:, 0], y),
    "hinge_embedding_loss": lambda a, b, y: (a[:, 0], y),
    "soft_margin_loss": lambda a, b, y: (a[:, 0], y),
    "cosine_embedding_loss": lambda a, b, y: (a, b, y),
    "triplet_margin_loss": lambda a, b, y: (a, b, a * b),
    "multi_margin_loss": lambda a, b, y: (a, y + 1, 2, 1.0, [1.0, 2.0, 3.0]),
    "poisson_nll_loss": lambda a, b, y: (a[:, 0], y + 2, True, True),
    "gaussian_nll_loss": lambda a, b, y: (a, y[:, None] * ones(3), np.exp(b[:, 0])),
}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("name", LOSSES)
def test_unequal_batches_accumulate_to_one_large_one(name, reduction):
    x, y = np.random.default_rng(0).normal(size=(7, 2)), np.array([1, -1, -1, 1, 1, -1, 1])

    def trained(*parts):
        hp = descent("numpy", GradientAccumulation, accumulation_steps=len(parts))
        model = hp.Dense(2, 3)
        for rows in parts:
            operands = LOSSES[name](model(x[rows]), model(x[rows] ** 2), y[rows])
            getattr(nn, name)(*operands, reduction=reduction).train()
        return model.weight.data

    assert_trees_close(trained(slice(2), slice(2, 7)), trained(slice(7)))


IMAGE, TABLE = ones((1, 2, 3, 3)), ones((3, 2))
BAD_CALLS = [
    (lambda hp: hp.Conv2d(1, 1, 3, padding_mode="mirror"), "mirror"),
    (lambda hp: hp.Conv2d(2, 1, 3, padding=3, padding_mode="reflect")(IMAGE), "too short"),
    (lambda hp: hp.Conv3d(1, 1, 1, padding_mode="reflect")(TABLE), "conv3d needs"),
    (lambda hp: hp.ConvTranspose1d(1, 1, 3, padding_mode="reflect"), "zeros"),
    (lambda hp: hp.ConvTranspose2d(3, 1, 3)(IMAGE), r"conv_transpose2d.*\(1, 2, 3, 3\)"),
    (lambda hp: hp.InstanceNorm(3)(IMAGE), "3 channels"),
    (lambda hp: hp.InstanceNorm(2)(ones((4, 2, 1))).predict(), "one value"),
    (lambda hp: hp.PReLU(3)(IMAGE), "each channel"),
    (lambda hp: nn.instance_norm(IMAGE, use_input_stats=False), "running statistics"),
    (lambda hp: nn.instance_norm(IMAGE, ones(2), ones(2)), "cannot move arrays"),
    (lambda hp: nn.adaptive_avg_pool2d(IMAGE, 0), "`output_size`"),
    (lambda hp: nn.adaptive_max_pool1d(ones((1, 0)), 1), "nothing to pool"),
    (lambda hp: nn.pad(IMAGE, (1, 1, 1)), "two widths"),
    (lambda hp: nn.pad(IMAGE, (-2, -2)), "crop"),
    (lambda hp: nn.pad(IMAGE, (1, 1), "edge"), "replicate"),
    (lambda hp: nn.pad(IMAGE, (1, 1), "reflect", 1), "`value`"),
    (lambda hp: nn.interpolate(IMAGE[0], 4, mode="bicubic"), "height, width"),
    (lambda hp: nn.interpolate(IMAGE, 4, mode="area", align_corners=True), "align_corners"),
    (lambda hp: nn.grid_sample(IMAGE, IMAGE), "rows, columns, 2"),
    (lambda hp: nn.grid_sample(IMAGE, IMAGE[..., :2], padding_mode="reflect"), "reflection"),
    (lambda hp: nn.pixel_shuffle(IMAGE, 2), "multiple of 4"),
    (lambda hp: nn.pixel_unshuffle(IMAGE, 2), "by 2"),
    (lambda hp: nn.unfold(IMAGE, 4), "spans 4"),
    (lambda hp: nn.dropout2d(TABLE), "channels"),
    (lambda hp: nn.embedding_bag([0, 1], TABLE), "`offsets`"),
    (lambda hp: nn.embedding_bag([[3]], TABLE), "token 3"),
    (lambda hp: nn.embedding_bag([0], TABLE, [0.0]), "integers"),
    (lambda hp: nn.embedding_bag([[0]], TABLE, per_sample_weights=[[1]]), '"sum"'),
    (lambda hp: nn.linear(ones(3), TABLE), "transpose"),
    (lambda hp: nn.glu(IMAGE), "odd"),
    (lambda hp: nn.hardtanh(IMAGE, 1, 0), "`min_val`"),
    (lambda hp: nn.topk(IMAGE, 4), "4 values"),
    (lambda hp: nn.soft_margin_loss([1, 2], [0, 1]), "1 or -1"),
    (lambda hp: nn.margin_ranking_loss(TABLE, TABLE[0], TABLE), "one shape"),
    (lambda hp: nn.cosine_embedding_loss(TABLE, TABLE, TABLE), "each row"),
    (lambda hp: nn.multi_margin_loss(TABLE, [0, 1, 2]), "label 2"),
    (lambda hp: nn.gaussian_nll_loss(TABLE, TABLE, -1), "negative"),
    (lambda hp: nn.gaussian_nll_loss(TABLE, TABLE, ones(2)), r"`var`.*\(2,\)"),
    (lambda hp: nn.init.truncated_normal(a=2, b=1), "`a` below `b`"),
]


@pytest.mark.parametrize(("call", "words"), BAD_CALLS)
def test_bad_input_gets_an_error_that_names_the_cause(call, words):
    with pytest.raises(DLPluginsError, match=words):
        call(context())
