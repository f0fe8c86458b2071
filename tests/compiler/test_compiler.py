"""What the compiler makes of whole steps, and that it holds on other processors."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from llvmlite import binding

from dlplugins import Builtins, Factory, explain, grad, nn, scan
from dlplugins.backends.cpu.executable import Executable
from dlplugins.backends.cpu.plan import Plan
from dlplugins.backends.cpu.target import Target
from dlplugins.graph.op import input_node
from dlplugins.graph.program import flatten
from dlplugins.graph.spec import spec_of
from plugins_contrib import Adam
from tests.helpers import natively

RNG = np.random.default_rng(0)


def context():
    return Factory(Builtins, Adam).new(seed=0, machine="native")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (1, 1, 1),
        (7, 13, 29),
        (257, 511, 129),
        (64, 784, 256),
        (3, 9001, 5),
        (512, 1024, 256),
        (1, 700, 900),
    ],
)
def test_products_of_any_shape_and_layout(rows, depth, columns, dtype):
    hp = context()
    a, b = (
        RNG.normal(size=(rows, depth)).astype(dtype),
        RNG.normal(size=(depth, columns)).astype(dtype),
    )
    lefts, rights = ([hp.constant(x), hp.constant(x.T).T] for x in (a, b))
    exact = a.astype(np.longdouble if a.size < 9999 else float) @ b
    for found in natively(hp, [left @ right for left in lefts for right in rights]):
        np.testing.assert_allclose(
            found, exact, atol=40 * np.finfo(dtype).eps * depth**0.75, rtol=0
        )


def test_the_optimizer_rides_on_the_weight_gradients_product():
    hp = context()
    text = explain(nn.cross_entropy(hp.Dense(64, 16)(np.ones((32, 64))), np.zeros(32, int)))
    (line,) = (
        line for line in text.splitlines() if line.strip().startswith("[64, 16] add over [32]")
    )
    assert "sqrt" in line


@pytest.fixture
def usual_cache(monkeypatch):
    monkeypatch.setattr("dlplugins.backends.cpu.streaming._STREAMED_FROM", 40 << 20)


@pytest.mark.usefixtures("usual_cache")
@pytest.mark.parametrize("misalignment", [0, 4, 16, 32])
def test_a_large_result_is_streamed_to_memory_however_it_is_aligned(misalignment):
    x = RNG.random(6 << 20, np.float32)
    plan = Plan(flatten([input_node(spec_of(x)) * 3]).program)
    assert "nontemporal" in plan.module().text()
    room = np.empty(x.nbytes + 128, np.uint8)
    result = room[-room.ctypes.data % 64 + misalignment :][: x.nbytes].view(np.float32)
    assert Executable(plan.compiled()).run((x, result)) == 0
    assert np.array_equal(result, x * 3)


@pytest.mark.usefixtures("usual_cache")
def test_a_streamed_update_is_the_interpreters():
    x, labels, weights = RNG.normal(size=(8, 2048)), RNG.integers(1024, size=8), []
    for machine in ("numpy", "native"):
        model = (
            Factory(Builtins, Adam).new(seed=0, machine=machine, dtype="float64").Dense(2048, 1024)
        )
        for _ in range(3):
            nn.cross_entropy(model(x), labels).train()
        weights.append(model.weight.data)
    np.testing.assert_allclose(*weights, rtol=0, atol=1e-9)


def test_a_recurrent_loop_runs_inside_blocks_of_rows_and_its_weight_gradient_after_it():
    hp = context()
    outputs, _ = hp.LSTM(8, 64)(np.ones((32, 20, 8)))
    lines = explain(outputs.sum()).splitlines()
    loops = [line for line in lines if "loop of 20 steps" in line]
    assert [line.startswith("    loop") for line in loops] == [True, True]
    assert any(line.startswith("  [64, 256] add over [640]") for line in lines)


def test_the_code_for_a_scan_does_not_grow_with_its_length():
    def size(length):
        w = context().DoubleWeight(0.5)
        last, _ = scan(lambda c, x: (np.tanh(c * w + x), None), w, np.zeros(length))
        return Plan(flatten([grad(last, w)]).program).module().text().count("\n")

    assert size(100_000) <= 1.1 * size(64)


def test_a_scalar_scans_carry_is_given_to_no_call():
    w = context().DoubleWeight(0.5)
    _, averages = scan(lambda c, x: (0.9 * c + x,) * 2, w, np.zeros(1000))
    entry = Plan(flatten([averages]).program).module().text().partition("@run(")[2]
    on_stack = re.findall(r"(%v\d+) = alloca", entry)
    calls = [line for line in entry.splitlines() if "call" in line and "alwaysinline" not in line]
    assert on_stack
    assert set(on_stack).isdisjoint(re.findall(r"%v\d+", "\n".join(calls)))


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", 16, 32, 4), "fmla"),
        (Target("x86_64-unknown-linux-gnu", "haswell", "", 32, 16, 4), "ymm"),
        (Target("x86_64-unknown-linux-gnu", "znver4", "", 64, 32, 4), "zmm"),
    ],
)
def test_one_generator_serves_other_processors(target, instruction):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    hp = context()
    model = nn.Sequential(hp.Conv2d(3, 16, 3), nn.gelu, nn.global_avg_pool, hp.Dense(16, 10))
    loss = nn.cross_entropy(model(np.ones((8, 3, 9, 9))), np.zeros(8, int))
    module = binding.parse_assembly(
        Plan(flatten(list(grad(loss, model).values())).program, target).module().text()
    )
    module.triple = target.triple
    module.verify()
    machine = binding.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features
    )
    assert instruction in machine.emit_assembly(module)


TRAINING = """
import hashlib, numpy as np
from dlplugins import Builtins, Factory, nn
from plugins_contrib import Adam

hp, rng = Factory(Builtins, Adam).new(seed=0, machine="native"), np.random.default_rng(0)
model = nn.Sequential(
    hp.Conv2d(3, 16, 3), hp.BatchNorm(16), nn.relu, lambda x: x.reshape(len(x), -1),
    hp.Dense(1600, 130), hp.Dropout(0.1), nn.gelu, hp.Dense(130, 10),
)
for _ in range(3):
    nn.cross_entropy(model(rng.normal(size=(64, 3, 12, 12))), rng.integers(10, size=64)).train()
print(hashlib.sha256(b"".join(w.data.tobytes() for w in model.weights().values())).hexdigest())
"""


def test_the_number_of_threads_changes_no_bit():
    def digest(threads):
        environment = os.environ | {"OMP_NUM_THREADS": threads}
        return subprocess.check_output([sys.executable, "-c", TRAINING], env=environment)

    assert digest("1") == digest("2")
