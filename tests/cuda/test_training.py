"""The `Cuda` plugin as users meet it, against the interpreter."""

import gc
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

from dlplugins import (
    Cuda,
    DLPluginsWarning,
    NanWatch,
    NonFiniteError,
    State,
    cond,
    explain,
    grad,
    load,
    nn,
    operation,
    save,
    scan,
    symbolic,
)
from dlplugins.backends.cuda import executable as machine
from dlplugins.backends.cuda.backend import CudaBackend
from dlplugins.backends.cuda.gpu import DeviceArray, Gpu, gpu
from dlplugins.core.caches import RecentlyUsed
from dlplugins.runtime import job, native_call, policy
from plugins_contrib import Adam, LearningRate
from tests.cuda.support import exact_memory
from tests.helpers import assert_close, batch, classifier, context, everything
from tests.training.runs import ROOT, bits, make_trainer, take_steps

pytestmark = pytest.mark.cuda


def never_interpreted():
    return mock.patch.object(job, "atomically", side_effect=AssertionError("interpreted"))


@contextmanager
def no_downloads():
    failure = AssertionError("through the host")
    with (
        mock.patch.object(np, "from_dlpack", side_effect=failure),
        mock.patch.object(Gpu, "download", side_effect=failure),
    ):
        yield


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def whole(count, *shape):
    return np.random.default_rng(1).integers(count, size=shape)


def flat(x):
    return x.reshape(len(x), -1)


def pooled(x):
    return nn.max_pool2d(nn.tanh(x), 2)


def last(outputs):
    return outputs[0][:, -1]


