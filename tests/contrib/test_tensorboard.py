"""What the plugin writes, as TensorBoard's own readers find it."""

import copy
import gc
import pickle
import subprocess
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from dlplugins import (
    ArgumentError,
    CompositionError,
    Dataset,
    MissingExtraError,
    Training,
    explain,
    hookimpl,
    load,
    nn,
    save,
    symbolic,
)
from dlplugins.runtime.native_call import NativeCall
from plugins_contrib import LearningRate, StepDecay, TensorBoard, WarmUp, event_log
from tests.helpers import batch, classifier, context

DATA = Dataset(*batch(rows=12), batch_size=4)


def logging_to(folder, *plugins, **changes):
    settings = {"learning_rate": 0.25, "machine": "numpy", "tensorboard_every": 1, **changes}
    return context(LearningRate, *plugins, TensorBoard, tensorboard_dir=folder, **settings)


def trainer_of(hp, metrics=()):
    return hp.Trainer(classifier(hp), nn.cross_entropy, metrics)


def read(folder):
    return event_accumulator.EventAccumulator(str(folder), {"histograms": 0}).Reload()


def scalars(folder, tag="step/loss"):
    return [(event.step, event.value) for event in read(folder).Scalars(tag)]


def steps(folder, tag="step/loss"):
    return [step for step, _ in scalars(folder, tag)]


def test_a_plain_loop_logs_every_nth_loss(tmp_path, machine):
    hp = logging_to(tmp_path / "new" / "run", machine=machine, tensorboard_every=2)
    w = hp.DoubleWeight(4.0)
    for _ in range(5):
        (w * w).train()
    hp.flush_log()
    assert scalars(tmp_path / "new" / "run") == [(0, 16), (2, 1), (4, 1 / 16)]


def test_the_rate_is_the_one_that_the_step_used(tmp_path):
    hp = logging_to(tmp_path, WarmUp, StepDecay, warmup_steps=4, decay_steps=3, decay_factor=0.5)
    w, moves = hp.DoubleWeight(0.0), []
    for step in range(6):
        hp.learning_rate = 1.0 if step < 5 else 8.0
        moves.append(w.train() - w.data)
    hp.flush_log()
    assert moves == [0.25, 0.5, 0.75, 0.5, 0.5, 4]
    assert scalars(tmp_path, "step/learning_rate") == list(enumerate(moves))


def test_a_tree_is_logged_as_its_sum_and_no_rate_is_made_up(tmp_path):
    class Halving(Training):
        class Optimizer:
            def delta(self):
                return super().delta() / 2

    hp = context(Halving, TensorBoard, tensorboard_dir=tmp_path)
    w = hp.NDArrayWeight(np.array([1.0, 2.0]))
    hp.train({"first": w, "rest": [np.sum(w * w)]})
    hp.flush_log()
    assert scalars(tmp_path) == [(0, 8)]
    assert read(tmp_path).Tags()["scalars"] == ["step/loss"]


def test_metrics_are_on_the_disk_after_each_epoch_under_their_own_names(tmp_path):
    class Peeking:
        @hookimpl
        def before_train(self, step):
            if step == 3:
                seen.extend(steps(tmp_path, "epoch/loss"))

    seen, name = [], "top-1 (%) {x} <b>é</b> ../$a$"
    hp = logging_to(tmp_path)
    hp.hooks.register(Peeking())
    history = trainer_of(hp, {name: lambda output, target: output.max()}).fit(DATA, 2, DATA)
    assert seen == [2]
    assert set(history) == {"loss", "val_loss", name, f"val_{name}"}
    for key, values in history.items():
        assert scalars(tmp_path, f"epoch/{key}") == [*zip([2, 5], np.float32(values), strict=True)]
    assert len(list(tmp_path.iterdir())) == 1


