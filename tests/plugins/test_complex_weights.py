"""A complex weight trains as pairs of reals, and complex values cross every border."""

import copy
import pickle

import numpy as np
import pytest

import plugins_contrib as contrib
from dlplugins import (
    CheckpointError,
    Dataset,
    NonFiniteError,
    State,
    Weights,
    explain,
    fusible,
    load,
    nn,
    open_tensors,
    save,
    symbolic,
)
from dlplugins.compiler import in_place
from tests.helpers import assert_close, context, everything

START = np.random.default_rng(0).normal(size=(3, 4, 2))
SIGNALS = np.random.default_rng(1).normal(size=(8, 3, 6))


class Filter(nn.Model):
    def __init__(self, hp, dtype=np.complex128, is_paired=False):
        start = START.view(complex)[..., 0].astype(dtype)
        self.w = hp.NDArrayWeight(START if is_paired else start)

    def forward(self, x):
        w = self.w if self.w.ndim == 2 else self.w[..., 0] + 1j * self.w[..., 1]
        return np.fft.irfft(np.fft.rfft(x) * w * w)

    def loss(self):
        return np.mean((self(SIGNALS) - SIGNALS) ** 2)


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        ("AdamW ClipByGlobalNorm WarmUp", {"clip_norm": 0.1, "warmup_steps": 2}),
        ("AdaMax ClipByValue L1 L2", {"clip_value": 0.1, "l1": 0.01, "l2": 0.01}),
        ("RMSProp SharpnessAware WeightAverage", {}),
        ("Adagrad GradientAccumulation", {"accumulation_steps": 2}),
        ("Momentum Langevin", {"temperature": 0.01}),
        ("BarzilaiBorwein", {}),
        ("Lion", {}),
        ("Sophia", {"hessian_every": 2}),
        ("Shampoo ScheduleFree", {}),
        ("LBFGS", {}),
    ],
)
def test_optimizers_treat_it_as_pairs_of_reals(names, settings):
    def trained(machine, is_paired):
        plugins = (getattr(contrib, name) for name in names.split())
        hp = context(*plugins, machine=machine, learning_rate=0.01, **settings)
        model = Filter(hp, is_paired=is_paired)
        for _ in range(4):
            model.loss().train()
        model.w.restart()
        model.loss().train()
        found = everything(hp, model)
        return found | {"w": found["w"].view(float).reshape(START.shape)}

    expected = trained("numpy", is_paired=True)
    for machine in ("numpy", "native"):
        assert_close(trained(machine, is_paired=False), expected, 1e-9)


@pytest.mark.parametrize("name", ["Muon", "Shampoo", "SOAP"])
def test_a_vector_is_not_taken_for_a_matrix(name):
    def trained(*plugins):
        hp = context(contrib.AdamW, *plugins, learning_rate=0.1, beta1=0.9, beta2=0.9)
        w = hp.NDArrayWeight(START.view(complex)[0, :, 0])
        for _ in range(3):
            np.sum(abs(w - 1j) ** 4).train()
        return w.data

    np.testing.assert_allclose(trained(getattr(contrib, name)), trained())


