import logging

import numpy as np
import pytest
from returns.result import Failure, Success

from dlplugins import (
    Builtins,
    Factory,
    NanWatch,
    NonFiniteError,
    ShapeError,
    attempt,
    explain,
    nn,
    scan,
    symbolic,
    to_dot,
    watch,
)
from plugins_contrib import LearningRate


def watchful(machine):
    return Factory(Builtins, LearningRate, NanWatch).new(learning_rate=0.25, machine=machine)


def test_attempt_catches_our_errors_alone(hp):
    w = hp.NDArrayWeight([1.0, 2.0])
    assert attempt(w.sum().predict) == Success(3)
    failed = attempt(np.matmul, w, np.ones(3))
    assert isinstance(failed, Failure)
    assert isinstance(failed.failure(), ShapeError)
    with pytest.raises(Exception, match=r"^$") as unwrapped:
        failed.unwrap()
    assert isinstance(unwrapped.value.__cause__, ShapeError)
    with pytest.raises(KeyError):
        attempt({}.pop, "key")


def test_a_non_finite_value_names_its_source_past_a_harmless_mask(hp):
    w = hp.NDArrayWeight([1.0, -1.0])
    masked = nn.softmax(w + np.array([0, -np.inf]))
    broken = np.log(w)
    with pytest.raises(NonFiniteError, match=r"(?s)`log` gave NaN.*broken = np.log\(w\)"):
        (masked * broken).sum().train()


def test_nan_watch_sees_what_never_reaches_the_result(machine):
    hp = watchful(machine)
    w = hp.NDArrayWeight([4.0, -1.0])
    hidden = np.where(w > 0, np.sqrt(w), 0)
    inside = scan(lambda c, v: (c + 1 / (1 / v), None), w[0], np.array([1.0, 0.0]))[0]
    for run in (hidden.predict, hidden.train, symbolic(lambda: hidden).compile()):
        with pytest.raises(NonFiniteError, match=r"gave NaN: `sqrt`.*hidden = "):
            run()
    with pytest.raises(NonFiniteError, match="gave infinity: `divide` within `scan`"):
        inside.predict()
    assert hp.step == 0


def test_nan_watch_passes_masks_and_stable_forms(machine):
    w = watchful(machine).NDArrayWeight([-800.0, 800.0])
    assert np.log(nn.sigmoid(w)).predict().tolist() == [-800, 0]
    assert nn.cross_entropy(w + np.array([-np.inf, 0]), 1).train() == 0


def test_watch_logs_value_and_delta_at_each_run(hp, caplog):
    w = hp.DoubleWeight(1.0)
    loss = 2 * watch(w * 3, "50% {scaled}")
    assert [loss.train(), loss.train(), loss.predict()] == [6, -3, -12]
    assert [message.removeprefix("50% {scaled} ") for message in caplog.messages] == [
        *("value: 3.0", "delta: 2.0", "value: -1.5", "delta: 2.0", "value: -6.0")
    ]


def test_watch_shows_even_if_logging_was_never_set_up(hp, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    watch(hp.DoubleWeight(1.0), "w").predict()
    assert capsys.readouterr().err == "w value: 1.0\n"


def test_logging_can_log_every_operation(hp, caplog):
    hidden = hp.DoubleWeight(1.0) * 3
    hidden.name = "hidden"
    loss = -hidden
    loss.train()
    assert not caplog.messages
    hp.log_operations = True
    loss.train()
    assert [message.split(",")[0] for message in caplog.messages] == [
        "forward `multiply` (the layer `hidden`)",
        "forward `negative`",
        "backward `negative`",
        "backward `multiply` (the layer `hidden`)",
    ]


def test_to_dot_keeps_names_as_text(hp):
    hidden = nn.Sequential(hp.Dense(2, 3))(np.ones(2))
    hidden.name = 'a"];\\ &amp;\nb'
    lines = to_dot(hidden.sum()).splitlines()
    assert (lines[0], lines[-1], sum("->" in line for line in lines)) == ("digraph {", "}", 4)
    assert any(r'label="0.weight\nfloat32[2, 3]"' in line for line in lines)
    assert any(r'label="a\"];\\ &amp;amp; b\ndense\nfloat32[3]"' in line for line in lines)


def test_explain_can_time_each_kernel_and_changes_nothing(hp):
    hp.machine = "native"
    dense = hp.Dense(8, 4)
    before = dense.weight.data
    lines = explain(dense(np.ones((2, 8))).sum(), profile=True).splitlines()
    count = int(next(line for line in lines if line.startswith("kernels:")).split()[1].rstrip(","))
    assert sum(" us  " in line for line in lines) >= count > 0
    assert (hp.step, (dense.weight.data == before).all()) == (0, True)


def test_a_handler_on_the_watch_logger_takes_over_its_output(hp, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    logger = logging.getLogger("dlplugins.watch")
    monkeypatch.setattr(logger, "handlers", [*logger.handlers, logging.StreamHandler()])
    watch(hp.DoubleWeight(2.0), "w").predict()
    assert capsys.readouterr().err == "w value: 2.0\n"
