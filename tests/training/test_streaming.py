"""Checkpoints pass through memory a few tensors at a time, and a failed load is taken back."""

import errno
import json
import pickle
import sys
import tempfile
import tracemalloc
from itertools import count
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file

from dlplugins import CheckpointError, Dataset, UnsupportedError, load, nn, save
from dlplugins.graph.cell import atomically
from dlplugins.training import deferred, journal, probing, restoring, tensor_files
from dlplugins.training.best import Best
from dlplugins.training.checkpoints import contexts_of, gather
from plugins_contrib import Adam
from tests.helpers import batch, context
from tests.training.runs import bits, make_trainer, rows, take_steps, write_file

X, Y = batch()


@pytest.fixture
def path(tmp_path, monkeypatch):
    """With no room in memory, a small model goes the way of a large one."""
    for module in (deferred, journal):
        monkeypatch.setattr(module, "HELD_BYTES", 0)
    return tmp_path / "model"


class Varied(nn.Model):
    """It has one of each thing that a checkpoint holds."""

    def __init__(self, seed, machine="numpy"):
        hp = context(Adam, seed=seed, machine=machine)
        self.dense, self.norm = hp.Dense(4, 3), hp.BatchNorm(3)
        self.scale, self.mean, self.drawn = hp.rng.normal(size=4).astype("f"), None, {}

    def forward(self, x):
        shift = self.drawn.setdefault("shift", np.random.rand(4).astype("f"))
        return self.norm(self.dense(x * self.scale + shift))

    def adapt(self, x):
        self.mean = x.mean(0)

    def centred(self, x):
        return x - self.mean


@pytest.fixture
def saved(path):
    model = Varied(0)
    model.adapt(X)
    nn.cross_entropy(model(X), Y).train()
    save(path, model)
    return model


