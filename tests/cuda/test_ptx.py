"""What can be checked with no GPU: that plans are made, and PTX from them."""

import re
import shutil
import subprocess
import sys
import types
from itertools import pairwise

import numpy as np
import pytest

from dlplugins import (
    Builtins,
    Cuda,
    DeviceError,
    Factory,
    MissingExtraError,
    nn,
    recompute,
    special,
)
from dlplugins.backends.cuda import gpu
from dlplugins.backends.cuda.plan import Plan
from dlplugins.backends.cuda.products import Gemm
from dlplugins.backends.cuda.ptx import to_ptx
from dlplugins.backends.cuda.target import Target
from dlplugins.compiler.loop_ir import Callback
from dlplugins.graph.op import as_node
from dlplugins.graph.program import flatten
from dlplugins.ops.checks import check
from dlplugins.runtime.step import Step
from plugins_contrib import Adam
from tests.compiler.graphs import Builder
from tests.compiler.kernel_graphs import MOVES
from tests.compiler.kernel_graphs import Builder as KernelBuilder
from tests.compiler.kernels import attention_in_tiles
from tests.cuda.support import varied_target
from tests.helpers import context

H100 = Target("H100", 90, 132)


def plan_of_step(loss, target=H100):
    step = Step(loss.hp, loss)
    arguments = step.computation.arguments
    return Plan(step.job.trace(step.body, arguments).traced.program, target, len(arguments), 1)


def perceptron_loss(batch, *widths):
    hp = context(Adam)
    x = np.ones((batch, widths[0]), np.float32)
    for inputs, outputs in pairwise(widths):
        x = hp.Dense(inputs, outputs)(nn.relu(x))
    return nn.cross_entropy(x, np.zeros(batch, int))


def ptx_of(plan):
    ir, names = plan.kernels()
    ptx = to_ptx(ir, plan.target, libdevice=None)
    assert set(re.findall(r"\.entry (\w+)\(", ptx)) == set(names)
    assert all(launch.shared_bytes <= 48 * 1024 for launch in plan.launches)
    return ptx


@pytest.mark.parametrize(("capability", "architecture"), [(75, 75), (86, 80), (90, 90), (120, 90)])
def test_a_step_becomes_ptx_for_the_newest_architecture_that_fits(capability, architecture):
    ptx = ptx_of(
        plan_of_step(perceptron_loss(32, 64, 128, 10), H100._replace(capability=capability))
    )
    assert f".target sm_{architecture}\n" in ptx
    assert "fma.rn.f32" in ptx
    assert not re.search(r"\.approx|\.ftz|atom\.", ptx), "results must be exact, and repeat"


def test_attention_to_a_cache_becomes_ptx():
    hp = context(Adam)
    q, cache = (hp.NDArrayWeight(np.ones((2, *x, 8), np.float32)) for x in ((4, 3), (2, 128)))
    out = nn.attention(hp.RMSNorm(8)(q), cache, cache, causal=True, key_count=np.array(70))
    assert ptx_of(plan_of_step(out.sum()))


@pytest.mark.parametrize(("sizes", "launches"), [((1, 20, 4), 1), ((32, 64, 128, 10), 3)])
def test_a_small_step_takes_few_launches(sizes, launches):
    assert plan_of_step(perceptron_loss(*sizes)).actions == launches


def test_special_functions_and_discrete_draws_stay_on_the_gpu():
    hp = context(Adam)
    w = hp.NDArrayWeight(np.linspace(0.1, 0.9, 64, dtype=np.float32))
    terms = special.betaln(w, 2) + special.log_ndtr(w) + special.erfinv(w) + special.i1e(w)
    picks = hp.random.integers(9, 64), hp.random.categorical(9, w), hp.random.permutation(64)
    plan = plan_of_step(sum(terms[each].sum() for each in picks))
    assert not any(isinstance(each, Callback) for each in plan.statements)
    ptx_of(plan)


def test_only_large_products_go_to_cublas():
    statements = plan_of_step(perceptron_loss(256, 1024, 2048, 10)).statements
    products = [(s.columns, s.rows, s.depth) for s in statements if isinstance(s, Gemm)]
    assert products == [(256, 2048, 1024), (1024, 2048, 256)]


def test_a_recurrence_loops_within_its_kernels():
    def launches(length):
        outputs, _ = context(Adam).LSTM(16, 64)(np.ones((32, length, 16), np.float32))
        return plan_of_step(outputs.mean()).actions

    assert launches(200) < 15


def test_work_that_is_cut_up_to_save_memory_still_saves_it():
    a = context().NDArrayWeight(np.zeros((32768, 8), np.float32))
    chunks = [nn.softmax(a[at : at + 2048] @ a.T) @ a for at in range(0, len(a), 2048)]
    program = flatten([np.concatenate(chunks), as_node(check())]).program
    assert Plan(program, H100, 0, 1).memory.arena_bytes < 4 * 2048 * 32768 * 4


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_become_ptx(seed, tmp_path):
    builder = Builder(np.random.default_rng(seed))
    program = flatten([*builder.build(), as_node(check())]).program
    plan = Plan(program, varied_target(H100, builder.rng), 0, len(program.outputs) - 1)
    path = tmp_path / "kernels.ptx"
    path.write_text(ptx_of(plan))
    if assembler := shutil.which("ptxas"):
        subprocess.run([assembler, "-arch=sm_90", "-c", "-o", tmp_path / "out", path], check=True)


@pytest.mark.parametrize("move", MOVES)
def test_the_work_of_large_models_becomes_ptx(move):
    with attention_in_tiles():
        _, loss = KernelBuilder(context(Adam), list(MOVES).index(move), move).build([2, 7, 9], 0)
        assert ".entry" in ptx_of(plan_of_step(loss))


@pytest.mark.parametrize(("dropout", "recomputes"), [(0, False), (0.1, True)])
def test_a_long_causal_transformer_becomes_ptx(dropout, recomputes):
    block = context(Adam).TransformerBlock(8, 2, dropout=dropout, causal=True)
    out = (recompute(block) if recomputes else block)(np.ones((2, 200, 8), np.float32))
    assert ".entry" in ptx_of(plan_of_step(out.mean()))


@pytest.fixture
def unopened(monkeypatch):
    monkeypatch.setattr(gpu, "gpu", gpu.Gpu)


def test_without_cupy_the_error_says_what_to_install(unopened, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(MissingExtraError, match=r"`Cuda` needs cupy: `pip install .*cupy-cuda13x"):
        Factory(Builtins, Cuda).new()


def test_a_gpu_that_is_too_old_is_named(unopened, monkeypatch):
    old = {"name": b"Tesla V100", "major": 7, "minor": 0, "multiProcessorCount": 56}
    runtime = types.SimpleNamespace(CUDARuntimeError=OSError, getDeviceProperties=lambda _: old)
    cuda = types.SimpleNamespace(
        runtime=runtime, driver=types.SimpleNamespace(CUDADriverError=OSError)
    )
    monkeypatch.setattr(gpu, "import_extra", lambda *_: types.SimpleNamespace(cuda=cuda))
    with pytest.raises(DeviceError, match=r"Tesla V100 has compute capability 7\.0, .* 7\.5"):
        Factory(Builtins, Cuda).new()


def test_a_step_with_complex_weights_and_data_becomes_ptx():
    w = context(Adam).NDArrayWeight(np.ones(5, np.complex64))
    spectrum = np.fft.fft(np.ones((4, 128), np.complex64) * w[0])
    plan = plan_of_step(np.sum(np.fft.irfft(spectrum[:, :5] * w, 128) ** 2))
    assert ptx_of(plan) and not plan.calls_python
