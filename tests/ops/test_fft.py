"""`np.fft` and `nn.stft`: values, derivatives, and what the compiler makes of them."""

import os

import numpy as np
import pytest

from dlplugins import ArgumentError, ShapeError, grad, nn, vmap
from dlplugins.backends.cpu.plan import Plan
from dlplugins.compiler.simplify import simplify
from dlplugins.graph.cell import Cell
from dlplugins.graph.program import flatten
from dlplugins.ops.complex_parts import real_view
from dlplugins.testing import check_gradients
from tests.helpers import context, natively
from tests.ops.test_complex import assert_alike, on_both_machines

fft = np.fft


def signals(shape, dtype=np.float64):
    x, y = np.random.default_rng(0).normal(size=(2, *shape)).astype(dtype)
    return x, x + 1j * y


def every_form(x, z):
    return [
        *(fft.fft(x), fft.fft(z, 3, 0), fft.ifft(z, 7, norm="ortho"), fft.ifft(x, axis=1)),
        *(
            fft.rfft(x),
            fft.rfft(x, 8, 1, "forward"),
            fft.irfft(z),
            fft.irfft(z, 5),
            fft.irfft(x, 12),
        ),
        *(fft.hfft(z), fft.hfft(z, 7, norm="forward"), fft.ihfft(x), fft.ihfft(x, 6, 0, "ortho")),
        *(fft.fft2(z), fft.ifft2(z, (2, 6)), fft.rfft2(x, axes=(2, 0)), fft.irfft2(z, (3, 7))),
        *(fft.fftn(x), fft.ifftn(z, (-1, 3), (0, 1)), fft.rfftn(x, norm="ortho"), fft.irfftn(z)),
        *(fft.fftshift(z), fft.ifftshift(x, -1), fft.fftshift(x, (0, 2))),
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_form_is_numpys(dtype):
    hp, arrays = context(), signals((2, 4, 5), dtype)
    for found in on_both_machines(hp, every_form(*map(hp.constant, arrays))):
        assert_alike(found, every_form(*arrays), 50 * np.finfo(dtype).eps)


def test_vmap_is_a_loop():
    hp, (x, z) = context(), signals((2, 2, 4, 5))
    rows = zip(*map(every_form, x, z), strict=True)
    found = hp.predict(vmap(every_form)(hp.constant(x), hp.constant(z)))
    assert_alike(found, list(map(np.stack, rows)), 1e-13)


def test_derivatives_match_finite_differences_to_second_order():
    check_gradients(every_form, *signals((2, 4, 5)))


@pytest.mark.parametrize(
    ("length", "dtype"),
    [(1, "f8"), (2, "f4"), (97, "f8"), (210, "f8"), (514, "f8"), (1009, "f4"), (6000, "f4")],
)
def test_each_algorithm_is_accurate_to_rounding(length, dtype):
    def forms(x, z):
        return [fft.rfft(x), fft.ifft(z.T, axis=0), fft.irfft(z, length)]

    hp, arrays = context(), signals((2, length), dtype)
    layers = forms(*map(hp.constant, arrays))
    assert not Plan(flatten(layers).program).callbacks
    exact = forms(*(x.astype(np.promote_types(x.dtype, float)) for x in arrays))
    for found, expected in zip(natively(hp, layers), exact, strict=True):
        assert np.linalg.norm(found - expected) <= 4 * np.finfo(dtype).eps * np.linalg.norm(
            expected
        )


@pytest.mark.parametrize(
    "padded",
    [
        lambda z, like: z,
        lambda z, like: np.pad(z, [(0, 0), (0, 0), (0, 124)]),
        lambda z, like: np.zeros_like(like).at[..., :5].set(z),
        lambda z, like: np.concatenate([z, np.zeros_like(like[..., 5:])], -1),
    ],
)
def test_only_the_frequencies_that_are_kept_are_computed(padded):
    hp = context()
    x, w = hp.NDArrayWeight(signals((3, 4, 256))[0]), hp.NDArrayWeight(signals((5,))[1])
    spectrum = fft.rfft(x)
    out = fft.irfft(padded(spectrum[..., :5] * w, spectrum), 256)
    layers = [out, *grad(np.sum(out * out), [x, w])]
    assert_alike(*on_both_machines(hp, layers), 1e-12)
    assert Plan(flatten(layers).program).work < 150 * x.size  # Whole, it takes 400 for each.


def test_a_spectrum_that_is_also_used_elsewhere_stays_right():
    hp = context()
    x = hp.NDArrayWeight(signals((2, 6, 8))[0])
    one, other = fft.rfft2(x), fft.fft(x * x)
    corners = (
        np.zeros_like(one).at[:, :2, :3].set(one[:, :2, :3]).at[:, -2:, :3].set(one[:, -2:, :3])
    )
    layers = [
        fft.irfft2(corners),
        other[:1, :, 1:4:2],
        (other * x[0, 0])[..., 5],
        other[:, 3::-1, 0],
    ]
    layers.append(grad(sum(np.sum(abs(layer) ** 2) for layer in layers), x))
    assert_alike(*on_both_machines(hp, layers), 1e-11)


def random_step(rng, a):
    axis, n = int(rng.integers(3)), int(rng.integers(1, 9))
    ends = [int(rng.integers(1, extent + 1)) for extent in a.shape]
    kinds = rng.choice(5, 3, p=[0.4, 0.3, 0.1, 0.1, 0.1])
    key = tuple(
        np.s_[:, :end, end - 1 :, end - 1 :: -1, :end:2][at]
        for end, at in zip(ends, kinds, strict=True)
    )
    steps = [
        lambda: fft.fft(a, n, axis),
        lambda: fft.irfft(a, n, axis),
        lambda: fft.rfft2(a.real),
        lambda: a[key],
        lambda: np.pad(a, rng.integers(0, [2, 3], (3, 2))),
        lambda: np.zeros_like(a).at[key].set(a[key]),
        lambda: np.concatenate([[a, np.zeros_like(a)][at] for at in rng.integers(0, 2, 2)], axis),
        lambda: a * a[:1, :, :1] + np.sin(a.real),
    ]
    return steps[rng.integers(len(steps))]()


@pytest.mark.parametrize("seed", range(int(os.environ.get("DLPLUGINS_GRAPHS", "20"))))
def test_pruning_changes_no_value_of_a_random_graph(seed):
    rng, hp = np.random.default_rng(seed), context()
    weights = list(map(hp.NDArrayWeight, signals(rng.integers(1, 6, 3))))
    made = list(weights)
    for _ in range(7):
        made.append(random_step(rng, made[-1 if rng.random() < 0.8 else rng.integers(len(made))]))
    layers = [made[-1], made[rng.integers(len(made))][:1]]
    layers += grad(sum(np.sum(abs(x + 1.25) ** 2) for x in layers), weights, allow_unused=True)
    program, _, inputs = flatten(layers)
    given = [x.source.read() if type(x.source) is Cell else x.source for x in inputs]
    found = simplify(program)(*map(real_view, given))
    for one, other in zip(found, map(real_view, program(*given)), strict=True):
        np.testing.assert_allclose(one, other, 0, 1e-9 * (1 + abs(other).max()), strict=True)


def test_batches_and_lengths_may_vary():
    hp = context()
    for shape in [(3, 80), (4, 80), (5, 80), (9, 80), (9, 81), (10, 82), (11, 90)]:
        x = signals(shape)[0]
        found = natively(hp, [fft.irfft(fft.rfft(hp.constant(x))[:, :70] ** 2)])
        assert_alike(found, [fft.irfft(fft.rfft(x)[:, :70] ** 2)], 1e-11)


def test_mistakes_are_named():
    x = context().constant(np.ones((2, 1)))
    with pytest.raises(ShapeError, match="at least one point"):
        fft.irfft(x)
    with pytest.raises(ArgumentError, match="norm"):
        fft.fft(x, norm="unit")
    with pytest.raises(ShapeError, match="1 lengths for 2 axes"):
        fft.fft2(x, [3])
    with pytest.raises(ShapeError, match="too short"):
        nn.stft(x, 8, center=False)
    with pytest.raises(ArgumentError, match="gap"):
        nn.istft(np.ones((5, 4), complex), 8, 8, 4)


STFTS = [
    {"n_fft": 16, "window": np.hanning(17)[:-1]},
    {"n_fft": 15, "hop_length": 4, "win_length": 10, "window": np.hamming(10), "normalized": True},
    {"n_fft": 20, "hop_length": 1, "window": np.hamming(20), "center": False, "onesided": False},
]


@pytest.mark.parametrize("options", STFTS)
def test_istft_undoes_stft(options):
    hp, x = context(), signals((2, 45))[0]
    again = nn.istft(nn.stft(hp.constant(x), **options), length=45, **options)
    assert_alike(on_both_machines(hp, again), [x, x], 1e-12)


def test_stft_has_derivatives_by_signal_and_window():
    def there_and_back(x, window):
        return nn.istft(nn.stft(x, 8, 3, window=window) ** 2, 8, 3, window=window)

    check_gradients(there_and_back, signals((14,))[0], np.hamming(8), order=1)


@pytest.mark.parametrize("options", STFTS)
@pytest.mark.parametrize("is_complex", [False, True])
def test_stft_and_istft_are_those_of_torch(options, is_complex):
    torch = pytest.importorskip("torch")
    x, theirs = signals((2, 45))[is_complex], options | {"window": torch.tensor(options["window"])}
    spectra = torch.stft(torch.tensor(x), **theirs, return_complex=True)
    signal = torch.istft(spectra**2, **theirs, return_complex=is_complex)
    ours = nn.stft(x, **options)
    found = [ours, nn.istft(ours**2, **options, return_complex=is_complex)]
    assert_alike(found, [spectra.numpy(), signal.numpy()], 1e-11)
