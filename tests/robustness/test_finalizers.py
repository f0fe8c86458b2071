"""Python drops a Ctrl-C that falls in a finalizer, so ours must give it nowhere to fall."""

import _thread
import gc
import itertools
import operator
import signal
import sys
import weakref
from contextlib import suppress

import numpy as np
import pytest

from dlplugins import operation, tf1
from dlplugins.backends.cpu import executable as native
from dlplugins.backends.cpu.jit import MachineCode, object_code
from dlplugins.backends.cpu.target import host
from dlplugins.backends.llvm.pieces import Piece
from dlplugins.core.caches import RecentlyUsed
from dlplugins.runtime import native_call
from plugins_contrib import Adam, TensorBoard
from tests.helpers import classifier, context
from tests.robustness.support import handling, only_new_finalizers, scaled, train

IR = "define i64 @answer() { ret i64 42 }"


@pytest.fixture(autouse=True)
def ctrl_c():
    with only_new_finalizers(), handling(signal.SIGINT, signal.default_int_handler):
        yield


def assert_ctrl_c_outlasts(held):
    """Frees what the list holds with a Ctrl-C pending, which the first Python code to run takes."""
    references = list(map(weakref.ref, held))
    with pytest.raises(KeyboardInterrupt):
        list(map(operator.call, [_thread.interrupt_main, held.clear, gc.collect]))
        gc.isenabled()
    assert all(reference() is None for reference in references)


def test_freeing_a_model(hp):
    held = [classifier(hp)]
    train(held[0])
    held += held[0].weights().values()
    assert_ctrl_c_outlasts(held)


@pytest.mark.parametrize("is_opaque", [False, True])
def test_freeing_a_context_with_its_code_and_its_temporaries(monkeypatch, is_opaque):
    monkeypatch.setattr(native_call, "executables", RecentlyUsed(8))
    monkeypatch.setattr(native, "_arenas", type(native._arenas)())
    held = [context(Adam, machine="native")]
    same = operation(opaque=is_opaque)(lambda x: x)
    same(np.sin(held[0].NDArrayWeight(np.ones(9)))).sum().predict()
    held += native_call.executables.values()
    native_call.executables.discard(bool)
    assert len(held) > 1
    assert_ctrl_c_outlasts(held)


def test_freeing_a_tf1_variable():
    assert_ctrl_c_outlasts([tf1.Variable(1.0)])


def test_freeing_a_model_that_tensorboard_has_named(tmp_path):
    hp = context(TensorBoard, tensorboard_dir=tmp_path)
    held = [classifier(hp)]
    hp.log_weights(held[0])
    held += held[0].weights().values()
    assert_ctrl_c_outlasts(held)


def compiled():
    return MachineCode(object_code([Piece(IR, True)], host()), host())


def calls_in(action, signal_at=0):
    """Counts the Python functions that start, finalizers too, and sends SIGINT in one of them."""
    calls = itertools.count(1)

    def profile(frame, event, argument):
        if event == "call" and next(calls) == signal_at:
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(profile)
        action()
    finally:
        sys.setprofile(None)
    return next(calls) - 1


def test_ctrl_c_at_every_moment_of_compiling_and_of_freeing_earlier_code():
    for nth in itertools.count(1, scaled(3, 1)):
        compiled()
        with suppress(KeyboardInterrupt):
            calls = calls_in(compiled, signal_at=nth)
            break
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert 100 < calls < nth  # The first to run to its end was never sent the signal.


@pytest.mark.parametrize("is_ignored", [False, True])
def test_compiling_respects_the_programs_own_handling_of_ctrl_c(is_ignored):
    seen = []
    compiled()
    handler = signal.SIG_IGN if is_ignored else lambda number, _: seen.append(number)
    with handling(signal.SIGINT, handler):
        calls_in(compiled, signal_at=calls_in(compiled) // 2)
        assert signal.getsignal(signal.SIGINT) is handler
    assert seen == [signal.SIGINT] * (not is_ignored)


def test_code_that_was_dropped_is_freed_by_the_next_compilation():
    kept, dropped = compiled(), compiled()._engine
    compiled()
    assert dropped.closed
    assert kept.address("answer")