def peak_of(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_little_memory_is_needed_beyond_the_model(path):
    hp = context(Adam, machine="numpy")
    model, best = nn.Sequential(*[hp.Dense(256, 256) for _ in range(16)]), Best()
    np.sum(model(np.ones((1, 256), "f"))).train()
    save(path, model)
    weights = {name: weight.data for name, weight in model.weights().items()}
    for action in (
        lambda: save(path, model),
        lambda: load(path, model),
        lambda: load(weights, model),
        lambda: save(path.with_name("plain"), model, layout="torch"),
        lambda: load(path.with_name("plain"), model, layout="torch"),
        lambda: best.offer(model, [hp], 1.0, ""),
        lambda: best.put_back(model, hp),
    ):
        assert peak_of(action) < path.stat().st_size / 4


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_probe_holds_neither_all_gradients_nor_frozen_weights(is_frozen):
    hp = context(Adam, machine="numpy")
    model = nn.Sequential(*[hp.Dense(512, 512) for _ in range(24)])
    model.trainable, weights = not is_frozen, model.weights().values()

    def penalised(output, target):
        return nn.cross_entropy(output, target) + sum(np.sum(w) for w in weights)

    trainer, data = hp.Trainer(model, penalised), Dataset(np.ones((2, 512), "f"), np.arange(2))
    found = {}
    peak = peak_of(lambda: found.update(probing.probe(trainer, data) | probing.fixed_parts(model)))
    assert is_frozen or None not in found["the model"] + found["the loss"]
    assert peak < sum(w.data.nbytes for w in weights) / 4


def test_a_reading_does_not_depend_on_its_pieces(monkeypatch):
    arrays = [X.T, np.array(2.0), np.zeros(0), Y]
    whole = probing._reading(arrays, 0.1)
    monkeypatch.setattr(deferred, "_PIECE", 3)
    assert probing._reading(arrays, 0.1) == pytest.approx(whole, rel=1e-12)


def test_a_fit_with_a_best_epoch_resumes_exactly(machine, path):
    def fitted(epochs, checkpoint):
        trainer = make_trainer(machine)
        with mock.patch.object(type(trainer), "_conclude_epoch", offering):
            trainer.fit(Dataset(*rows()), epochs, checkpoint=checkpoint)
        return bits(trainer.model)

    def offering(trainer, validation):
        trainer.keep_best(abs(trainer.history.epochs - 1), rewinds=True)
        return {}

    fitted(3, path)
    assert fitted(4, path) == fitted(4, path.with_name("whole"))


@pytest.mark.parametrize("error", [OSError(errno.EIO, "I/O error"), KeyboardInterrupt()], ids=repr)
def test_a_failure_at_any_read_changes_nothing(machine, saved, path, error):
    model = Varied(1, machine)
    before = bits(model)
    for failing in count():
        reads = count()

        def read_at(*arguments, reads=reads, failing=failing):
            if next(reads) >= failing:
                raise error
            return deferred.read_at(*arguments)

        try:
            with mock.patch.object(tensor_files, "read_at", read_at):
                load(path, model)
            break
        except type(error):
            assert bits(model) == before
    assert failing > 2 * len(load_file(path))
    assert bits(model) == bits(saved)


@pytest.mark.parametrize("is_trained", [False, True])
def test_ctrl_c_at_any_line_of_the_change_leaves_no_mixture(saved, path, is_trained):
    model = Varied(1)
    if is_trained:
        nn.cross_entropy(model(X), Y).train()
    before, stop = bits(model), 0

    def interrupt(frame, event, argument):
        if frame.f_code.co_filename != restoring.__file__ or frame.f_code.co_name != "commit":
            return None
        if event == "line" and next(lines) == stop:
            raise KeyboardInterrupt
        return interrupt

    while True:
        lines, tracer = count(), sys.gettrace()
        sys.settrace(interrupt)
        try:
            load(path, model)
            break
        except KeyboardInterrupt:
            assert bits(model) == before
        finally:
            sys.settrace(tracer)
        stop += 1
    assert stop > 20
    assert bits(model) == bits(saved)


def test_a_second_ctrl_c_does_not_stop_the_undoing(saved, path):
    model = Varied(1)
    before, interrupts = bits(model), [KeyboardInterrupt()] * 3

    def read_at(*arguments, read=deferred.read_at):
        if interrupts:
            raise interrupts.pop()
        return read(*arguments)

    with (
        mock.patch.object(deferred, "read_at", read_at),
        mock.patch.object(restoring, "write_variables", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        load(path, model)
    assert not interrupts
    assert bits(model) == before


def test_an_undoing_that_fails_says_so(saved, path):
    with (
        mock.patch.object(deferred, "read_at", side_effect=OSError),
        mock.patch.object(restoring, "write_variables", side_effect=OSError),
        pytest.raises(CheckpointError, match="partly loaded"),
    ):
        load(path, Varied(1))


def test_a_file_that_is_overwritten_meanwhile_is_refused(saved, path):
    model = Varied(1)
    before, whole = bits(model), path.read_bytes()
    last = saved.norm.running_var.tobytes()

    def overwrite(*_):
        with path.open("r+b") as file:
            file.write(whole.replace(last, bytes(len(last))))

    with (
        mock.patch.object(restoring.separating, "separate_bindings", overwrite),
        pytest.raises(CheckpointError, match="changed while"),
    ):
        load(path, model)
    assert bits(model) == before


def test_no_temporary_folder_is_needed(saved, path):
    with mock.patch.object(tempfile, "TemporaryFile", side_effect=PermissionError):
        load(path, model := Varied(1))
    assert bits(model) == bits(saved)


def test_loading_within_a_transaction_waits_for_its_end(saved, path):
    model = Varied(1)
    before = model.dense.weight.data

    def load_and_fail():
        load(path, model)
        assert np.array_equal(model.dense.weight.data, saved.dense.weight.data)
        raise RuntimeError

    with pytest.raises(RuntimeError):
        atomically(load_and_fail)
    assert np.array_equal(model.dense.weight.data, before)
    atomically(load, path, model)
    assert bits(model) == bits(saved)


def test_a_replaced_weight_stops_the_whole_load(saved, path):
    model = Varied(1)
    before, bias = bits(model), model.dense.bias
    with bias.hp.replaced({bias: np.ones(3)}), pytest.raises(UnsupportedError):
        load(path, model)
    assert bits(model) == before


def test_the_best_epoch_outlasts_further_training(machine, path):
    trainer, best = make_trainer(machine), Best()
    take_steps(trainer.model, 1)
    before = bits(trainer.model)
    best.offer(trainer.model, contexts_of(trainer.model), 1.0, "")
    for each in (best, best, pickle.loads(pickle.dumps(best))):
        take_steps(trainer.model, 3)
        each.put_back(trainer.model, trainer.hp)
        assert bits(trainer.model) == before


def test_the_safetensors_library_reads_what_is_written(saved, path):
    tensors, record = gather(saved, contexts_of(saved))
    odd = {"swapped": X.astype(">f8").T, "mask": X[0, :3] > 0, "none": np.zeros((2, 0), "f2")}
    write_file(path, tensors | odd, record)
    np.testing.assert_equal(load_file(path), tensors | odd)


def test_bfloat16_from_another_program_is_widened(path):
    header = json.dumps({"weight": {"dtype": "BF16", "shape": [1, 2], "data_offsets": [0, 4]}})
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + b"\xc0\x3f\x00\xc0")
    load(path, model := context().Dense(1, 2, bias=False), layout="dlplugins")
    assert model.weight.data.tolist() == [[1.5, -2]]