def test_weights_are_logged_after_each_epoch(tmp_path):
    trainer = trainer_of(logging_to(tmp_path, tensorboard_weights=True))
    trainer.model[0].bias.name = "my bias!"
    trainer.fit(DATA, 2)
    log, data = read(tmp_path), trainer.model[0].weight.data.astype(float)
    assert "weights/my bias!" in log.Tags()["histograms"]
    first, last = log.Histograms("weights/0.weight")
    found = last.histogram_value
    assert (first.step, last.step, found.num) == (2, 5, 20)
    expected = (data.min(), data.max(), data.sum(), np.sum(data**2))
    assert (found.min, found.max, found.sum, found.sum_squares) == pytest.approx(expected)
    counts, edges = np.histogram(data, 30)
    assert (found.bucket, found.bucket_limit) == (counts.tolist(), pytest.approx(edges[1:]))


@pytest.mark.parametrize(
    ("data", "count"),
    [([0.0, 0.0], 2), ([1e20, 1e20], 2), ([1.0, np.nextafter(1, 2)], 2), ([1.0, -np.inf], 1)],
)
def test_a_histogram_takes_awkward_weights(tmp_path, data, count):
    hp, model = logging_to(tmp_path), nn.Model()
    model.odd, model.empty = hp.NDArrayWeight(np.array(data)), hp.NDArrayWeight(np.zeros(0))
    hp.log_weights(model)
    hp.flush_log()
    (event,) = read(tmp_path).Histograms("weights/odd")
    assert sum(event.histogram_value.bucket) == event.histogram_value.num == count


@pytest.mark.parametrize("compiled", [False, True])
def test_only_steps_whose_deltas_are_logged_are_split(tmp_path, monkeypatch, compiled):
    hp = logging_to(tmp_path, machine="native", tensorboard_deltas_every=3)
    first, second = hp.DoubleWeight(4.0, name="w"), hp.DoubleWeight(0.0, name="w")

    def step():
        return (first * first + 5 * second).train()

    run, calls, call = symbolic(step).compile() if compiled else step, [], NativeCall.__call__
    monkeypatch.setattr(
        NativeCall, "__call__", lambda *given: calls.append(hp.step) or call(*given)
    )
    for _ in range(6):
        run()
    hp.flush_log()
    assert np.bincount(calls).tolist() == [2, 1, 1, 2, 1, 1]
    found = {
        tag: [(each.step, each.histogram_value.sum) for each in read(tmp_path).Histograms(tag)]
        for tag in ("deltas/w", "deltas/w~2")
    }
    assert found == {"deltas/w": [(0, 8), (3, 1)], "deltas/w~2": [(0, 5), (3, 5)]}
    assert steps(tmp_path) == list(range(6))
    assert "update: fused into the step" in explain(first * first)


class Interrupting:
    @hookimpl
    def before_train(self, step):
        if step == 8:
            raise KeyboardInterrupt


@pytest.mark.parametrize("same_context", [False, True])
def test_a_resumed_fit_continues_the_log(tmp_path, same_context):
    whole, parts, file = tmp_path / "whole", tmp_path / "parts", tmp_path / "run.safetensors"
    trainer_of(logging_to(whole)).fit(DATA, 4)
    trainer, interrupting = trainer_of(logging_to(parts)), Interrupting()
    trainer.hp.hooks.register(interrupting)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(DATA, 4, checkpoint=file)
    trainer.hp.hooks.unregister(interrupting)
    trainer.hp.flush_log()
    assert steps(parts) == list(range(8))  # Two more than the checkpoint holds.
    (trainer if same_context else trainer_of(logging_to(parts))).fit(DATA, 4, checkpoint=file)
    for tag in ("step/loss", "epoch/loss"):
        assert scalars(parts, tag) == scalars(whole, tag)
    servers = plugin_event_accumulator.EventAccumulator(str(parts)).Reload()
    assert [event.step for event in servers.Tensors("step/loss")] == list(range(12))


def test_a_new_run_sets_the_earlier_ones_aside(tmp_path):
    for epochs in (3, 1, 2):
        trainer_of(logging_to(tmp_path)).fit(DATA, epochs)
    found = [steps(tmp_path / name) for name in ("earlier-1", "earlier-2", "")]
    assert found == [list(range(count)) for count in (9, 3, 6)]


