"""A plugin's own `DeepLearning` instance trains, compiles and differentiates as a layer does."""

import copy
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest

from dlplugins import (
    Builtins,
    DeepLearning,
    DerivativeError,
    Tape,
    explain,
    fusible,
    grad,
    instance,
    jvp,
    symbolic,
)
from dlplugins.runtime.native_call import NativeCall
from plugins_contrib import Adam
from tests.helpers import context

X = np.array([0.5, -1.0, 2.0])
START = np.array([1.0, 2.0, -0.5])


@dataclass
class Wave:
    """Stands for `height * sin(angle)`."""

    height: object
    angle: object


def waves(is_fusible, says=False):
    class Waves(Builtins):
        @instance(Wave)
        class WaveDeepLearning(DeepLearning):
            Data = Delta = np.ndarray

            @(fusible if is_fusible else lambda method: method)
            def forward(self, wave):
                if says:
                    print("forward")
                height, angle = self.hp.forward(wave.height), self.hp.forward(wave.angle)

                def backward(delta):
                    height.backward(delta * np.sin(angle.data))
                    angle.backward(delta * height.data * np.cos(angle.data))

                return Tape(height.data * np.sin(angle.data), backward)

    return Waves


def trained(machine, is_fusible, wave_of):
    hp = context(waves(is_fusible), Adam, machine=machine)
    weight = hp.NDArrayWeight(START)
    losses = [np.sum(wave_of(hp, weight, weight * X * n) ** 2).train() for n in range(1, 6)]
    return np.append(losses, weight.data)


@pytest.mark.parametrize("is_fusible", [True, False])
def test_it_trains_as_the_same_formula_does(machine, is_fusible):
    found = trained(machine, is_fusible, lambda hp, *parts: hp.Layer(Wave(*parts)))
    expected = trained("numpy", False, lambda hp, height, angle: height * np.sin(angle))
    np.testing.assert_allclose(found, expected, rtol=1e-10)


def test_a_fusible_one_trains_in_one_native_call(capsys):
    hp = context(waves(True, says=True), Adam, machine="native")
    weight = hp.NDArrayWeight(START)

    def loss(x):
        return np.sum(hp.Layer(Wave(weight, weight * x)) ** 2)

    step = symbolic(lambda x: loss(x).train()).compile()
    watched = mock.patch.object(
        NativeCall, "__call__", autospec=True, side_effect=NativeCall.__call__
    )
    with watched as native:
        losses = [step(X) for _ in range(3)]
        assert capsys.readouterr().out
        native.reset_mock()
        losses.append(step(X))
    assert (native.call_count, capsys.readouterr().out) == (1, "")
    assert losses == sorted(losses, reverse=True)
    assert "fused into the step" in explain(loss(X))


def test_a_fusible_one_has_derivatives_in_both_modes(machine):
    hp = context(waves(True), machine=machine)
    weight = hp.NDArrayWeight(START)
    wave = hp.Layer(Wave(weight, weight * X))
    slope = np.sin(START * X) + START * X * np.cos(START * X)
    curvature = 2 * X * np.cos(START * X) - START * X**2 * np.sin(START * X)
    first = grad(np.sum(wave), weight)
    np.testing.assert_allclose(first.predict(), slope)
    np.testing.assert_allclose(jvp(wave, weight, X).predict(), slope * X)
    np.testing.assert_allclose(grad(np.sum(first), weight).predict(), curvature)


def test_an_opaque_one_has_a_gradient_and_says_what_forward_mode_needs(machine):
    hp = context(waves(False), machine=machine)
    weight = hp.NDArrayWeight(START)
    wave = hp.Layer(Wave(weight, X))
    np.testing.assert_allclose(grad(np.sum(wave), weight).predict(), np.sin(X))
    with pytest.raises(DerivativeError, match="fusible"):
        jvp(wave, weight, X)


@pytest.mark.parametrize("is_fusible", [True, False])
def test_a_copy_follows_its_own_weight(machine, is_fusible):
    hp = context(waves(is_fusible), machine=machine)
    weight = hp.NDArrayWeight(START)
    wave = hp.Layer(Wave(weight, X))
    twin, its_wave = copy.deepcopy((weight, wave))
    twin.data = 2 * START
    np.testing.assert_allclose(its_wave.predict(), 2 * START * np.sin(X))
    np.testing.assert_allclose(wave.predict(), START * np.sin(X))
