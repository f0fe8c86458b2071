from functools import partial

import pytest

from dlplugins import CheckpointError, Dataset, Incidental, Trainers, hookimpl, nn, save
from plugins_contrib import EarlyStopping, WeightAverage
from tests.training.runs import bits, fit, make_trainer, rows


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


class Meddling(Trainers):
    @hookimpl
    def after_epoch(self, trainer, epoch):
        if epoch == 0:
            self.beta1 = 0.5
            self.group(trainer.model[4], learning_rate_scale=3.0)
            trainer.model[0].trainable = False
            trainer.model[3].training = False


@pytest.mark.parametrize("plugins", [(), (Meddling, WeightAverage)])
@pytest.mark.parametrize("machine", ["numpy", "auto"])
def test_new_objects_go_on_bit_for_bit(machine, plugins, path, capsys):
    whole, first, second = (make_trainer(machine, *plugins) for _ in range(3))
    history = fit(whole, 4, path.with_name("whole"))
    fit(first, 2, path)
    assert fit(second, 4, path) == history
    assert bits(second.model) == bits(whole.model)
    assert second.hp.learning_rate == whole.hp.learning_rate == 0.02 / 8
    assert capsys.readouterr().err == f"Resuming from {path} after epoch 2.\n"


def test_the_same_objects_go_on_to_a_larger_total(machine, path):
    whole, parts, later = (make_trainer(machine) for _ in range(3))
    fit(whole, 5, path.with_name("whole"))
    for epochs in (2, 3, 3, 4):
        assert fit(parts, epochs, path).epochs == epochs
    assert fit(later, 5, path) == whole.history
    assert bits(later.model) == bits(whole.model)


def test_an_unseeded_run_goes_on_as_it_would_have(path):
    first, second = make_trainer(seed=None), make_trainer(seed=None)
    fit(first, 2, path)
    fit(second, 4, path)
    fit(first, 2, None)
    assert bits(first.model) == bits(second.model)


def test_a_finished_run_is_loaded_and_not_trained(path):
    first, second = make_trainer(), make_trainer()
    assert fit(first, 3, path) == fit(second, 2, path)
    assert bits(first.model) == bits(second.model)


@pytest.mark.parametrize(
    ("plugins", "hyperparameters", "message"),
    [
        ([WeightAverage], {}, "the plugins"),
        ([], {"learning_rate": 0.5}, r"`learning_rate` \(then 0.02, now 0.5\)"),
        ([], {"seed": 1}, "`seed`"),
    ],
)
def test_another_run_is_refused_unless_resume_is_given(path, plugins, hyperparameters, message):
    fit(make_trainer(), 2, path)
    other = make_trainer("numpy", *plugins, **hyperparameters)
    content, before = path.read_bytes(), bits(other.model)
    with pytest.raises(CheckpointError, match=message):
        fit(other, 3, path)
    assert (path.read_bytes(), bits(other.model)) == (content, before)
    other.hp.step = 100
    fit(other, 3, path, resume=True)
    assert other.hp.step == 6
    assert other.hp.learning_rate == hyperparameters.get("learning_rate", 0.01) / 2


@pytest.mark.parametrize("wrap", [Dataset, lambda x, y: [(x, y)]])
def test_data_changed_in_place_is_refused(path, wrap):
    x, y = rows()
    data = wrap(x, y)
    make_trainer().fit(data, 1, checkpoint=path)
    x[3, 1] += 1
    with pytest.raises(CheckpointError, match="the data"):
        make_trainer().fit(data, 2, checkpoint=path)


def test_a_loss_with_other_options_is_refused(path):
    first, second = make_trainer(), make_trainer()
    first.loss, second.loss = (partial(nn.cross_entropy, label_smoothing=s) for s in (0.1, 0.2))
    fit(first, 1, path)
    with pytest.raises(CheckpointError, match="the loss"):
        fit(second, 2, path)


def test_a_file_from_save_needs_resume(path):
    first, second = make_trainer(), make_trainer()
    fit(first, 1, None)
    save(path, first.model)
    with pytest.raises(CheckpointError, match="not written by `fit`"):
        fit(second, 1, path)
    assert (fit(second, 1, path, resume=True).epochs, second.hp.step) == (1, 4)


def test_a_foreign_file_is_overwritten_only_on_request(path):
    path.write_text("Something of the user's own.")
    with pytest.raises(CheckpointError, match="foreign"):
        fit(make_trainer(), 1, path)
    history = fit(make_trainer(), 1, path, resume=False)
    assert fit(make_trainer(), 1, path) == history


def test_a_stopped_run_stays_stopped_and_says_so(path, capsys):
    def stopping():
        return make_trainer("numpy", EarlyStopping, stopping_patience=1, stopping_margin=9.0)

    assert [fit(stopping(), 9, path).epochs for _ in range(2)] == [2, 2]
    assert "was stopped" in capsys.readouterr().err
    assert fit(stopping(), 9, path, resume=True).epochs == 3


def test_a_path_that_cannot_be_written_fails_before_training(path):
    path.touch()
    trainer = make_trainer()
    with pytest.raises(OSError, match=path.name):
        fit(trainer, 1, path / "run")
    assert trainer.hp.step == 0


def test_the_same_objects_go_on_after_ctrl_c_within_an_epoch(path):
    class Interrupter:
        @hookimpl
        def after_train(self, step):
            if step == 4:
                raise KeyboardInterrupt

    whole, trainer = make_trainer(), make_trainer()
    name = trainer.hp.hooks.register(Interrupter())
    with pytest.raises(KeyboardInterrupt):
        fit(trainer, 4, path)
    trainer.hp.hooks.unregister(name=name)
    assert fit(trainer, 4, path) == fit(whole, 4, None)
    assert bits(trainer.model) == bits(whole.model)


def test_an_incidental_hyperparameter_may_differ(tmp_path):
    class Chatty:
        greeting: Incidental[str] = "hello"

    fit(make_trainer("numpy", Chatty), 1, tmp_path / "run")
    resumed = make_trainer("numpy", Chatty, greeting="hi")
    assert fit(resumed, 0, tmp_path / "run").epochs == 1
    assert resumed.hp.greeting == "hi"