# The parts of a model, and a batch for it.
MODELS = {
    "linear": lambda hp: ([hp.Dense(20, 4)], normal(1, 20)),
    "perceptron": lambda hp: (
        [hp.Dense(70, 130), nn.tanh, hp.Dropout(0.2), hp.Dense(130, 4)],
        normal(33, 70),
    ),
    "wide": lambda hp: ([hp.Dense(1100, 1024), nn.tanh, hp.Dense(1024, 4)], normal(512, 1100)),
    "convolutional": lambda hp: (
        [
            hp.Conv2d(3, 8, 3, padding=1),
            hp.BatchNorm(8),
            pooled,
            hp.Conv2d(8, 5, 3),
            flat,
            hp.Dense(125, 4),
        ],
        normal(24, 3, 14, 14),
    ),
    "recurrent": lambda hp: (
        [hp.Embedding(30, 12), hp.LSTM(12, 48), last, hp.Dense(48, 4)],
        whole(30, 16, 9),
    ),
    "one sequence": lambda hp: ([hp.GRU(12, 300), last, hp.Dense(300, 4)], normal(1, 6, 12)),
    "attention": lambda hp: (
        [hp.Embedding(30, 32), hp.TransformerBlock(32, 4, causal=True), flat, hp.Dense(512, 4)],
        whole(30, 6, 16),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_train_as_the_interpreter_has_them(name):
    def trained(*plugins, **settings):
        hp = context(LearningRate, *plugins, learning_rate=0.05, **settings)
        parts, x = MODELS[name](hp)
        model = nn.Sequential(*parts)
        losses = [nn.cross_entropy(model(x), whole(4, len(x))).train() for _ in range(6)]
        return everything(hp, model) | {"losses": losses, "output": model(x).predict()}

    with never_interpreted(), exact_memory():
        found = trained(Cuda)
    assert_close(found, trained(machine="numpy"), 2e-4)


def test_a_step_is_one_graph_launch_and_moves_no_cell():
    hp = context(Adam, Cuda)
    model, (x, y) = classifier(hp), batch()
    launched, capture = [], Gpu.captured

    def watched(self, actions):
        graph = capture(self, actions)
        return lambda stream: launched.append(graph(stream))

    with (
        mock.patch.object(Gpu, "captured", watched),
        mock.patch.object(native_call, "executables", RecentlyUsed(8)),
    ):
        for _ in range(8):
            nn.cross_entropy(model(x), y).train()
    launched.clear()
    with (
        mock.patch.object(Gpu, "copy", side_effect=AssertionError("copied")),
        mock.patch.object(machine.Executable, "actions", side_effect=AssertionError("no graph")),
    ):
        values = [nn.cross_entropy(model(x), y).train() for _ in range(5)]
    assert len(launched) == 5
    assert values == sorted(values, reverse=True)
    for weight in model.weights().values():
        assert type(weight.source.buffers[0]) is DeviceArray
        assert type(weight.data) is np.ndarray


@pytest.mark.parametrize(("spoil", "error"), [("label", IndexError), ("input", NonFiniteError)])
def test_a_failed_check_in_a_graph_changes_nothing(spoil, error):
    def trained(is_interrupted):
        hp = context(Adam, Cuda)
        model, (x, y) = classifier(hp), batch()
        step = symbolic(lambda x, y: nn.cross_entropy(model(x), y).train()).compile()
        for number in range(10):
            if is_interrupted and number >= 7:
                with pytest.raises(error):
                    step(*((x, y + 3) if spoil == "label" else (x * np.nan, y)))
            step(x, y)
        return bits(model)

    assert trained(True) == trained(False)


def on_gpu(library, array):
    module = pytest.importorskip(library)
    return module.tensor(array, device="cuda") if library == "torch" else module.asarray(array)


@pytest.mark.parametrize("library", ["cupy", "torch", "jax.numpy"])
@pytest.mark.parametrize("rows", [6, 200_000])
def test_arrays_on_the_gpu_give_the_same_bits(library, rows, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    def trained(convert):
        model = classifier(context(Adam, Cuda))
        step = symbolic(lambda x, y: nn.cross_entropy(model(x), y).train()).compile()
        for seed in range(8):
            x, y = batch(seed, rows)
            # Some lie in memory by columns.
            x, y = convert(x.T.copy()).T if seed % 2 else convert(x), convert(y.astype(np.int32))
            step(x, y)
        with no_downloads():
            step(x, y)
            step(x=x, y=y)
            nn.cross_entropy(model(x), y).train()
        return bits(model), model(x).predict().tobytes()

    assert trained(lambda array: on_gpu(library, array)) == trained(np.asarray)


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_layer_keeps_what_an_array_held_when_it_was_used(library):
    weight, x = context(Cuda).NDArrayWeight([1.0, 1.0]), on_gpu(library, np.array([2.0, 3.0]))
    early = weight * x
    x += 10
    layer = early + x * weight
    assert layer.predict().tolist() == [14, 16]
    assert pickle.loads(pickle.dumps(layer)).predict().tolist() == [14, 16]
    weight.hp.machine = "numpy"
    assert layer.predict().tolist() == [14, 16]


def test_constants_are_sent_once():
    hp, table = context(Cuda), normal(1000, 1000)
    constant, weight = hp.constant(table), hp.NDArrayWeight(normal(1000))
    row = symbolic(lambda at: constant[at] @ weight + (weight * table).sum(1)[at]).compile()
    row(0)
    with mock.patch.object(Gpu, "upload", side_effect=AssertionError("sent again")):
        found = [row(at) for at in range(4)]
    np.testing.assert_allclose(found, 2 * table[:4] @ weight.data, rtol=1e-4)


def test_complex_data_and_weights_train_as_on_the_cpu():
    def trained(*plugins):
        w = context(Adam, *plugins, machine="native").NDArrayWeight(np.ones(128, np.complex64))
        z = np.exp(1j * np.arange(512, dtype=np.float32)).reshape(4, 128)
        out = np.fft.ifft(w * (on_gpu("cupy", z) if plugins else z)) + z
        np.sum(abs(out) ** 2).train()
        return out.predict()

    np.testing.assert_allclose(trained(Cuda), trained(), atol=1e-3)


def test_work_pending_in_the_producers_stream_is_waited_for():
    torch = pytest.importorskip("torch")
    weight = context(Cuda).NDArrayWeight(np.ones(1000, np.float32))
    total = symbolic(lambda x: (weight * x).sum()).compile()
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(1000, device="cuda")
        for count in range(1, 7):
            torch.cuda._sleep(20_000_000)
            assert total(x.add_(1)) == 1000 * count
    assert total(x.cpu()) == 6000


def test_a_context_on_the_cpu_takes_arrays_from_the_gpu():
    model, (x, _) = classifier(context()), batch()
    compiled = symbolic(lambda x: model(x)).compile()
    for _ in range(3):
        np.testing.assert_array_equal(compiled(on_gpu("cupy", x)), compiled(x))


class Unmarked:
    class Weight:
        total = State()

    class Optimizer:
        def delta(self):
            delta = super().delta()
            assert type(delta) is np.ndarray
            self.weight.total += delta
            return self.weight.total * 0.01


class Projecting:
    def update(self, deltas):
        super().update(deltas)
        for weight in deltas:
            weight.data = np.clip(weight.data, -0.3, 0.3)


@pytest.mark.parametrize("plugins", [(Unmarked,), (Adam, Projecting)])
def test_unmarked_plugins_work_through_the_host(plugins):
    def trained(*more, **settings):
        hp = context(*plugins, *more, **settings)
        model = classifier(hp)
        for seed in range(8):
            x, y = batch(seed)
            nn.cross_entropy(model(x), y).train()
        return everything(hp, model)

    assert_close(trained(Cuda), trained(machine="numpy"))


def test_opaque_operations_run_in_loops_and_only_in_branches_taken():
    calls = []

    @operation(opaque=True)
    def doubled(x):
        calls.append(x.sum())
        return 2 * x

    weight = context(Cuda).NDArrayWeight([1.0, 2.0])
    layer, _ = scan(
        lambda c, go: (cond(go, doubled, np.negative, c), c), weight, np.array([True, False, True])
    )
    for _ in range(4):
        calls.clear()
        with never_interpreted():
            assert layer.predict().tolist() == [-4, -8]
        assert calls == [3, -6]


@pytest.mark.parametrize(("shape", "axis"), [((100_003,), 0), ((3, 65, 2), 1), ((5, 1100), 1)])
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_long_running_totals_match_numpy(shape, axis, dtype):
    x, hp = (normal(*shape) * 9).astype(dtype), context(Cuda)
    layer = hp.constant(x)
    totals = np.cumsum(layer, axis)
    np.testing.assert_allclose(
        totals.predict(), np.cumsum(x, axis, np.float64), rtol=1e-6, atol=1e-6
    )
    if dtype is np.float32:
        backward = np.flip(np.cumsum(np.flip(x, axis), axis, np.float64), axis)
        found = grad((totals * x).sum(), layer).predict()
        np.testing.assert_allclose(found, backward, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("table", "picks"), [((3,), 50_001), ((700, 70), 3001), ((40_000, 2), 900), ((9000,), 20_000)]
)
def test_repeated_rows_add_up_to_the_same_bits_each_time(table, picks):
    rows = whole(table[0], picks) * (normal(picks) > 0)  # Half are padding.
    values, expected = normal(picks, *table[1:]), np.zeros(table)
    np.add.at(expected, rows, values)
    weight = context(Cuda).NDArrayWeight(normal(*table))
    found = [grad((weight[rows] * values).sum(), weight).predict() for _ in range(3)]
    np.testing.assert_allclose(found[0], expected, atol=2e-3)
    assert len({each.tobytes() for each in found}) == 1


def test_empty_arguments_reach_callbacks_and_loops():
    shapes = []

    @operation(opaque=True)
    def seen(x):
        shapes.append(x.shape)
        return x

    weight, empty = context(Cuda).NDArrayWeight(np.ones(2)), np.ones((3, 0))
    looped, _ = scan(lambda carry, row: (carry + seen(row).sum() + 1, ()), weight, empty)
    with never_interpreted():
        assert (looped + seen(weight.hp.constant(empty)).sum()).predict().tolist() == [4, 4]
    assert shapes == [(0,), (0,), (0,), (3, 0)]


def test_a_loop_too_long_for_a_graph_is_launched_as_it_goes():
    matrix = np.roll(np.eye(600, dtype=np.float32), 1, axis=1)
    weight = context(Cuda).NDArrayWeight(np.arange(600, dtype=np.float32))
    layer, _ = scan(lambda c, _: (c @ matrix, ()), weight, None, length=50)
    with mock.patch.object(machine, "_MOST_CAPTURED", 10), mock.patch.object(Gpu, "captured", None):
        for _ in range(3):
            np.testing.assert_array_equal(layer.predict(), np.roll(np.arange(600), 50))


@pytest.mark.parametrize(("first", "second"), [((Cuda,), ()), ((), (Cuda,)), ((Cuda,), (Cuda,))])
def test_checkpoints_move_between_machines(first, second, tmp_path):
    model, other = (
        make_trainer("native", *first).model,
        make_trainer("native", *second, seed=9).model,
    )
    take_steps(model, 3)
    take_steps(other, 2)
    save(tmp_path / "run.safetensors", model)
    load(tmp_path / "run.safetensors", other)
    assert bits(other)[0] == bits(model)[0]
    take_steps(model, 4)
    take_steps(other, 4)
    if first == second:
        assert bits(other)[0] == bits(model)[0]
    x = normal(5, 4)
    np.testing.assert_allclose(other(x).predict(), model(x).predict(), atol=0.05)


def test_a_pickle_goes_on_training_on_the_gpu():
    model = make_trainer("auto", Cuda).model
    take_steps(model, 3)
    copy = pickle.loads(pickle.dumps(model))
    with never_interpreted():
        take_steps(model, 3)
        take_steps(copy, 3)
    assert bits(copy) == bits(model)


def test_a_weight_follows_whichever_machine_runs_it():
    weight = context(LearningRate, learning_rate=0.25, machine="native").NDArrayWeight([0.0, 0.0])
    on_cpu, cuda = weight.hp, context(Cuda)
    for count in range(1, 6):
        on_cpu.train(weight.sum())
        assert cuda.predict(weight * 4).tolist() == [-count, -count]


def test_threads_see_whole_steps():
    hp = context(LearningRate, Cuda, learning_rate=1.0)
    a, b = hp.NDArrayWeight(np.zeros(5000)), hp.NDArrayWeight(np.zeros(5000))

    def work(is_trainer):
        layer = a.sum() + b.sum() if is_trainer else abs(a - b).max()
        return {float(layer.train() if is_trainer else layer.predict()) for _ in range(200)}

    with ThreadPoolExecutor(4) as pool:
        trained, *seen = pool.map(work, [True, False, False, False])
    assert len(trained) == 200
    assert seen == [{0.0}] * 3


def test_products_are_true_float32_unless_asked():
    hp, a, b = context(Adam, Cuda), normal(512, 1024), normal(1024, 512, seed=1)
    layer, exact = hp.NDArrayWeight(a) @ b, a.astype(float) @ b
    assert "cuBLAS" in explain((layer * layer).sum())

    def error():
        return max(np.linalg.norm(layer.predict() - exact) for _ in range(3)) / np.linalg.norm(
            exact
        )

    assert error() < 2e-6
    hp.tf32 = True
    assert 2e-5 < error() < 2e-3 or gpu().target.capability < 80


def test_too_little_memory_is_an_error_that_changes_nothing():
    hp = context(LearningRate, Cuda, learning_rate=0.5)
    weight = hp.NDArrayWeight(np.ones(1 << 20, np.float32))
    table = np.tanh(weight[:, None] * weight)
    with pytest.raises(MemoryError, match=r"GPU has too little memory: [\d,]{17,} more bytes"):
        (table * table.T).sum().train()
    assert hp.step == 0
    assert weight.sum().train() == 1 << 20
    assert (weight.data == 0.5).all()


def test_without_a_gpu_the_error_says_so():
    script = "from dlplugins import *; Factory(Builtins, Cuda).new()"
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run(
        [sys.executable, "-c", script], env=hidden, cwd=ROOT, capture_output=True
    )
    assert b"DeviceError: `Cuda` found no NVIDIA GPU" in ended.stderr


def test_work_left_to_the_cpu_is_announced():
    weight = context(Cuda).NDArrayWeight(np.ones(9))
    with mock.patch.object(CudaBackend, "eager_programs", 8):
        for length in range(1, 9):
            weight[:length].sum().predict()
        with pytest.warns(DLPluginsWarning, match="runs on the CPU.*it is new"):
            assert weight.sum().predict() == 9
    for _ in range(policy.LARGEST_AT_ONCE):
        weight = weight + 1
    with pytest.warns(DLPluginsWarning, match="runs on the CPU.*once that would repay"):
        weight.predict()


def test_an_operation_left_to_numpy_is_announced():
    weight = context(Cuda).NDArrayWeight(-np.arange(100.0))
    with pytest.warns(DLPluginsWarning, match="in part: NumPy computes its `sort`"):
        assert np.sort(weight).predict().tolist() == list(range(-99, 1))


@pytest.mark.parametrize(("outer", "inner"), [((Cuda,), ()), ((), (Cuda,)), ((Cuda,), (Cuda,))])
def test_python_may_move_a_weight_in_the_middle_of_its_step(outer, inner):
    hp = context(LearningRate, *outer, learning_rate=0.5, machine="native")
    weight, other, seen = hp.NDArrayWeight(np.ones(4)), context(*inner, machine="native"), []

    @operation(opaque=True)
    def peeking(x):
        seen.append(other.predict(weight * 2)[0])
        return x

    peeking.backward(lambda delta, out, x: delta)
    for _ in range(4):
        peeking(weight).sum().train()
    assert (seen, weight.data.tolist()) == ([2, 1, 0, -1], [-1] * 4)


def test_stand_ins_are_sent_once():
    hp = context(Cuda)
    a, b = hp.NDArrayWeight([1.0, 2.0]), hp.NDArrayWeight([3.0, 4.0])
    assert (a * b).predict().tolist() == [3, 8]
    with hp.replaced([(a, [5.0, 6.0])]):
        with no_downloads(), mock.patch.object(Gpu, "upload", side_effect=AssertionError("sent")):
            assert [(a * b).predict().tolist() for _ in range(3)] == [[15, 24]] * 3
        assert a.data.tolist() == [5, 6]
    assert (a * b).predict().tolist() == [3, 8]


def test_inspecting_is_announced_too():
    weight = context(Cuda, NanWatch).NDArrayWeight(np.ones(9))
    with pytest.warns(DLPluginsWarning, match="runs on the CPU.*inspects"):
        weight.sum().predict()


def test_a_forked_process_is_told_that_it_has_no_gpu():
    script = """if True:
        import os
        from dlplugins import *
        layer = Factory(Builtins, Cuda).new().NDArrayWeight([1.0]) * 2
        layer.predict()
        if os.fork():
            os.wait()
            print(layer.predict())
        else:
            try:
                layer.predict()
            except DeviceError as error:
                print(error, flush=True)
            os._exit(0)
    """
    told, value = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).splitlines()
    assert (b"forked process" in told, value) == (True, b"[2.]")


def test_memory_levels_off_over_shapes_and_errors():
    @operation(opaque=True)
    def picky(x):
        if x[0] < 0:
            raise KeyError("negative")
        return x

    hp, pool = context(Cuda, machine="native"), gpu().cupy.get_default_memory_pool()
    gc.collect()
    before, failing = pool.used_bytes(), picky(hp.NDArrayWeight(-np.ones(1 << 20)) * 2)
    for length in range(20, 40):
        x = hp.NDArrayWeight(np.ones(length << 16))
        assert (x * 2).predict().sum() == length << 17
        with pytest.raises(KeyError):
            failing.predict()
    del x
    gc.collect()
    (hp.NDArrayWeight(1.0) + 1).predict()
    assert pool.used_bytes() - before < 120 << 20


def test_explain_names_the_gpu_and_times_its_launches():
    hp = context(Adam, Cuda)
    model, (x, y) = classifier(hp), batch()
    nn.cross_entropy(model(x), y).train()
    before = bits(model)
    text = explain(nn.cross_entropy(model(x), y), profile=True)
    assert f"machine: native ({gpu().target.name}, by CUDA)" in text
    assert " us  kernel of " in text
    assert bits(model) == before