@pytest.mark.parametrize("shape", [(3, 4), (6, 2)])
def test_muon_orthogonalises_a_complex_matrix(machine, shape):
    hp = context(contrib.Muon, machine=machine, learning_rate=1.0)
    w, slope = hp.NDArrayWeight(np.ones(shape, np.complex64)), START.view(complex).reshape(shape)
    np.sum(w * slope.conj()).real.train()
    u, s, vh = np.linalg.svd(slope / np.linalg.norm(slope), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    scale = max(1, shape[1] / shape[0]) ** 0.5
    np.testing.assert_allclose(w.data, 0.9 - scale * u * s @ vh, atol=1e-3)


def test_adam_follows_torch():
    torch = pytest.importorskip("torch")
    model = Filter(context(contrib.Adam, learning_rate=0.1))
    w, x = torch.tensor(model.w.data, requires_grad=True), torch.tensor(SIGNALS)
    optimizer = torch.optim.Adam([w], 0.1)
    for _ in range(3):
        model.loss().train()
        optimizer.zero_grad()
        ((torch.fft.irfft(torch.fft.rfft(x) * w * w) - x) ** 2).mean().backward()
        optimizer.step()
    np.testing.assert_allclose(model.w.data, w.detach().numpy(), 1e-9)


def test_the_step_is_one_native_call_and_can_write_in_place(monkeypatch):
    monkeypatch.setattr(in_place, "_MOST_SPARE_BYTES", 0)
    monkeypatch.setattr(in_place, "_SPARE_BYTES_WHEN_OVER", 0)
    models = [Filter(context(contrib.Adam, machine=machine)) for machine in ("numpy", "native")]
    for model in models * 2:
        model.loss().train()
        with pytest.raises(NonFiniteError):
            (model.loss() * np.nan).train()
    np.testing.assert_allclose(models[0].w.data, models[1].w.data, 1e-12)
    assert "update: fused into the step" in explain(models[1].loss())
    assert "complex128" in models[1].w._repr_html_()


@pytest.mark.parametrize("machine", ["numpy", "native"])
def test_state_and_compiled_functions_hold_complex_values(machine):
    class Turning(Weights):
        phase = State(1j)
        phases = State(np.ones(2, np.complex64))

        @fusible
        def update(self, deltas):
            self.phase, self.phases = self.phase * 1j, self.phases * self.phase
            super().update(deltas)

    hp = context(Turning, contrib.LearningRate, learning_rate=0.25, machine=machine)
    w = hp.NDArrayWeight(np.complex64(1 + 2j))

    @symbolic
    def step(target, turn):
        return (abs(w - target) ** 2).train(), target * (turn * 2)

    compiled = step.compile()
    for _ in range(2):
        _, turned = compiled(np.complex64(1j), 1j)
    assert (turned, turned.dtype) == (-2, np.complex64)
    assert w.data == pytest.approx(0.25 + 1.25j)
    assert (hp.phase, hp.phases.tolist(), hp.phases.dtype) == (-1j, [-1j, -1j], np.complex64)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_it_is_saved_loaded_and_copied(tmp_path, dtype):
    hps = [context(contrib.Adam, contrib.WeightAverage) for _ in range(2)]
    model, other = (Filter(hp, dtype) for hp in hps)
    model.loss().train()
    save(path := tmp_path / "filter.safetensors", model)
    load(path, other)
    assert_close(everything(hps[1], other), everything(hps[0], model), 0)
    with open_tensors(path) as tensors:
        assert tensors["w"].dtype == dtype
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.loss().predict() == model.loss().predict()
    with hps[0].averaged(model):
        assert model.w.data.dtype == dtype
    other.w = hps[1].NDArrayWeight(START[..., 0])
    with pytest.raises(CheckpointError, match="complex"):
        load(path, other, weights_only=True)


def test_fit_takes_complex_data_and_resumes(tmp_path):
    class Gain(nn.Model):
        def __init__(self, hp):
            self.w = hp.NDArrayWeight(np.ones(4, complex))

        def forward(self, z):
            return z * self.w

    def fitted(*epochs):
        z = np.fft.rfft(SIGNALS[:, 0])
        for count in epochs:
            model = Gain(hp := context(contrib.Adam, learning_rate=0.1))
            trainer = hp.Trainer(model, lambda out, y: np.mean(abs(out - y) ** 2))
            data = Dataset(z, z * 1j, batch_size=4)
            trainer.fit(data, count, checkpoint=tmp_path / str(epochs), resume=True, progress=False)
        return model.w.data

    np.testing.assert_allclose(fitted(2, 4), whole := fitted(4))
    assert (whole.imag > 0.5).all()