def test_going_back_to_the_start_is_a_new_run(tmp_path):
    hp = logging_to(tmp_path / "log")
    save(tmp_path / "start", model := hp.Dense(1, 1))
    for count in (3, 2):
        load(tmp_path / "start", model)
        for _ in range(count):
            model([1.0]).train()
    hp.flush_log()
    assert (steps(tmp_path / "log/earlier-1"), steps(tmp_path / "log")) == ([0, 1, 2], [0, 1])


def test_a_fit_resumes_in_another_folder(tmp_path):
    for folder, epochs in (("a", 1), ("b", 2)):
        trainer_of(logging_to(tmp_path / folder)).fit(DATA, epochs, checkpoint=tmp_path / "run")
    assert (steps(tmp_path / "a"), steps(tmp_path / "b")) == ([0, 1, 2], [3, 4, 5])


def test_loading_a_checkpoint_purges_later_steps_and_the_folder_may_change(tmp_path):
    hp = logging_to(tmp_path / "a", tensorboard_every=2)
    model = hp.Dense(1, 1)
    for step in range(5):
        if step == 1:
            save(tmp_path / "early", model)
        model([1.0]).train()
    load(tmp_path / "early", model)
    model([1.0]).train()
    hp.tensorboard_dir = tmp_path / "b"
    model([1.0]).train()
    hp.flush_log()
    assert (steps(tmp_path / "a"), steps(tmp_path / "b")) == ([0], [2])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_logging(tmp_path, duplicate):
    hp = logging_to(tmp_path, tensorboard_deltas_every=1)
    w = hp.DoubleWeight(4.0, name="w")
    (w * w).train()
    twin, _ = duplicate((w, hp))
    (twin * twin).train()
    hp.flush_log(), twin.hp.flush_log()
    assert scalars(tmp_path) == [(0, 16), (1, 4)]
    assert [event.step for event in read(tmp_path).Histograms("deltas/w")] == [0, 1]


def test_the_log_is_flushed_when_its_context_is_collected(tmp_path):
    logging_to(tmp_path).DoubleWeight(3.0).train()
    gc.collect()
    assert scalars(tmp_path) == [(0, 3)]


def test_a_long_loop_is_flushed_as_it_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(event_log, "_FLUSH_SECONDS", -1)
    hp = logging_to(tmp_path)
    hp.log_scalars({"my score": np.float32(0.5)})
    assert scalars(tmp_path, "my score") == [(0, 0.5)]


def test_the_log_is_flushed_at_exit_and_not_again_by_a_forked_child(tmp_path):
    script = """
import os, sys
sys.modules["torch"] = None  # tensorboardX would import it, which takes seconds.
from dlplugins import Builtins, Factory
from plugins_contrib import Adam, TensorBoard
hp = Factory(Builtins, Adam, TensorBoard).new(tensorboard_dir=sys.argv[1])
hp.DoubleWeight(3.0).train()
if hasattr(os, "fork") and os.fork():
    os.wait()
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    (file,) = tmp_path.iterdir()
    assert file.read_bytes().count(b"step/loss") == 1
    assert scalars(tmp_path) == [(0, 3)]


def test_a_context_that_does_not_lead_writes_nothing(tmp_path):
    class Follower(Training):
        is_leader = False

    hp = logging_to(
        tmp_path / "run", Follower, tensorboard_weights=True, tensorboard_deltas_every=1
    )
    trainer_of(hp).fit(DATA, 2)
    assert hp.step == 6
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("folder", [3, None, "s3://bucket/run"])
def test_the_folder_is_a_local_path(folder):
    with pytest.raises(CompositionError, match=r"`tensorboard_dir`.*a local path"):
        logging_to(folder)


def test_a_scalar_must_be_a_number(tmp_path):
    with pytest.raises(ArgumentError, match="`score` must be one number"):
        logging_to(tmp_path).log_scalars({"score": [1, 2]})


def test_a_missing_library_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX.record_writer", None)
    with pytest.raises(MissingExtraError, match="`pip install tensorboardX`"):
        logging_to(tmp_path)
